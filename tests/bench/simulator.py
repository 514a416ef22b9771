"""The speed of the simulator itself: against the release, against its own runs part by part, and against SimGrid."""

import statistics
from collections.abc import Callable

from bench.cases import GIB
from bench.processes import RunError
from bench.runner import Metrics, PairedMetrics, Runner
from bench.table import SKIPPED, Baseline, Figure, Row, memory_row

AVERAGING_GAIN = 5
DHT_GAIN = 1.5
SIMGRID_GAIN = 10
DIFFERENCE_MAX_PERCENT = 2
COMPARED_TIMES = ("total_time_s", "mean_step_time_s", "mean_allreduce_time_s")


def bundled_rows(run: Runner, what: str, command: str) -> tuple[PairedMetrics, list[Row]]:
    """Runs an averaging scenario on both builds, and on ours once more part by part."""
    plain = run.run_once(run.ours, f"{command} --set part_by_part=true")
    bundled = run.apiary(command)
    against = [Baseline("part by part", plain["wall_time_s"], None)]
    rows = [Row(what, "s of wall time", bundled["wall_time_s"], against, True, AVERAGING_GAIN)]
    for name in COMPARED_TIMES:
        # A difference of 0 would leave the advantage undefined.
        percent = max(100 * abs(bundled.ours[name] / plain[name] - 1), 0.01)
        limit = Baseline("limit", DIFFERENCE_MAX_PERCENT, 1)
        rows.append(Row(f"its `{name}`", "% from part by part", Figure(percent, SKIPPED), [limit], True))
    return bundled, rows


def sim_planning(run: Runner) -> list[Row]:
    return bundled_rows(run, "sim `example_planning`", "sim --preset example_planning")[1]


def sim_1024peers(run: Runner) -> list[Row]:
    what = "sim, 1,024 peers x 100 million values"
    metrics, rows = bundled_rows(run, what, "sim --preset averaging_1024peers --num_parameters 1e8")
    return [*rows, memory_row(what, "GiB", metrics["peak_rss_bytes"] * (1 / GIB), 2)]


def messages_per_s(metrics: Metrics) -> float:
    return metrics["messages"] / metrics["wall_time_s"]


def simgrid_messages_per_s(run: Runner) -> float:
    """Runs simgrid.cpp with the sizes of our latest run."""
    sizes = (str(run.latest["params"][key]) for key in ("num_peers", "join_concurrency", "num_experts"))
    metrics = run.other("simgrid", run.ours.program("bench_simgrid", *sizes))
    if metrics["get_success_rate"] < 0.99:
        raise RunError(f"SimGrid's swarm lost records, so its times do not compare: {metrics}")
    return metrics["messages_per_s"]


def sim(run: Runner) -> list[Row]:
    def small_rates(count: int) -> list[float]:
        command = "sim --preset dht_100k --num_peers 1000 --join_concurrency 10"
        return [messages_per_s(run.run_once(run.ours, command)) for _ in range(count)]

    before = small_rates(3)
    large = run.apiary("sim --preset dht_100k")
    small = statistics.median(before + small_rates(2))
    simgrid = statistics.median(simgrid_messages_per_s(run) for _ in range(3))
    against = [Baseline("SimGrid, 1,000 peers", simgrid, SIMGRID_GAIN), Baseline("1,000 peers", small, 0.5)]
    return [
        Row("sim `dht_100k`", "s of wall time", large["wall_time_s"], lower_is_better=True, release_target=DHT_GAIN),
        Row("sim `dht_100k`", "messages/s", large.derive(messages_per_s), against, release_target=None),
        memory_row("sim `dht_100k`", "GiB", large["peak_rss_bytes"] * (1 / GIB), 2),
        Row(
            "sim `dht_100k` with 1,000 peers",
            "messages/s",
            Figure(small, SKIPPED),
            [Baseline("SimGrid", simgrid, None)],
        ),
    ]


CASES: dict[str, Callable[[Runner], list[Row]]] = {case.__name__: case for case in (sim, sim_planning, sim_1024peers)}
