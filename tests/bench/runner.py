"""Runs Apiary, its release and the other implementations, and records their metrics in the database."""

import json
import os
import signal
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from bench.builds import Build
from bench.processes import RunError, output_of, output_of_ranks
from bench.table import SKIPPED, Figure

Metrics = dict[str, float]
# A run of a second or two is too noisy to be used alone.
SHORT_REPEATS = 5
# A run that measures milliseconds also depends on where the kernel has just placed its threads.
VERY_SHORT_REPEATS = 15
STOCK_RETRIES = 3  # hivemind sometimes loses a process, or deadlocks as it forks
UNITS = {
    "_per_s": "1/s",
    "_s": "s",
    "_rate": "fraction",
    "_share": "fraction",
    "_steps": "count",
    "_per_recv": "s",
    "latency_test": "s",
}


def skipped_metrics() -> Metrics:
    return defaultdict(lambda: SKIPPED)


def medians(runs: list[Metrics]) -> Metrics:
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


@dataclass(frozen=True)
class PairedMetrics:
    ours: Metrics
    release: Metrics

    def __getitem__(self, name: str) -> Figure:
        return Figure(self.ours[name], self.release[name])

    def derive(self, formula: Callable[[Metrics], float]) -> Figure:
        return Figure(formula(self.ours), formula(self.release))


@dataclass
class Runner:
    ours: Build
    release: Build | None
    with_others: bool
    round: int = 0
    # The record of our latest run. The other programs use its parameters, and are recorded under its scenario.
    latest: dict[str, Any] = field(default_factory=dict)

    def paired(self, measure: Callable[[Build], Metrics], repeats: int = 1) -> PairedMetrics:
        """Returns the medians of both builds. They take turns going first, so that drift favours neither."""
        ours: list[Metrics] = []
        release: list[Metrics] = []
        turns = [(self.ours, ours), (self.release, release)] if self.release else [(self.ours, ours)]
        for repeat in range(repeats):
            for build, runs in reversed(turns) if (self.round + repeat) % 2 else turns:
                runs.append(measure(build))
        return PairedMetrics(medians(ours), medians(release) if release else skipped_metrics())

    def apiary(self, command: str, ranks: int = 1, repeats: int = 1, new_flags: str = "") -> PairedMetrics:
        """Runs the command on both builds. The release does not get `new_flags`, which it does not know."""
        ours = f"{command} {new_flags}"
        return self.paired(lambda build: self.run_once(build, ours if build is self.ours else command, ranks), repeats)

    def run_once(
        self, build: Build, command: str, ranks: int = 1, on_start: Callable[[int], None] | None = None
    ) -> Metrics:
        line = build.program(*command.split(), "--json", "--label", build.label)
        output = output_of(line, on_start=on_start) if ranks == 1 else output_of_ranks(line, ranks)
        run = json.loads(output_of(build.program("results", "show", str(json.loads(output)["run_id"]), "--json")))
        if build is self.ours:
            self.latest = run
        else:
            output_of(self.ours.program("results", "import"), json.dumps(run | {"git_commit": build.commit}))
        return dict(run["metrics"])

    def record(self, backend: str, metrics: Metrics, build: Build | None = None) -> Metrics:
        run = {key: self.latest[key] for key in ("workload", "scenario", "params", "machine", "label", "git_commit")}
        if build and build.commit:
            run |= {"label": build.label, "git_commit": build.commit}
        units = {name: next(unit for ending, unit in UNITS.items() if name.endswith(ending)) for name in metrics}
        run |= {"backend": backend, "status": "ok", "metrics": metrics, "units": self.latest["units"] | units}
        output_of(self.ours.program("results", "import"), json.dumps(run))
        return metrics

    def other(self, backend: str, command: list[str], environment: dict[str, str] | None = None) -> Metrics:
        """Runs another implementation, which prints its metrics as JSON on its last line."""
        if not self.with_others:
            return skipped_metrics()
        return self.record(backend, json.loads(output_of(command, environment=environment).splitlines()[-1]))

    def stock(self, workload: str, backend: str = "hivemind", module: str = "stock", **more_params: float) -> Metrics:
        command = [sys.executable, "-m", f"bench.{module}", workload, json.dumps(self.latest["params"] | more_params)]
        for _ in range(STOCK_RETRIES):
            try:
                return self.other(backend, command)
            except RunError as error:
                print(error, file=sys.stderr)
        raise RunError(f"{backend} has failed {STOCK_RETRIES} times in a row")

    def time_averaging_steps(self, backend: str, command: list[str], build: Build | None = None) -> Metrics:
        """Runs two copies of step.c or step.py, and returns the median time of the steps after the first."""
        if not build and not self.with_others:
            return skipped_metrics()
        environment = build.environment if build else {}
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=os.environ | environment, start_new_session=True
        ) as first:
            try:
                assert first.stdout
                addresses = first.stdout.readline().split()
                if not addresses:
                    raise RunError(f"{' '.join(command)} has not started")
                times_s = output_of([*command, addresses[0]], environment=environment).splitlines()[2:]
            finally:
                os.killpg(first.pid, signal.SIGKILL)
        return self.record(backend, {"step_p50_s": statistics.median(map(float, times_s))}, build)

    def bare_matrix_products(self, rows: int, duration_s: float = 2) -> float:
        """Returns the forward samples a second of the fastest library, counting only the matrix products."""
        threads = str(len(os.sched_getaffinity(0)))
        environment = {"OMP_NUM_THREADS": threads, "BLIS_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": threads}
        runs = [self.stock("matmul", "pytorch", batch_size=rows, duration=duration_s)]
        for name, library in {"onednn": "libdnnl.so", "openblas": "libopenblas.so", "blis": "libblis.so"}.items():
            sizes = str(rows), str(self.latest["params"]["hid_dim"]), str(duration_s)
            runs.append(self.other(name, self.ours.program("bench_matmul", library, *sizes), environment))
        return max(run["samples_per_s"] for run in runs)
