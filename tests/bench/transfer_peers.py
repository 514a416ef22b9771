"""The transfer workload on Gloo and on Ray.

Takes gloo, ray-gloo or ray-store, and {label: [bytes, transfers]} as JSON. Prints the metrics.
"""

import datetime
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as distributed

Sizes = dict[str, list[int]]
NEW, SAME, LATENCY = "throughput_new_send_per_recv", "throughput_same_send_per_recv", "latency_test"
LATENCY_TRANSFERS = 10
TIMEOUT_S = 120


def timed(action: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def gloo_pass(rank: int, tensor: Any, transfers: int) -> None:
    """All transfers are posted at once, from one buffer and into one, and the receiver answers the last."""
    post = distributed.irecv if rank else distributed.isend
    for work in [post(tensor, 1 - rank) for _ in range(transfers)]:
        work.wait()
    answer = tensor[-1:].clone()
    (distributed.send if rank else distributed.recv)(answer, 1 - rank)
    if answer.item() != 1:
        raise SystemExit("Gloo's tensor did not arrive")


def gloo_rank(rank: int, folder: str, sizes: Sizes) -> None:
    timeout = datetime.timedelta(seconds=TIMEOUT_S)
    distributed.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    metrics = {}
    for label, (size, transfers) in sizes.items():
        tensor = torch.full((size,), 1 - rank, dtype=torch.int8)
        gloo_pass(rank, tensor, transfers if size < 2**24 else 1)
        metrics[f"tcp-{label}-{SAME}"] = timed(gloo_pass, rank, tensor, transfers)
    distributed.destroy_process_group()
    if rank == 0:
        print(json.dumps(metrics))


def on_gloo(sizes: Sizes) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(gloo_rank, (folder, sizes), nprocs=2, start_method="fork")


class Peer:
    def make(self, size: int) -> Any:
        return torch.ones(size, dtype=torch.int8)

    def take(self, tensor: Any) -> int:
        return int(tensor[-1].item())


def on_ray(sizes: Sizes, over_gloo: bool) -> None:
    import ray
    from ray.experimental.collective import create_collective_group

    actor = ray.remote(num_cpus=0, enable_tensor_transport=True)(Peer)
    # Room for all that is issued at once, so that nothing spills to the disk.
    store_bytes = max(size * (transfers + 1) for size, transfers in sizes.values()) * 5 // 4 + 2**28
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        ray.init(
            include_dashboard=False,
            object_store_memory=2**28 if over_gloo else store_bytes,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        sender, receiver = actor.remote(), actor.remote()
        if over_gloo:
            create_collective_group([sender, receiver], "gloo")
        make = sender.make.options(tensor_transport="gloo") if over_gloo else sender.make

        def move(size: int, tensors: int, transfers_of_each: int = 1) -> None:
            made = (make.remote(size) for _ in range(tensors))
            answers = [receiver.take.remote(tensor) for tensor in made for _ in range(transfers_of_each)]
            if set(ray.get(answers, timeout=TIMEOUT_S)) != {1}:
                raise SystemExit("Ray's tensor did not arrive")

        metrics = {}
        for label, (size, transfers) in sizes.items():
            stem, singles = f"{'tcp' if over_gloo else 'shm'}-{label}", min(transfers, LATENCY_TRANSFERS)
            move(size, 1)
            metrics[f"{stem}-{NEW}"] = timed(move, size, transfers)
            metrics[f"{stem}-{SAME}"] = timed(move, size, 1, transfers)
            metrics[f"{stem}-{LATENCY}"] = sum(timed(move, size, 1) for _ in range(singles)) / singles
        ray.shutdown()
    print(json.dumps(metrics))


if __name__ == "__main__":
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "RAY_USAGE_STATS_ENABLED": "0"}
    if sys.argv[1] == "gloo":
        on_gloo(json.loads(sys.argv[2]))
    else:
        on_ray(json.loads(sys.argv[2]), over_gloo=sys.argv[1] == "ray-gloo")
