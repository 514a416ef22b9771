"""DHT.offer, fetch and release."""

import logging
import os
import signal

import apiary
import numpy
import pytest
import torch
from training import PROCESSES, in_threads


@pytest.fixture
def last_transport(caplog):
    caplog.set_level(logging.DEBUG, "apiary")
    return lambda: caplog.records[-1].args[1]


@pytest.mark.parametrize(
    ("tensor", "transport"),
    [
        (torch.tensor(3.5), "inline"),
        (torch.empty(0, 4), "inline"),
        (torch.randn(5, 7).bfloat16().T, "inline"),
        (torch.randn(200, 100, dtype=torch.complex64).conj(), "tcp"),
        (torch.randn(3, 1_000_001, requires_grad=True), "shm"),
        (numpy.arange(300_000, dtype=">i8").reshape(3, -1)[:, ::2], "shm"),
        (numpy.array(True), "inline"),
    ],
    ids=lambda value: value if isinstance(value, str) else str(value.dtype),
)
def test_a_tensor_arrives_as_its_kind_by_the_fastest_way(new_dht, last_transport, tensor, transport):
    sender, receiver = new_dht(), new_dht(client_mode=True)
    reference = sender.offer(tensor)
    for peer, way in (receiver, transport), (sender, transport if transport == "inline" else "copy"):
        fetched = peer.fetch(reference)
        assert type(fetched) is type(tensor) and fetched.shape == tensor.shape and (fetched == tensor).all()
        assert str(fetched.dtype) == str(tensor.dtype).replace(">i8", "int64") and last_transport() == way


@pytest.mark.parametrize("security", ["noise", "none"])
@pytest.mark.parametrize(("copy", "transport"), [(True, "shm"), (True, "tcp"), (False, "auto"), (False, "ucx")])
def test_many_fetch_into_their_own_memory_until_the_release(new_dht, last_transport, security, copy, transport):
    sender, receiver, values = new_dht(security=security), new_dht(security=security), torch.randn(5_000_000)
    reference = sender.offer(offered := values.clone(), copy=copy, transport=transport)
    if copy:
        offered.zero_()
    del offered
    outs = [torch.zeros_like(values), numpy.zeros(len(values), "float32"), torch.zeros(len(values) + 1)[1:]]
    fetched = in_threads(lambda index: receiver.fetch(reference, outs[index], transport=transport), 3)
    assert all(got is out and numpy.array_equal(out, values) for got, out in zip(fetched, outs, strict=True))
    assert last_transport() == transport.replace("auto", "tcp")
    with pytest.raises(apiary.ApiaryError, match="another peer has offered"):
        receiver.release(reference)
    for _ in range(2):
        sender.release(reference)
    with pytest.raises(apiary.ApiaryError, match="has been released"):
        receiver.fetch(reference)


def test_a_peer_of_another_swarm_can_fetch_but_only_the_named_receiver(new_dht):
    sender, values = new_dht(), torch.randn(9)
    with apiary.DHT() as stranger:
        reference = sender.offer(values, receiver=stranger.peer_id)
        assert values.numpy().tobytes() not in reference and stranger.fetch(reference).equal(values)
    with pytest.raises(apiary.ApiaryError, match="never offered to this peer"):
        new_dht().fetch(reference)


def test_a_way_without_encryption_is_not_taken_unasked(new_dht):
    sender, receiver = new_dht(), new_dht()
    with pytest.raises(apiary.ApiaryError, match="offered through tcp and shm only"):
        receiver.fetch(sender.offer(torch.ones(100_000)), transport="ucx")


def test_released_memory_and_descriptors_go_back(new_dht):
    sender, receiver = new_dht(), new_dht()
    receiver.fetch(sender.offer(torch.ones(100_000)))
    before = len(os.listdir("/proc/self/fd"))
    references = [sender.offer(torch.full((70_000 + index,), index)) for index in range(300)]
    assert len(os.listdir("/proc/self/fd")) < before + 270
    for index, reference in enumerate(references):
        assert receiver.fetch(reference)[-1] == index
        sender.release(reference)
    assert len(os.listdir("/proc/self/fd")) < before + 16


def offer_and_wait(references):
    references.put((dht := apiary.DHT()).offer(torch.ones(1_000_000)))
    signal.pause()
    dht.shutdown()


def test_a_frozen_owner_times_out_and_a_dead_one_fails_at_once(new_dht, start_process):
    references, receiver = PROCESSES.Queue(), new_dht()
    owner = start_process(offer_and_wait, references)
    assert receiver.fetch(reference := references.get(timeout=60)).all()
    os.kill(owner.pid, signal.SIGSTOP)
    with pytest.raises(TimeoutError):
        receiver.fetch(reference, timeout=0.2)
    owner.kill()
    with pytest.raises(apiary.ApiaryError, match="cannot fetch the tensor from 12D3"):
        receiver.fetch(reference, timeout=20)


def test_bad_arguments_are_named(new_dht):
    dht = new_dht()
    reference, frozen = dht.offer(torch.ones(4, 2)), numpy.ones((4, 2), "float32")
    frozen.flags.writeable = False
    for call, error, words in [
        (lambda: dht.offer([1.0]), TypeError, "is a list"),
        (lambda: dht.offer(numpy.array(["a"])), apiary.ApiaryError, "dtype"),
        (lambda: dht.offer(torch.ones(9), transport="smh"), apiary.ApiaryError, "shm"),
        (lambda: dht.offer(torch.ones(99_999), transport="nccl"), apiary.ApiaryError, "in the host's memory"),
        (lambda: dht.offer(torch.ones(99_999), transport="shm", copy=False), apiary.ApiaryError, "borrowed"),
        (lambda: dht.fetch(reference.hex()), TypeError, "not a str"),
        (lambda: dht.fetch(reference[:-3]), ValueError, "damaged"),
        (lambda: dht.fetch(b""), ValueError, "not a tensor's reference"),
        (lambda: dht.fetch(reference, torch.ones(8)), ValueError, r"float32 \[4, 2\], and out is float32 \[8\]"),
        (lambda: dht.fetch(reference, torch.ones(2, 4).T), ValueError, "not contiguous"),
        (lambda: dht.fetch(reference, frozen), ValueError, "read-only"),
    ]:
        with pytest.raises(error, match=words):
            call()
