"""PyTorch experts under each server, and each Python client: python -m bench.module_peers CASE ARGUMENTS.

It prints the metrics as JSON. Each client is a process, and waits for its answer before it calls again.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import apiary
import torch
from apiary.layers import Feedforward

HIDDEN, WARM_S, DURATION_S, TIMEOUT_S = 1024, 2, 5, 300
SERVERS = {
    "apiary": [sys.executable, "-m", "apiary.server_command"],
    "hivemind": [str(Path(sys.executable).with_name("hivemind-server"))],
}


def rate_of(call: Any) -> float:
    """Returns the calls a second between the ends of two calls, after a warm-up."""
    started_s, ends_s = time.monotonic(), list[float]()
    while len(ends_s) < 2 or ends_s[-1] - ends_s[0] < DURATION_S:
        call()
        if time.monotonic() - started_s > WARM_S:
            ends_s.append(time.monotonic())
    return (len(ends_s) - 1) / (ends_s[-1] - ends_s[0])


@torch.no_grad()  # type: ignore[misc]
def local(batch_size: int) -> float:
    module, batch = Feedforward(HIDDEN), torch.randn(batch_size, HIDDEN)
    return batch_size * rate_of(lambda: module(batch))


def run_client(package: str, shape: tuple[int, int], addresses: Any, turn: Any, barrier: Any, rates: Any) -> None:
    os.setpgid(0, 0)  # so that hivemind's own processes end with it
    torch.set_num_threads(1)
    modules = (
        importlib.import_module(package),
        importlib.import_module("hivemind.moe" if package != "apiary" else package),
    )
    batch, initial_peers = torch.randn(shape), addresses.get()
    with turn:  # daemons that start together can miss their deadline
        dht = modules[0].DHT(initial_peers, client_mode=True, start=True)
        while True:
            with contextlib.suppress(Exception):  # hivemind declares an expert before it can answer
                (expert,) = modules[1].get_experts(dht, ["expert.0"])
                expert(batch)
                break
            time.sleep(0.2)
    barrier.wait(TIMEOUT_S)
    with torch.no_grad():
        rates.put(rate_of(lambda: expert(batch)))
        while True:  # the others may still be measuring
            expert(batch)


@contextlib.contextmanager
def process_group(command: list[str]) -> Iterator[None]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def served(server: str, client: str, kind: str, shape: tuple[int, int], client_count: int) -> float:
    """Returns the calls a second of all clients."""
    context = multiprocessing.get_context("fork")
    addresses, rates = context.Queue(), context.Queue()
    arguments = client, shape, addresses, context.Semaphore(2), context.Barrier(client_count), rates
    clients = [context.Process(target=run_client, args=arguments) for _ in range(client_count)]
    with contextlib.ExitStack() as stack:
        for process in clients:
            process.start()
            assert process.pid
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
        initial_peers = stack.enter_context(apiary.DHT()).get_visible_maddrs()
        flags = f"--expert_cls {kind} --hidden_dim {shape[1]} --expert_uids expert.0 --device cpu --initial_peers"
        stack.enter_context(process_group([*SERVERS[server], *flags.split(), *initial_peers]))
        for _ in clients:
            addresses.put(initial_peers)
        return float(sum(rates.get(timeout=TIMEOUT_S) for _ in clients))


def main(case: str, *words: str) -> dict[str, float]:
    if case == "local":
        return {"samples_per_s": local(int(words[0]))}
    if case == "ffn":
        server, batch_size, client_count = words[0], int(words[1]), int(words[2])
        return {"samples_per_s": batch_size * served(server, server, "ffn", (batch_size, HIDDEN), client_count)}
    return {"calls_per_s": served(words[0], words[1], "nop", (1, 64), 1)}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
