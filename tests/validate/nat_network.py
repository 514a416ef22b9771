"""Hosts in network namespaces, some of them behind a gateway of their own that does NAT with nftables.

    with NatNetwork(["public", "cone", "symmetric"]) as network:
        relay = network.start_peer(0, "dht", "--relay_service")

All are joined by one more namespace, which has no way out. Outside addresses are from 203.0.113.0/24, which is kept for
documentation.
"""

import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from validate.network import QUEUE_S, Network, NetworkError, output_of, token_bucket

INTERNET = 0
INTERNET_ADDRESS = "203.0.113.254"
PORT = 4001
TIMEOUT_S = 60
# With a shorter burst the kernel cuts its large packets up, which takes more of the cores than the peers do.
BURST_S = 0.01
# Linux keeps a connection's port if it can, which makes a cone. Like a home router, a gateway drops strangers' packets.
RULES = """
table ip nat {{
    map forwarded {{ type inet_service : ipv4_addr . inet_service; }}
    chain incoming {{ type nat hook prerouting priority dstnat; iif outside dnat ip to tcp dport map @forwarded; }}
    chain outgoing {{ type nat hook postrouting priority srcnat; oif outside masquerade {flags}; }}
    chain own {{ type filter hook input priority filter; iif outside drop; }}
    chain passing {{ type filter hook forward priority filter; iif outside ct state new ct status ! dnat drop; }}
}}
"""


def await_value(read: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not read():
        if time.monotonic() > deadline:
            raise NetworkError(f"there is still no {what}")
        time.sleep(0.05)


def kill_if_running(process: "subprocess.Popen[str]") -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)


class Peer:
    """A running program, whose standard error goes to a file."""

    def __init__(self, process: "subprocess.Popen[str]", log: Path) -> None:
        self.process, self.log = process, log
        self.addresses: list[str] = []

    def read_line(self) -> str:
        assert self.process.stdout
        line = self.process.stdout.readline() if select.select([self.process.stdout], [], [], TIMEOUT_S)[0] else ""
        if not line:
            raise NetworkError(f"{self.process.args!r} prints nothing:\n{self.log.read_text()}")
        return line

    def await_ready(self) -> "Peer":
        self.addresses = self.read_line().split()[1:]
        return self

    def await_log(self, words: str) -> None:
        try:
            await_value(lambda: words in self.log.read_text(), repr(words))
        except NetworkError as error:
            raise NetworkError(f"{error} in:\n{self.log.read_text()[-2000:]}") from None

    def await_success(self) -> str:
        output, _ = self.process.communicate(timeout=TIMEOUT_S)
        if self.process.returncode:
            raise NetworkError(f"{self.process.args!r} exited with {self.process.returncode}:\n{self.log.read_text()}")
        return output

    def stop(self) -> None:
        self.process.send_signal(signal.SIGTERM)
        self.await_success()


class NatNetwork(Network):
    """Each host is "public", "cone" or "symmetric". `bits_per_s` limits each one's link, in both directions."""

    def __init__(self, kinds: Sequence[str], bits_per_s: float | None = None) -> None:
        super().__init__([])
        self.kinds, self.bits_per_s = kinds, bits_per_s
        self.host_namespaces: list[int] = []
        self.edge_namespaces: list[int] = []  # that of a host's gateway, or else its own

    def __enter__(self) -> "NatNetwork":
        try:
            self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
            self.add_namespace()
            self.configure(INTERNET, "link set lo up", f"address add {INTERNET_ADDRESS}/32 dev lo")
            self.run(INTERNET, "sysctl -qw net.ipv4.ip_forward=1")
            for host, kind in enumerate(self.kinds):
                self.add_site(host, kind)
        except BaseException:
            self.close()
            raise
        return self

    @staticmethod
    def outside_address(host: int) -> str:
        return f"203.0.113.{host + 1}"

    @staticmethod
    def gateway_address(host: int) -> str:
        return f"192.168.{host}.1"

    def configure(self, namespace: int, *commands: str) -> None:
        (self.folder / "commands").write_text("\n".join(commands) + "\n")
        self.run(namespace, f"ip -batch {self.folder}/commands")

    def join(self, first: int, first_name: str, second_name: str) -> int:
        """Adds a namespace, with a cable to the first. Returns its number."""
        self.configure(
            first,
            f"link add name {first_name} type veth peer name {second_name} netns {self.add_namespace()}",
            f"link set {first_name} up",
        )
        second = len(self.namespace_pids) - 1
        self.configure(second, "link set lo up", f"link set {second_name} up")
        return second

    def add_site(self, host: int, kind: str) -> None:
        edge = inner = self.join(INTERNET, f"site{host}", "outside")
        self.configure(INTERNET, f"route add {self.outside_address(host)} dev site{host}")
        self.configure(
            edge,
            f"address add {self.outside_address(host)}/32 dev outside",
            f"route add default via {INTERNET_ADDRESS} dev outside onlink congctl cubic",
        )
        if self.bits_per_s:
            bucket = token_bucket(self.bits_per_s, QUEUE_S, BURST_S)
            self.run(INTERNET, f"tc qdisc add dev site{host} root {bucket}")
            self.run(edge, f"tc qdisc add dev outside root {bucket}")
        if kind != "public":
            inner = self.join(edge, "inside", "home")
            self.configure(edge, f"address add {self.gateway_address(host)}/24 dev inside")
            self.configure(
                inner,
                f"address add 192.168.{host}.2/24 dev home",
                f"route add default via {self.gateway_address(host)} congctl cubic",
            )
            (self.folder / "rules").write_text(RULES.format(flags={"cone": "", "symmetric": "fully-random"}[kind]))
            self.run(edge, "sysctl -qw net.ipv4.ip_forward=1", f"nft -f {self.folder}/rules")
        self.edge_namespaces.append(edge)
        self.host_namespaces.append(inner)

    def start(self, host: int, *command: object, at_gateway: bool = False) -> Peer:
        """Starts a program, which is killed with all of its processes when the network closes."""
        prefix = self.command_prefix((self.edge_namespaces if at_gateway else self.host_namespaces)[host])
        descriptor, log = tempfile.mkstemp(dir=self.folder)
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            [*prefix, *map(str, command)], stdin=pipe, stdout=pipe, stderr=descriptor, text=True, start_new_session=True
        )
        os.close(descriptor)
        self.enter_context(process)
        self.callback(kill_if_running, process)
        return Peer(process, Path(log))

    def start_real(self, host: int, *arguments: object, port: int = 0) -> Peer:
        real = Path(os.environ["APIARY_BIN"]) / "real"
        return self.start(host, real, *arguments, "--host_maddrs", f"/ip4/0.0.0.0/tcp/{port}")

    def start_peer(self, host: int, *arguments: object) -> Peer:
        """Starts `real ARGUMENTS` on PORT, and waits until it is ready."""
        return self.start_real(host, *arguments, port=PORT).await_ready()

    def received_bytes(self, host: int) -> int:
        """Returns how much has come to that host's site from outside."""
        lines = output_of([*self.command_prefix(self.edge_namespaces[host]), "cat", "/proc/net/dev"]).splitlines()
        return next(int(line.split(":")[1].split()[0]) for line in lines if line.strip().startswith("outside:"))

    def unplug(self, host: int) -> None:
        """Drops all packets to and from that host, without a word."""
        self.configure(INTERNET, f"route replace blackhole {self.outside_address(host)}", f"link set site{host} down")
