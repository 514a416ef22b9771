"""Compares the simulator with real runs where TCP is under stress. The rates are low, so that only the links count."""

import statistics
from dataclasses import replace
from pathlib import Path

from validate.cases import MBIT, Case, averaging, link, throughput, transfer
from validate.machine import compare, simulate
from validate.network import Host, Network
from validate.programs import Runner, Scenario
from validate.section import Point, Section, median_error
from validate.two_sites import PEER_COUNT, SiteLink, TwoSites

MEDIAN_ERROR_MAX = 0.1
SHARED_LINK = SiteLink(20 * MBIT, 0.04)


class BetweenSites(Case):
    """All traffic between two sites shares one link."""

    def network(self) -> Network:
        return TwoSites(SHARED_LINK)

    def modelled(self) -> Scenario:
        sites = SHARED_LINK.modelled()
        return self.scenario() | sites | {"network": sites["network"] | {"congestion": self.congestion}}


def group(title: str, *hosts: Host, values: float, rounds: int = 3, **params: object) -> Case:
    """All hosts average in one group, without a codec and without a survey."""
    sizes = {"num_peers": len(hosts), "target_group_size": len(hosts), "num_parameters": values, "num_rounds": rounds}
    return averaging(title, *hosts, **sizes, compression="none", plan="flat", **params)


def lossy(mbit_per_s: float, rtt_ms: float, loss: float) -> Host:
    return replace(link(mbit_per_s, rtt_ms), loss=loss)


CASES = [
    BetweenSites(
        **vars(group("a shared bottleneck: 3 and 3 peers; 20 Mbit/s, 40 ms", *[Host()] * PEER_COUNT, values=786432))
    ),
    group("queues of 2 s: 4 peers; 10 Mbit/s, 40 ms", *[replace(link(10, 40), queue_s=2)] * 4, values=524288),
    group(
        "unequal round trips: 4 peers; 20 Mbit/s, 15 to 200 ms",
        *(link(20, rtt_ms) for rtt_ms in (10, 20, 100, 300)),
        values=1048576,
    ),
    throughput(
        "unequal round trips: nop, 3 clients at 10 to 160 ms share a server's 20 Mbit/s",
        3,
        8,
        *(link(100, rtt_ms) for rtt_ms in (10, 70, 310)),
        link(20, 10),
        expert_cls="nop",
        batch_size=128,
    ),
    transfer(
        "1% loss: 2 MiB, 4 at once; 20 Mbit/s, 20 ms",
        "2MiB",
        "throughput_same_send_per_recv",
        4,
        *[lossy(20, 20, 0.01)] * 2,
    ),
    group("0.5% loss: 4 peers; 20 Mbit/s, 60 ms", *[lossy(20, 60, 0.005)] * 4, values=1048576, connections_per_peer=1),
    replace(
        group("a kill in mid-step: 4 peers; 20 Mbit/s, 40 ms", *[link(20, 40)] * 4, values=1572864, rounds=1),
        faults=({"kind": "crash", "at": 2, "peers": "2"},),
    ),
    replace(
        group(
            "a download of 6 MB: 3 donors at 10 Mbit/s, a joiner at 20; 40 ms",
            *[replace(link(10, 40), downlink_bits_per_s=20 * MBIT)] * 4,
            values=1572864,
            rounds=2,
            compute_time=8,
        ),
        times=("state_download_s",),
        faults=({"kind": "restart", "at": 19, "peers": "2"},),
    ),
    # These two played no part in choosing what the model has.
    group(
        "narrow downlinks: 4 peers; 100 Mbit/s up, 15 down; 25 to 120 ms",
        *(replace(link(100, rtt_ms), downlink_bits_per_s=15 * MBIT) for rtt_ms in (20, 30, 80, 160)),
        values=1048576,
        connections_per_peer=1,
    ),
    throughput(
        "nop, 4 clients at 20 to 80 ms share a server's 40 Mbit/s",
        4,
        8,
        *(link(100, rtt_ms) for rtt_ms in (20, 50, 90, 140)),
        link(40, 20),
        expert_cls="nop",
        batch_size=192,
    ),
]


def compare_congested(runner: Runner, folder: Path, rounds: int) -> Section:
    """The hosts have CUBIC, and the scenarios say so. A last column has the error of the default model."""
    section = compare(runner, [replace(case, congestion="cubic") for case in CASES], "congested", folder, rounds)
    section.columns.append("error with `ideal`")
    ideal_points = []
    for case, point, row in zip(CASES, section.points["congested"], section.rows, strict=True):
        runs = [simulate(runner, case, str(folder / "host.toml"), seed + 1) for seed in range(rounds)]
        ideal_points.append(Point(point.measured_s, statistics.median(map(case.time_s, runs))))
        row.append(f"{ideal_points[-1].error:+.1%}")
    section.check_target("Median error", median_error(section.points["congested"]), MEDIAN_ERROR_MAX)
    section.verdicts.append(f"With `ideal`: {median_error(ideal_points):.1%}.")
    return section
