"""The simulator against the runs of stock hivemind that Erben, Mayer and Jacobsen published (arXiv:2306.03163)."""

import functools
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scipy.optimize import least_squares

from validate.programs import Runner, Scenario
from validate.section import Point, Section, median_error, seconds
from validate.tables import Row, TableError, number, read_table

REGIONS = ("us", "eu", "asia", "aus")
MEDIAN_ERROR_MAX = 0.15
# The rate that the study measured for a single stream within a zone.
HOST_BITS_PER_S = 6.9e9
# The constants of hivemind-t4 that are fitted: a first guess, and the unit.
FITTED = {
    "io_rate": (1000.0, "MB/s"),
    "staging_rate": (500.0, "MB/s"),
    "staging_time": (1000.0, "ms"),
    "stream_time": (200.0, "ms"),
}
GIVEN = {"cores": 8, "io_threads": 1, "devices": 1, "device_speed": "8.1 TFLOP/s", "device_memory_rate": "300 GB/s"}


def read_runs(data: Path) -> list[Row]:
    columns = ["experiment", "params_million", "sent_mb_per_peer", *(f"peers_{region}" for region in REGIONS)]
    times = (f"sync_step_{which}_s" for which in ("median", "min", "max"))
    return read_table(data / "hivemind_averaging_rounds.csv", *columns, *times)


def peers_by_region(row: Row) -> dict[str, int]:
    return {region: count for region in REGIONS if (count := int(number(row, f"peers_{region}")))}


def is_in_one_zone(row: Row) -> bool:
    return len(peers_by_region(row)) == 1


def scenario_of(row: Row, data: Path, profile: object) -> Scenario:
    regions = peers_by_region(row)
    peers = sum(regions.values())
    hosts = [{"count": count, "region": region} for region, count in regions.items()]
    return {
        "workload": "averaging",
        "profile": profile,
        "params": {
            "num_peers": peers,
            "target_group_size": peers,
            "num_parameters": round(number(row, "params_million") * 1e6),
            "num_rounds": 2,
            "spawn_dtime": 0,
            "compression": "float16",
            "connections_per_peer": 1,
            "atomic": False,  # as stock peers average
        },
        "network": {
            "tcp_window": "2.7 MB",
            "uplink": HOST_BITS_PER_S,
            "downlink": HOST_BITS_PER_S,
            "rtt_matrix": str((data / "gcp_single_stream.csv").resolve()),
        },
        "hosts": [*hosts, hosts[0] | {"count": 1}],  # the last host is the DHT's root peer
    }


def compare_published(runner: Runner, data: Path) -> Section:
    section = Section(["run", "million parameters", "published", "its spread", "sim", "error", "error of bytes sent"])
    fitted = section.points.setdefault("hivemind, one zone (fitted)", [])
    predicted = section.points.setdefault("hivemind, between continents", [])
    for row in read_runs(data):
        metrics = runner.sim(scenario_of(row, data, "hivemind-t4"), "--label", row["experiment"])
        point = Point(number(row, "sync_step_median_s"), metrics["mean_step_time_s"])
        (fitted if is_in_one_zone(row) else predicted).append(point)
        least, most = (number(row, f"sync_step_{which}_s") / point.measured_s - 1 for which in ("min", "max"))
        bytes_error = metrics["bytes_per_peer_per_step"] / 1e6 / number(row, "sent_mb_per_peer") - 1
        section.rows.append(
            [
                row["experiment"] + " (fitted)" * is_in_one_zone(row),
                row["params_million"],
                seconds(point.measured_s),
                f"{least:+.0%} to {most:+.0%}",
                seconds(point.predicted_s),
                f"{point.error:+.1%}",
                f"{bytes_error:+.1%}",
            ]
        )
    if not predicted:
        raise TableError(f"{data} has no run between continents")
    section.check_target("Median error between continents", median_error(predicted), MEDIAN_ERROR_MAX)
    return section


def fit_profile(runner: Runner, data: Path) -> str:
    """Fits FITTED by least squares on the logarithms of the step times, using only the runs within one zone."""
    rows = list(filter(is_in_one_zone, read_runs(data)))

    def constants(logarithms: Sequence[float], digits: int) -> dict[str, str]:
        return {
            name: f"{float(f'{guess * math.exp(logarithm):.{digits}g}'):g} {unit}"
            for (name, (guess, unit)), logarithm in zip(FITTED.items(), logarithms, strict=True)
        }

    @functools.cache
    def errors(*logarithms: float) -> list[float]:
        scenarios = (scenario_of(row, data, GIVEN | constants(logarithms, 6)) for row in rows)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            times_s = list(pool.map(lambda each: runner.sim(each, "--label", "fit")["mean_step_time_s"], scenarios))
        return [math.log(time_s / number(row, "sync_step_median_s")) for time_s, row in zip(times_s, rows, strict=True)]

    # The finite differences use wide steps, since a run's time is not smooth in small changes of the constants.
    def slopes(logarithms: Sequence[float], step: float = 0.1) -> list[list[float]]:
        here = errors(*logarithms)
        moved = [errors(*[x + step * (i == j) for j, x in enumerate(logarithms)]) for i in range(len(logarithms))]
        return [[(there[row] - here[row]) / step for there in moved] for row in range(len(rows))]

    best = least_squares(lambda logarithms: errors(*logarithms), [0.0] * len(FITTED), slopes, ftol=1e-2, max_nfev=4).x
    return "\n".join(f'{name} = "{value}"' for name, value in constants(best, 3).items())
