"""Times single transfers of 100 MiB between two Python processes, and prints their mean as JSON.

python -m bench.transfer_python auto|tcp|borrowed noise|none METRIC
"""

import json
import multiprocessing
import sys
import time
from typing import Any

import apiary
import torch

SIZE, WARM_TRANSFERS, TRANSFERS = 100 * 2**20, 2, 10


def receive(pipe: Any, security: Any) -> None:
    out = torch.empty(SIZE, dtype=torch.int8)
    with apiary.DHT(security=security) as dht:
        while reference := pipe.recv_bytes():
            pipe.send(int(dht.fetch(reference, out=out)[-1]))


def main(how: str, security: Any, metric: str) -> None:
    pipe, far_end = multiprocessing.Pipe()
    receiver = multiprocessing.get_context("fork").Process(target=receive, args=(far_end, security), daemon=True)
    receiver.start()
    tensor, times_s = torch.ones(SIZE, dtype=torch.int8), []
    with apiary.DHT(security=security) as dht:
        for stamp in range(WARM_TRANSFERS + TRANSFERS):
            tensor[-1] = stamp
            started_s = time.perf_counter()
            reference = dht.offer(tensor, copy=how != "borrowed", transport="auto" if how == "auto" else "tcp")
            pipe.send_bytes(reference)
            if pipe.recv() != stamp:
                sys.exit("the tensor did not arrive")
            dht.release(reference)
            times_s.append(time.perf_counter() - started_s)
        pipe.send_bytes(b"")
        receiver.join()
    print(json.dumps({metric: sum(times_s[WARM_TRANSFERS:]) / TRANSFERS}))


if __name__ == "__main__":
    main(*sys.argv[1:])
