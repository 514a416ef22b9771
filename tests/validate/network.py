"""Hosts in network namespaces, joined by shaped links. Use it inside a namespace of your own, which becomes the router.

    with Network([Host(100e6, 100e6, 0.02)] * 4) as network:
        print(network.launch(["real", "--preset", "averaging_16peers", "--json"]))

A packet passes its sender's uplink and delay, and then its receiver's downlink. So the round trip between two hosts is
the sum of their delays. TCP is CUBIC, Linux's default, whatever this machine's is.
"""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

ROUTER = "10.77.0.254"
ROUTER_MAC = "02:00:00:00:00:fe"
RENDEZVOUS_PORT = 29500
FRAME_BYTES = 1514
# Of a full frame, what TCP with timestamps leaves for data.
PAYLOAD_SHARE = 1448 / FRAME_BYTES
QUEUE_S = 0.1
START_TIMEOUT_S = 10


class NetworkError(Exception):
    """The system lacks something, or a command has failed."""


@dataclass(frozen=True)
class Host:
    uplink_bits_per_s: float | None = None  # of Ethernet frames; None for no limit
    downlink_bits_per_s: float | None = None
    delay_s: float = 0  # added to every packet that the host sends
    queue_s: float = QUEUE_S  # how long a packet may wait at a limited link before it is dropped
    loss: float = 0  # the share of the packets that it sends which are dropped at random; it needs a delay


def output_of(command: Sequence[str], timeout_s: float = 60) -> str:
    """Runs the command and returns its output. Any process that it leaves behind is killed."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True, start_new_session=True
    ) as process:
        try:
            output, errors = process.communicate(timeout=timeout_s)
        except subprocess.TimeoutExpired:
            process.terminate()  # mpirun's ranks are in groups of their own, and it passes this on
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=START_TIMEOUT_S)
            raise NetworkError(f"{' '.join(command)} took more than {timeout_s:g} s") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        raise NetworkError(f"{' '.join(command)} exited with {process.returncode}:\n{errors[-3000:]}")
    return output


def succeeds(command: str) -> bool:
    return subprocess.run(command.split(), capture_output=True, check=False).returncode == 0


def wait_until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline:
            raise NetworkError(f"{what} did not appear")
        time.sleep(0.01)


def has_netem() -> bool:
    return succeeds("tc qdisc add dev lo root netem delay 0") and succeeds("tc qdisc del dev lo root")


def token_bucket(bits_per_s: float, queue_s: float, burst_s: float = 0.002) -> str:
    """Returns tc's arguments for a rate limit. The default burst is what a busy machine's timers can keep up with."""
    burst_bytes = max(bits_per_s / 8 * burst_s, 2 * FRAME_BYTES)
    return f"tbf rate {bits_per_s:.0f}bit burst {burst_bytes:.0f} latency {queue_s * 1e3:.0f}ms"


AnyNetwork = TypeVar("AnyNetwork", bound="Network")


class Network(contextlib.ExitStack):
    """The emulated network. `tcp_buffer_bytes` caps each socket's buffers, and so its TCP window."""

    def __init__(self, hosts: Sequence[Host], tcp_buffer_bytes: int | None = None) -> None:
        super().__init__()
        self.hosts = hosts
        self.tcp_buffer_bytes = tcp_buffer_bytes
        self.namespace_pids: list[int] = []  # the id of a process that keeps each host's namespace alive
        self.delayer = "netem"

    def __enter__(self: AnyNetwork) -> AnyNetwork:
        if any(line.split()[0] != "lo" for line in output_of(["ip", "-brief", "link", "show", "up"]).splitlines()):
            raise NetworkError("this needs a network namespace of its own, with only loopback; ./run makes one")
        self.delayer = "netem" if has_netem() else "wirefilter"
        self.run(
            None, "sysctl -qw net.ipv4.ip_forward=1 net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.default.rp_filter=0"
        )
        try:
            for index, host in enumerate(self.hosts):
                self.add_host(index, host)
        except BaseException:
            self.close()
            raise
        return self

    @staticmethod
    def address(index: int) -> str:
        return f"10.77.0.{index + 1}"

    @staticmethod
    def mac(index: int) -> str:
        return f"02:00:00:00:01:{index:02x}"

    def command_prefix(self, index: int) -> list[str]:
        """Returns the prefix that makes a command run on that host."""
        return ["nsenter", f"--net=/proc/{self.namespace_pids[index]}/ns/net"]

    def launch(self, command: Sequence[str], timeout_s: float = 120) -> str:
        """Runs `real` under Open MPI's mpirun with a rank on each host, and gives what rank 0 prints."""
        line = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        for index in range(len(self.hosts)):
            line += [":"] * (index > 0) + ["-n", "1", *self.command_prefix(index), *command]
            line += ["--rendezvous", f"{self.address(0)}:{RENDEZVOUS_PORT}"]
        return output_of(line, timeout_s)

    def downlink_queues_bytes(self) -> list[int]:
        """Returns how much waits at the router for each host."""
        queues = json.loads(output_of(["tc", "-json", "-statistics", "qdisc", "show"]))
        backlogs = {queue["dev"]: queue["backlog"] for queue in queues}
        return [backlogs[f"down{index}"] for index in range(len(self.hosts))]

    def run(self, index: int | None, *commands: str) -> None:
        for command in commands:
            output_of((self.command_prefix(index) if index is not None else []) + command.split())

    def start_background(self, *command: str) -> int:
        """Starts a background process, which must exit when its input closes so that it cannot outlive this one."""
        process = self.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        )
        self.callback(process.kill)
        return process.pid

    def add_namespace(self) -> int:
        namespace_pid = self.start_background("unshare", "--net", "cat")
        self.namespace_pids.append(namespace_pid)
        wait_until(
            lambda: os.readlink(f"/proc/{namespace_pid}/ns/net") != os.readlink("/proc/self/ns/net"), "a namespace"
        )
        return namespace_pid

    def add_host(self, index: int, host: Host) -> None:
        namespace_pid = self.add_namespace()
        self.run(index, "sysctl -qw net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.default.rp_filter=0")
        self.cap_buffers(index)
        self.add_veth_pair(f"down{index}", "in", namespace_pid)
        self.callback(succeeds, f"ip link del down{index}")
        if host.delay_s and self.delayer == "wirefilter":
            self.add_wirefilter(index, host)
        else:
            self.add_veth_pair(f"up{index}", "out", namespace_pid)
            self.callback(succeeds, f"ip link del up{index}")
        address, mac = self.address(index), self.mac(index)
        self.run(
            None,
            f"ip link set up{index} address {ROUTER_MAC} up",
            f"ip link set down{index} up",
            f"ip route add {address} dev down{index}",
            f"ip neighbour add {address} lladdr {mac} dev down{index}",
        )
        self.run(
            index,
            "ip link set lo up",
            f"ip link set dev in address {mac} up",
            "ip link set out txqueuelen 10000 up",
            f"ip address add {address}/32 dev out",
            f"ip route add 10.77.0.0/24 via {ROUTER} dev out onlink congctl cubic",
            f"ip neighbour add {ROUTER} lladdr {ROUTER_MAC} dev out",
        )
        self.shape(index, host)

    def add_veth_pair(self, at_router: str, at_host: str, namespace_pid: int) -> None:
        self.run(None, f"ip link add name {at_router} type veth peer name {at_host} netns {namespace_pid}")

    def add_delayed_pair(self, ends: tuple[str, str], delay_s: float, loss: float = 0) -> None:
        """Joins two new taps by wirefilter. Its -v flag splits at the first colon, so each address is in a file."""
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        for end in ends:
            (folder / end).write_text(f"tap://{end}\n")
        plugs = ":".join(str(folder / end) for end in ends)
        pid = self.start_background("wirefilter", "-v", plugs, "-d", f"{delay_s * 1e3:g}", "-l", f"{loss * 100:g}")
        # It needs little time, but each wait for a core would add to the delay.
        with contextlib.suppress(PermissionError):
            os.sched_setscheduler(pid, os.SCHED_RR, os.sched_param(1))
        wait_until(lambda: all(succeeds(f"ip link show {end}") for end in ends), "wirefilter's tap")

    def add_wirefilter(self, index: int, host: Host) -> None:
        self.add_delayed_pair((f"out{index}", f"up{index}"), host.delay_s, host.loss)
        self.run(None, f"ip link set out{index} netns {self.namespace_pids[index]} name out")

    def shape(self, index: int, host: Host) -> None:
        if host.uplink_bits_per_s:
            self.run(index, f"tc qdisc add dev out root handle 1: {token_bucket(host.uplink_bits_per_s, host.queue_s)}")
        if host.downlink_bits_per_s:
            bucket = token_bucket(host.downlink_bits_per_s, host.queue_s)
            self.run(None, f"tc qdisc add dev down{index} root {bucket}")
        if host.delay_s and self.delayer == "netem":
            self.delay_at_router(index, host)

    def delay_at_router(self, index: int, host: Host) -> None:
        """Delays packets at the router.

        The sender's TCP would mistake a delay on its own interface for a full queue.
        """
        self.run(None, f"ip link add name late{index} up type ifb")
        self.callback(succeeds, f"ip link del late{index}")
        self.run(
            None,
            f"tc qdisc add dev late{index} root netem delay {host.delay_s * 1e3:g}ms loss {host.loss:%} limit 100000",
            f"tc qdisc add dev up{index} ingress",
            f"tc filter add dev up{index} ingress u32 match u32 0 0 action mirred egress redirect dev late{index}",
        )

    def cap_buffers(self, index: int) -> None:
        for name in ("rmem", "wmem") if self.tcp_buffer_bytes else ():
            sizes = f"net.ipv4.tcp_{name}=4096 {self.tcp_buffer_bytes} {self.tcp_buffer_bytes}"
            output_of([*self.command_prefix(index), "sysctl", "-qw", sizes])
