"""Rounds to consensus through the real matchmaking, beside the numerical model of Moshpit SGD (arXiv:2103.03239)."""

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from validate.programs import Runner
from validate.section import Section
from validate.tables import number, read_table

GROUP_SIZE = 32
VARIANCES = ("1e-4", "1e-9")
FAILURE_PROBABILITIES = (0, 0.005, 0.01)
# A simulated run gets this many more rounds than ideal matchmaking needs.
SPARE_ROUNDS = 3
IDEAL_TRIALS = 200
IDEAL_ROUNDS_MAX = 50


def ideal_rounds(peers: int, sit_out_probability: float, rng: random.Random) -> list[int]:
    """Returns the rounds to reach each of VARIANCES with Apiary's group keys and perfect matchmaking.

    Peers start spread evenly over the keys, and each member of a group moves to a different one of 32 places. A peer
    that sits out keeps its key. Peers that do not fit into a full group form another.
    """
    key_count = 1 << math.ceil(math.log2(peers / GROUP_SIZE))
    keys = [peer % key_count for peer in range(peers)]
    values = [rng.gauss(0, 1) for _ in range(peers)]
    reached: dict[str, int] = {}
    for round_number in range(1, IDEAL_ROUNDS_MAX + 1):
        by_key = defaultdict(list)
        for peer in rng.sample(range(peers), peers):
            if rng.random() >= sit_out_probability:
                by_key[keys[peer]].append(peer)
        for present in by_key.values():
            for group in (present[first : first + GROUP_SIZE] for first in range(0, len(present) - 1, GROUP_SIZE)):
                mean = statistics.fmean(values[peer] for peer in group)
                for peer, place in zip(group, rng.sample(range(GROUP_SIZE), len(group)), strict=True):
                    values[peer], keys[peer] = mean, place % key_count
        mean = statistics.fmean(values)
        variance = statistics.fmean((value - mean) ** 2 for value in values)
        reached = {limit: round_number for limit in VARIANCES if variance <= float(limit)} | reached
        if len(reached) == len(VARIANCES):
            break
    return [reached.get(limit, IDEAL_ROUNDS_MAX) for limit in VARIANCES]


def mean_rounds(counts: Iterable[float | None], rounds: int) -> str:
    """Formats the mean. A run that never reached the variance counts as one round more than it ran."""
    counts = list(counts)
    return f"{'over ' * (None in counts)}{statistics.fmean(count or rounds + 1 for count in counts):.1f}"


def compare_consensus(runner: Runner, data: Path, seeds: int) -> Section:
    names = [f"rounds_to_{limit}" for limit in VARIANCES]
    columns = [f"to {limit}: {source}" for limit in VARIANCES for source in ("published", "ideal", "sim")]
    section = Section(["peers", "sit out", *columns, "full steps"])
    for row in read_table(data / "moshpit_iterations.csv", "peers", "failure_probability", "method", *names):
        peers, probability = int(number(row, "peers")), number(row, "failure_probability")
        if row["method"] != "moshpit" or probability not in FAILURE_PROBABILITIES:
            continue
        rng = random.Random(1)
        trials = [ideal_rounds(peers, probability, rng) for _ in range(IDEAL_TRIALS)]
        ideals = [statistics.fmean(counts) for counts in zip(*trials, strict=True)]
        rounds = round(max(ideals)) + SPARE_ROUNDS
        params = {
            "num_peers": peers,
            "target_group_size": GROUP_SIZE,
            "sit_out_probability": probability,
            "num_rounds": rounds,
            "num_parameters": 16,
            "compression": "none",
            "spawn_dtime": 0,
            "averaging_expiration": "2 s",
        }
        scenario = {"workload": "averaging", "params": params}
        runs = [runner.sim(scenario, "--seed", str(seed + 1)) for seed in range(seeds)]
        cells = [str(peers), f"{probability:.1%}"]
        for name, ideal in zip(names, ideals, strict=True):
            cells += [row[name], f"{ideal:.1f}", mean_rounds((run.get(name) for run in runs), rounds)]
        section.rows.append([*cells, f"{statistics.fmean(run['step_success_rate'] for run in runs):.2%}"])
    return section
