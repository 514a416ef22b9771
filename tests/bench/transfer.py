"""The benchmark cases for tensor transfer, and their targets. Each case runs one round."""

import json
import sys
from collections.abc import Callable

from bench import limits
from bench.cases import GIB
from bench.processes import output_of
from bench.runner import VERY_SHORT_REPEATS, Metrics, PairedMetrics, Runner
from bench.table import SKIPPED, Baseline, Figure, Row, memory_row

# The workload's tensor size in bytes and number of transfers, by label.
SIZES = {"4B": (4, 50), "150KB": (150 * 2**10, 50), "1MB": (2**20, 50), "100MB": (100 * 2**20, 50), "1GB": (GIB, 10)}
# With the counts above, Ray would take many minutes and hold all pending tensors at once. Both sides use these counts
# instead.
FEWER_TRANSFERS = {"100MB": 8, "1GB": 2}
SAME = "throughput_same_send_per_recv"
TESTS = {"throughput_new_send_per_recv": "new tensors", SAME: "same tensor", "latency_test": "latency"}


def ours(run: Runner, flags: str, sizes: dict[str, tuple[int, int]]) -> dict[str, PairedMetrics]:
    """Runs Apiary's transfer workload at each size, and returns the metrics by size label."""
    return {
        label: run.apiary(
            f"real --preset transfer --device cpu {flags} --sizes {label} --num_transfers {transfers}",
            repeats=VERY_SHORT_REPEATS if size <= 2**20 else 1,
        )
        for label, (size, transfers) in sizes.items()
    }


def theirs(run: Runner, implementation: str, sizes: dict[str, tuple[int, int]]) -> Metrics:
    return run.other(implementation, [sys.executable, "-m", "bench.transfer_peers", implementation, json.dumps(sizes)])


def transfer_wire(run: Runner) -> list[Row]:
    large = {label: SIZES[label] for label in ("1MB", "100MB", "1GB")}
    latency_s = ours(run, "--transports tcp --security none", {"4B": SIZES["4B"]})["4B"]["tcp-4B-latency_test"]
    trip = Baseline("bare round trip", limits.round_trip_s(run) * 1e6, 0.5)
    times_s = ours(run, f"--transports tcp --security none --tests {SAME}", large)
    gloo_times_s = theirs(run, "gloo", large)
    stream = Baseline("one iperf3 stream", limits.iperf(run)["bytes_per_s"] / 1e9, 0.9)
    rows = [Row("`tcp` 4B, latency, unencrypted", "µs", latency_s * 1e6, [trip], lower_is_better=True)]
    for label, (size, transfers) in large.items():
        name, moved_gb = f"tcp-{label}-{SAME}", size * transfers / 1e9
        time_s = times_s[label][name]
        rate = Figure(moved_gb / time_s.ours, moved_gb / time_s.release)
        gloo = Baseline("Gloo, reused buffers", moved_gb / gloo_times_s[name], 0.9)
        rows.append(Row(f"`tcp` {label}, same tensor, unencrypted", "GB/s", rate, [stream, gloo]))
    return rows


def against_ray(run: Runner, implementation: str, against: str, variants: list[tuple[str, str, float]]) -> list[Row]:
    """Compares with Ray. Each variant is a transport, a security setting and a target."""
    sizes = {label: (size, FEWER_TRANSFERS.get(label, transfers)) for label, (size, transfers) in SIZES.items()}
    times_s = [
        ours(run, f"--transports {transport} --security {security}", sizes) for transport, security, _ in variants
    ]
    ray_times_s = theirs(run, implementation, sizes)
    rows = []
    for (transport, security, target), our_times_s in zip(variants, times_s, strict=True):
        for label, (_, transfers) in sizes.items():
            for test, words in TESTS.items():
                name, to_ms = f"{transport}-{label}-{test}", 1e3 / (1 if test == "latency_test" else transfers)
                what = f"`{transport}` {label}, {words}{', unencrypted' if security == 'none' else ''}"
                ray = Baseline(against, ray_times_s[name] * to_ms, target)
                rows.append(Row(what, "ms each", our_times_s[label][name] * to_ms, [ray], lower_is_better=True))
    return rows


def transfer_ray(run: Runner) -> list[Row]:
    return against_ray(run, "ray-gloo", "Ray over Gloo", [("tcp", "none", 3), ("tcp", "noise", 1)])


def transfer_store(run: Runner) -> list[Row]:
    return against_ray(run, "ray-store", "Ray's object store", [("shm", "noise", 10)])


def transfer_python(run: Runner) -> list[Row]:
    """A transfer is what the workload's latency test times: offer, fetch and answer. Ray's is timed likewise."""
    size = {"100MB": (SIZES["100MB"][0], FEWER_TRANSFERS["100MB"])}
    rows, ray_s = [], None
    for transport, security, how in ("shm", "noise", "auto"), ("tcp", "none", "tcp"), ("tcp", "none", "borrowed"):
        flags, name = (
            f"--transports {transport} --security {security} --tests latency_test",
            f"{transport}-100MB-latency_test",
        )
        workload_s = run.run_once(run.ours, f"real --preset transfer --device cpu {flags} --sizes 100MB")[name]
        command = [sys.executable, "-m", "bench.transfer_python", how, security, name]
        time_s = run.record("apiary-python", json.loads(output_of(command, "", run.ours.environment)))[name]
        ray_s = ray_s or theirs(run, "ray-gloo", size)["tcp-100MB-latency_test"]
        against = [Baseline("the workload", workload_s * 1e3, 1 / 1.1), Baseline("Ray over Gloo", ray_s * 1e3, 5)]
        what = f"from Python with `out=`, 100MB, `{transport}`{', unencrypted' * (security == 'none')}"
        what += ", `copy=False`" * (how == "borrowed")
        rows.append(Row(what, "ms", Figure(time_s * 1e3, SKIPPED), against, lower_is_better=True))
    return rows


def transfer_10gb(run: Runner) -> list[Row]:
    """Needs 20 GiB of free memory. A run that ends well has checked every byte."""
    rows = []
    for transport in ("tcp", "shm"):
        metrics = run.apiary(
            f"real --preset transfer --device cpu --security none --transports {transport} --sizes 10GB --tests {SAME}"
        )
        what, checked_gib = f"`{transport}` 10GB", metrics["verified_bytes"] * (1 / GIB)
        rows.append(Row(what, "GiB checked", checked_gib, [Baseline("all", 10, 1)], release_target=None))
        rows.append(memory_row(what, "GiB", metrics["peak_rss_bytes"] * (1 / GIB), 22, "two copies and 10%"))
    return rows


CASES: dict[str, Callable[[Runner], list[Row]]] = {
    case.__name__: case for case in (transfer_wire, transfer_ray, transfer_store, transfer_python, transfer_10gb)
}
# These run only when named, since many machines have too little memory for them.
BY_NAME_ONLY = {"transfer_10gb"}
