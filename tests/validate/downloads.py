"""Checks on real sockets that a download adds up its donors, outlives one, and names a link that is too slow."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass

from validate.network import Host, Network, NetworkError
from validate.section import Section, seconds

DONOR_BITS_PER_S = 50e6
TARGET_BITS_PER_S = 120e6
LIMIT_S = 120  # a member ends itself after this long

THREE_DONORS = (Host(DONOR_BITS_PER_S, DONOR_BITS_PER_S),) * 3


@dataclass(frozen=True)
class Case:
    title: str
    donors: tuple[Host, ...]
    joiner: Host
    state_bytes: int
    kill_after_s: float | None = None
    donors_step: bool = False


@dataclass(frozen=True)
class Report:
    time_s: float
    is_exact: bool
    donor_bytes: list[int]
    warnings: list[str]


# The joiner's delay is the round trip to each donor.
WHOLE = Case("three donors at 50 Mbit/s", THREE_DONORS, Host(delay_s=0.02), 100_000_000)
KILLED = Case("one of them is killed after 3 s", THREE_DONORS, Host(delay_s=0.02), 100_000_000, kill_after_s=3)
TOO_SLOW = Case(
    "a joiner at 10 Mbit/s, while two donors step", (Host(),) * 2, Host(10e6, 10e6), 4_000_000, donors_step=True
)


def start_member(network: Network, host: int, case: Case, addresses: list[str]) -> subprocess.Popen[str]:
    plan = {
        "address": network.address(host),
        "initial_peers": addresses,
        "is_donor": host < len(case.donors),
        "value_count": case.state_bytes // 4,
        "limit_s": LIMIT_S,
    }
    command = [*network.command_prefix(host), sys.executable, "-m", "validate.download_member", json.dumps(plan)]
    member = network.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
    network.callback(member.kill)
    addresses.append(read_line(member))
    return member


def read_line(member: subprocess.Popen[str]) -> str:
    assert member.stdout
    if not (line := member.stdout.readline().strip()):
        raise NetworkError(f"a peer has exited with {member.wait()}")
    return line


def run(case: Case) -> Report:
    addresses: list[str] = []
    with Network([*case.donors, case.joiner]) as network:
        donors = [start_member(network, host, case, addresses) for host in range(len(case.donors))]
        for donor in donors if case.donors_step else ():
            print("step", file=donor.stdin, flush=True)
        joiner = start_member(network, len(donors), case, addresses)
        print("download", file=joiner.stdin, flush=True)
        if case.kill_after_s:
            time.sleep(case.kill_after_s)
            donors[0].kill()
        return Report(**json.loads(read_line(joiner)))


def check_downloads() -> Section:
    section = Section(["case", "state", "time", "Mbit/s", "MB from each donor", "exact"])
    whole, killed, too_slow = reports = [run(case) for case in (WHOLE, KILLED, TOO_SLOW)]
    for case, report in zip((WHOLE, KILLED, TOO_SLOW), reports, strict=True):
        size, rate = f"{case.state_bytes / 1e6:g} MB", f"{sum(report.donor_bytes) * 8e-6 / report.time_s:.3g}"
        shares = ", ".join(f"{count / 1e6:.3g}" for count in report.donor_bytes)
        section.rows.append(
            [case.title, size, seconds(report.time_s), rate, shares, "yes" if report.is_exact else "no"]
        )
    is_fast = WHOLE.state_bytes * 8 / whole.time_s >= TARGET_BITS_PER_S
    was_midway = len(killed.donor_bytes) == len(KILLED.donors) and killed.time_s > whole.time_s
    warning = next((each for each in too_slow.warnings if "cannot keep up" in each), "")
    for what, is_met in (
        (f"Three donors feed one joiner at {TARGET_BITS_PER_S / 1e6:g} Mbit/s or more", is_fast and whole.is_exact),
        ("The result is exact after a donor was killed midway", was_midway and killed.is_exact),
        (f'A slow joiner gets a whole state, and the warning "{warning}"', bool(warning) and too_slow.is_exact),
    ):
        section.missed |= not is_met
        section.verdicts.append(f"{what}: {'met' if is_met else '**missed**'}.")
    return section
