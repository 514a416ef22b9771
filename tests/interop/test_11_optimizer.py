"""apiary.Optimizer, by itself and in one run with hivemind.Optimizer."""

import functools
import threading
import time

import apiary
import numpy
import pytest
import torch
from hivemind.compression import Float16Compression
from hivemind.optim.power_sgd_averager import PowerSGDGradientAverager
from training import PROCESSES, held_out_loss, in_threads, loss_of, new_model, run_optimizer_peer, values_of


@pytest.mark.slow
@pytest.mark.parametrize(("first", "late"), [("apiary", "stock"), ("stock", "apiary")])
def test_two_peers_of_each_kind_train_one_model_and_one_kind_joins_late(new_dht, start_process, first, late):
    addresses, reports, seen = new_dht().get_visible_maddrs(), PROCESSES.Queue(), {}

    def await_equal_epochs(count, peers):
        run = []
        while len(run) < count:
            shard, epoch, values, _ = reports.get(timeout=90)
            assert epoch < 50, seen.keys()
            of_epoch = seen.setdefault(epoch, {})
            of_epoch[shard] = values
            if epoch > 0 and len(of_epoch) == peers:
                are_equal = numpy.ptp([*of_epoch.values()], axis=0).max() < 1e-5
                run = [*run, epoch] if are_equal and epoch - 1 in run else [epoch] * int(are_equal)
        return run

    for shard in (0, 1):
        start_process(run_optimizer_peer, first, shard, addresses, 99, {}, reports)
    joined = await_equal_epochs(2, peers=2)[-1]
    for shard in (2, 3):
        start_process(run_optimizer_peer, late, shard, addresses, 99, {"seed": shard}, reports)
    run = await_equal_epochs(10, peers=4)
    print(joined, run)
    assert all(2 not in seen[epoch] for epoch in seen if 0 < epoch < joined), "it has not loaded the state"
    assert abs(seen[run[-1]][2] - seen[run[0]][2]).max() > 0.01


def optimizer_of(model, dht, **options):
    settings = {
        "run_id": "run",
        "target_batch_size": 640,
        "batch_size_per_step": 32,
        "params": model.parameters(),
        "optimizer": lambda groups: torch.optim.Adam(groups, lr=0.01),
        "matchmaking_time": 1,
        "averaging_timeout": 4,
        "tracker_opts": {"min_refresh_period": 0.05, "default_refresh_period": 0.05},
    }
    return apiary.Optimizer(dht=dht, **settings | options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"offload_optimizer": False, "delay_state_averaging": False, "reuse_grad_buffers": True},
        {"delay_grad_averaging": True, "grad_compression": Float16Compression()},
        {"delay_optimizer_step": True, "average_opt_statistics": ["exp_avg_sq"], "average_state_every": 2},
        {"use_local_updates": True},
        {"use_local_updates": True, "offload_optimizer": True, "delay_optimizer_step": True},
    ],
    ids=lambda options: "-".join(options) or "defaults",
)
def test_each_mode_trains_with_a_client_and_an_auxiliary_peer(new_dht, options):
    models, has_ended = [new_model() for _ in range(4)], threading.Event()
    roles = [{}, {}, {"client_mode": True}, {"auxiliary": True, "batch_size_per_step": None}]
    optimizers = [optimizer_of(model, new_dht(), **options | role) for model, role in zip(models, roles, strict=True)]

    def work(shard):
        optimizer, step = optimizers[shard], 0
        while optimizer.local_epoch < 8 and not (optimizer.auxiliary and has_ended.is_set()):
            if not optimizer.auxiliary:
                loss_of(models[shard], shard, step := step + 1).backward()
            optimizer.step()
            if not options.get("reuse_grad_buffers"):
                optimizer.zero_grad()
            time.sleep(0.03)
        has_ended.set()
        optimizer.shutdown()

    in_threads(work, 4)
    values, moved = [values_of(model) for model in models[:3]], values_of(models[0]) - values_of(new_model())
    spread = max((each - values[0]).norm() for each in values) / moved.norm()
    print(spread, [held_out_loss(model) for model in models])
    assert spread < (0.3 if options.get("use_local_updates") else 1e-3)
    assert held_out_loss(models[2]) < 0.7 * held_out_loss(new_model())


def test_alone_it_equals_plain_steps_on_whole_batches_and_resumes_from_its_state(new_dht):
    model, plain = new_model(), new_model()
    make_scheduler = functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    make_inner = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    options = {"optimizer": make_inner, "scheduler": make_scheduler, "target_batch_size": 64}
    inner = make_inner(plain.parameters())
    scheduler, step = make_scheduler(inner), 0
    saved = None
    for _ in range(2):
        optimizer = optimizer_of(model, new_dht(), **options)
        if saved:
            optimizer.load_state_dict(saved)
        for _ in range(2):
            epoch, first_step = optimizer.local_epoch, step
            while optimizer.local_epoch == epoch:
                optimizer.zero_grad()
                loss_of(model, 0, step := step + 1).backward()
                optimizer.step()
            inner.zero_grad()
            (sum(loss_of(plain, 0, each + 1) for each in range(first_step, step)) / (step - first_step)).backward()
            inner.step()
            scheduler.step()
        saved = optimizer.state_dict()
        optimizer.shutdown()
    assert saved["state"]["local_epoch"] == 4
    numpy.testing.assert_allclose(values_of(model), values_of(plain), atol=1e-6)


def test_what_it_leaves_out_is_refused_by_name(new_dht):
    model, dht = new_model(), new_dht()
    for options, error, words in [
        (
            {"grad_averager_factory": functools.partial(PowerSGDGradientAverager, averager_rank=4)},
            NotImplementedError,
            "PowerSGDGradientAverager",
        ),
        ({"averager_opts": {"tensor_infos": []}}, NotImplementedError, "tensor_infos"),
        ({"tracker_opts": {"private_key": None}}, NotImplementedError, "private_key"),
        ({"params": None}, ValueError, "params"),
        ({"average_opt_statistics": ["velocity"]}, ValueError, "no 'velocity'"),
        ({"use_local_updates": True, "reuse_grad_buffers": True}, ValueError, "use_local_updates"),
    ]:
        with pytest.raises(error, match=words):
            optimizer_of(model, dht, **options)
    with pytest.raises(NotImplementedError, match="GradScaler"):
        optimizer_of(model, dht).step(grad_scaler=object())
