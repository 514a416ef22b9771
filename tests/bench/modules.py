"""The benchmark cases for PyTorch experts: apiary-server, and the Python client."""

import json
import sys

from bench.processes import output_of
from bench.runner import Metrics, Runner, skipped_metrics
from bench.table import SKIPPED, Baseline, Figure, Row

CLIENTS = 8


def measure(run: Runner, backend: str, arguments: str) -> Metrics:
    if not run.with_others and not backend.startswith("apiary"):
        return skipped_metrics()
    command = [sys.executable, "-m", "bench.module_peers", *arguments.split()]
    return run.record(backend, json.loads(output_of(command, "", run.ours.environment, may_idle=True).splitlines()[-1]))


def name_scenario(run: Runner, preset: str, batch_size: int, client_count: int) -> None:
    """This run only supplies the scenario under which the next figures are recorded."""
    sizes = f"--batch_size {batch_size} --num_clients {client_count} --num_experts 1 --num_batches_per_client 1"
    run.run_once(run.ours, f"real --preset {preset} {sizes} --device cpu")


def module_server(run: Runner) -> list[Row]:
    """Each server has its own package's clients. The module without a network gets the batch that one client sends."""
    rows = []
    for batch_size, client_count in (1, CLIENTS), (32, CLIENTS), (2048, 2):
        name_scenario(run, "ffn_forward", batch_size, client_count)
        ours, stock, local = (
            measure(run, backend, arguments)["samples_per_s"]
            for backend, arguments in [
                ("apiary-python", f"ffn apiary {batch_size} {client_count}"),
                ("hivemind", f"ffn hivemind {batch_size} {client_count}"),
                ("pytorch", f"local {batch_size}"),
            ]
        )
        against = [
            Baseline("no network", local, 0.9),
            Baseline("hivemind-server", stock, 3 if batch_size <= 32 else None),
        ]
        what = f"a PyTorch `ffn` under `apiary-server`, {client_count} clients with batches of {batch_size}"
        rows.append(Row(what, "samples/s", Figure(ours, SKIPPED), against))
    return rows


def module_client(run: Runner) -> list[Row]:
    name_scenario(run, "nop", 1, 1)
    ours = measure(run, "apiary-python", "nop apiary apiary")["calls_per_s"]
    against = [
        Baseline(f"hivemind's client, {words}", measure(run, "hivemind", f"nop {server} hivemind")["calls_per_s"], 5)
        for server, words in (("apiary", "the same server"), ("hivemind", "its own server"))
    ]
    return [Row("one Python client, one row of 64 values to `nop`", "calls/s", Figure(ours, SKIPPED), against)]


CASES = {"module_server": module_server, "module_client": module_client}
