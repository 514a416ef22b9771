"""One peer of downloads.py: python -m validate.download_member PLAN_JSON.

It prints its address. The input line "step" makes it step from then on, and "download" is answered by a line of JSON.
"""

import contextlib
import json
import logging
import signal
import sys
import threading
import time
from typing import Any

import apiary
import numpy as np  # type: ignore[import-not-found, unused-ignore]

STEP_PERIOD_S = 0.5
JOINER_SEED = 1 << 32  # the donors' seeds are their revisions


def values_of(seed: int, count: int) -> Any:
    return np.random.default_rng(seed).random(count, np.float32)


class Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def download(averager: apiary.DecentralizedAverager, values: Any, warnings: Warnings) -> dict[str, object]:
    started_s = time.monotonic()
    state = averager.load_state_from_peers()
    time_s, revision = time.monotonic() - started_s, averager.revision
    seeds = (revision, revision + 1) if revision else (0,)  # a stepping donor writes its next values ahead of the step
    return {
        "time_s": time_s,
        "is_exact": bool(state and any(np.array_equal(values, values_of(seed, len(values))) for seed in seeds)),
        "donor_bytes": sorted(state.donors.values(), reverse=True) if state else [],
        "warnings": warnings.messages,
    }


def keep_stepping(averager: apiary.DecentralizedAverager, values: Any) -> None:
    """Two such donors change all of their values in each round, since the mean of equal values is those values."""
    while True:
        with averager.get_tensors():
            values[:] = values_of(averager.revision + 1, len(values))
        with contextlib.suppress(apiary.AveragingError):  # the other donor is killed at the end
            averager.step()
        time.sleep(STEP_PERIOD_S)


def main() -> None:
    plan = json.loads(sys.argv[1])
    signal.alarm(plan["limit_s"])
    warnings = Warnings()
    logging.getLogger("apiary").addHandler(warnings)
    values = values_of(0 if plan["is_donor"] else JOINER_SEED, plan["value_count"])
    with (
        apiary.DHT(plan["initial_peers"], host_maddrs=f"/ip4/{plan['address']}/tcp/0") as dht,
        apiary.DecentralizedAverager([values], dht, prefix="download", target_group_size=2) as averager,
    ):
        print(dht.get_visible_maddrs()[0], flush=True)
        for line in sys.stdin:
            if line == "step\n":
                threading.Thread(target=keep_stepping, args=(averager, values), daemon=True).start()
            else:
                print(json.dumps(download(averager, values, warnings)), flush=True)


if __name__ == "__main__":
    main()
