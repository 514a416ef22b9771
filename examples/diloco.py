"""One worker of a DiLoCo run: an ordinary training loop on its own shard, with its optimizer wrapped.

python diloco.py --shard 0                            prints an address
python diloco.py --shard 1 --initial_peers ADDRESS    joins at any time; add more workers likewise

For workers on several machines, give each --host_maddrs /ip4/0.0.0.0/tcp/0.
"""

import argparse
import json

import apiary
import torch

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--shard", type=int, required=True)
parser.add_argument("--initial_peers", nargs="*")
parser.add_argument("--host_maddrs", nargs="*", help="where to listen; by default only this machine can connect")
parser.add_argument("--workers", type=int, default=4, help="the first round begins at once when so many have come")
parser.add_argument("--min_workers", type=int, default=2, help="no round has fewer than so many")
parser.add_argument("--rounds", type=int, default=30)
parser.add_argument("--alone", action="store_true", help="never meet others, for comparison")
parser.add_argument("--out", help="where to save the weights")
options = parser.parse_args()

torch.set_num_threads(1)
torch.manual_seed(0)  # the same teacher everywhere
teacher, model = (torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 4)) for _ in "ab")


def examples(seed: int, count: int, noise: float) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    inputs = 2 * torch.randn(count, 16, generator=generator)
    return inputs, teacher(inputs).detach() + noise * torch.randn(count, 4, generator=generator)


inputs, targets = examples(seed=1 + options.shard, count=1024, noise=0.2)
held_out_inputs, held_out_targets = examples(seed=0, count=4096, noise=0)

dht = apiary.DHT(None if options.alone else options.initial_peers, host_maddrs=options.host_maddrs)
print(*dht.get_visible_maddrs(), flush=True)
optimizer = apiary.DiLoCo(
    torch.optim.Adam(model.parameters(), lr=0.01),
    dht,
    run_id="example",
    sync_every=20,
    outer_momentum=0.6,  # the default of 0.9 is for long runs
    min_group_size=1 if options.alone else options.min_workers,
    target_group_size=1 if options.alone else options.workers,
    min_matchmaking_time=1,  # for one machine; over the internet, leave the default
    compression="float16",
)

reported_round = optimizer.round
while optimizer.round < options.rounds:
    batch = torch.randint(len(inputs), (32,))
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(inputs[batch]), targets[batch]).backward()
    optimizer.step()
    if optimizer.round != reported_round:
        reported_round = optimizer.round
        loss = torch.nn.functional.mse_loss(model(held_out_inputs), held_out_targets).item()
        print(json.dumps({"round": reported_round, "held_out_loss": loss}), flush=True)

if options.out:
    torch.save(model.state_dict(), options.out)
