"""Averaging and state download, in groups that mix stock hivemind averagers and Apiary's."""

import time

import apiary
import hivemind.compression as codecs
import pytest
import torch
from hivemind.averaging import DecentralizedAverager

SHAPES = [(300, 1001), (), (7,), (1500, 900)]
OPTIONS = {"prefix": "mixed", "target_group_size": 4, "min_matchmaking_time": 30, "start": True}
STOCK_CODECS = {"none": codecs.NoCompression(), "float16": codecs.Float16Compression()}


def tensors_of(peer):
    generator = torch.Generator().manual_seed(peer)
    return [torch.randn(shape, generator=generator) for shape in SHAPES]


def values_of(averager):
    with averager.get_tensors() as tensors:
        return torch.cat([tensor.flatten() for tensor in tensors])


@pytest.fixture
def make_averager(swarm):
    """Returns a function that starts a stock or an Apiary averager. All of them join one swarm."""
    root = swarm.stock().get_visible_maddrs()
    started = []

    def averager(kind, peer, codec="none", client_mode=False, **options):
        if kind == "stock":
            dht = swarm.stock(root, client_mode=client_mode)
            options |= {"compression": STOCK_CODECS[codec], "client_mode": client_mode}
            started.append(DecentralizedAverager(tensors_of(peer), dht, **OPTIONS | options))
        else:
            started.append(apiary.DHT(root, client_mode=client_mode))
            options |= {"compression": codec}
            started.append(apiary.DecentralizedAverager(tensors_of(peer), started[-1], **OPTIONS | options))
        return started[-1]

    yield averager
    for each in reversed(started):
        each.shutdown()


def step_together(averagers):
    """Starts a step on each averager. The first one becomes the leader, since it starts a second earlier."""
    steps = []
    for peer, averager in enumerate(averagers):
        steps.append(averager.step(gather=("peer", peer), weight=peer + 1, timeout=60, wait=False))
        time.sleep(0 if peer else 1)
    return steps


def expect_weighted_mean(averagers, tolerance):
    for step in step_together(averagers):
        assert sorted(step.result(60).values()) == [("peer", peer) for peer in range(4)]
    mean = sum((peer + 1) / 10 * torch.cat([t.flatten() for t in tensors_of(peer)]) for peer in range(4))
    for averager in averagers:
        assert (values_of(averager) - mean).abs().max() < tolerance


@pytest.mark.parametrize(("leader", "other"), [("stock", "apiary"), ("apiary", "stock")])
@pytest.mark.parametrize(("codec", "tolerance"), [("none", 1e-5), ("float16", 1e-2)])
def test_two_of_each_kind_average_with_either_leading(make_averager, leader, other, codec, tolerance):
    expect_weighted_mean([make_averager(kind, peer, codec) for peer, kind in enumerate([leader, other] * 2)], tolerance)


def test_clients_of_both_kinds(make_averager):
    kinds = ["apiary", "stock"] * 2
    expect_weighted_mean([make_averager(kind, peer, client_mode=peer >= 2) for peer, kind in enumerate(kinds)], 1e-5)


def test_stated_bandwidths(make_averager):
    kinds = ["stock", "apiary"] * 2
    expect_weighted_mean(
        [make_averager(kind, peer, bandwidth=100 - 10 * peer) for peer, kind in enumerate(kinds)], 1e-5
    )


def test_apiary_leaves_a_group_whose_shares_depend_on_stocks_solver(make_averager):
    pair = {"target_group_size": 2}
    ours = make_averager("apiary", 0, bandwidth=100, **pair)
    steps = step_together([ours, make_averager("stock", 1, bandwidth=10, **pair)])
    with pytest.raises(apiary.AveragingError, match="solver"):
        steps[0].result(60)
    steps[1].cancel()
    assert values_of(ours)[0] == tensors_of(0)[0][0, 0]


@pytest.mark.parametrize(("donor", "downloader"), [("stock", "apiary"), ("apiary", "stock")])
def test_either_kind_downloads_the_others_state(make_averager, donor, downloader):
    make_averager(donor, 0)
    averager = make_averager(downloader, 1, allow_state_sharing=False)
    deadline = time.monotonic() + 30
    while not (state := averager.load_state_from_peers()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert all(torch.equal(got, expected) for got, expected in zip(state[1], tensors_of(0), strict=True))
