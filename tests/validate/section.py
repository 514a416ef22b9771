"""The result of one comparison: a table, points for the plot, and verdicts on its targets."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

# Over all cases that run on this machine.
MEDIAN_ERROR_MAX = 0.06
ERROR_MAX = 0.2


@dataclass
class Point:
    """A measured time, and the simulator's prediction of it."""

    measured_s: float
    predicted_s: float

    @property
    def error(self) -> float:
        return self.predicted_s / self.measured_s - 1


@dataclass
class Section:
    columns: list[str]
    rows: list[list[str]] = field(default_factory=list)
    points: dict[str, list[Point]] = field(default_factory=dict)  # by their name in the plot
    verdicts: list[str] = field(default_factory=list)
    missed: bool = False

    def check_target(self, what: str, value: float, limit: float) -> None:
        self.missed |= value > limit
        self.verdicts.append(f"{what}: {value:.1%} (at most {limit:.0%}: {'**missed**' if value > limit else 'met'}).")

    def markdown(self) -> str:
        lines = [f"| {' | '.join(cells)} |" for cells in (self.columns, ["---"] * len(self.columns), *self.rows)]
        return "\n".join(lines + [""] * bool(self.verdicts) + self.verdicts)


def median_error(points: Sequence[Point]) -> float:
    return statistics.median(abs(point.error) for point in points)


def seconds(time_s: float) -> str:
    return f"{time_s:.3g} s" if time_s >= 1 else f"{time_s * 1e3:.3g} ms"
