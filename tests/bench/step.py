"""Times averaging steps like step.c, from Python: python -m bench.step apiary|hivemind VALUES STEPS [ADDRESS]."""

import importlib
import sys
import time

import torch

package, (size, steps), addresses = sys.argv[1], map(int, sys.argv[2:4]), sys.argv[4:]
dht = importlib.import_module("hivemind.dht" if package == "hivemind" else package).DHT(addresses, start=True)
averager = importlib.import_module("hivemind.averaging" if package == "hivemind" else package).DecentralizedAverager(
    [torch.full([size], 3.0 + len(addresses))], dht, prefix="step", target_group_size=2, start=True
)
print(*dht.get_visible_maddrs(), flush=True)
for _ in range(steps):
    started_s = time.perf_counter()
    averager.step(timeout=100)
    print(time.perf_counter() - started_s)
with averager.get_tensors() as (values,):
    assert values[0] == values[-1] == 3.5
averager.shutdown()
dht.shutdown()
