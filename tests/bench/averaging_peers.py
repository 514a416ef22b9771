"""The averaging workload on stock hivemind or on Gloo.

python -m bench.averaging_peers hivemind|gloo PARAMS_JSON prints the metrics.
"""

import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from hivemind.averaging import DecentralizedAverager
from hivemind.compression import Float16Compression
from hivemind.dht import DHT

Params = dict[str, Any]
MATCHMAKING_S = 5  # hivemind's default; a group that lacks a peer waits this long
durations_s: "multiprocessing.SimpleQueue[float]" = multiprocessing.SimpleQueue()


class TimedAverager(DecentralizedAverager):  # type: ignore[misc]
    async def _aggregate_with_group(self, *arguments: Any, **options: Any) -> Any:
        started_s = time.perf_counter()
        gathered = await super()._aggregate_with_group(*arguments, **options)
        durations_s.put(time.perf_counter() - started_s)
        return gathered


def layers(params: Params) -> list[Any]:
    h = params["hid_size"]
    shapes = [[h, 3 * h], [3 * h], [3 * h], [h, h], [h], [h], [h, 4 * h], [4 * h], [4 * h], [2, h, h, 2], [h], [h], [h]]
    return [torch.randn(shape) for shape in shapes * params["num_layers"]]


def hivemind(params: Params) -> None:
    """Times only the all-reduce. Barriers, new group keys and staggered starts help hivemind to form full groups."""
    count, size = params["num_peers"], params["target_group_size"]
    root, barrier = DHT(start=True), threading.Barrier(count, timeout=100)
    dhts = [DHT(root.get_visible_maddrs(), start=True) for _ in range(count)]
    averagers = [
        TimedAverager(
            layers(params),
            dht,
            prefix="benchmark",
            target_group_size=size,
            min_matchmaking_time=MATCHMAKING_S,
            request_timeout=params["request_timeout"],
            compression=Float16Compression(),
            start=True,
        )
        for dht in dhts
    ]

    def work(peer: int) -> None:
        for number in range(params["num_rounds"]):
            group = peer // size if number % 2 else peer % (count // size)
            averagers[peer].set_group_bits(f"{number:016b}{group:016b}")
            time.sleep(peer * params["spawn_dtime"])
            with contextlib.suppress(Exception):  # a peer sometimes finds no group, and is then not timed
                averagers[peer].step(timeout=2 * MATCHMAKING_S, allow_retries=False)
            barrier.wait()

    with ThreadPoolExecutor(count) as threads:
        list(threads.map(work, range(count)))
    for process in multiprocessing.active_children():  # hivemind's own shutdown sometimes hangs
        process.kill()


def gloo_rank(rank: int, params: Params, store_path: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{store_path}", rank=rank, world_size=params["num_peers"])
    values = torch.randn(params["num_parameters"])
    for _ in range(params["num_rounds"]):
        torch.distributed.barrier()
        started_s = time.perf_counter()
        torch.distributed.all_reduce(values)
        durations_s.put(time.perf_counter() - started_s)
        values /= params["num_peers"]


def gloo(params: Params) -> None:
    with tempfile.TemporaryDirectory() as folder:
        arguments = (params, f"{folder}/meeting")
        torch.multiprocessing.start_processes(gloo_rank, arguments, params["num_peers"], start_method="fork")


if __name__ == "__main__":
    torch.set_num_threads(1)
    {"hivemind": hivemind, "gloo": gloo}[sys.argv[1]](json.loads(sys.argv[2]))
    times_s = []
    while not durations_s.empty():
        times_s.append(durations_s.get())
    print(
        json.dumps({"mean_allreduce_time_s": statistics.mean(times_s), "allreduce_p50_s": statistics.median(times_s)}),
        flush=True,
    )
    os._exit(0)
