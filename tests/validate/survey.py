"""Surveys shaped namespaces, and compares the simulator on the scenario that results with real averaging there."""

import json
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from validate import two_sites
from validate.cases import MBIT, link
from validate.network import Host, Network, output_of
from validate.programs import LIMIT_S, Runner, program
from validate.section import Point, Section, seconds

TIME_ERROR_MAX = 0.15
STEP_COUNT = 4
SURVEY_LIMIT_S = 300


@dataclass(frozen=True)
class Case:
    title: str
    network: Callable[[], Network]
    runs: tuple[dict[str, object], ...]  # the parameters of each run that is predicted


UNEQUAL = [Host(100 * MBIT, 100 * MBIT, 0.005), Host(20 * MBIT, 100 * MBIT, 0.02), Host(50 * MBIT, 30 * MBIT, 0.01)]
CASES = [
    Case("100/100, 20/100 and 50/30 Mbit/s up/down; 15 to 30 ms", lambda: Network(UNEQUAL), ({"num_parameters": 3e6},)),
    Case(
        "2 at 150 Mbit/s; 100 ms, buffers of 512 KiB",
        lambda: Network([link(150, 100)] * 2, tcp_buffer_bytes=512 * 1024),
        ({"num_parameters": 6e6, "connections_per_peer": 1}, {"num_parameters": 16e6}),
    ),
    Case(
        "two sites of 3, which share 50 Mbit/s; 40 ms",
        lambda: two_sites.TwoSites(two_sites.Case(50 * MBIT, 0.04, 0)),
        ({"num_parameters": 6e6},),
    ),
]


def step_time_s(output: str) -> float:
    return float(json.loads(output)["metrics"]["mean_step_time_s"])


def compare_survey(runner: Runner, folder: Path, rounds: int) -> Section:
    """Both programs get the survey's file as it is, and the same flags."""
    section = Section(["network", "averaging", "real", "its spread", "sim", "error"])
    errors = []
    for number, case in enumerate(CASES):
        print(f"surveying {case.title}", file=sys.stderr)
        path = str(folder / f"survey_{number}.toml")
        with case.network() as network:
            network.launch([program("real"), "survey", "--device", "cpu", "--output", path], SURVEY_LIMIT_S)
            for params in case.runs:
                flags = ["--scenario", path, "--json", "--db", str(runner.database), "--spawn_dtime", "0"]
                flags += [f"--{key}={value}" for key, value in (params | {"num_rounds": STEP_COUNT}).items()]
                times_s = [step_time_s(network.launch([program("real"), *flags])) for _ in range(rounds)]
                point = Point(statistics.median(times_s), step_time_s(output_of([program("sim"), *flags], LIMIT_S)))
                errors.append(abs(point.error))
                section.rows.append(row_of(case, params, times_s, point))
    section.check_target("Largest error", max(errors), TIME_ERROR_MAX)
    return section


def row_of(case: Case, params: dict[str, object], times_s: list[float], point: Point) -> list[str]:
    run = f"{params['num_parameters']:,.0f} values" + ", one connection" * ("connections_per_peer" in params)
    spread = " to ".join(f"{time_s / point.measured_s - 1:+.0%}" for time_s in (min(times_s), max(times_s)))
    return [case.title, run, seconds(point.measured_s), spread, seconds(point.predicted_s), f"{point.error:+.1%}"]
