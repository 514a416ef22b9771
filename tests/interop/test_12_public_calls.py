"""The rest of hivemind's public calls on Apiary's classes, and tensors of any type and layout."""

import asyncio
import concurrent.futures
import subprocess
import sys
import time

import apiary
import hivemind
import numpy
import pydantic.v1 as pydantic
import pytest
import torch
from apiary import AveragingStage
from hivemind.dht.crypto import RSASignatureValidator
from hivemind.dht.schema import SchemaValidator


def averager_of(tensors, dht, package=apiary, **options):
    options = {"prefix": "test", "target_group_size": 2, "start": True} | options
    return package.DecentralizedAverager(tensors, dht, **options)


def await_stage(control, stage):
    deadline = time.monotonic() + 30
    while control.stage != stage:
        assert time.monotonic() < deadline, control.stage
        time.sleep(0.01)


def test_a_dht_starts_later_and_gives_futures_and_takes_any_key(swarm):
    stock, later = swarm.stock(), apiary.get_dht_time() + 100
    dht = apiary.DHT(stock.get_visible_maddrs(), start=False)
    assert not dht.is_alive()
    with pytest.raises(apiary.ApiaryError, match="run_in_background"):
        dht.get("key")
    dht.run_in_background(await_ready=False)
    keys = [b"\0\xff", 7, 2.5, ("a", 1), "nul\0", ["a", 1], None, {"a": 1}]
    assert all(
        future.result(30) for future in [dht.store(key, n, later, return_future=True) for n, key in enumerate(keys)]
    )
    assert [stock.get(key).value for key in keys[:5]] == list(range(5))

    async def fetch():
        return await asyncio.gather(*(dht.get(key, return_future=True) for key in keys))

    assert [found.value for found in asyncio.run(fetch())] == list(range(8))
    assert dht.store("id", dht.peer_id, later) and stock.get("id").value == dht.peer_id
    assert dht.peer_id.to_bytes() == hivemind.p2p.PeerID.from_base58(dht.peer_id).to_bytes() and dht.is_alive()
    dht.shutdown()
    assert not dht.is_alive()


@pytest.mark.parametrize(
    "classes",
    [(apiary.SchemaValidator, apiary.RSASignatureValidator), (SchemaValidator, RSASignatureValidator)],
    ids=["own", "stock"],
)
def test_validators_refuse_sign_and_strip(swarm, new_dht, classes):
    class Schema(pydantic.BaseModel):
        count: pydantic.StrictInt
        names: dict[bytes, str]

    class Stamp(apiary.RecordValidatorBase):
        priority = 5

        def validate(self, record):
            return record.value.endswith(b"stamp") and b"raise" not in record.value or 1 / 0

        def sign_value(self, record):
            return record.value + b"stamp"

        def strip_value(self, record):
            return record.value.removesuffix(b"stamp")

    signer, later = classes[1](), apiary.get_dht_time() + 100
    dht = new_dht(record_validators=[classes[0](Schema, prefix="run"), signer])
    stock = swarm.stock(
        dht.get_visible_maddrs(), record_validators=[RSASignatureValidator(hivemind.utils.crypto.RSAPrivateKey())]
    )
    assert dht.store("run_count", 1, later) and not dht.store("run_count", 1.0, later + 1)
    assert not dht.store("run_names", 5, later, subkey=b"a")
    assert dht.store("run_names", "ours", later, subkey=signer.local_public_key)
    assert not stock.store("run_names", "forged", later + 1, subkey=signer.local_public_key)
    stock.store("run_count", "text", later + 1)
    assert dht.get("run_count", latest=True).value == 1
    assert stock.get("run_names", latest=True).value[signer.local_public_key].value == "ours"
    dht.add_validators([Stamp()])
    assert (
        dht.store("other", [1], later) and dht.get("other").value == [1] and not dht.store("other", "raise", later + 1)
    )


@pytest.mark.parametrize("other_package", [apiary, hivemind], ids=["apiary", "stock"])
def test_a_step_reads_its_tensors_and_weight_at_the_trigger(swarm, new_dht, other_package):
    dht, tensor = new_dht(), torch.full((1000,), float("nan"))
    other_dht = new_dht() if other_package is apiary else swarm.stock(dht.get_visible_maddrs())
    ours, other = averager_of([tensor], dht, start=False), averager_of([torch.ones(1000)], other_dht, other_package)
    assert not ours.is_alive()
    ours.run_in_background()
    control, theirs = ours.step(require_trigger=True, wait=False), other.step(wait=False)
    ended = concurrent.futures.Future()
    control.add_done_callback(ended.set_result)
    await_stage(control, AveragingStage.AWAITING_TRIGGER)
    assert not (control.triggered or control.began_allreduce or control.done() or theirs.done())
    with ours.get_tensors() as (own,):
        own.fill_(5)
        control.weight = 3
        control.allow_allreduce()
        time.sleep(0.1)
        assert (own == 5).all()
    assert len(control.result(30)) == len(theirs.result(30)) == 2 and ended.result(30) is control
    assert control.stage == AveragingStage.FINISHED and control.began_allreduce and (tensor == 4).all()
    other.shutdown()


def test_the_others_go_on_without_a_member_that_cancels_or_has_a_nan_at_its_trigger(new_dht):
    tensors = [torch.full((1000,), float(value)) for value in range(4)]
    averagers = [averager_of([tensor], new_dht(), target_group_size=4) for tensor in tensors]
    controls = [averager.step(require_trigger=True, wait=False) for averager in averagers]
    for control in controls:
        await_stage(control, AveragingStage.AWAITING_TRIGGER)
    assert controls[3].cancel() and controls[3].cancelled()
    with pytest.raises(concurrent.futures.CancelledError):
        controls[3].result()
    tensors[2][5] = float("nan")
    for control in controls[:3]:
        control.allow_allreduce()
    assert "NaN" in str(controls[2].exception(30))
    assert controls[0].result(30).status == controls[1].result(30).status == "partial"
    assert (tensors[0] == 0.5).all() and (tensors[3] == 3).all()


def test_bits_client_mode_and_a_scheduled_time_decide_who_meets(new_dht):
    options = {"target_group_size": None, "min_matchmaking_time": 0.2, "next_chunk_timeout": 5}
    first = averager_of([torch.zeros(3)], new_dht(), initial_group_bits="0", **options)
    second = averager_of([torch.ones(3)], new_dht(), initial_group_bits="1", client_mode=True, **options)
    second.set_group_bits("0")
    assert second.get_group_bits() == "0" and not second.allow_state_sharing
    with pytest.raises(ValueError, match="digits 0 and 1"):
        first.set_group_bits("2")
    scheduled_time = apiary.get_dht_time() + 1
    control = first.step(None, scheduled_time, wait=False, allow_retries=False)
    assert len(second.step(timeout=30)) == 2 and apiary.get_dht_time() >= scheduled_time - 0.01
    assert "1 of 2" in control.result(30).plan


def unaligned(values):
    array = numpy.frombuffer(bytearray(values.nbytes + 1), numpy.float32, offset=1).reshape(values.shape)
    array[...] = values
    return array


@pytest.mark.parametrize("options", [{}, {"atomic": False}, {"compression": "float16"}, {"plan": "trees"}], ids=str)
def test_tensors_of_any_type_and_layout_are_averaged_and_downloaded(new_dht, options):
    def tensors_of(peer):
        values = torch.arange(2 * 3 * 50 * 7).view(2, 3, 50, 7) % 31 + 3.0 * peer
        layout = torch.channels_last if peer % 2 else torch.contiguous_format
        typed = [
            values.to(dtype, memory_format=layout, copy=True)
            for dtype in (torch.bfloat16, torch.float16, torch.float64)
        ]
        counts = torch.full((2, 3), peer).T
        return [typed[0], counts, *typed, numpy.asfortranarray(values.numpy()), unaligned(values.numpy())]

    options = {"target_group_size": 3, "part_size_bytes": 1000} | options
    tensors = [tensors_of(peer) for peer in range(3)]
    averagers = [averager_of(each, new_dht(), **options) for each in tensors]
    assert all(control.result(30) for control in [averager.step(wait=False) for averager in averagers])
    for averager in averagers[:2]:
        averager.allow_state_sharing = False
    joiner = tensors_of(7)
    assert averager_of(joiner, new_dht(), **options).load_state_from_peers()[1][1] is joiner[1]
    for peer, own in [*enumerate(tensors), (2, joiner)]:
        expected = tensors_of(1)
        expected[1] = tensors_of(peer)[1]
        assert all(abs(ours - theirs).max() < 1e-4 for ours, theirs in zip(own, expected, strict=True)), peer


OUT_OF_MEMORY = """
import resource, apiary, torch
parameter, dht = torch.nn.Parameter(torch.empty(1 << 27)), apiary.DHT()
averager, inner = apiary.DecentralizedAverager([parameter], dht, prefix="test"), torch.optim.SGD([parameter])
small = apiary.DecentralizedAverager([torch.zeros(9)], dht, prefix="small")
def attempt(call):
    try:
        call()
    except (apiary.ApiaryError, ValueError) as error:
        print(error)
attempt(lambda: small.step(timeout=0))
optimizer_class, used = apiary.DiLoCo, int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (300 << 20), -1))
attempt(lambda: averager.step(timeout=0))
attempt(lambda: optimizer_class(inner, dht, run_id="run"))
print(dht.store("key", 1, apiary.get_dht_time() + 9))
"""


def test_a_call_fails_when_memory_runs_out_and_the_process_lives():
    lines = subprocess.check_output([sys.executable, "-c", OUT_OF_MEMORY], text=True, timeout=60).splitlines()
    assert "too little memory for a step" in lines[1] and "no memory for the outer optimizer" in lines[2]
    assert lines[3] == "True"
