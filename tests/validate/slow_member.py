"""One averaging peer of slow_links.py: python -m validate.slow_member PLAN_JSON.

It prints its address, steps once it has read a line, prints a line of JSON for each step, and stays until its input
closes, since the others may still need it.
"""

import json
import signal
import sys
import time
from typing import Any

import apiary
import numpy as np  # type: ignore[import-not-found, unused-ignore]


def values_of(rank: int, step: int, count: int) -> Any:
    return np.random.default_rng([rank, step]).standard_normal(count, np.float32)


def take_step(averager: apiary.DecentralizedAverager, plan: dict[str, Any], step: int) -> dict[str, object]:
    size, count = plan["group_size"], plan["value_count"]
    with averager.get_tensors() as (values,):
        values[:] = values_of(plan["rank"], step, count)
    started_s = time.monotonic()
    try:
        result = averager.step(timeout=plan["search_timeout_s"])
        fault = "" if result.status == "full" else f"{result.status}: {'; '.join(result.lost.values())}"
        if not fault and len(result) != size:
            fault = f"a group of {len(result)}"
    except apiary.AveragingError as error:
        fault = f"failed: {error}"
    time_s = time.monotonic() - started_s
    mean = sum(values_of(rank, step, count) for rank in range(size)) / size
    if not fault and not np.allclose(values, mean, rtol=0, atol=1e-5):
        fault = "full, but with a wrong mean"
    return {"time_s": time_s, "fault": fault}


def main() -> None:
    plan = json.loads(sys.argv[1])
    signal.alarm(plan["limit_s"])
    with (
        apiary.DHT(plan["initial_peers"], host_maddrs=f"/ip4/{plan['address']}/tcp/0") as dht,
        apiary.DecentralizedAverager(
            [np.zeros(plan["value_count"], np.float32)],
            dht,
            prefix="slow",
            target_group_size=plan["group_size"],
            min_group_size=plan["group_size"],
        ) as averager,
    ):
        print(dht.get_visible_maddrs()[0], flush=True)
        if not sys.stdin.readline():
            return
        time.sleep(plan["start_s"])
        for step in range(plan["step_count"]):
            print(json.dumps(take_step(averager, plan, step)), flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main()
