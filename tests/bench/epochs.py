"""Times the step that ends an Optimizer's epoch: python -m bench.epochs apiary|hivemind.

Four peers sleep in place of computing, so that the cores are free for what is measured. An epoch lasts longer than
matchmaking_time, which gives hivemind its best case: the group has formed before the end.
"""

import importlib
import json
import multiprocessing
import os
import signal
import statistics
import sys
import time
from typing import Any

import torch

PEER_COUNT, VALUE_COUNT, EPOCH_COUNT, WARM_EPOCHS = 4, 4_000_000, 7, 2
BATCH_S, EPOCH_S, MATCHMAKING_S = 0.05, 4, 2


def train(package: Any, addresses: Any, times_s: Any, barrier: Any, is_first: bool) -> None:
    os.setpgid(0, 0)  # so that hivemind's own processes end with it
    torch.set_num_threads(1)
    parameters = [torch.nn.Parameter(torch.zeros(VALUE_COUNT // 8)) for _ in range(8)]
    dht = package.DHT([] if is_first else addresses.get(), start=True)
    for _ in range((PEER_COUNT - 1) * is_first):
        addresses.put([str(address) for address in dht.get_visible_maddrs()])
    optimizer = package.Optimizer(
        dht=dht,
        run_id="bench",
        target_batch_size=round(PEER_COUNT * EPOCH_S / BATCH_S),
        batch_size_per_step=1,
        params=parameters,
        optimizer=lambda groups: torch.optim.SGD(groups, lr=0.1),
        matchmaking_time=MATCHMAKING_S,
        next_chunk_timeout=20,  # with its default, matchmaking_time, hivemind drops slow members
    )
    for parameter in parameters:
        parameter.grad = torch.full_like(parameter, 1.0 + is_first)
    barrier.wait()
    ends_s = []
    while (epoch := optimizer.local_epoch) < EPOCH_COUNT:
        time.sleep(BATCH_S)
        started_s = time.perf_counter()
        optimizer.step()
        if optimizer.local_epoch > epoch >= WARM_EPOCHS:
            ends_s.append(time.perf_counter() - started_s)
    times_s.put((ends_s, float(parameters[0].data[0])))
    time.sleep(600)


def main() -> None:
    package, context = importlib.import_module(sys.argv[1]), multiprocessing.get_context("fork")
    addresses, times_s, barrier = context.Queue(), context.Queue(), context.Barrier(PEER_COUNT)
    peers = [
        context.Process(target=train, args=(package, addresses, times_s, barrier, peer == 0))
        for peer in range(PEER_COUNT)
    ]
    try:
        for peer in peers:
            peer.start()
        results = [times_s.get(timeout=300) for _ in peers]
    finally:
        for peer in peers:
            if peer.pid:
                os.killpg(peer.pid, signal.SIGKILL)
    values = [value for _, value in results]
    # Now and then one of hivemind's peers misses a round, which the median leaves out.
    if sys.argv[1] == "apiary" and max(values) - min(values) > 1e-4:
        sys.exit(f"the peers have not averaged their gradients: they end with {values}")
    print(json.dumps({"epoch_end_s": statistics.median(time_s for ends_s, _ in results for time_s in ends_s)}))


if __name__ == "__main__":
    main()
