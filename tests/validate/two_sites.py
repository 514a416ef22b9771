"""Compares planned all-reduces between two sites with the flat scheme, with Gloo, and with the simulator."""

import json
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from validate.cases import LOOPBACK_RTT_S, MBIT
from validate.network import PAYLOAD_SHARE, QUEUE_S, Host, Network, output_of, token_bucket
from validate.programs import Runner, Scenario, calibrate
from validate.section import Point, Section, seconds

SITE_SIZE = 3
PEER_COUNT = 2 * SITE_SIZE
STEP_COUNT = 4
GAIN_MIN = 2.3
BYTES_ERROR_MAX = 0.1
TIME_ERROR_MAX = 0.15
ENDS = ("end0", "end1")


@dataclass(frozen=True)
class SiteLink:
    bits_per_s: float  # each way, of Ethernet frames
    rtt_s: float

    def modelled(self) -> Scenario:
        """The last host is the DHT's root. A scenario's bandwidth is that of both directions together."""
        hosts = [{"count": count, "region": site} for count, site in ((SITE_SIZE, "a"), (SITE_SIZE, "b"), (1, "a"))]
        link = {"between": ["a", "b"], "rtt": self.rtt_s or LOOPBACK_RTT_S}
        link["bandwidth"] = 2 * self.bits_per_s * PAYLOAD_SHARE
        return {"network": {"rtt": LOOPBACK_RTT_S}, "hosts": hosts, "links": [link]}


@dataclass(frozen=True)
class Case(SiteLink):
    value_count: int

    def scenario(self, **params: object) -> Scenario:
        group = {"num_peers": PEER_COUNT, "target_group_size": PEER_COUNT, "spawn_dtime": 0, "num_rounds": STEP_COUNT}
        model = {"num_parameters": self.value_count, "compression": "none"}
        return {"workload": "averaging", "params": group | model | params}


# Without a delay, only the bottleneck gives the sites away.
CASES = [Case(100 * MBIT, 0, 4_000_000), Case(50 * MBIT, 0.04, 3_000_000)]


class TwoSites(Network):
    """Each site is a bridge, and one shaped link joins the two."""

    def __init__(self, link: SiteLink) -> None:
        super().__init__([Host()] * PEER_COUNT)
        self.link = link

    def join_sites(self) -> None:
        if self.link.rtt_s:
            self.add_delayed_pair(ENDS, self.link.rtt_s / 2)
        else:
            self.run(None, f"ip link add name {ENDS[0]} type veth peer name {ENDS[1]}")
            self.callback(self.run, None, f"ip link del {ENDS[0]}")
        for site, end in enumerate(ENDS):
            self.run(None, f"ip link add name site{site} up type bridge")
            self.callback(self.run, None, f"ip link del site{site}")
            self.run(
                None,
                f"ip link set {end} master site{site} up",
                f"tc qdisc add dev {end} root {token_bucket(self.link.bits_per_s, QUEUE_S)}",
            )

    def add_host(self, index: int, host: Host) -> None:
        if index == 0:
            self.join_sites()
        self.add_veth_pair(f"port{index}", "out", self.add_namespace())
        self.callback(self.run, None, f"ip link del port{index}")
        self.run(None, f"ip link set port{index} master site{index // SITE_SIZE} up")
        self.run(
            index,
            "ip link set lo up",
            "ip link set out up",
            f"ip address add {self.address(index)}/32 dev out",
            "ip route add 10.77.0.0/24 dev out congctl cubic",
        )

    def crossed_bytes(self) -> list[int]:
        """Returns the size of all frames so far, in each direction."""
        queues = json.loads(output_of(["tc", "-json", "-statistics", "qdisc", "show"]))
        return [next(queue["bytes"] for queue in queues if queue["dev"] == end) for end in ENDS]


def run_counted(runner: Runner, network: TwoSites, scenario: Scenario) -> tuple[float, list[int]]:
    before = network.crossed_bytes()
    metrics = runner.real(scenario, network=network)
    crossed = [after - start for start, after in zip(before, network.crossed_bytes(), strict=True)]
    return metrics["steady_allreduce_s"], crossed


def time_gloo(network: TwoSites, value_count: int) -> float:
    """Its ranks are in the order of the sites, which is the best for its ring. The first step is left out."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(PEER_COUNT) as threads:

        def run_rank(rank: int) -> list[float]:
            arguments = map(str, (rank, PEER_COUNT, value_count, STEP_COUNT, f"{folder}/store"))
            command = [*network.command_prefix(rank), sys.executable, "-m", "validate.gloo_member", *arguments]
            return list(json.loads(output_of(command, 180)))[1:]

        return statistics.median(time_s for times_s in threads.map(run_rank, range(PEER_COUNT)) for time_s in times_s)


def compare_two_sites(runner: Runner, folder: Path) -> Section:
    columns = ["the link", "tensors", "planned", "flat", "Gloo", "on the link each way, a step", "sim", "error"]
    section, profile = Section(columns), calibrate(folder / "host.toml")
    points = section.points.setdefault("between two sites", [])
    gains, excesses, beats_gloo = [], [], True
    for case in CASES:
        with TwoSites(case) as network:
            planned_s, fewer = run_counted(runner, network, case.scenario())
            _, more = run_counted(runner, network, case.scenario(num_rounds=2 * STEP_COUNT))
            flat_s, _ = run_counted(runner, network, case.scenario(plan="flat", num_rounds=2))
            gloo_s = time_gloo(network, case.value_count)
        # The survey's bytes are in both runs, and so cancel out.
        step_bytes = [(high - low) / STEP_COUNT for low, high in zip(fewer, more, strict=True)]
        sim = runner.sim(case.scenario() | case.modelled(), "--profile", profile, "--set", "payload=shadow")
        points.append(Point(planned_s, sim["steady_allreduce_s"]))
        gains.append(flat_s / planned_s)
        excesses += [abs(each / (4 * case.value_count) - 1) for each in step_bytes]
        beats_gloo &= planned_s < gloo_s
        section.rows.append(
            [
                f"{case.bits_per_s / MBIT:g} Mbit/s, {case.rtt_s * 1e3:g} ms",
                f"{4 * case.value_count / 1e6:g} MB",
                *map(seconds, (planned_s, flat_s, gloo_s)),
                " and ".join(f"{each / 1e6:.1f}" for each in step_bytes) + " MB",
                seconds(points[-1].predicted_s),
                f"{points[-1].error:+.1%}",
            ]
        )
    section.missed = min(gains) < GAIN_MIN or not beats_gloo
    section.verdicts.append(
        f"The least gain over the flat scheme: {min(gains):.2f} times "
        f"(at least {GAIN_MIN}, and faster than Gloo: {'**missed**' if section.missed else 'met'})."
    )
    section.check_target("Bytes on the link beyond the tensors'", max(excesses), BYTES_ERROR_MAX)
    section.check_target("Largest error", max(abs(point.error) for point in points), TIME_ERROR_MAX)
    return section
