"""What the tests of state downloads share."""

import time

import apiary
import torch

PREFIX = "state"
TIMEOUT_S = 20


def averager_of(tensors, dht, kind=apiary.DecentralizedAverager, **options):
    return kind(tensors, dht, **{"prefix": PREFIX, "target_group_size": 2} | options)


class Giving(apiary.DecentralizedAverager):
    """Gives what `give` returns for the averager."""

    def __init__(self, *arguments, give=None, **options):
        self.give, self.calls = give, 0
        super().__init__(*arguments, **options)

    def get_current_state(self):
        self.calls += 1
        return self.give(self)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def await_records(dht, *values):
    """Waits until the donors' records in the DHT have these values."""

    def published():
        found = dht.get(f"{PREFIX}.all_averagers", latest=True)
        return sorted(entry.value for entry in found.value.values() if entry.value is not None) if found else []

    wait_until(lambda: published() == sorted(values))


def step_together(*averagers):
    for step in [averager.step(timeout=TIMEOUT_S, wait=False) for averager in averagers]:
        assert step.result(TIMEOUT_S).status == "full"


def odd_tensors():
    """Types and shapes that stock hivemind can send too."""
    return [
        torch.randn(40_000).bfloat16(),
        torch.tensor(7),
        torch.empty(0, 3),
        torch.randn(3, 4, dtype=torch.float64).T,
        torch.tensor([True, False]),
        torch.randn(5).half(),
        torch.arange(10, dtype=torch.int16)[::3],
        torch.randn(2, dtype=torch.complex64),
        torch.tensor([float("inf"), float("nan")]),
    ]


def assert_same(actual, expected):
    torch.testing.assert_close(list(actual), list(expected), rtol=0, atol=0, equal_nan=True)
