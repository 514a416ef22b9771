"""Apiary's Python package: its DHT and averager classes, the DiLoCo example, and the wheel."""

import contextlib
import ctypes
import gc
import json
import os
import pathlib
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref

import apiary
import hivemind
import numpy
import pytest
import torch
from apiary import _library
from members import group_of, mean_of, within_a_step
from numpy.testing import assert_allclose, assert_array_equal
from versions import TODAY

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


@pytest.mark.parametrize("shape", [(300, 1000), torch.empty(300, 1000, device="meta")], ids=["tuple", "meta"])
def test_an_auxiliary_peer_needs_only_shapes_and_a_step_tells_its_plan(dhts, shape):
    tensors, options = [torch.full((300, 1000), value) for value in (1.0, 5.0)], {"target_group_size": 3}
    with apiary.DHT(dhts[0].get_visible_maddrs()) as third:
        helper = averager_of([shape], third, auxiliary=True, plan="trees", **options)
        members = [helper, *(averager_of([each], dht, **options) for each, dht in zip(tensors, dhts, strict=True))]
        results = [step.result(60) for step in [member.step(wait=False) for member in members]]
        with pytest.raises(apiary.ApiaryError, match="no values"):
            helper.load_state_from_peers()
    assert all((tensor == 3).all() for tensor in tensors)
    assert all("tree" in result.plan and 0 < result.survey_time < result.allreduce_time for result in results)
    with pytest.raises(ValueError, match="plan"):
        averager_of(tensors, dhts[0], prefix="other", plan="ring")


@pytest.mark.parametrize(
    ("tensor", "error", "words"),
    [
        (numpy.zeros(3, numpy.complex64), TypeError, "complex64"),
        (numpy.zeros(3, ">f4"), TypeError, ">f4"),
        ([1.0], TypeError, "list"),
        (torch.zeros(3).expand(4, 3), ValueError, "not contiguous"),
        (numpy.zeros(6, numpy.float32)[::2], ValueError, "not contiguous"),
        (numpy.frombuffer(bytes(8), numpy.float32), ValueError, "read-only"),
    ],
)
def test_a_tensor_that_cannot_be_averaged_in_place_raises(dhts, tensor, error, words):
    with pytest.raises(error, match=f"tensor 1:? .*{words}"):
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
    names = [name for name, kind in vars(_library).items() if isinstance(kind, type) and hasattr(kind, "_fields_")]
    assert {"PeerOptions", "TypedTensor", "DilocoInfo"} <= set(names)
    checks = '#include "api/apiary.h"\n'
    for name in names:
        struct = "apiary" + "".join(f"_{c.lower()}" if c.isupper() else c for c in name)
        for field, kind in getattr(_library, name)._fields_:
            offset = getattr(getattr(_library, name), field).offset
            checks += f'_Static_assert(offsetof({struct}, {field}) == {offset}, "");\n'
            checks += f'_Static_assert(sizeof(({struct} *)0)->{field} == {ctypes.sizeof(kind)}, "");\n'
    (tmp_path / "layout.c").write_text(checks)
    subprocess.run(["cc", "-fsyntax-only", "-I", ROOT, tmp_path / "layout.c"], check=True)


def floats(*values):
    return numpy.array(values, numpy.float32)


def outcome_of(step):
    try:
        return step.result(30)
    except apiary.AveragingError as error:
        return error


def step_all(averagers, weights=None):
    """Returns each averager's StepResult or AveragingError."""
    weights = weights or [1] * len(averagers)
    steps = [each.step(weight=weight, timeout=20, wait=False) for each, weight in zip(averagers, weights, strict=True)]
    return [outcome_of(step) for step in steps]


def averagers_of(tensors, dhts, **options):
    """One averager for each DHT, each over one of the tensors."""
    options["target_group_size"] = len(dhts)
    return [averager_of([tensor], dht, **options) for tensor, dht in zip(tensors, dhts, strict=True)]


@pytest.fixture
def three_dhts(dhts):
    with apiary.DHT(dhts[0].get_visible_maddrs()) as third:
        yield *dhts, third


# Atomic steps


@pytest.mark.parametrize(
    ("atomic", "codec", "guarantee"),
    [
        (None, "none", (True, True)),
        (None, "float16", (True, False)),
        (True, "float16", (True, True)),
        (False, "float16", (False, False)),
    ],
)
def test_a_result_says_which_guarantee_it_got(dhts, caplog, atomic, codec, guarantee):
    tensors = [torch.rand(1000) for _ in dhts]
    for result in step_all(averagers_of(tensors, dhts, atomic=atomic, compression=codec)):
        assert (result.atomic, result.same_bits) == guarantee
        assert (result.status, result.retries, result.must_download, result.stale) == ("full", 0, False, set())
        assert result.rounds_behind == {dht.peer_id: 0 for dht in dhts}
    assert torch.equal(*tensors) == guarantee[1] and not caplog.records


@pytest.mark.parametrize(("killed", "options"), [(0, {}), (2, {"atomic": True, "compression": "float16"})])
def test_survivors_of_a_sigkill_hold_the_same_bits_and_report_the_same_loss(tmp_path, killed, options):
    with group_of([TODAY] * 4, tmp_path, **options) as members:
        with within_a_step(members):
            members[killed].process.kill()
        survivors = members[:killed] + members[killed + 1 :]
        reports = [member.answer() | {"allreduce_time": "its own"} for member in survivors]
    assert reports == [reports[0]] * 3 and list(reports[0]["lost"]) == [members[killed].id]
    assert reports[0].items() >= {"status": "partial", "same_bits": True, "retries": 1, "must_download": False}.items()
    assert len({member.values().tobytes() for member in survivors}) == 1
    assert_allclose(survivors[0].values(), mean_of(survivors), rtol=0, atol=1e-3 if options else 1e-6)


def test_a_member_that_allreduce_timeout_left_behind_is_named_and_downloads_the_result(tmp_path):
    with group_of([TODAY] * 3, tmp_path, atomic=True, allreduce_timeout=1, silence_timeout=100) as members:
        *survivors, frozen = members
        with within_a_step(members):
            frozen.process.send_signal(signal.SIGSTOP)
        for report in (member.answer() for member in survivors):
            assert (report["status"], report["slowest"], list(report["lost"])) == ("partial", frozen.id, [frozen.id])
        frozen.process.send_signal(signal.SIGCONT)
        report = frozen.answer()
        assert (report["status"], report["must_download"]) == ("failed", True) and frozen.id in report["lost"]
        assert len(report["warnings"]) == 1 and "load_state_from_peers" in report["warnings"][0]
        assert_array_equal(frozen.values(), frozen.first_values)
        frozen.tell("download")
        assert frozen.answer()["state"]
    assert_array_equal(frozen.values(), survivors[0].values())
    assert_allclose(frozen.values(), mean_of(survivors), rtol=0, atol=1e-6)


@pytest.mark.parametrize("atomic", [None, True])
def test_survivors_without_a_quorum_are_warned_and_take_no_state_that_is_not_newer(tmp_path, atomic):
    with group_of([TODAY] * 5, tmp_path, atomic=atomic) as members:
        killed, survivors = members[:3], members[3:]
        with within_a_step(members):
            for member in killed:
                member.process.kill()
        for member in survivors:
            report = member.answer()
            assert report["status"] == ("failed" if atomic else "partial")
            assert report["must_download"] and not report["atomic"]
            assert len(report["warnings"]) == 1 and ("verdict" if atomic else "not atomic") in report["warnings"][0]
            assert_allclose(member.values(), mean_of([member] if atomic else survivors), rtol=0, atol=1e-6)
        survivors[0].tell("download")
        report = survivors[0].answer()
        assert report["state"] is None and "goes on from its last committed one" in report["warnings"][0]


def test_an_old_state_gets_the_weight_0_and_everybody_is_warned(three_dhts, caplog):
    tensors, ids = [floats(1), floats(3), floats(100)], [dht.peer_id for dht in three_dhts]
    first, second, late = (
        averager_of([tensor], dht, atomic=True) for tensor, dht in zip(tensors, three_dhts, strict=True)
    )
    for _ in range(2):
        step_all([first, second])
    second.shutdown()
    for result in step_all([first, late]):
        assert (result.stale, result.rounds_behind) == ({ids[2]}, {ids[0]: 0, ids[2]: 2})
    assert tensors[0] == tensors[2] == 2
    assert caplog.messages == [
        f"the state of {name} was 2 rounds old, so it had the weight 0" for name in (ids[2], "this peer")
    ]


# Codecs


def adaptive_compressions(package):
    """The same choices in either package's classes, for tensors of the sizes in ADAPTIVE_SIZES."""
    none, half, byte = package.NoCompression(), package.Float16Compression(), package.Uniform8BitQuantization()
    return [
        package.SizeAdaptiveCompression(threshold=5000, less=half, greater_equal=byte),
        package.PerTensorCompression([byte, none, half, package.SizeAdaptiveCompression(9001, none, half)]),
    ]


ADAPTIVE_SIZES = [4999, 5000, 20_000, 9000]


def stock_averager_of(tensors, dht, **options):
    options = {"prefix": "test", "target_group_size": 2, "start": True} | options
    return hivemind.DecentralizedAverager(tensors, dht, **options)


@pytest.fixture
def beside_stock(swarm):
    """Returns a function that runs one step with a stock peer, and gives our outcome and both peers' values."""
    stock_dht, prefixes = swarm.stock(), map(str, range(100))

    def step(ours, theirs, weights=(1, 1), stock_options=None, **options):
        prefix = next(prefixes)
        stock = stock_averager_of(theirs, stock_dht, prefix=prefix, **stock_options or {})
        # A stock averager that shuts down right after a step can take its DHT's process along, so all wait for the end.
        stack.callback(stock.shutdown)
        with averager_of(ours, dht, prefix=prefix, min_matchmaking_time=4, **options) as averager:
            step = averager.step(weight=weights[0], timeout=20, wait=False)
            stock_step = stock.step(weight=weights[1], timeout=20, allow_retries=False, wait=False)
            outcome = outcome_of(step)
            if isinstance(outcome, apiary.StepResult) and outcome.status == "full":
                stock_step.result(30)
            return outcome

    with apiary.DHT(stock_dht.get_visible_maddrs()) as dht, contextlib.ExitStack() as stack:
        yield step


def test_adaptive_compression_cuts_the_same_parts_as_a_stock_peer(beside_stock):
    tolerances = [[1e-3, 0.05, 0.05, 0.05], [0.05, 1e-6, 1e-3, 1e-6]]
    for own, stock, limits in zip(*map(adaptive_compressions, (apiary, hivemind.compression)), tolerances, strict=True):
        ours, theirs = ([torch.rand(size) for size in ADAPTIVE_SIZES] for _ in range(2))
        means = [(a + b) / 2 for a, b in zip(ours, theirs, strict=True)]
        stock_options = {"compression": stock, "part_size_bytes": 3001}
        result = beside_stock(ours, theirs, stock_options=stock_options, compression=own, part_size_bytes=3001)
        assert (result.status, result.atomic) == ("full", False)
        for mean, limit, *tensors in zip(means, limits, ours, theirs, strict=True):
            error = (torch.stack(tensors) - mean).abs().max()
            assert error < limit and (limit == 1e-6 or error > limit / 50), "another codec was used"


def test_a_batch_norms_running_var_survives_an_8_bit_codec(dhts):
    def errors_under(compression):
        tensors = []
        for _ in dhts:
            norm = torch.nn.BatchNorm1d(512, momentum=None)
            norm(torch.randn(64, 512) * torch.logspace(-3, 2, 512))
            tensors.append([norm.running_var, torch.randn(200, 200)])
        means = [(a + b) / 2 for a, b in zip(*tensors, strict=True)]
        averagers = [averager_of(each, dht, compression=compression) for each, dht in zip(tensors, dhts, strict=True)]
        assert [result.status for result in step_all(averagers)] == ["full"] * 2
        for averager in averagers:
            averager.shutdown()
        variance_error = (torch.stack([variance for variance, _ in tensors]) / means[0] - 1).abs().max()
        return variance_error, (torch.stack([weight for _, weight in tensors]) - means[1]).abs().max()

    by_size = apiary.SizeAdaptiveCompression(513, "none", "uniform_8bit")
    for compression in "uniform_8bit", "quantile_8bit", "blockwise_8bit", by_size, {1: "uniform_8bit", 0: "none"}:
        variance_error, weight_error = errors_under(compression)
        assert variance_error < 1e-6 and weight_error > 1e-3, compression
    assert errors_under(["uniform_8bit"] * 2)[0] > 1, "a codec that was asked for by tensor was not used"


# Zero, False, empty and None


def test_a_timeout_of_0_gives_up_at_once(dhts):
    step = averager_of([floats(1)], dhts[0], min_matchmaking_time=100).step(timeout=0, wait=False)
    with pytest.raises(apiary.AveragingError, match="no group formed") as caught:
        step.result(5)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (str(error), error.lost, error.must_download) == (str(caught.value), {}, False)


def test_a_join_timeout_of_0_tries_once(dhts):
    with apiary.DHT() as gone:
        addresses = gone.get_visible_maddrs()
    apiary.DHT(dhts[0].get_visible_maddrs(), join_timeout=0).shutdown()
    started = time.monotonic()
    with pytest.raises(apiary.ApiaryError, match="cannot join"):
        apiary.DHT(addresses, join_timeout=0)
    assert time.monotonic() - started < 10  # the default keeps trying for 30 s


def test_a_bandwidth_of_0_owns_no_parts(dhts, beside_stock):
    for error in step_all(averagers_of([floats(1), floats(3)], dhts, bandwidth=0)):
        assert "no member can reduce" in str(error)
    ours, theirs = torch.ones(400_000), torch.full([400_000], 3.0)
    assert beside_stock([ours], [theirs], bandwidth=0).status == "full"
    assert (ours == 2).all() and (theirs == 2).all()


@pytest.mark.parametrize("atomic", [None, True, False])
def test_an_alpha_of_0_takes_nothing_and_a_weight_of_none_is_1(dhts, atomic):
    kept, moved = floats(0, 1), floats(4, 5)
    averagers = [averager_of([kept], dhts[0], averaging_alpha=0, atomic=atomic), averager_of([moved], dhts[1])]
    assert [result.same_bits for result in step_all(averagers, [None, 3])] == [False] * 2
    assert (list(kept), list(moved)) == ([0, 1], [3, 4])


def test_state_sharing_of_none_is_on_for_an_ordinary_peer(dhts):
    donor, taker = averagers_of([floats(7), taken := floats(0)], dhts, allow_state_sharing=None)
    deadline = time.monotonic() + 10
    while not taker.load_state_from_peers():
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert taken == 7


def test_arguments_that_could_pass_for_a_default_are_refused(dhts):
    zeros = ["min_matchmaking_time", "request_timeout", "silence_timeout", "allreduce_timeout", "part_size_bytes"]
    for name, value, words in [
        *((name, 0, "more than 0") for name in zeros),
        ("bandwidth", False, "cannot be False"),
        ("target_group_size", 2**64, "too large"),
        ("initial_group_bits", 0, "cannot be 0"),
        ("initial_group_bits", 10, "cannot be 10"),
        ("auxiliary", "false", "cannot be 'false'"),
        ("atomic", "false", "None, True or False"),
        ("compression", False, "a codec's name"),
        ("compression", "", "not one of"),
        ("compression", [], "0 codecs for 1 tensors"),
        ("compression", ["half"], '"half" is not one of'),
        ("compression", {"weight": "none"}, "no codec for tensor 0"),
        ("compression", apiary.SizeAdaptiveCompression(None, "none", "none"), "threshold"),
        ("compression", object(), "compression classes"),
        ("state_compression", ["none"], "one codec for all"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"{name}.*{words}"):
            averager_of([floats(1)], dhts[0], **{name: value})
    for name, value in [("wait_timeout", 0), ("max_queued_bytes", 0), ("allow_peers", []), ("identity_path", "")]:
        with pytest.raises((TypeError, ValueError), match=name):
            apiary.DHT(**{name: value})


# Right values, or a named cause


@pytest.mark.parametrize("atomic", [None, False])
def test_weights_that_give_no_mean_are_named(dhts, atomic):
    tensors = [floats(1), floats(3)]
    averagers = averagers_of(tensors, dhts, atomic=atomic)
    with pytest.raises(apiary.AveragingError, match="the weight is 1e30 or more"):
        averagers[0].step(weight=1e38)
    for error in step_all(averagers, [0, 0]):
        assert "all members have the weight 0" in str(error)
    assert tensors == [1, 3]


@pytest.mark.parametrize("odd", [{"compression": "float16"}, {"part_size_bytes": 2000}, {"compression": ["float16"]}])
def test_a_member_that_cuts_other_parts_is_named_and_left_out(three_dhts, odd):
    tensors = [numpy.full(3000, value, numpy.float32) for value in (1, 3, 100)]
    options = [{"part_size_bytes": 1000, "target_group_size": 3} | each for each in ({}, {}, odd)]
    outcomes = step_all([averager_of([a], b, **c) for a, b, c in zip(tensors, three_dhts, options, strict=True)])
    assert [type(outcome) for outcome in outcomes] == [apiary.StepResult] * 2 + [apiary.AveragingError]
    for outcome in outcomes:
        ((peer, cause),) = outcome.lost.items()
        assert peer == three_dhts[2].peer_id and "compression" in cause and "part_size_bytes" in cause
    assert [set(tensor) for tensor in tensors] == [{2}, {2}, {100}]


@pytest.mark.parametrize("atomic", [None, True, False])
@pytest.mark.parametrize("values", [(1e5, 3e5, 2e5), (6e4, 6e4, -6e4), (-1e9, 1, 1)], ids=str)
def test_float16_gives_right_means_of_large_values(three_dhts, atomic, values):
    tensors = [numpy.full(3000, value, numpy.float32) for value in values]
    averagers = averagers_of(tensors, three_dhts, compression="float16", part_size_bytes=1000, atomic=atomic)
    assert [result.status for result in step_all(averagers)] == ["full"] * 3
    assert_allclose(tensors, numpy.mean(values), rtol=3e-3)


def test_causes_are_named_beside_a_stock_peer(beside_stock):
    def step(own_value, stock_value, *arguments, **options):
        ours = torch.full([3000], float(own_value))
        outcome = beside_stock([ours], [torch.full([3000], float(stock_value))], *arguments, **options)
        return f"{outcome} {outcome.lost}", ours

    plain = {"part_size_bytes": 1000}
    half = plain | {"compression": hivemind.compression.Float16Compression()}
    cause, ours = step(1, 3, (0, 0), plain, **plain)
    assert "all members have the weight 0" in cause and (ours == 1).all()
    assert "1e30 or more" in step(1, 3, (1, 1e38), plain, **plain)[0]
    # A stock reducer reports only that it had an error, so this peer owns all parts and sees the cause itself.
    sends_only = {"bandwidth": 0}
    assert "compression and part_size_bytes" in step(1, 3, (1, 1), half | sends_only, **plain)[0]
    assert "compression and part_size_bytes" in step(1, 3, (1, 1), plain | sends_only, part_size_bytes=2000)[0]
    for values in (1, 3e5), (3e5, 1), (6e4, -6e4), (-6e4, 6e4):
        cause, ours = step(*values, (2, 1), half, compression="float16", **plain)
        is_right = numpy.allclose(ours, numpy.average(values, weights=(2, 1)), rtol=3e-3)
        assert "float16" in cause or is_right, (values, cause, ours.unique())


# This wrapper imports PyTorch and then waits for flags on standard input, so that the worker then starts at once.
WAITING_WORKER = """
import runpy, sys, torch
torch.optim.Adam([torch.zeros(1)])
sys.argv += input().split()
runpy.run_path(sys.argv.pop(1))
"""


@pytest.mark.slow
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
    assert all(torch.equal(weights[0][name], other[name]) for name in weights[0] for other in weights)


def test_io_threads_is_a_count_or_auto():
    with apiary.DHT(io_threads=37) as many, apiary.DHT(io_threads="auto") as automatic:
        assert many.io_threads == 37 and 1 <= automatic.io_threads <= min(len(os.sched_getaffinity(0)), 16)
    for wrong in (0, -1, 257, 2**64 + 1, 2.5, True, "4", "many", None):
        with pytest.raises(ValueError, match="io_threads is 'auto' or an int from 1 to 256"):
            apiary.DHT(io_threads=wrong)


@pytest.mark.slow
def test_a_wheel_works_by_itself(tmp_path):
    """Where a package that only the programs need is missing. `./run package --check` tries the whole wheel."""
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    options = ["--no-deps", "--no-build-isolation", "--config-settings=cmake.define.APIARY_CUDA=OFF"]
    options += ["--config-settings=cmake.define.CMAKE_DISABLE_FIND_PACKAGE_SQLite3=ON"]
    subprocess.run([*pip, "wheel", *options, "--wheel-dir", tmp_path, ROOT], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path, *tmp_path.glob("*.whl")], check=True)
    script = "import apiary; d = apiary.DHT(); d.store('k', 7, apiary.get_dht_time() + 9); print(d.get('k').value)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env={}) == b"7\n"
    assert (tmp_path / "apiary/py.typed").exists() and not (tmp_path / "apiary/bin").exists()
