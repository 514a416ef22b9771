"""Compares the simulator with real runs where TCP is under stress. The rates are low, so that only the links count."""

from dataclasses import replace
from pathlib import Path

from validate.cases import MBIT, Case, averaging, link, throughput, transfer
from validate.machine import compare
from validate.network import Host, Network
from validate.programs import Runner, Scenario
from validate.section import Section, median_error
from validate.two_sites import PEER_COUNT, SiteLink, TwoSites

MEDIAN_ERROR_MAX = 0.1
SHARED_LINK = SiteLink(20 * MBIT, 0.04)


class BetweenSites(Case):
    """All traffic between two sites shares one link."""

    def network(self) -> Network:
        return TwoSites(SHARED_LINK)

    def modelled(self) -> Scenario:
        return self.scenario() | SHARED_LINK.modelled()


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
]


def compare_congested(runner: Runner, folder: Path, rounds: int) -> Section:
    section = compare(runner, CASES, "congested", folder, rounds)
    section.check_target("Median error", median_error(section.points["congested"]), MEDIAN_ERROR_MAX)
    return section
