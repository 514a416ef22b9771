"""Compares the simulator with real runs on this machine."""

import json
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from validate.cases import LOCAL, SHAPED, WINDOW_BOUND, WINDOW_BOUND_BUFFER_BYTES, Case
from validate.network import Network, output_of
from validate.programs import Metrics, Runner, calibrate
from validate.section import ERROR_MAX, Point, Section, seconds

BYTES_ERROR_MAX = 0.02

Pair = tuple[Metrics, Metrics]  # real, sim


def run_pair(runner: Runner, case: Case, profile: str, seed: int) -> Pair:
    flags = ["--seed", str(seed), "--label", case.title]
    model = ["--profile", profile, "--set", "payload=shadow", *flags]
    if not case.hosts:
        return runner.real(case.scenario(), *flags), runner.sim(case.scenario(), "--colocated", *model)
    with case.network() as network:
        real = runner.real(case.scenario(), *flags, network=network)
    return real, runner.sim(case.modelled(), *model)


def point_of(case: Case, pairs: Sequence[Pair]) -> Point:
    return Point(*(statistics.median(map(case.time_s, world)) for world in zip(*pairs, strict=True)))


def time_cells(case: Case, pairs: Sequence[Pair]) -> list[str]:
    point, times_s = point_of(case, pairs), [case.time_s(real) for real, _ in pairs]
    spread = f"{min(times_s) / point.measured_s - 1:+.0%} to {max(times_s) / point.measured_s - 1:+.0%}"
    error = f"{point.error:+.1%}"
    return [
        seconds(point.measured_s),
        spread,
        seconds(point.predicted_s),
        f"**{error}**" if abs(point.error) > ERROR_MAX else error,
    ]


def compare(
    runner: Runner,
    cases: Sequence[Case],
    name: str,
    folder: Path,
    rounds: int,
) -> Section:
    """Runs the cases in both worlds. Each round calibrates again, since a machine's speed drifts."""
    pairs: list[list[Pair]] = [[] for _ in cases]
    for seed in range(1, rounds + 1):
        profile = calibrate(folder / "host.toml")
        for case, case_pairs in zip(cases, pairs, strict=True):
            print(f"round {seed} of {rounds}: {case.workload}, {case.title}", file=sys.stderr)
            case_pairs.append(run_pair(runner, case, profile, seed))
    section = Section(["workload", "case", "real", "its spread", "sim", "error", "error of bytes sent"])
    points, bytes_errors = section.points.setdefault(name, []), []
    for case, case_pairs in zip(cases, pairs, strict=True):
        points.append(point_of(case, case_pairs))
        bytes_error = (
            sum(sim["bytes_sent"] for _, sim in case_pairs) / sum(real["bytes_sent"] for real, _ in case_pairs) - 1
        )
        # What is under way at a fault is sent in vain, and depends on the moment.
        bytes_errors += [abs(bytes_error)] * (case.workload != "dht" and not case.faults)
        section.rows.append([case.workload, case.title, *time_cells(case, case_pairs), f"{bytes_error:+.2%}"])
    section.check_target("Largest error of bytes sent, with tensors and no fault", max(bytes_errors), BYTES_ERROR_MAX)
    return section


def compare_local(runner: Runner, folder: Path, rounds: int) -> Section:
    return compare(runner, LOCAL, "on loopback", folder, rounds)


def compare_shaped(runner: Runner, folder: Path, rounds: int) -> Section:
    return compare(runner, SHAPED, "on shaped links", folder, rounds)


def measure_window_bytes(network: Network) -> float:
    """Returns the bytes that one iperf3 stream carries in a round trip, once slow start is over."""
    server = [*network.command_prefix(0), "iperf3", "--server", "--one-off", "--forceflush"]
    client = [*network.command_prefix(1), *f"iperf3 --client {network.address(0)} --time 2 --omit 2 --json".split()]
    with subprocess.Popen(server, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout and process.stdout.readline()  # it prints once it listens
            bits_per_s = float(json.loads(output_of(client))["end"]["sum_received"]["bits_per_second"])
        finally:
            process.kill()
    return bits_per_s / 8 * (network.hosts[0].delay_s + network.hosts[1].delay_s)


def compare_connections(runner: Runner, folder: Path, rounds: int) -> Section:
    section = Section(["connections_per_peer", "used", "real", "its spread", "sim", "error"])
    points = section.points.setdefault("bound by TCP's window", [])
    profile = calibrate(folder / "host.toml")
    with Network(WINDOW_BOUND.hosts, WINDOW_BOUND_BUFFER_BYTES) as network:
        window_bytes = measure_window_bytes(network)
        for connections in ("1", "auto"):
            case = replace(WINDOW_BOUND, params=WINDOW_BOUND.params | {"connections_per_peer": connections})
            sim = runner.sim(case.modelled() | {"network": {"tcp_window": round(window_bytes)}}, "--profile", profile)
            pairs = [(runner.real(case.scenario(), network=network), sim) for _ in range(rounds)]
            points.append(point_of(case, pairs))
            section.rows.append([connections, f"{pairs[0][0]['most_connections']:.0f}", *time_cells(case, pairs)])
    section.verdicts.append(
        f"iperf3 found a window of {window_bytes / 1e3:.0f} kB. Several connections were "
        f"{points[0].measured_s / points[1].measured_s:.2f} times as fast; predicted: "
        f"{points[0].predicted_s / points[1].predicted_s:.2f}."
    )
    return section
