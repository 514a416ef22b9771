"""A small task for the optimizers' tests, plain PyTorch versions of the algorithms, and workers in processes."""

import copy
import hashlib
import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor

import torch

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch", "torch._dynamo", "hivemind", "apiary"])


def new_model(seed=0, width=80):
    """Its matrices and vectors have whole tiles and cut ones."""
    generator = torch.Generator().manual_seed(seed)
    layers = [torch.nn.Linear(16, width), torch.nn.Linear(width, 70), torch.nn.Linear(70, 4)]
    model = torch.nn.Sequential(layers[0], torch.nn.Tanh(), layers[1], torch.nn.Tanh(), layers[2])
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(0.15 * torch.randn(parameter.shape, generator=generator))
    return model


TEACHER = new_model(seed=99)


def loss_of(model, shard, step, size=32):
    generator = torch.Generator().manual_seed(1_000_000 * shard + step)
    inputs = 2 * torch.randn(size, 16, generator=generator)
    with torch.no_grad():
        targets = TEACHER(inputs) + 0.3 * torch.randn(size, 4, generator=generator)
    return torch.nn.functional.mse_loss(model(inputs.to(next(model.parameters()).dtype)).float(), targets)


def held_out_loss(model):
    return loss_of(model, 999, 0, size=8192).item()


def take_steps(model, optimizer, shard, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, shard, step).backward()
        optimizer.step()


def values_of(model):
    return torch.cat([parameter.detach().float().flatten() for parameter in model.parameters()])


def hash_of(model):
    return hashlib.sha1(values_of(model).numpy().tobytes()).hexdigest()


def in_threads(function, count):
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(function, range(count)))


def sparse_message(errors, k=64):
    """Returns what the others decode of SparseLoCo's message for one tensor."""
    places = torch.arange(errors.numel()).view(errors.shape)
    if errors.dim() == 2:
        chunks = [tile.flatten() for rows in places.split(64) for tile in rows.split(64, dim=1)]
    else:
        chunks = places.flatten().split(4096)
    flat = errors.flatten()
    kept = torch.cat([chunk[flat[chunk].abs().argsort(descending=True, stable=True)[:k]] for chunk in chunks])
    centred = flat[kept] - flat[kept].mean()
    codes = (centred / (1.5 * centred.std()) + 2).round().clamp(0, 3)
    decoded = torch.zeros_like(flat)
    for code in codes.unique():
        decoded[kept[codes == code]] = flat[kept].mean() + centred[codes == code].mean()
    return decoded.view(errors.shape)


def train_in_one_process(make_inner, workers, steps, sync_every, fragments=1, delay_steps=0, mixing=0.0, sparse=False):
    """Streaming DiLoCo with the default outer rates, which with one fragment and no delay is DiLoCo."""
    models = [new_model() for _ in range(workers)]
    inners, local = [make_inner(model.parameters()) for model in models], [list(m.parameters()) for m in models]
    weights = [parameter.detach().clone() for parameter in local[0]]
    momenta = [torch.zeros_like(each) for each in weights]
    errors, due = [copy.deepcopy(momenta) for _ in models], {}

    def pseudo_gradient(worker, index):
        delta = weights[index] - local[worker][index].detach()
        if not sparse:
            return delta
        errors[worker][index] = 0.95 * errors[worker][index] + delta
        message = sparse_message(errors[worker][index])
        errors[worker][index] -= message
        return message

    def outer_step(means):
        for index, mean in means.items():
            momenta[index] = 0.9 * momenta[index] + mean
            weights[index] = weights[index] - 0.7 * (mean if sparse else mean + 0.9 * momenta[index])
            for own in local:
                own[index].data.copy_(mixing * own[index].data + (1 - mixing) * weights[index])

    for step in range(1, steps + 1):
        for worker, model in enumerate(models):
            take_steps(model, inners[worker], worker, [step - 1])
        outer_step(due.pop(step, {}))
        for fragment in range(fragments):
            offset = fragment * sync_every // fragments
            if step > offset and (step - offset) % sync_every == 0:
                indices = [index for index in range(len(weights)) if index // 2 % fragments == fragment]
                means = {i: sum(pseudo_gradient(worker, i) for worker in range(workers)) / workers for i in indices}
                due[step + delay_steps] = means
        outer_step(due.pop(step, {}))
    return models


def lead_process_group(function, *arguments):
    os.setpgid(0, 0)
    multiprocessing.set_start_method("fork", force=True)  # as hivemind's own processes need
    from hivemind.utils import MPFuture

    # hivemind makes its locks on import, so all workers would share them. One that is killed may hold one for ever.
    MPFuture.reset_backend()
    function(*arguments)


def run_diloco_worker(shard, addresses, rounds, reports):
    """Reports (shard, round, hash of the parameters, held-out loss) after every tenth step."""
    import apiary

    torch.set_num_threads(1)
    model = new_model()
    inner = torch.optim.AdamW(model.parameters(), lr=0.002)
    limits = {"min_matchmaking_time": 1, "request_timeout": 1, "silence_timeout": 2}
    dht = apiary.DHT(addresses, wait_timeout=1)
    optimizer = apiary.DiLoCo(
        inner, dht, run_id="run", sync_every=10, outer_momentum=0.6, target_group_size=4, **limits
    )
    step = 0
    while optimizer.round < rounds:
        take_steps(model, optimizer, shard, range(step, step := step + 10))
        reports.put((shard, optimizer.round, hash_of(model), held_out_loss(model)))
    time.sleep(60)  # stays as a donor, until the test ends it


def run_optimizer_peer(kind, shard, addresses, epochs, options, reports, pause_s=0.1):
    """Reports (shard, epoch, parameters, the seconds of the step that ended the epoch before) at each new epoch."""
    import apiary
    import hivemind

    torch.set_num_threads(1)
    package, model = {"apiary": apiary, "stock": hivemind}[kind], new_model(seed=options.pop("seed", 0))
    optimizer = package.Optimizer(
        dht=package.DHT(addresses, start=True, host_maddrs=["/ip4/127.0.0.1/tcp/0"]),
        run_id="run",
        target_batch_size=3200,  # hivemind keeps up only if an epoch outlasts matchmaking_time
        batch_size_per_step=32,
        params=model.parameters(),
        # Peers miss rounds while they start. With the usual betas, their moments would then differ for good.
        optimizer=lambda groups: torch.optim.Adam(groups, lr=0.02, betas=(0.1, 0.1), eps=0.01),
        scheduler=lambda inner: torch.optim.lr_scheduler.LambdaLR(inner, lambda epoch: 0.95**epoch),
        matchmaking_time=1.5,
        averaging_timeout=10,
        next_chunk_timeout=10,
        tracker_opts={"min_refresh_period": 0.1, "default_refresh_period": 0.2},
        **options,
    )
    reports.put((shard, -1, None, 0))
    for step in range(100_000):
        epoch = optimizer.local_epoch
        optimizer.zero_grad()
        loss_of(model, shard, step).backward()
        started_s = time.perf_counter()
        optimizer.step()
        if optimizer.local_epoch != epoch:
            reports.put((shard, optimizer.local_epoch, values_of(model).numpy(), time.perf_counter() - started_s))
        time.sleep(60 if optimizer.local_epoch >= epochs else pause_s)
