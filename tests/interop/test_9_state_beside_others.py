"""State downloads between Apiary's Python package and stock or released peers."""

import hivemind
import pytest
import torch
from hivemind.compression import base as stock_compression
from hivemind.optim.state_averager import TrainingStateAverager, dump_optimizer_state
from states import PREFIX, TIMEOUT_S, Giving, assert_same, averager_of, await_records, odd_tensors, step_together
from versions import RELEASE, needs_release


@pytest.fixture
def new_stock(swarm, new_dht):
    """Returns a function that starts a stock averager in the swarm of new_dht."""
    addresses, averagers = new_dht().get_visible_maddrs(), []

    def start(kind=hivemind.DecentralizedAverager, **options):
        averagers.append(kind(dht=swarm.stock(addresses), prefix=PREFIX, target_group_size=2, start=True, **options))
        return averagers[-1]

    yield start
    for averager in averagers:
        averager.shutdown()


def test_priorities_and_sharing_count_in_both_directions(new_dht, new_stock):
    stock = new_stock(averaged_tensors=[torch.full((3,), 1.0)])
    ours = averager_of([torch.full((3,), 2.0)], new_dht())
    joiner = averager_of([torch.zeros(3)], new_dht(), allow_state_sharing=False)
    stock_joiner = new_stock(averaged_tensors=[torch.zeros(3)], allow_state_sharing=False)

    def loaded(*records):
        for dht in joiner.dht, stock_joiner.dht:
            await_records(dht, *records)
        states = joiner.load_state_from_peers(), stock_joiner.load_state_from_peers(timeout=TIMEOUT_S)
        assert not states[1] or states[1][0]["group_key"] == ""
        return [state and state[1][0][0].item() for state in states]

    stock.state_sharing_priority, ours.state_sharing_priority = 5, 3
    assert loaded(5, 3) == [1, 1]
    ours.state_sharing_priority = 7
    assert loaded(5, 7) == [2, 2] and ours.state_sharing_priority == 7
    ours.allow_state_sharing = False
    assert loaded(5) == [1, 1]
    stock.allow_state_sharing = False
    assert loaded() == [None, None]
    ours.allow_state_sharing = True
    assert loaded(7) == [2, 2]


def test_subclasses_exchange_any_state(new_dht, new_stock):
    theirs, ours = ({"from": ("stock", 1)}, odd_tensors()), ({"from": ("apiary", 2)}, odd_tensors())

    class Custom(hivemind.DecentralizedAverager):
        def get_current_state(self):
            return *theirs, None

    assert stock_compression.USE_LEGACY_BFLOAT16  # which sends 4 bytes for each value
    stock = new_stock(Custom, averaged_tensors=[torch.zeros(2)])
    averager = averager_of([torch.zeros(2)], new_dht(), Giving, give=lambda _: ours, class_name="Custom")
    await_records(stock.dht, 0, 0)
    for joiner, expected in (stock, ours), (averager, theirs):
        metadata, tensors = joiner.load_state_from_peers(timeout=TIMEOUT_S)
        assert metadata == expected[0]
        assert_same(tensors, expected[1])
    assert averager.calls == 1


def trained_by_adam(steps):
    parameters = [torch.nn.Parameter(torch.randn(shape)) for shape in [(200, 100), (7,)]]
    optimizer = torch.optim.Adam(parameters, lr=0.01 * steps)
    for _ in range(steps):
        sum((parameter**2).sum() for parameter in parameters).backward()
        optimizer.step()
    return parameters, optimizer


def test_adams_state_goes_to_and_from_a_stock_training_state_averager(new_dht, new_stock):
    (_, their_optimizer), (parameters, optimizer) = trained_by_adam(2), trained_by_adam(3)
    their_extra = torch.randn(50).bfloat16()
    stock = new_stock(TrainingStateAverager, optimizer=their_optimizer, extra_tensors=[their_extra])
    stock.local_epoch = stock.state_sharing_priority = 2
    further = [torch.zeros(50, dtype=torch.bfloat16), *dump_optimizer_state(optimizer)[1]]
    averager = averager_of(parameters, new_dht(), class_name="TrainingStateAverager", further_state=(None, further))
    await_records(averager.dht, 0, 2)

    metadata, tensors = averager.load_state_from_peers()
    expected = stock.get_current_state()
    assert metadata == expected[0] and averager.revision == 2
    assert_same(tensors, expected[1])
    assert optimizer.state[parameters[0]]["step"] == 2 and further[0].equal(their_extra)

    with averager.get_tensors():
        optimizer.step()
        further[0] += 1
        averager.set_state(metadata | {"epoch": 3, "optimizer_metadata": dump_optimizer_state(optimizer)[0]}, further)
    stock.load_state_from_peers(timeout=TIMEOUT_S)
    assert stock.local_epoch == 3 and their_optimizer.param_groups[0]["lr"] == 0.03
    assert_same(stock.get_current_state()[1], parameters + further)


@needs_release
def test_more_joiners_than_a_released_donor_serves_at_once_wait_their_turn(new_dht):
    kind = RELEASE.package.DecentralizedAverager
    values = [torch.randn(1 << 20) for _ in range(2)]
    donor = averager_of(values[:1], new_dht(RELEASE.package), kind)
    step_together(donor, averager_of(values[1:], new_dht(), allow_state_sharing=False))
    joiners = [averager_of([torch.zeros(1 << 20)], new_dht(), allow_state_sharing=False) for _ in range(7)]
    with donor.get_tensors():  # so that the first four are still there when the others come
        downloads = [joiner.load_state_from_peers(wait=False) for joiner in joiners]
        with pytest.raises(TimeoutError):
            downloads[-1].result(0.5)
        assert not any(download.done() for download in downloads)
    for download in downloads:
        state = download.result(TIMEOUT_S)
        assert state[0] == {"round": 1} and state[1][0].equal(values[0])


@needs_release
def test_a_released_joiner_takes_the_newest_state_and_its_round(new_dht):
    pair = [averager_of([trained := torch.randn(1000)], new_dht()) for _ in range(2)]
    step_together(*pair)
    untrained = averager_of([torch.zeros(1000)], new_dht())
    dht = new_dht(RELEASE.package)
    joiner = averager_of([torch.zeros(1000)], dht, RELEASE.package.DecentralizedAverager, allow_state_sharing=False)
    await_records(dht, 1, 1, untrained.revision)
    metadata, (tensor,) = joiner.load_state_from_peers()
    assert metadata == {"round": 1} and tensor.equal(trained)
