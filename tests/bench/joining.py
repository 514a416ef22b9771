"""The benchmark case for state downloads, in the simulator: how close they come to what the links allow."""

import json
import math
import random
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

from bench.processes import output_of
from bench.runner import Runner
from bench.table import SKIPPED, Baseline, Figure, Row

TOPOLOGY_COUNT = 100
MEDIAN_LIMIT = 1.25
CROWD = 63
CROWD_LIMIT = 8
# Bytes of state, bits a second of every link, and the round trip in seconds.
CROWD_LINKS = [
    (1e6, 1e6, 0.02),
    (1e6, 1e7, 0.001),
    (2e7, 1e7, 0.15),
    (2e7, 1e8, 0.3),
    (1e8, 1e8, 0.001),
    (2e8, 2e8, 0.05),
    (4e8, 1e9, 0.1),
]
# A state of a few pieces cannot be spread well, and does not meet the limit.
TINY_CROWD_LINKS = [(3e5, 1e6, 0.02), (1e5, 1e6, 0.02)]
REGIONS = "abcd"


@dataclass(frozen=True)
class Swarm:
    state_bytes: float
    joiner_count: int  # the first peers
    donor_count: int
    tables: str

    def scenario(self, seed: int) -> str:
        counts = f"num_joiners = {self.joiner_count}\nnum_donors = {self.donor_count}"
        params = f"[params]\n{counts}\nnum_parameters = {self.state_bytes // 4:.0f}\n"
        return f"workload = 'download'\nseed = {seed}\n{params}{self.tables}"


def longest_download_s(run: Runner, swarm: Swarm, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "joining.toml")
        path.write_text(swarm.scenario(seed))
        return float(json.loads(output_of(run.ours.program("bench_download", str(path))))["longest_s"])


def any_size(draw: random.Random, least: float, most: float) -> float:
    return math.exp(draw.uniform(math.log(least), math.log(most)))


def random_swarm(seed: int) -> tuple[Swarm, float]:
    """Returns a swarm with one joiner, and the 10 to 60 s that its links need for the state."""
    draw = random.Random(seed)
    donor_count = draw.randint(24, 64) if seed % 20 == 0 else draw.randint(1, 16)
    downlink = any_size(draw, 2e7, 8e8)
    typical_uplink = downlink * any_size(draw, 0.25, 4) / donor_count
    uplinks = [typical_uplink * any_size(draw, 0.2, 3) for _ in range(donor_count)]
    regions = REGIONS[: min(draw.randint(1, len(REGIONS)), donor_count + 1)]
    window = draw.choice([2.7e6, 2.7e6, 2.7e6, 1e6, 256e3])
    tables = f"[network]\ntcp_window = {window:.0f}\n"
    tables += f"[[hosts]]\ncount = 1\nregion = 'a'\ndownlink = {downlink:.0f}\n"
    for number, uplink in enumerate(uplinks, 1):
        tables += f"[[hosts]]\ncount = 1\nregion = '{regions[number % len(regions)]}'\nuplink = {uplink:.0f}\n"
    for place, region in enumerate(regions):
        for other in regions[place:]:
            rtt_s = any_size(draw, 0.001, 0.04) if other == region else draw.uniform(0.02, 0.3)
            loss = draw.choice([0, 0, 0, 1e-5, 1e-4, 1e-3])
            tables += f"[[links]]\nbetween = ['{region}', '{other}']\nrtt = {rtt_s:.4f}\nloss = {loss}\n"
    bytes_per_s = min(downlink, sum(uplinks)) / 8
    state_bytes = draw.uniform(10, 60) * bytes_per_s
    return Swarm(state_bytes, 1, donor_count, tables), state_bytes / bytes_per_s


def topology_ratio(run: Runner, seed: int) -> float:
    swarm, least_s = random_swarm(seed)
    return longest_download_s(run, swarm, seed) / least_s


def crowd_ratio(run: Runner, state_bytes: float, bits_per_s: float, rtt_s: float) -> float:
    tables = f"[network]\nuplink = {bits_per_s:.0f}\ndownlink = {bits_per_s:.0f}\nrtt = {rtt_s}\n"
    crowd_s, one_s = (longest_download_s(run, Swarm(state_bytes, count, 1, tables), 1) for count in (CROWD, 1))
    return crowd_s / one_s


def row(what: str, unit: str, ratio: float, limit: float | None) -> Row:
    against = [Baseline("limit", limit, 1)] if limit else []
    return Row(what, unit, Figure(ratio, SKIPPED), against, lower_is_better=True, release_target=None)


def joining(run: Runner) -> list[Row]:
    """The downloads are those of bench_download, with `atomic = true`."""
    run.run_once(run.ours, "sim --preset averaging_16peers --num_rounds 1")  # only supplies the machine's description
    ratios = sorted(topology_ratio(run, seed) for seed in range(1, TOPOLOGY_COUNT + 1))
    what, unit = f"sim, a download in {TOPOLOGY_COUNT} random topologies", "x what the links need"
    return [
        row(f"{what}, median", unit, statistics.median(ratios), MEDIAN_LIMIT),
        row(f"{what}, 90th percentile", unit, ratios[len(ratios) * 9 // 10 - 1], None),
        row(f"{what}, worst", unit, ratios[-1], None),
        *(
            row(
                f"sim, {CROWD} joiners of one donor, {size / 1e6:g} MB, {rate / 1e6:g} Mbit/s, {rtt_s * 1e3:g} ms",
                "x one download",
                crowd_ratio(run, size, rate, rtt_s),
                CROWD_LIMIT if (size, rate, rtt_s) in CROWD_LINKS else None,
            )
            for size, rate, rtt_s in CROWD_LINKS + TINY_CROWD_LINKS
        ),
    ]


CASES = {"joining": joining}
