"""The benchmark case for planned all-reduces, in the simulator: how close they come to the network's bound."""

import json
import os
import random
import statistics
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench.joining import any_size, row
from bench.runner import Runner
from bench.table import Row

NETWORK_COUNT = 200
REGIONS = "abcdef"
SLOWEST_LINK, FASTEST_LINK = 5e6, 1e10  # bits a second
ROUND_TRIPS_MIN, ROUND_TRIPS_MAX = 20, 2000  # that the bound comes to
VALUES_MAX = 1e9  # of all peers together, unless the least round trips need more


@dataclass(frozen=True)
class Network:
    peer_count: int
    longest_rtt_s: float
    tables: str
    round_trips: float

    def scenario(self, values: float, params: str) -> str:
        group = f"num_peers = {self.peer_count}\ntarget_group_size = {self.peer_count}\nspawn_dtime = 0"
        return f"workload = 'averaging'\n[params]\n{group}\nnum_parameters = {values:.0f}\n{params}\n{self.tables}"


def random_network(seed: int) -> Network:
    """Half of the networks draw each host's links from the whole range, and the others from a part of it."""
    draw = random.Random(seed)
    peer_count = round(any_size(draw, 2.5, 64.5))
    regions = REGIONS[: min(draw.randint(1, len(REGIONS)), peer_count)]
    least = SLOWEST_LINK if seed % 2 else any_size(draw, SLOWEST_LINK, FASTEST_LINK / 4)
    most = FASTEST_LINK if seed % 2 else min(least * any_size(draw, 1, 50), FASTEST_LINK)
    unreachable = draw.choice([0, draw.uniform(0, 0.7)])
    longest_rtt_s = any_size(draw, 0.0005, 0.03)
    tables = f"[network]\nrtt = {longest_rtt_s:.5f}\n"
    for peer in range(peer_count):
        uplink = any_size(draw, least, most)
        downlink = min(uplink * draw.choice([1, 1, any_size(draw, 1, 10)]), FASTEST_LINK)
        region = regions[peer] if peer < len(regions) else draw.choice(regions)
        tables += f"[[hosts]]\ncount = 1\nregion = '{region}'\nuplink = {uplink:.0f}\ndownlink = {downlink:.0f}\n"
        tables += "reachable = false\n" if peer and draw.random() < unreachable else ""
    for place, region in enumerate(regions):
        for other in regions[:place]:
            rtt_s = draw.uniform(0.01, 0.25)
            longest_rtt_s = max(longest_rtt_s, rtt_s)
            tables += f"[[links]]\nbetween = ['{region}', '{other}']\nrtt = {rtt_s:.4f}\n"
            tables += f"bandwidth = {any_size(draw, least, FASTEST_LINK):.0f}\n" if draw.random() < 0.7 else ""
    return Network(peer_count, longest_rtt_s, tables, any_size(draw, ROUND_TRIPS_MIN, ROUND_TRIPS_MAX))


def simulate(sim: str, scenario: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "planning.toml")
        path.write_text(scenario)
        command = [sim, "--scenario", str(path), "--payload", "shadow", "--json", "--db", f"{folder}/runs.db"]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    metrics: dict[str, float] = json.loads(done.stdout)["metrics"]
    return metrics


def size_for(sim: str, network: Network) -> float:
    """The number of values for which the bound is the network's round trips."""
    tiny = 1000
    bound_s = simulate(sim, network.scenario(tiny, "num_rounds = 1"))["allreduce_bound_s"]
    values = tiny * network.longest_rtt_s / bound_s
    return max(min(values * network.round_trips, VALUES_MAX / network.peer_count), values * ROUND_TRIPS_MIN)


@dataclass(frozen=True)
class Outcome:
    over_bound: float
    over_flat: float


def measure(sim: str, seed: int) -> Outcome:
    network = random_network(seed)
    values = size_for(sim, network)
    planned, flat = (
        simulate(sim, network.scenario(values, f"num_rounds = 2\nplan = '{plan}'")) for plan in ("auto", "flat")
    )
    planned_s = planned["steady_allreduce_s"]
    return Outcome(planned_s / planned["allreduce_bound_s"], planned_s / flat["steady_allreduce_s"])


def planning(run: Runner) -> list[Row]:
    run.run_once(run.ours, "sim --preset averaging_16peers --num_rounds 1")  # only supplies the machine's description
    sim = run.ours.program("sim")[0]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        outcomes = list(pool.map(lambda seed: measure(sim, seed), range(1, NETWORK_COUNT + 1)))
    ratios = sorted(outcome.over_bound for outcome in outcomes)
    what, unit = f"sim, the second all-reduce in {NETWORK_COUNT} random networks", "x the bound"
    return [
        row(f"{what}, median", unit, statistics.median(ratios), 1.25),
        row(f"{what}, 90th percentile", unit, ratios[len(ratios) * 9 // 10 - 1], 2),
        row(f"{what}, worst", unit, ratios[-1], None),
        row(f"{what}, best", "of its time is the bound", 1 / ratios[0], 1),
        row(f"{what}, median", "x the flat scheme", statistics.median(each.over_flat for each in outcomes), None),
        row(f"{what}, worst", "x the flat scheme", max(each.over_flat for each in outcomes), 1.05),
    ]


CASES = {"planning": planning}
