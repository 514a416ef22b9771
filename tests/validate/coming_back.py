"""Checks on real sockets that a swarm soon takes back a bootstrap peer that restarts, and a peer that moves.

All cases run at once, each on three hosts of its own, with a round trip of 20 ms.
"""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from validate.network import ROUTER, ROUTER_MAC, Host, Network, NetworkError, output_of
from validate.section import Section, seconds

TARGET_S = 5
GIVE_UP_S = 120
POLL_PERIOD_S = 0.05
PORT = 31337
HOST = Host(delay_s=0.01)
HOSTS_PER_CASE = 3
OLD_PEERS = 4

Times = dict[str, float]


class Member:
    """A process that runs returning_member.py."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process
        self.read()

    def read(self) -> Any:
        assert self.process.stdout
        line = self.process.stdout.readline()
        if not line:
            raise NetworkError("a member has ended")
        return json.loads(line)

    def ask(self, *command: object) -> Any:
        print(json.dumps(command), file=self.process.stdin, flush=True)
        return self.read()


class Site(contextlib.ExitStack):
    """The hosts and the processes of one case. The bootstrap peer runs on the first host."""

    def __init__(self, network: Network, first_host: int) -> None:
        super().__init__()
        self.network = network
        self.hosts = range(first_host, first_host + HOSTS_PER_CASE)
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))

    def spawn(self, host: int, *command: str) -> subprocess.Popen[str]:
        line, pipe = [*self.network.command_prefix(self.hosts[host]), *command], subprocess.PIPE
        process = self.enter_context(
            subprocess.Popen(line, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
        )
        self.callback(process.kill)
        return process

    def start_node(self, host: int, port: int, *flags: str) -> tuple[subprocess.Popen[str], str]:
        """Starts `real dht`, and returns its process and its address once it is ready."""
        real = f"{os.environ['APIARY_BIN']}/real"
        process = self.spawn(host, real, "dht", "--host_maddrs", f"/ip4/0.0.0.0/tcp/{port}", *flags)
        assert process.stdout
        words = process.stdout.readline().split()
        if len(words) < 2:
            raise NetworkError("real dht has not started")
        return process, words[1]

    def start_bootstrap(self) -> tuple[subprocess.Popen[str], str]:
        return self.start_node(0, PORT, "--identity_path", str(self.folder / "bootstrap.id"))

    def start_member(self, host: int) -> Member:
        return Member(self.spawn(host, sys.executable, "-m", "validate.returning_member"))

    def set_cut_off(self, host: int, is_cut_off: bool) -> None:
        """Drops the host's packets at the router, in both directions and without a notice."""
        verb, address = "add" if is_cut_off else "del", self.network.address(self.hosts[host])
        self.network.run(None, *(f"ip rule {verb} {way} {address} blackhole" for way in ("from", "to")))

    def change_address(self, host: int) -> str:
        index = self.hosts[host]
        old, new = self.network.address(index), self.network.address(index + len(self.network.hosts))
        self.set_cut_off(host, True)
        self.network.run(
            None,
            f"ip route add {new} dev down{index}",
            f"ip neighbour add {new} lladdr {self.network.mac(index)} dev down{index}",
        )
        self.network.run(
            index,
            f"ip address del {old}/32 dev out",
            f"ip address add {new}/32 dev out",
            f"ip neighbour replace {ROUTER} lladdr {ROUTER_MAC} dev out",
            f"ip route replace 10.77.0.0/24 via {ROUTER} dev out onlink",
        )
        return new


def times_until(conditions: dict[str, Callable[[], bool]], started_s: float) -> Times:
    def wait_for(condition: Callable[[], bool]) -> float:
        while not condition():
            if time.monotonic() - started_s > GIVE_UP_S:
                return math.inf
            time.sleep(POLL_PERIOD_S)
        return time.monotonic() - started_s

    with ThreadPoolExecutor(len(conditions)) as threads:
        return dict(zip(conditions, threads.map(wait_for, conditions.values()), strict=True))


def restart_bootstrap(ending: signal.Signals | None, outage_s: float, site: Site) -> Times:
    """Without `ending`, the host vanishes: no reset leaves it, and it comes back with no connection."""
    bootstrap, address = site.start_bootstrap()
    for _ in range(OLD_PEERS - 1):
        site.start_node(1, 0, "--initial_peers", address)
    options = {"initial_peers": address, "host_maddrs": "/ip4/0.0.0.0/tcp/0"}
    old, newcomer = site.start_member(1), site.start_member(2)
    old.ask("join", options)
    old.ask("store", "old")
    time.sleep(1)
    if not ending:
        site.set_cut_off(0, True)
        # The kernel then drops the process's connections at its first retransmissions.
        site.network.run(site.hosts[0], "sysctl -qw net.ipv4.tcp_orphan_retries=1")
    bootstrap.send_signal(ending or signal.SIGKILL)
    bootstrap.wait()
    while not ending and output_of([*site.network.command_prefix(site.hosts[0]), "ss", "--no-header", "--tcp"]):
        time.sleep(POLL_PERIOD_S)
    time.sleep(outage_s)
    if not ending:
        site.set_cut_off(0, False)
    site.start_bootstrap()
    started_s = time.monotonic()
    newcomer.ask("join", options)
    newcomer.ask("store", "new")
    # The old peer stays idle at first, since a lookup of its own would find the bootstrap peer.
    times = times_until({"a newcomer finds an old record": lambda: newcomer.ask("finds", "old")}, started_s)
    return times | times_until({"then an old peer finds its record": lambda: old.ask("finds", "new")}, started_s)


def move_donor(restarts: bool, site: Site) -> Times:
    """Two peers download a donor's state before and after it moves. Nobody can tell the client of the move."""
    address = site.start_bootstrap()[1]
    options = {"initial_peers": address, "host_maddrs": "/ip4/0.0.0.0/tcp/0"}
    donor_options = options | {"identity_path": str(site.folder / "donor.id")}
    donor, successor, server, client = (site.start_member(host) for host in (1, 1, 2, 2))
    for member, its_options in ((donor, donor_options), (server, options), (client, options | {"client_mode": True})):
        member.ask("join", its_options)
        member.ask("start_averager", member is donor)
    conditions = {
        "a node reaches it": lambda: server.ask("downloads"),
        "a client reaches it": lambda: client.ask("downloads"),
    }
    if math.inf in times_until(conditions, time.monotonic()).values():
        raise NetworkError("the donor cannot be reached even before it moves")
    if restarts:
        donor.process.kill()
        successor.ask("join", donor_options)
        successor.ask("start_averager", True)
    else:
        new = site.change_address(1)
        conditions["it shows its new address"] = lambda: new in donor.ask("addresses")[0]
    return times_until(conditions, time.monotonic())


CASES: dict[str, Callable[[Site], Times]] = {
    "the bootstrap peer is killed, for 0.1 s": partial(restart_bootstrap, signal.SIGKILL, 0.1),
    "it is stopped, for 10 s": partial(restart_bootstrap, signal.SIGTERM, 10),
    "it is killed, for 2 min": partial(restart_bootstrap, signal.SIGKILL, 120),
    "its host vanishes, for about 1 s": partial(restart_bootstrap, None, 0.1),
    "its host vanishes, for 2 min": partial(restart_bootstrap, None, 120),
    "a peer restarts on another port": partial(move_donor, True),
    "a running peer's address changes": partial(move_donor, False),
}


def check_coming_back() -> Section:
    section = Section(["case", "until", "time", f"within {TARGET_S} s"])
    with Network([HOST] * HOSTS_PER_CASE * len(CASES)) as network, ThreadPoolExecutor(len(CASES)) as threads:

        def run_case(number: int, case: Callable[[Site], Times]) -> Times:
            with Site(network, number * HOSTS_PER_CASE) as site:
                return case(site)

        for title, times in zip(CASES, threads.map(run_case, range(len(CASES)), CASES.values()), strict=True):
            for what, time_s in times.items():
                text = seconds(time_s) if time_s < math.inf else f"over {GIVE_UP_S} s"
                section.rows.append([title, what, text, "met" if time_s <= TARGET_S else "**missed**"])
                section.missed |= time_s > TARGET_S
    return section
