"""The result rows of a round, and the Markdown table that checks their medians against the targets."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

# The value for an implementation that was not run. NaN stays NaN through any arithmetic.
SKIPPED = math.nan
# Medians of the same code differ by this much on a shared machine, so a smaller difference counts as none.
NOISE_ALLOWANCE = 0.1
NOT_SLOWER, FASTER = 1 - NOISE_ALLOWANCE, 1 + NOISE_ALLOWANCE
HEADER = "| case | Apiary | release | over the release | against | advantage | target |\n" + "| --- " * 7 + "|"


@dataclass(frozen=True)
class Figure:
    ours: float
    release: float

    def __mul__(self, factor: float) -> "Figure":
        return Figure(self.ours * factor, self.release * factor)


@dataclass(frozen=True)
class Baseline:
    name: str
    value: float
    target: float | None  # the least advantage over this baseline that counts as met


@dataclass(frozen=True)
class Row:
    what: str
    unit: str
    figure: Figure
    against: Sequence[Baseline] = ()
    lower_is_better: bool = False
    release_target: float | None = NOT_SLOWER

    def advantage_over(self, theirs: float) -> float:
        return theirs / self.figure.ours if self.lower_is_better else self.figure.ours / theirs


def memory_row(what: str, unit: str, figure: Figure, limit: float, name: str = "limit") -> Row:
    """Makes a row for memory use, which must meet its limit but has no target against the release."""
    return Row(what, unit, figure, [Baseline(name, limit, 1)], lower_is_better=True, release_target=None)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def with_range(values: list[float]) -> str:
    spread = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
    return number(statistics.median(values)) + spread


class Table:
    def __init__(self) -> None:
        self.missed = 0

    def verdict(self, advantages: list[float], target: float | None) -> str:
        if target is None:
            return "no target"
        met = statistics.median(advantages) >= target
        self.missed += not met
        return f"{target:g}, {'met' if met else '**missed**'}"

    def release_cells(self, rounds: Sequence[Row]) -> list[str]:
        first = rounds[0]
        if math.isnan(first.figure.release):
            return ["skipped", ""]
        advantages = [row.advantage_over(row.figure.release) for row in rounds]
        verdict = f"; {self.verdict(advantages, first.release_target)}" if first.release_target else ""
        return [number(statistics.median(row.figure.release for row in rounds)), with_range(advantages) + verdict]

    def against_cells(self, rounds: Sequence[Row], index: int) -> list[str]:
        first, values = rounds[0].against[index], [row.against[index].value for row in rounds]
        if math.isnan(first.value):
            return [f"{first.name}: skipped", "", ""]
        advantages = [row.advantage_over(value) for row, value in zip(rounds, values, strict=True)]
        theirs = f"{first.name}: {number(statistics.median(values))}"
        return [theirs, with_range(advantages), self.verdict(advantages, first.target)]

    def lines(self, rounds: Sequence[Row]) -> list[str]:
        """Returns a line for each baseline of one row. Only the first line shows the case and the release."""
        first = rounds[0]
        ours = f"{number(statistics.median(row.figure.ours for row in rounds))} {first.unit}"
        opening = [first.what, ours, *self.release_cells(rounds)]
        endings = [self.against_cells(rounds, index) for index in range(len(first.against))] or [[""] * 3]
        return [f"| {' | '.join(([''] * 4 if i else opening) + ending)} |" for i, ending in enumerate(endings)]
