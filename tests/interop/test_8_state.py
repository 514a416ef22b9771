"""State downloads among peers of Apiary's Python package."""

import gc
import pickle
import subprocess
import sys
import threading
import time
import weakref

import apiary
import numpy
import pytest
import torch
from states import TIMEOUT_S, Giving, assert_same, averager_of, await_records, odd_tensors, step_together, wait_until


def joiner_of(tensors, dht, *arguments, **options):
    return averager_of(tensors, dht, *arguments, allow_state_sharing=False, **options)


def test_30_of_30_joiners_get_the_newest_state(new_dht):
    values = [torch.full((1000,), float(index)) for index in range(4)]
    donors = [averager_of([each], new_dht()) for each in values]
    for first, second in (0, 1), (1, 2), (2, 3), (2, 3):
        step_together(donors[first], donors[second])
    assert [donor.revision for donor in donors] == [1, 2, 4, 4]
    donors[0].state_sharing_priority = 100  # which counts only within a revision
    for _ in range(30):
        with averager_of([taken := torch.zeros(1000)], new_dht()) as joiner:
            state = joiner.load_state_from_peers()
            assert state.revision == joiner.revision == 4 and taken.equal(values[3])
            assert set(state.donors) <= {donor.dht.peer_id for donor in donors[2:]}


def test_8_joiners_at_once_all_get_trained_weights(new_dht):
    donors = [averager_of([trained := torch.randn(1 << 20)], new_dht()) for _ in range(2)]
    step_together(*donors)
    joiners = [averager_of([torch.randn(1 << 20)], new_dht()) for _ in range(8)]
    await_records(joiners[0].dht, 1, 1, *[0] * 8)
    for download in [joiner.load_state_from_peers(wait=False) for joiner in joiners]:
        state = download.result(TIMEOUT_S)
        assert download.done() and download.result() is state
        assert state.revision == 1 and state[1][0].equal(trained)


def test_a_plain_caller_gets_the_released_result_and_goes_back_only_if_asked(new_dht, caplog):
    pair = [joiner_of([taken := torch.ones(3)], new_dht()) for _ in range(2)]
    step_together(*pair)
    donor = averager_of([torch.full((3,), 5.0)], new_dht(), further_state=({"epoch": 3}, [torch.tensor(1)]))
    await_records(pair[1].dht, 0)
    assert pair[1].load_state_from_peers() is None and "no newer" in caplog.text
    assert "revision 0 was to be had" not in caplog.text
    metadata, (tensor,) = state = pair[1].load_state_from_peers(allow_older=True)
    assert metadata == {"round": 0} and tensor is taken and (taken == 5).all()
    assert (state.revision, state.metadata, state.donors) == (0, {"epoch": 3}, {donor.dht.peer_id: 20})
    assert "revision 0 was to be had" in caplog.text
    assert pickle.loads(pickle.dumps(state)).donors == state.donors


def test_a_download_times_out_or_is_cancelled(new_dht):
    donor, joiner = averager_of([torch.ones(3)], new_dht()), joiner_of([taken := torch.zeros(3)], new_dht())
    await_records(joiner.dht, 0)
    with donor.get_tensors():
        for timeout in 0, 0.1:
            with pytest.raises(TimeoutError, match="timeout passed"):
                joiner.load_state_from_peers(timeout=timeout)
        download = joiner.load_state_from_peers(wait=False)
        with pytest.raises(TimeoutError, match="still running"):
            download.result(0.05)
        download.cancel()
    assert download.result() is None and not taken.any()


def test_an_override_is_called_once_for_each_download_and_never_on_the_joiner(new_dht):
    metadata, tensors = {"x": (1, "a")}, [*odd_tensors(), torch.randn(3).to(torch.float8_e5m2), torch.tensor(1j).conj()]
    donor = averager_of([torch.ones(2)], new_dht(), Giving, give=lambda _: (metadata, tensors, None))
    joiner = joiner_of([own := torch.zeros(2)], new_dht(), Giving)
    await_records(joiner.dht, 0)
    for count in range(1, 11):
        metadata["count"], tensors[1] = count, torch.tensor(count)
        state = joiner.load_state_from_peers()
        assert (donor.calls, joiner.calls, state[0]) == (count, 0, metadata)
        assert_same(state[1], tensors)
    assert not own.any()
    donor.allow_state_sharing = False
    assert joiner.load_state_from_peers() is None and not donor.allow_state_sharing
    donor.allow_state_sharing = True
    await_records(joiner.dht, 0)
    assert joiner.load_state_from_peers()


def test_an_override_extends_the_default_and_a_numpy_peer_gets_arrays(new_dht):
    def give(averager):
        metadata, tensors, _ = apiary.DecentralizedAverager.get_current_state(averager)
        return metadata, [*tensors, torch.tensor([1.5]).bfloat16(), numpy.arange(6, dtype=">i4")[::2], numpy.int8(3)]

    donor = averager_of([torch.ones(2)], new_dht(), Giving, give=give, initial_group_bits="01")
    joiner = joiner_of([own := numpy.zeros(2, numpy.float32)], new_dht())
    await_records(joiner.dht, 0)
    metadata, tensors = joiner.load_state_from_peers(any_state=True)
    assert metadata == {"group_key": "01"} and tensors[0] is own and donor.calls == 1
    expected = [("float32", [1, 1]), ("float32", [1.5]), ("int32", [0, 2, 4]), ("int8", 3)]
    assert [(str(tensor.dtype), tensor.tolist()) for tensor in tensors] == expected


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_an_override_gives_tensors_on_a_gpu(new_dht):
    tensors = [tensor.cuda() for tensor in odd_tensors()]
    donor = averager_of([torch.ones(2)], new_dht(), Giving, give=lambda _: (1, tensors))
    await_records(donor.dht, 0)
    state = joiner_of([torch.zeros(2)], new_dht(), Giving).load_state_from_peers()
    assert_same(state[1], [tensor.cpu() for tensor in tensors])


def test_nothing_writes_the_tensors_between_an_overrides_lock_and_the_copy(new_dht):
    has_read = threading.Event()

    def give(averager):
        with averager.get_tensors() as tensors:
            metadata = tensors[0].item()
        has_read.set()
        time.sleep(0.2)
        return metadata, tensors

    donor, joiner = averager_of([torch.ones(1)], new_dht(), Giving, give=give), joiner_of([torch.zeros(1)], new_dht())
    await_records(joiner.dht, 0)
    download = joiner.load_state_from_peers(wait=False, any_state=True)
    assert has_read.wait(TIMEOUT_S)
    with donor.get_tensors() as (values,):
        values += 1
    assert download.result(TIMEOUT_S) == (1, [1])


def test_a_failing_override_refuses_only_that_download(new_dht, caplog):
    donor, joiner = averager_of([torch.ones(1)], new_dht(), Giving), joiner_of([torch.zeros(1)], new_dht(), Giving)
    await_records(joiner.dht, 0)
    for donor.give, words in [
        (lambda _: 1 / 0, "ZeroDivisionError: division by zero"),
        (lambda _: sys.exit("bye"), "SystemExit: bye"),
        (lambda _: None, "must return (metadata, tensors)"),
        (lambda _: ({1}, []), "a set cannot be sent"),
        (lambda _: (1, [[1.0]]), "tensor 0 of the state is a list"),
        (lambda _: (1, [numpy.array(["a"])]), 'dtype "<U1"'),
        (lambda _: (bytes(3 << 20), []), "the metadata has"),
    ]:
        caplog.clear()
        assert joiner.load_state_from_peers() is None
        assert any("no state was loaded" in line and words in line for line in caplog.messages), caplog.messages
    donor.give = lambda _: ("only metadata", [])
    assert joiner.load_state_from_peers() == ("only metadata", [])


def test_the_service_thread_ends_with_its_averager(new_dht):
    def services():
        return [thread for thread in threading.enumerate() if thread.name == "apiary-state"]

    joiner = joiner_of([torch.zeros(1)], new_dht())
    donors = [averager_of([torch.ones(1)], new_dht(), Giving, give=lambda _: (1, [])) for _ in range(3)]
    await_records(joiner.dht, 0, 0, 0)
    assert joiner.load_state_from_peers(any_state=True) and services()
    donors[0].shutdown()
    donors[1].dht.shutdown()
    last = weakref.ref(donors.pop())
    wait_until(lambda: gc.collect() >= 0 and not services() and last() is None)


EXITS_WHILE_GIVING = """
import apiary, numpy, threading, time
class Slow(apiary.DecentralizedAverager):
    def get_current_state(self):
        with self.get_tensors() as tensors:
            is_asked.set()
            time.sleep(0.3)
            print("returned")
            return 1, tensors
is_asked, dht = threading.Event(), apiary.DHT()
donor = Slow([numpy.ones(1, "f")], dht, prefix="a")
joiner = Slow([numpy.ones(1, "f")], apiary.DHT(dht.get_visible_maddrs()), prefix="a")
download = joiner.load_state_from_peers(wait=False)
assert is_asked.wait(10)
"""


def test_the_interpreter_exits_cleanly_within_an_override():
    ended = subprocess.run([sys.executable, "-c", EXITS_WHILE_GIVING], capture_output=True, timeout=TIMEOUT_S)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, b"returned\n", b"")


def test_further_state_is_written_in_place_and_passed_on(new_dht, caplog):
    theirs = [tensor.contiguous() for tensor in odd_tensors()]
    ours = [torch.zeros_like(tensor) for tensor in theirs]
    donor, joiner = averager_of([torch.ones(2)], new_dht()), averager_of([torch.zeros(2)], new_dht())
    with donor.get_tensors():
        donor.set_state({"epoch": 4}, theirs)
    joiner.set_state({"epoch": 0}, ours)
    await_records(joiner.dht, 0, 0)
    metadata, tensors = joiner.load_state_from_peers()
    assert metadata == joiner.get_current_state()[0] == {"epoch": 4}
    assert all(tensor is own for tensor, own in zip(tensors[1:], ours, strict=True))
    assert_same(ours, theirs)
    donor.shutdown()
    other = joiner_of([torch.zeros(2)], new_dht(), further_state=(None, [unfit := torch.zeros(9)]))
    metadata, tensors = other.load_state_from_peers()
    assert metadata == {"epoch": 4} and not unfit.any() and "only 1 of this peer's 2" in caplog.text
    assert_same(tensors, [torch.ones(2), *theirs])


def test_misuse_is_named(new_dht):
    averager = averager_of([own := torch.zeros(2)], new_dht())
    for tensors, error, words in [
        (torch.zeros(2), TypeError, "in brackets"),
        ([torch.zeros(2, 3).T], ValueError, "not a contiguous array on the CPU"),
        ([torch.zeros(2).to_sparse()], TypeError, "not dense"),
        ([numpy.frombuffer(bytes(8))], ValueError, "read-only"),
        ([own], ValueError, "shares memory with averaged tensor 0"),
    ]:
        with pytest.raises(error, match=words):
            averager.set_state(None, tensors)
    averager.set_state(None, [moved := torch.zeros(2)])
    moved.data = torch.ones(2)
    with pytest.raises(apiary.ApiaryError, match="call set_state again"):
        averager.load_state_from_peers()
    with pytest.raises(ValueError, match="NaN"):
        averager.state_sharing_priority = float("nan")
    client = averager_of([torch.zeros(2)], new_dht(client_mode=True), Giving)
    assert not client.allow_state_sharing
    with pytest.raises(ValueError, match="client"):
        client.allow_state_sharing = True
    with pytest.raises(apiary.ApiaryError, match="overrides get_current_state"):
        client.set_state(1)
