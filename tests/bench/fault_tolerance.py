"""The benchmark cases for all-or-nothing steps: how fast they recover, and what they cost. Each runs one round."""

import itertools
import json
import re
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import tomllib

from bench.builds import Build
from bench.processes import RunError, output_of
from bench.runner import SHORT_REPEATS, Metrics, PairedMetrics, Runner, medians, skipped_metrics
from bench.table import SKIPPED, Baseline, Figure, Row

VALUE_COUNT = 10_000_000
WHAT = "4 processes x 10 million values, unencrypted"
LOOPBACK = (
    f"real --preset averaging_16peers --num_peers 4 --num_parameters {VALUE_COUNT} --spawn_dtime 0 "
    "--security none --compression none"
)
CONTINENTS = Path(__file__).parents[2] / "scenarios/averaging_4continents.toml"
MODELS = {"560 million values": "", "10,000 values": "--num_parameters 1e4 --num_rounds 20"}
LEADER, FOLLOWER = 0, 3  # the leader is also the peer that started the swarm
BETWEEN_STEPS, WITHIN_A_STEP = [0.0], [0.3, 0.7]  # shares of a healthy step
# A row has the worst of its moments.
KILLS = {
    "SIGKILL of a follower between steps": (FOLLOWER, BETWEEN_STEPS),
    "SIGKILL of a follower within a step": (FOLLOWER, WITHIN_A_STEP),
    "SIGKILL of the leader and first peer between steps": (LEADER, BETWEEN_STEPS),
    "SIGKILL of the leader and first peer within a step": (LEADER, WITHIN_A_STEP),
}

Trial = tuple[PairedMetrics, Metrics]  # Apiary's, and torchft's


def run_trial(run: Runner, signal_name: str, victim: int, moment: float) -> Trial:
    def measure(name: str, build: Build | None = None) -> Metrics:
        arguments = [name, str(VALUE_COUNT), signal_name, str(victim), str(moment)]
        output = output_of(
            [sys.executable, "-m", "bench.recovery_trial", *arguments],
            environment=build.environment if build else None,
            may_idle=True,
        )
        return run.record("apiary-python" if build else name, json.loads(output.splitlines()[-1]), build)

    apiary = run.paired(lambda build: measure("apiary", build))
    # Even a healthy step of the release leaves other last bits on each peer, so its times are to the right mean only.
    if apiary.ours["diverged_steps"]:
        raise RunError(f"after a {signal_name} of process {victim} at {moment:.0%} of a step, survivors' bits differ")
    return apiary, measure("torchft") if run.with_others else skipped_metrics()


def summary(trials: Sequence[Trial], key: str, of: Callable[[list[float]], float]) -> tuple[Figure, float]:
    """Returns one figure of all trials for both builds, and one for torchft."""
    ours, release, torchft = (
        of(list(values))
        for values in zip(*((pair.ours[key], pair.release[key], theirs[key]) for pair, theirs in trials), strict=True)
    )
    return Figure(ours, release), torchft


def recovery(run: Runner) -> list[Row]:
    """Times whole steps through the Python package, matchmaking included, with `atomic` unset."""
    run.run_once(run.ours, f"{LOOPBACK} --num_rounds 1")  # only supplies the scenario under which trials are recorded
    kills = {
        what: [run_trial(run, "SIGKILL", victim, moment) for moment in moments]
        for what, (victim, moments) in KILLS.items()
    }
    stop = run_trial(run, "SIGSTOP", FOLLOWER, 0.5)
    all_kills = [trial for trials in kills.values() for trial in trials]
    healthy_s, torchft_healthy_s = summary([*all_kills, stop], "step_p50_s", statistics.median)

    def row(what: str, trials: Sequence[Trial], key: str, *limit: Baseline) -> Row:
        time_s, torchft_s = summary(trials, key, max)
        return Row(what, "s", time_s, [*limit, Baseline("torchft", torchft_s, None)], True, release_target=None)

    soon = Baseline("1 s and two healthy steps", 1 + 2 * healthy_s.ours, 1)
    # Later steps are compared within their own trial, since a machine's speed drifts.
    worst = max(all_kills, key=lambda trial: trial[0].ours["mean_later_step_time_s"] / trial[0].ours["step_p50_s"])
    as_before = Baseline("1.2 healthy steps", 1.2 * worst[0].ours["step_p50_s"], 1)
    torchft = Baseline("torchft", torchft_healthy_s, 1)
    return [
        Row(f"a healthy step, {WHAT}, `atomic` unset", "s", healthy_s, [torchft], True, release_target=None),
        *(row(f"from a {what} to one result", trials, "recovery_time_s", soon) for what, trials in kills.items()),
        row("later steps, after the worst of those kills", [worst], "mean_later_step_time_s", as_before),
        row("from a SIGSTOP of a follower within a step to one result", [stop], "recovery_time_s"),
    ]


def with_and_without_agreement(run: Runner, command: str, ranks: int = 1, repeats: int = 1) -> tuple[Metrics, Metrics]:
    """Returns the medians with `atomic` unset and false. They take turns going first, so drift favours neither."""
    unset: list[Metrics] = []
    plain: list[Metrics] = []
    turns = [(command, unset), (f"{command} --atomic false", plain)]
    for repeat in range(repeats):
        for line, runs in reversed(turns) if (run.round + repeat) % 2 else turns:
            runs.append(run.run_once(run.ours, line, ranks))
            if runs[-1]["step_success_rate"] != 1:
                raise RunError(f"not every step of {line} was full, so its times do not compare")
    return medians(unset), medians(plain)


def longest_round_trip_ms() -> float:
    return max(float(link["rtt"].removesuffix(" ms")) for link in tomllib.loads(CONTINENTS.read_text())["links"])


def between_continents(run: Runner, peer_count: int, flags: str) -> tuple[Metrics, Metrics]:
    """Simulates one group, spread evenly. The preset has one host on each continent, and no flag changes that."""
    scenario, host_count = re.subn("count = 1\n", f"count = {peer_count // 4}\n", CONTINENTS.read_text(), count=4)
    assert host_count == 4
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, CONTINENTS.name)
        path.write_text(scenario)
        command = f"sim --scenario {path} --num_peers {peer_count} --target_group_size {peer_count} {flags}"
        command += " --plan flat"  # as a step without agreement always is
        return with_and_without_agreement(run, command)


def agreement_row(what: str, unset_ms: float, plain_ms: float, limit: Baseline) -> Row:
    against = [limit, Baseline("`atomic = false`", plain_ms, None)]
    return Row(f"{what}, `atomic` unset", "ms a step", Figure(unset_ms, SKIPPED), against, True, release_target=None)


def agreement(run: Runner) -> list[Row]:
    """Measures what agreement adds to a healthy step. A group of more than four needs one more message for it."""
    both = with_and_without_agreement(run, f"{LOOPBACK} --num_rounds 20", 4, SHORT_REPEATS)
    unset_ms, plain_ms = (1e3 * metrics["step_p50_s"] for metrics in both)
    rows = [agreement_row(WHAT, unset_ms, plain_ms, Baseline("15% above `atomic = false`", 1.15 * plain_ms, 1))]
    for peer_count, (model, flags) in itertools.product((4, 8, 16), MODELS.items()):
        both = between_continents(run, peer_count, flags)
        unset_ms, plain_ms = (1e3 * metrics["mean_step_time_s"] for metrics in both)
        limit_ms = plain_ms + 2 * longest_round_trip_ms()
        limit = Baseline("two round trips above `atomic = false`", limit_ms, 1)
        what = f"sim `{CONTINENTS.stem}`, {peer_count} peers x {model}"
        rows.append(agreement_row(what, unset_ms, plain_ms, limit))
    return rows


CASES: dict[str, Callable[[Runner], list[Row]]] = {case.__name__: case for case in (recovery, agreement)}
