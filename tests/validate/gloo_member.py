"""One rank of Gloo's all-reduce: python -m validate.gloo_member RANK SIZE VALUES STEPS FILE prints its times."""

import datetime
import json
import os
import sys
import time

import torch

TIMEOUT = datetime.timedelta(minutes=2)


def main(rank: int, size: int, value_count: int, step_count: int, store_path: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "out"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store_path}", TIMEOUT, size, rank)
    values, times_s = torch.randn(value_count), []
    for _ in range(step_count):
        torch.distributed.barrier()
        started_s = time.perf_counter()
        torch.distributed.all_reduce(values)
        times_s.append(time.perf_counter() - started_s)
    torch.distributed.barrier()
    print(json.dumps(times_s), flush=True)
    os._exit(0)  # Gloo's threads sometimes abort an orderly exit


if __name__ == "__main__":
    rank, size, value_count, step_count = map(int, sys.argv[1:5])
    main(rank, size, value_count, step_count, sys.argv[5])
