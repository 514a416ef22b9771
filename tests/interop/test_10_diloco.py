"""apiary.DiLoCo: against plain PyTorch, through faults, with any tensors, and from checkpoints."""

import io
import json
import logging
import os
import pathlib
import signal
import subprocess
import sys

import apiary
import pytest
import torch
from training import (
    PROCESSES,
    hash_of,
    held_out_loss,
    in_threads,
    loss_of,
    new_model,
    run_diloco_worker,
    take_steps,
    train_in_one_process,
    values_of,
)

ROOT = pathlib.Path(__file__).parents[2]
STREAMING = {"fragments": 3, "delay_steps": 2, "mixing": 0.5}


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.002)


def wrap_all(new_dht, models, make_inner=adamw, **options):
    options = {"run_id": "a.run", "sync_every": 6, "target_group_size": len(models)} | options
    return [apiary.DiLoCo(make_inner(model.parameters()), new_dht(), **options) for model in models]


def train_all(models, optimizers, steps):
    in_threads(lambda shard: take_steps(models[shard], optimizers[shard], shard, steps), len(models))


@pytest.mark.parametrize(
    ("options", "plain"),
    [
        ({}, {}),
        ({"fragments": 1, "delay_steps": 0, "plan": "trees"}, {}),
        (STREAMING, STREAMING),
        ({"fragments": 2, "delay_steps": 1}, {"fragments": 2, "delay_steps": 1, "mixing": 0.5}),
        ({"compression": "sparse"}, {"sparse": True}),
    ],
    ids=["diloco", "one_fragment", "streaming", "streaming_defaults", "sparse"],
)
def test_four_workers_equal_the_algorithm_in_plain_pytorch(new_dht, options, plain, caplog):
    models = [new_model() for _ in range(4)]
    optimizers = wrap_all(new_dht, models, **options)
    steps = 30 + 6 * bool(options.get("delay_steps"))
    with caplog.at_level(logging.INFO, "apiary"):
        train_all(models, optimizers, range(steps))
    expected = train_in_one_process(adamw, 4, steps, 6, **plain)
    distance = max(
        (values_of(ours) - values_of(theirs)).abs().max() for ours, theirs in zip(models, expected, strict=True)
    )
    print(distance)
    assert distance < 1e-5 < (values_of(models[0]) - values_of(new_model())).abs().max() / 100
    assert [optimizer.round for optimizer in optimizers] == [5] * 4
    weights = [torch.cat([each.flatten() for each in optimizer.outer_weights()]) for optimizer in optimizers]
    assert all(torch.equal(weights[0], each) for each in weights)
    assert sum("round 5: 4 peers" in line for line in caplog.messages) == 4 and len(caplog.messages) == 20


@pytest.mark.parametrize("plan", ["flat", "trees"])
@pytest.mark.parametrize("codec", ["uniform_8bit", "blockwise_8bit"])
def test_what_a_codec_loses_is_sent_later(new_dht, codec, plan):
    """Every round has the same pseudo-gradient, so without feedback the same error would add up."""
    models = [torch.nn.Linear(200, 100, bias=False) for _ in range(3)]
    gradients = [torch.randn(100, 200) ** 3 for _ in models]
    for model in models:
        model.weight.data.zero_()
    options = {"sync_every": 1, "outer_lr": 1, "outer_momentum": 0, "compression": codec, "plan": plan}
    optimizers = wrap_all(new_dht, models, lambda parameters: torch.optim.SGD(parameters, lr=1), **options)

    def error_after(first, end):
        def work(worker):
            for _ in range(first, end):
                models[worker].weight.grad = gradients[worker]
                optimizers[worker].step()

        in_threads(work, 3)
        return (models[0].weight.data + end * sum(gradients) / 3).abs().median()

    assert error_after(0, 1) * 4 > error_after(1, 16) > 0
    assert hash_of(models[0]) == hash_of(models[1]) == hash_of(models[2])


def test_the_survivors_of_a_kill_a_freeze_and_two_late_joins_hold_the_same_bits(new_dht, start_process):
    addresses, reports, rounds = new_dht().get_visible_maddrs(), PROCESSES.Queue(), 40
    workers = [start_process(run_diloco_worker, shard, addresses, rounds, reports) for shard in range(4)]
    seen = {}

    def await_round(number, shards):
        while not all(seen.get(shard, (-1,))[0] >= number for shard in shards):
            shard, *seen_now = reports.get(timeout=60)
            seen[shard] = seen_now

    await_round(4, range(4))
    workers[1].kill()
    await_round(8, [0])
    os.kill(workers[2].pid, signal.SIGSTOP)
    await_round(12, [0])
    workers += [start_process(run_diloco_worker, shard, addresses, rounds, reports) for shard in (4, 5)]
    await_round(13, [4, 5])
    os.kill(workers[2].pid, signal.SIGCONT)
    await_round(rounds, [0, 2, 3, 4, 5])
    del seen[1]
    assert len({(number, digest) for number, digest, _ in seen.values()}) == 1

    models = [new_model() for _ in range(4)]
    optimizers = wrap_all(new_dht, models, sync_every=10, outer_momentum=0.6)
    train_all(models, optimizers, range(10 * rounds))
    print(seen[0], held_out_loss(models[0]), held_out_loss(new_model()))
    assert (
        seen[0][2] == pytest.approx(held_out_loss(models[0]), rel=0.05) and seen[0][2] < held_out_loss(new_model()) / 3
    )


@pytest.mark.parametrize(
    "options",
    [{}, STREAMING, {"compression": "sparse"}, {"compression": "float16"}],
    ids=lambda each: str([*each.values()]),
)
@pytest.mark.parametrize("saved_step", [3, 15])
def test_a_run_goes_on_from_its_checkpoints(new_dht, options, saved_step):
    def begin(run_id):
        models = [new_model(), new_model()]
        optimizers = wrap_all(new_dht, models, run_id=run_id, **options)
        return models, optimizers, [torch.optim.lr_scheduler.CosineAnnealingLR(each, 24) for each in optimizers]

    def train(run, steps):
        def work(shard):
            model, optimizer, scheduler = (each[shard] for each in run)
            for step in steps:
                take_steps(model, optimizer, shard, [step])
                scheduler.step()

        in_threads(work, 2)

    first, file = begin("first"), io.BytesIO()
    train(first, range(saved_step))
    torch.save([[each.state_dict() for each in kind] for kind in first], file)
    train(first, range(saved_step, 24))
    second = begin("second")
    for kind, states in zip(second, torch.load(io.BytesIO(file.getvalue())), strict=True):
        for each, state in zip(kind, states, strict=True):
            each.load_state_dict(state)
    train(second, range(saved_step, 24))
    # The members' order, which is drawn anew, decides how a compressed sum is rounded.
    tolerance = {"sparse": 1e-6, "float16": 5e-5}.get(options.get("compression"), 0)
    assert (values_of(first[0][1]) - values_of(second[0][1])).abs().max() <= tolerance
    assert second[1][0].round == first[1][0].round >= 3 and second[1][0].param_groups[0]["lr"] == pytest.approx(0)


class Mixed(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.convolution, self.norm = torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8)
        self.first, self.second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
        self.to(dtype)
        self.second.weight = torch.nn.Parameter(self.first.weight.data.T)

    def forward(self, images):
        return self.second(self.first(self.norm(self.convolution(images)).mean((2, 3))))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_models_of_any_type_and_layout_train_together_with_their_buffers(new_dht, dtype):
    models = [Mixed(dtype) for _ in range(3)]
    models[1].convolution.to(memory_format=torch.channels_last)

    def wrap(model):
        inner = torch.optim.SGD(model.parameters(), lr=0.1)
        return apiary.DiLoCo(inner, new_dht(), run_id="run", sync_every=2, target_group_size=2, buffers=model.buffers())

    def work(worker):
        for _ in range(4):
            optimizers[worker].zero_grad()
            models[worker](torch.randn(4, 3, 6, 6, dtype=dtype) + worker).square().mean().backward()
            optimizers[worker].step()

    optimizers = [wrap(model) for model in models[:2]]
    in_threads(work, 2)
    assert wrap(models[2]).round == optimizers[0].round == 2
    for name, value in models[0].state_dict().items():
        assert all(torch.equal(value, model.state_dict()[name]) for model in models), name
    assert models[2].norm.num_batches_tracked == 4 and models[2].norm.running_mean.any()


def test_weights_that_are_loaded_after_wrapping_count(new_dht):
    models = [new_model(seed) for seed in (1, 2)]
    optimizers = wrap_all(new_dht, models)
    for model in models:
        model.load_state_dict(new_model().state_dict())
    train_all(models, optimizers, range(6))
    assert (values_of(models[1]) - values_of(train_in_one_process(adamw, 2, 6, 6)[0])).abs().max() < 1e-5


def test_a_worker_with_other_first_weights_is_level_after_the_first_round(new_dht):
    models = [new_model(), new_model()]
    optimizers = wrap_all(new_dht, models)
    # Each has its own from a checkpoint, so neither looks for the other's before the round.
    for shard, (model, optimizer) in enumerate(zip(models, optimizers, strict=True)):
        model.load_state_dict(new_model(shard + 1).state_dict())
        (alone,) = wrap_all(new_dht, [model], run_id=f"alone{shard}", min_group_size=1)
        optimizer.load_state_dict(alone.state_dict())
    assert optimizers[0].digest != optimizers[1].digest
    train_all(models, optimizers, range(6))
    assert optimizers[0].round == optimizers[1].round == 1 and hash_of(models[0]) == hash_of(models[1])


def test_a_gradient_scaler_and_a_closure_work_and_one_peer_can_train_alone(new_dht):
    model, scaler = new_model(), torch.amp.GradScaler("cpu")
    (optimizer,) = wrap_all(
        new_dht, [model], lambda each: torch.optim.AdamW(each, lr=0.002, fused=True), min_group_size=1
    )
    for step in range(5):
        for factor in (float("inf"), 1):
            optimizer.zero_grad()
            scaler.scale(factor * loss_of(model, 0, step)).backward()
            scaler.step(optimizer)
            scaler.update()
    optimizer.zero_grad()
    assert optimizer.step(lambda: (loss := loss_of(model, 0, 5), loss.backward())[0]) > 0 and optimizer.round == 1
    assert (values_of(model) - values_of(train_in_one_process(adamw, 1, 6, 6)[0])).abs().max() < 1e-5


def test_a_peer_that_finds_nobody_trains_on_and_its_steps_count_later(new_dht, caplog):
    models = [new_model(), new_model()]
    (first,) = wrap_all(new_dht, models[:1], timeout=0.2, outer_lr=1, outer_momentum=0, target_group_size=2)
    take_steps(models[0], first, 0, range(6))
    assert first.round == 0 and "trains on by itself: no group formed" in caplog.text
    (second,) = wrap_all(new_dht, models[1:], outer_lr=1, outer_momentum=0, target_group_size=2)
    take_steps(models[0], first, 0, range(6, 11))
    take_steps(models[1], second, 1, range(5))
    mean = (values_of(models[0]) + values_of(models[1])) / 2
    for model in models:
        model.zero_grad()
    in_threads(lambda worker: (first, second)[worker].step(), 2)
    assert first.round == 1 and (values_of(models[0]) - mean).abs().max() < 1e-6


def test_wrong_options_and_another_runs_settings_are_named(new_dht):
    model, dht = new_model(), new_dht()
    for options, words in [
        ({"sync_every": 0}, "sync_every"),
        ({"sync_every": 2.5}, "sync_every"),
        ({"outer_momentum": 1}, "outer_momentum"),
        ({"outer_lr": float("nan")}, "outer_lr"),
        ({"fragments": 7}, "7 fragments of 6 tensors"),
        ({"fragments": [model[0]]}, "parameter 2, .* none of the fragments"),
        ({"fragments": 2, "delay_steps": 251}, "delay_steps can be 250 at most"),
        ({"compression": "topk"}, "float16.*sparse"),
        ({"top_k": 8}, "belong to the compression"),
        ({"mixing": 1}, "mixing"),
        ({"run_id": ""}, "run_id"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            apiary.DiLoCo(adamw(model.parameters()), dht, **{"run_id": "run"} | options)
    (first,) = wrap_all(new_dht, [model], min_group_size=1)
    take_steps(model, first, 0, range(6))
    with pytest.raises(apiary.ApiaryError, match="the run has outer_lr 0.69.* this peer has outer_lr 0.5"):
        wrap_all(new_dht, [new_model()], min_group_size=1, outer_lr=0.5)
    (other,) = wrap_all(new_dht, [new_model(width=8)], min_group_size=1, run_id="other")
    with pytest.raises(ValueError, match="other shapes"):
        other.load_state_dict(first.state_dict())


MEMORY_WORKER = """
import sys, apiary, torch
def resident_bytes(name):
    return 1024 * next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(name))
parameters = [torch.nn.Parameter(torch.ones(1 << 22, dtype=getattr(torch, sys.argv[1]))) for _ in range(16)]
for parameter in parameters:
    parameter.grad = torch.ones_like(parameter)
inner = torch.optim.SGD(parameters, lr=0.125, foreach=False)
inner.step()
dht, before = apiary.DHT(sys.argv[2:]), resident_bytes("VmRSS")
optimizer = apiary.DiLoCo(inner, dht, run_id="run", sync_every=1, target_group_size=2)
while optimizer.round < 3:
    optimizer.step()
print((resident_bytes("VmHWM") - before) / (4 << 26))
"""


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_takes_at_most_four_times_the_float32_parameters(new_dht, dtype):
    command = [sys.executable, "-c", MEMORY_WORKER, dtype, *new_dht().get_visible_maddrs()]
    factors = in_threads(lambda _: float(subprocess.check_output(command, timeout=200)), 2)
    print(factors)
    assert min(factors) > 2 and max(factors) <= 4


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_two_workers_fine_tune_distilgpt2(tmp_path, dtype):
    if not os.environ.get("APIARY_TEST_MODEL"):
        pytest.skip("./run interop could not download distilbert/distilgpt2")
    (tmp_path / "text").write_text(
        "".join(f"Hive {n % 7} has {n % 5} queens and hums.\r\n" for n in range(400)), "utf-8-sig"
    )
    command = [
        sys.executable,
        ROOT / "examples/finetune.py",
        "--model",
        "distilbert/distilgpt2",
        "--text",
        tmp_path / "text",
    ]
    command += ["--dtype", dtype, "--host_maddrs", "/ip4/127.0.0.1/tcp/0"]
    command += ["--rounds", "2", "--sync_every", "3", "--batch_size", "1", "--length", "32", "--lr", "2e-4"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as first:
        try:
            joins = ["--initial_peers", *first.stdout.readline().split()]
            second = subprocess.check_output(command + joins, text=True, env=environment, timeout=800).splitlines()[1:]
            losses = [json.loads(line)["held_out_loss"] for line in first.stdout]
        finally:
            first.kill()
    print(losses)
    assert losses[-1] == json.loads(second[-1])["held_out_loss"] < 0.8 * losses[0]
