"""Checks on real sockets that slow links with deep queues cost no step a member.

All cases run at once, each on hosts of its own. A step takes several times the default `silence_timeout` of 10 s.
"""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace

from validate.network import PAYLOAD_SHARE, Host, Network, NetworkError
from validate.section import Section, seconds

BITS_PER_S = 500e3
QUEUE_S = 10
STEP_S = 45  # what a step's bytes need on their link
STEP_COUNT = 2
SEARCH_TIMEOUT_S = 120
LIMIT_S = 420  # a member ends itself after this long
QUEUE_POLL_PERIOD_S = 2

BOTH_WAYS = Host(BITS_PER_S, BITS_PER_S, queue_s=QUEUE_S)
# Linux holds TCP back when a queue on its own host grows. Only a queue at the router fills to its whole depth.
AT_ROUTER = Host(None, BITS_PER_S, queue_s=QUEUE_S)


@dataclass(frozen=True)
class Case:
    title: str
    hosts: tuple[Host, ...]
    copies: int = 1
    starts_s: tuple[float, ...] = (0,)  # one for each group; every group has a member on each host

    def value_count(self) -> int:
        """Returns the size of a model whose step takes STEP_S. A member receives 2 (n - 1) / n of its bytes."""
        link_bytes = STEP_S * BITS_PER_S / 8 * PAYLOAD_SHARE / len(self.starts_s)
        return round(link_bytes * len(self.hosts) / (2 * (len(self.hosts) - 1)) / 4)


CASES = [
    Case("pairs, limited both ways", (BOTH_WAYS,) * 2, copies=10),
    Case("pairs, queues at the router", (AT_ROUTER,) * 2, copies=10),
    Case("a pair with one slow member", (AT_ROUTER, Host())),
    Case("a pair, 200 ms apart", (replace(AT_ROUTER, delay_s=0.1),) * 2),
    Case("groups of 3, limited both ways", (BOTH_WAYS,) * 3),
    Case("groups of 3, queues at the router", (AT_ROUTER,) * 3),
    Case("groups of 4, limited both ways", (BOTH_WAYS,) * 4),
    Case("groups of 4, queues at the router", (AT_ROUTER,) * 4),
    Case("two pairs share their links", (AT_ROUTER,) * 2, starts_s=(0, 0)),
    Case("two pairs share their links, and one starts 15 s late", (AT_ROUTER,) * 2, starts_s=(0, 15)),
]


@dataclass(frozen=True)
class Report:
    """What one member says of one step."""

    time_s: float
    fault: str  # empty if the step was full and the mean right


@dataclass
class Group:
    case: Case
    hosts: range
    start_s: float
    members: list[subprocess.Popen[str]] = field(default_factory=list)

    def join(self, network: Network) -> None:
        """Starts the members, one after the other, as a swarm of their own."""
        addresses: list[str] = []
        for rank, host in enumerate(self.hosts):
            plan = {
                "rank": rank,
                "address": network.address(host),
                "initial_peers": addresses,
                "group_size": len(self.hosts),
                "value_count": self.case.value_count(),
                "start_s": self.start_s,
                "step_count": STEP_COUNT,
                "search_timeout_s": SEARCH_TIMEOUT_S,
                "limit_s": LIMIT_S,
            }
            command = [*network.command_prefix(host), sys.executable, "-m", "validate.slow_member", json.dumps(plan)]
            member = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            network.enter_context(member)
            network.callback(member.kill)
            self.members.append(member)
            assert member.stdout
            addresses.append(member.stdout.readline().strip())
            if not addresses[-1]:
                raise NetworkError(f"{self.case.title}: member {rank} has not started")

    def take_steps(self) -> list[list[Report]]:
        """Returns each step's reports, by rank."""
        for member in self.members:
            print(file=member.stdin, flush=True)
        return [[read_report(member) for member in self.members] for _ in range(STEP_COUNT)]


def read_report(member: subprocess.Popen[str]) -> Report:
    assert member.stdout
    line = member.stdout.readline()
    return Report(**json.loads(line)) if line else Report(LIMIT_S, f"no result; it exited with {member.wait()}")


def place(cases: Sequence[Case]) -> tuple[list[Host], list[Group]]:
    hosts: list[Host] = []
    groups = []
    for case in cases:
        for _ in range(case.copies):
            indices = range(len(hosts), len(hosts) + len(case.hosts))
            hosts += case.hosts
            groups += [Group(case, indices, start_s) for start_s in case.starts_s]
    return hosts, groups


def run_groups(hosts: list[Host], groups: list[Group]) -> tuple[list[list[list[Report]]], list[int]]:
    """Returns the steps of each group, and the longest queue in bytes that the router had for each host."""
    longest_bytes = [0] * len(hosts)
    # The network goes first and takes the members with it, which lets the threads end after an error.
    with ThreadPoolExecutor(len(groups)) as threads, Network(hosts) as network:
        for group in groups:
            group.join(network)
        runs = [threads.submit(group.take_steps) for group in groups]
        while wait(runs, QUEUE_POLL_PERIOD_S).not_done:
            longest_bytes = list(map(max, longest_bytes, network.downlink_queues_bytes()))
        return [run.result() for run in runs], longest_bytes


def faults_of(steps: Sequence[Sequence[Report]]) -> Iterator[str]:
    for step in steps:
        if any(report.fault for report in step):
            yield " | ".join(f"{report.fault or 'full'} ({seconds(report.time_s)})" for report in step)


def check_slow_links() -> Section:
    hosts, groups = place(CASES)
    print(f"{len(groups)} groups take {STEP_COUNT} steps of about {STEP_S} s each.", file=sys.stderr)
    results, longest_bytes = run_groups(hosts, groups)
    section = Section(["case", "values", "full steps", "median step", "longest step", "longest queue at the router"])
    for case in CASES:
        steps = [step for group, result in zip(groups, results, strict=True) if group.case is case for step in result]
        queue_bytes = max(longest_bytes[host] for group in groups if group.case is case for host in group.hosts)
        faults, times_s = list(faults_of(steps)), [report.time_s for step in steps for report in step]
        for fault in faults:
            print(f"{case.title}: {fault}", file=sys.stderr)
        section.missed |= bool(faults)
        durations_s = statistics.median(times_s), max(times_s), queue_bytes * 8 / BITS_PER_S
        full = f"{len(steps) - len(faults)} of {len(steps)}"
        section.rows.append([case.title, f"{case.value_count():,}", full, *map(seconds, durations_s)])
    section.verdicts.append(
        f"At {BITS_PER_S / 1e3:g} kbit/s with queues of {QUEUE_S} s, every member of every step reports `full` and "
        f"holds the mean: {'**missed**' if section.missed else 'met'}."
    )
    return section
