"""One worker of a DiLoCo-style run: local steps on its own shard, and then an average of the weights.

python diloco.py --shard 0                            prints an address
python diloco.py --shard 1 --initial_peers ADDRESS    joins at any time; add more workers likewise
"""

import argparse
import json
import sys

import apiary
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--shard", type=int, required=True)
parser.add_argument("--initial_peers", nargs="*")
parser.add_argument("--workers", type=int, default=4, help="a round begins at once when so many have come")
parser.add_argument("--min_workers", type=int, default=2, help="and never with fewer than so many")
parser.add_argument("--rounds", type=int, default=30)
parser.add_argument("--alone", action="store_true", help="never average, for comparison")
parser.add_argument("--out", help="where to save the weights")
options = parser.parse_args()

torch.set_num_threads(1)
torch.manual_seed(0)  # the same teacher and the same first weights everywhere
teacher, model = (torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 4)) for _ in "ab")
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def examples(seed: int, count: int, noise: float) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    inputs = 2 * torch.randn(count, 16, generator=generator)
    return inputs, teacher(inputs).detach() + noise * torch.randn(count, 4, generator=generator)


inputs, targets = examples(seed=1 + options.shard, count=1024, noise=0.2)
held_out_inputs, held_out_targets = examples(seed=0, count=4096, noise=0)

dht = apiary.DHT(options.initial_peers)
print(*dht.get_visible_maddrs(), flush=True)
averager = apiary.DecentralizedAverager(
    model.parameters(),
    dht,
    prefix="diloco",
    target_group_size=options.workers,
    min_group_size=options.min_workers,
    min_matchmaking_time=0.3,  # for one machine; over the internet, take seconds
    compression="float16",
    atomic=True,  # all workers get the same bits, also when one dies within a step
)
if options.initial_peers:
    averager.load_state_from_peers()
is_late = averager.revision > 0  # before the first round nobody is late, and anybody may lead
rounds = averager.round

while rounds < options.rounds:
    for _ in range(0 if is_late else 20):  # a late worker first catches up with the others' round
        batch = torch.randint(len(inputs), (32,))
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs[batch]), targets[batch]).backward()
        with averager.get_tensors():  # so that no peer downloads half-updated weights
            optimizer.step()
    try:
        group = {"": rounds} if options.alone else averager.step(gather=rounds, timeout=60, only_follow=is_late)
    except apiary.AveragingError as error:
        print(error, file=sys.stderr)
        if error.must_download:  # the others may have finished this round without this worker
            averager.load_state_from_peers()
        group = {"": rounds}
    rounds, is_late = max(group.values()) + 1, False
    loss = torch.nn.functional.mse_loss(model(held_out_inputs), held_out_targets).item()
    print(json.dumps({"round": rounds, "group": len(group), "held_out_loss": loss}), flush=True)

if options.out:
    torch.save(model.state_dict(), options.out)
