"""The cases that are run both for real and in the simulator. Each takes a few seconds."""

from dataclasses import dataclass

from validate.network import PAYLOAD_SHARE, Host, Network
from validate.programs import Metrics, Scenario

MBIT = 1e6
# The round trip between two peers of one rank.
LOOPBACK_RTT_S = 50e-6


@dataclass(frozen=True)
class Case:
    title: str
    workload: str
    params: dict[str, object]
    times: tuple[str, ...]  # the metrics whose sum is compared
    hosts: tuple[Host, ...] = ()  # by rank; none for a run on loopback
    ranks: tuple[int, ...] = ()  # the rank of each peer, as `real` places them
    faults: tuple[dict[str, object], ...] = ()

    def time_s(self, metrics: Metrics) -> float:
        return sum(metrics[name] for name in self.times)

    def scenario(self) -> Scenario:
        faults = {"faults": list(self.faults)} if self.faults else {}
        return {"workload": self.workload, "params": self.params} | faults

    def network(self) -> Network:
        return Network(self.hosts)

    def modelled(self) -> Scenario:
        """Returns the scenario with this case's hosts and links described for the simulator."""
        groups = [{"count": 1, "region": f"rank{rank}"} | rates_of(self.hosts[rank]) for rank in self.ranks]
        links = [
            {"between": [f"rank{a}", f"rank{b}"]} | (path_between(first, second) if a != b else {"rtt": LOOPBACK_RTT_S})
            for a, first in enumerate(self.hosts)
            for b, second in enumerate(self.hosts[: a + 1])
        ]
        network = {"queue_delay": max(host.queue_s for host in self.hosts)}
        return self.scenario() | {"network": network, "hosts": groups, "links": links}


def path_between(first: Host, second: Host) -> dict[str, object]:
    return {"rtt": first.delay_s + second.delay_s, "loss": (first.loss + second.loss) / 2}


def rates_of(host: Host) -> dict[str, object]:
    """Converts a host's rates for a scenario, which counts payload bytes where tc's tbf counts whole frames."""
    rates = {"uplink": host.uplink_bits_per_s, "downlink": host.downlink_bits_per_s}
    return {key: rate * PAYLOAD_SHARE for key, rate in rates.items() if rate}


def link(mbit_per_s: float, rtt_ms: float) -> Host:
    return Host(mbit_per_s * MBIT, mbit_per_s * MBIT, rtt_ms / 2e3)


def dht(title: str, *hosts: Host, **params: object) -> Case:
    return Case(title, "dht", params, ("store_time_s", "get_time_s"), hosts, tuple(range(len(hosts))))


def averaging(title: str, *hosts: Host, **params: object) -> Case:
    ranks = (*range(len(hosts)), 0)  # the root shares rank 0
    return Case(title, "averaging", {"spawn_dtime": 0} | params, ("mean_step_time_s",), hosts, ranks)


def ranks_with_first_peer_apart(hosts: tuple[Host, ...]) -> tuple[int, ...]:
    """Returns each peer's rank when the first peer has the last rank to itself."""
    return (len(hosts) - 1, *range(len(hosts) - 1))


def throughput(title: str, clients: int, batches: int, *hosts: Host, **params: object) -> Case:
    params = {"num_clients": clients, "num_batches_per_client": batches, "backprop": False} | params
    return Case(title, "throughput", params, ("serve_time_s",), hosts, ranks_with_first_peer_apart(hosts))


def transfer(title: str, size: str, test: str, count: int, *hosts: Host) -> Case:
    params = {"transports": "tcp", "sizes": size, "tests": test, "num_transfers": count}
    return Case(title, "transfer", params, (f"tcp-{size}-{test}",), hosts, ranks_with_first_peer_apart(hosts))


LOCAL = [
    dht("32 peers, 4,096 experts", num_experts=4096),
    dht("128 peers, 768 experts in fours", num_peers=128, num_experts=768, expert_batch_size=4),
    averaging("16 peers in fours, float16", num_rounds=6),
    averaging("4 peers, 16 million values, no codec", num_peers=4, num_parameters=16e6, compression="none"),
    averaging(
        "4 peers, 4 million values, blockwise_8bit",
        num_peers=4,
        num_parameters=4e6,
        compression="blockwise_8bit",
        num_rounds=10,
    ),
    throughput("ffn forward, batch 2,048", 4, 5, num_experts=4),
    throughput("ffn forward and backward, batch 1,024", 2, 6, num_experts=2, batch_size=1024, backprop=True),
    throughput("ffn forward, batch 32, 32 clients", 32, 24, num_experts=4, batch_size=32, max_batch_size=8192),
    throughput(
        "ffn forward and backward, batch 1, 64 clients",
        64,
        24,
        num_experts=1,
        batch_size=1,
        max_batch_size=8192,
        backprop=True,
    ),
    throughput("nop, 8 clients", 8, 16, expert_cls="nop"),
    transfer("1 MiB, 1,000 at once", "1MB", "throughput_same_send_per_recv", 1000),
    transfer("100 MiB, one at a time", "100MB", "latency_test", 10),
]

SHAPED = [
    dht("6 peers; 20 Mbit/s, 50 ms", *[link(20, 50)] * 6, num_peers=6, num_experts=256),
    averaging("4 peers; 50 Mbit/s, 40 ms", *[link(50, 40)] * 4, num_peers=4, num_parameters=2e6, num_rounds=3),
    averaging(
        "3 peers at 100 Mbit/s and one at 20; 20 to 50 ms",
        *[link(100, 20)] * 3,
        link(20, 80),
        num_peers=4,
        num_parameters=1e6,
        num_rounds=3,
    ),
    throughput("nop, 3 clients; 200 Mbit/s, 20 ms", 3, 12, *[link(200, 20)] * 4, expert_cls="nop", batch_size=256),
    transfer("4 MiB, 4 at once; 100 Mbit/s, 100 ms", "4MiB", "throughput_same_send_per_recv", 4, *[link(100, 100)] * 2),
]

# With small TCP buffers, one connection cannot fill this link.
WINDOW_BOUND = averaging(
    "2 peers; 150 Mbit/s, 100 ms",
    *[link(150, 100)] * 2,
    num_peers=2,
    target_group_size=2,
    num_parameters=16e6,
    num_rounds=1,
)
WINDOW_BOUND_BUFFER_BYTES = 512 * 1024
