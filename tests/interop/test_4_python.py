"""Apiary's Python package: its DHT and averager classes, the DiLoCo example, and the wheel."""

import ctypes
import gc
import json
import os
import pathlib
import signal
import subprocess
import sys
import threading
import weakref

import apiary
import numpy
import pytest
import torch
from apiary import _library

ROOT = pathlib.Path(__file__).parents[2]


@pytest.fixture
def dhts():
    with apiary.DHT() as first, apiary.DHT(first.get_visible_maddrs()) as second:
        yield first, second


def averager_of(tensors, dht, **options):
    return apiary.DecentralizedAverager(tensors, dht, **{"prefix": "test", "target_group_size": 2} | options)


def test_values_and_dictionaries_are_exchanged_with_a_stock_peer(swarm):
    stock = swarm.stock()
    later = apiary.get_dht_time() + 100
    with apiary.DHT(stock.get_visible_maddrs()) as dht:
        assert dht.store("ours", {"step": (1, [2.5, b"\0"])}, later)
        assert not dht.store("ours", 0, later - 1)
        assert tuple(stock.get("ours")) == ({"step": (1, [2.5, b"\0"])}, later)
        assert stock.store("both", "a", later, subkey=("x", 1))
        assert dht.store("both", None, later + 1, subkey="y")
        assert dht.get("both", latest=True) == ({("x", 1): ("a", later), "y": (None, later + 1)}, later + 1)
        assert dht.get("nothing") is None


def test_arrays_and_parameters_are_averaged_in_place(dhts):
    array, parameter = numpy.full((3, 5), 1, numpy.float32), torch.nn.Parameter(torch.full((3, 5), 5.0))
    first, second = averager_of([array], dhts[0]), averager_of([parameter], dhts[1])
    step = first.step("hello", weight=3, wait=False)
    assert not step.done()
    result = second.step()
    assert (result.status, result.lost) == ("full", {})
    assert result == step.result(60) == {dhts[0].peer_id: "hello", dhts[1].peer_id: None}
    assert (array == 2).all() and (parameter == 2).all() and first.round == 1


@pytest.mark.parametrize(
    ("tensor", "error", "words"),
    [
        (numpy.zeros(3), TypeError, "float64"),
        (numpy.zeros(3, ">f4"), TypeError, ">f4"),
        (torch.zeros(3, dtype=torch.bfloat16), TypeError, "bfloat16"),
        ([1.0], TypeError, "list"),
        (torch.zeros(3, 4).T, ValueError, "not contiguous"),
        (numpy.zeros(6, numpy.float32)[::2], ValueError, "not contiguous"),
        (numpy.frombuffer(bytes(8), numpy.float32), ValueError, "read-only"),
    ],
)
def test_a_tensor_that_cannot_be_averaged_in_place_raises(dhts, tensor, error, words):
    with pytest.raises(error, match=f"tensor 1 .*{words}"):
        averager_of([torch.zeros(1), tensor], dhts[0])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_tensors_on_a_gpu_are_averaged_in_place(dhts):
    on_gpu, array = torch.ones(1 << 20, device="cuda"), numpy.full(1 << 20, 3, numpy.float32)
    step = averager_of([on_gpu], dhts[0]).step(wait=False)
    assert averager_of([array], dhts[1]).step().status == step.result(60).status == "full"
    assert (on_gpu == 2).all() and (array == 2).all()


def test_the_device_of_the_tensors_reaches_the_library(dhts, monkeypatch):
    class TensorOnMissingGpu(torch.Tensor):
        device = torch.device("cuda:99")

    waited_for, tensor = [], torch.zeros(3).as_subclass(TensorOnMissingGpu)
    monkeypatch.setattr(torch.cuda, "synchronize", waited_for.append)
    with pytest.raises(ValueError, match="tensor 1 is on cuda:99, and the first on cpu"):
        averager_of([torch.zeros(3), tensor], dhts[0])
    with pytest.raises(ValueError, match="no usable GPU for cuda:99"):
        averager_of([tensor], dhts[0])
    assert waited_for == ["cuda:99"]


def test_misuse_raises(dhts):
    parameter = torch.nn.Parameter(torch.zeros(3))
    with pytest.raises(ValueError, match="float16"):
        averager_of([parameter], dhts[0], compression="half16")
    with pytest.raises(TypeError, match="target_group_size"):
        averager_of([parameter], dhts[0], target_group_size="2")
    averager = averager_of([parameter], dhts[0])
    with pytest.raises(apiary.AveragingError, match="no group formed"):
        averager.step(timeout=0.05)
    with pytest.raises(apiary.ApiaryError, match="locked"), averager.get_tensors():
        averager.step()
    parameter.data = torch.ones(3)
    with pytest.raises(apiary.ApiaryError, match="other memory"):
        averager.step()
    dhts[0].shutdown()
    with pytest.raises(apiary.ApiaryError, match="shut down"):
        _ = averager.round


def test_tensors_live_while_they_are_in_use_and_no_longer(dhts):
    array = numpy.full(1 << 20, 4, numpy.float32)
    alive = weakref.ref(array)
    step = averager_of([array], dhts[0]).step(wait=False)
    del array
    gc.collect()
    other = numpy.zeros(1 << 20, numpy.float32)
    averager_of([other], dhts[1]).step()
    assert step.result(60).status == "full" and (other == 2).all() and alive() is not None
    del step
    gc.collect()
    assert alive() is None


def test_other_threads_run_during_a_step_and_ctrl_c_cancels_it(dhts):
    first, second = (averager_of([torch.ones(3)], dht) for dht in dhts)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with SIGINT ignored.
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        first.step(timeout=30)
    step = first.step(wait=False)
    assert second.step().status == step.result(60).status == "full"


def test_a_forked_child_neither_hangs_nor_disturbs_its_parent(dhts):
    child = os.fork()
    if child == 0:
        dhts[0].shutdown()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert dhts[0].store("key", 1, apiary.get_dht_time() + 9)


def test_the_structures_are_laid_out_as_in_the_header(tmp_path):
    names = ["PeerOptions", "PeerInfo", "Entry", "Tensor", "AveragerOptions", "StepOptions", "Member", "Bytes"]
    checks = '#include "api/apiary.h"\n'
    for name in names:
        struct = "apiary" + "".join(f"_{c.lower()}" if c.isupper() else c for c in name)
        for field, kind in getattr(_library, name)._fields_:
            offset = getattr(getattr(_library, name), field).offset
            checks += f'_Static_assert(offsetof({struct}, {field}) == {offset}, "");\n'
            checks += f'_Static_assert(sizeof(({struct} *)0)->{field} == {ctypes.sizeof(kind)}, "");\n'
    (tmp_path / "layout.c").write_text(checks)
    subprocess.run(["cc", "-fsyntax-only", "-I", ROOT, tmp_path / "layout.c"], check=True)


# This wrapper imports PyTorch and then waits for flags on standard input, so that the worker then starts at once.
WAITING_WORKER = """
import runpy, sys, torch
torch.optim.Adam([torch.zeros(1)])
sys.argv += input().split()
runpy.run_path(sys.argv.pop(1))
"""


def test_four_workers_train_with_one_late_and_one_killed(tmp_path):
    command = [sys.executable, "-c", WAITING_WORKER, ROOT / "examples/diloco.py", "--min_workers", "3"]
    workers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for _ in range(5)]

    def start(index, flags):
        print(f"--shard {index % 4} --out {tmp_path}/{index}.pt {flags}", file=workers[index].stdin, flush=True)
        return workers[index].stdout.readline().strip()

    def rounds_of(index):
        return map(json.loads, workers[index].stdout)

    try:
        start(4, "--alone")
        alone = list(rounds_of(4))[-1]
        joins = f"--initial_peers {start(0, '')}"
        start(1, joins)
        start(2, joins)
        next(line for line in rounds_of(0) if line["round"] >= 3)
        start(3, joins)
        first_of_late = next(rounds_of(3))
        next(line for line in rounds_of(0) if line["round"] >= 15)
        workers[1].kill()
        ends = [list(rounds_of(index))[-1] for index in (0, 2, 3)]
        assert [workers[index].wait(60) for index in (0, 2, 3, 4)] == [0] * 4
    finally:
        for worker in workers:
            worker.kill()
    print(first_of_late, ends, alone)
    assert first_of_late["round"] > 3 and alone["round"] == 30
    assert all(end["round"] == 30 and end["held_out_loss"] < alone["held_out_loss"] for end in ends)
    weights = [torch.load(tmp_path / f"{shard}.pt") for shard in (0, 2, 3)]
    assert max((weights[0][name] - other[name]).abs().max() for name in weights[0] for other in weights) < 1e-3


def test_io_threads_is_a_count_or_auto():
    with apiary.DHT(io_threads=37) as many, apiary.DHT(io_threads="auto") as automatic:
        assert many.io_threads == 37 and 1 <= automatic.io_threads <= min(len(os.sched_getaffinity(0)), 16)
    for wrong in (0, -1, 257, 2**64 + 1, 2.5, True, "4", "many", None):
        with pytest.raises(ValueError, match="io_threads is 'auto' or an int from 1 to 256"):
            apiary.DHT(io_threads=wrong)


@pytest.mark.slow
def test_a_wheel_works_by_itself(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    options = ["--no-deps", "--no-build-isolation", "--config-settings=cmake.define.APIARY_CUDA=OFF"]
    subprocess.run([*pip, "wheel", *options, "--wheel-dir", tmp_path, ROOT], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path, *tmp_path.glob("*.whl")], check=True)
    script = "import apiary; d = apiary.DHT(); d.store('k', 7, apiary.get_dht_time() + 9); print(d.get('k').value)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env={}) == b"7\n"
    assert (tmp_path / "apiary/py.typed").exists()
