"""Averaging and state download, in groups that mix stock hivemind averagers and Apiary's."""

import time

import apiary
import hivemind.compression as codecs
import pytest
import torch
from hivemind.averaging import DecentralizedAverager
from versions import RELEASE, needs_release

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
    """Returns a function that starts a stock, an Apiary or a released averager. All of them join one swarm."""
    root = swarm.stock().get_visible_maddrs()
    started = []

    def averager(kind, peer, codec="none", client_mode=False, **options):
        if kind == "stock":
            dht = swarm.stock(root, client_mode=client_mode)
            options |= {"compression": STOCK_CODECS[codec], "client_mode": client_mode}
            started.append(DecentralizedAverager(tensors_of(peer), dht, **OPTIONS | options))
        else:
            package = RELEASE.package if kind == "release" else apiary
            started.append(package.DHT(root, client_mode=client_mode))
            options |= {"compression": codec}
            started.append(package.DecentralizedAverager(tensors_of(peer), started[-1], **OPTIONS | options))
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


def step_with_bandwidths(make_averager, members):
    """Starts a step for each (kind, bandwidth) or (kind, bandwidth, "auxiliary"). Returns averagers, weights and steps.

    The first one leads, since its search ends first.
    """
    averagers = []
    for peer, (kind, bandwidth, *mode) in enumerate(members):
        options = {"target_group_size": len(members), "min_matchmaking_time": 30 if peer else 15}
        averagers.append(make_averager(kind, peer, bandwidth=bandwidth, auxiliary=bool(mode), **options))
    weights = [0 if member[2:] else peer + 1 for peer, member in enumerate(members)]
    steps = [each.step(weight=weight, timeout=60, wait=False) for each, weight in zip(averagers, weights, strict=True)]
    return averagers, weights, steps


def mean_of(weights):
    values = [torch.cat([tensor.flatten() for tensor in tensors_of(peer)]) for peer in range(len(weights))]
    return sum(weight * each for weight, each in zip(weights, values, strict=True)) / sum(weights)


@pytest.mark.parametrize(
    "members",
    [
        [("stock", 100), ("apiary", 100)],
        [("apiary", 100), ("stock", 100), ("stock", 1000, "auxiliary")],
        [("stock", 1000), ("apiary", 500), ("apiary", 10)],
        [("apiary", 1e-7), ("stock", 1e12), ("stock", 1e9)],  # Its solver fails on these, so the leader replaces them.
        pytest.param([("apiary", 1000), ("stock", 500), ("release", 10)], marks=needs_release),
    ],
    ids=str,
)
def test_a_step_is_full_where_the_bandwidths_have_no_single_best_shares(make_averager, members):
    averagers, weights, steps = step_with_bandwidths(make_averager, members)
    for step in steps:
        assert len(step.result(10)) == len(members)
    for averager, weight in zip(averagers, weights, strict=True):
        assert not weight or (values_of(averager) - mean_of(weights)).abs().max() < 1e-5


@pytest.mark.parametrize(
    "members",
    [
        [("stock", 1e-7), ("stock", 1e12), ("apiary", 1e9), ("apiary", 1e9)],
        [("stock", 1e-7, "auxiliary"), ("apiary", 1e12), ("apiary", 1e9, "auxiliary")],
    ],
    ids=str,
)
def test_apiary_leaves_at_no_cost_to_stock_members_where_it_cannot_know_their_shares(make_averager, members):
    averagers, weights, steps = step_with_bandwidths(make_averager, members)
    stock_weights = [weight * (member[0] == "stock") for member, weight in zip(members, weights, strict=True)]
    for peer, step in enumerate(steps):
        if members[peer][0] == "stock":
            step.result(10)
            values = values_of(averagers[peer])
            assert (values - mean_of(stock_weights)).abs().max() < 1e-5 if weights[peer] else values.isfinite().all()
        else:
            with pytest.raises(apiary.AveragingError, match="solver"):
                step.result(10)
            assert torch.equal(values_of(averagers[peer]), mean_of([0] * peer + [1]))


@pytest.mark.parametrize(("donor", "downloader"), [("stock", "apiary"), ("apiary", "stock")])
def test_either_kind_downloads_the_others_state(make_averager, donor, downloader):
    make_averager(donor, 0)
    averager = make_averager(downloader, 1, allow_state_sharing=False)
    deadline = time.monotonic() + 30
    while not (state := averager.load_state_from_peers()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert all(torch.equal(got, expected) for got, expected in zip(state[1], tensors_of(0), strict=True))
