"""The benchmark cases for training: an Optimizer's epoch against hivemind's, and the algorithms in the simulator."""

import json
import sys

from bench.processes import output_of
from bench.runner import Runner
from bench.table import SKIPPED, Baseline, Figure, Row

BILLION = "sim --preset training_diloco --num_parameters 1e9 --compute_time 20s --num_rounds 10"


def optimizer(run: Runner) -> list[Row]:
    # This run only supplies the scenario under which the epochs below are recorded.
    run.run_once(run.ours, "real --preset training_diloco --num_peers 4 --num_rounds 1 --algorithm data_parallel")

    def measure(backend: str, package: str) -> float:
        output = output_of([sys.executable, "-m", "bench.epochs", package], "", run.ours.environment, may_idle=True)
        return run.record(backend, json.loads(output))["epoch_end_s"]

    figure = Figure(measure("apiary-python", "apiary"), SKIPPED)
    stock = measure("hivemind", "hivemind") if run.with_others else SKIPPED
    what = "the end of an `Optimizer`'s epoch, 4 processes x 4 million parameters"
    return [Row(what, "s", figure, [Baseline("hivemind", stock, 5)], lower_is_better=True)]


def sim_training(run: Runner) -> list[Row]:
    diloco, streaming, sparse = (
        run.run_once(run.ours, f"{BILLION} --algorithm {name}")
        for name in ("diloco", "streaming_diloco", "sparse_loco")
    )
    what = "sim, a billion parameters on 8 hosts with 100 Mbit/s"
    against = [Baseline("limit", 95, 1), Baseline("DiLoCo", 100 * diloco["utilization"], 95 / 80)]
    message = Figure(sparse["message_bytes"] / 1e6, SKIPPED)
    return [
        Row(f"{what}, streaming", "% utilization", Figure(100 * streaming["utilization"], SKIPPED), against),
        Row("the same, a SparseLoCo message", "MB", message, [Baseline("float32", 4000, 100)], lower_is_better=True),
    ]


CASES = {"optimizer": optimizer, "sim_training": sim_training}
