"""One peer of relay.py: python -m bench.relay_member STATE_BYTES RELAY...

It shares a state. For each line of input it downloads the other's, and prints the seconds, or null after a failure.
"""

import json
import sys
import time

import apiary
import numpy as np  # type: ignore[import-not-found, unused-ignore]

values = np.random.default_rng().random(int(sys.argv[1]) // 4, np.float32)
with (
    apiary.DHT(sys.argv[2:], host_maddrs="/ip4/0.0.0.0/tcp/0", use_auto_relay=True) as dht,
    apiary.DecentralizedAverager([values], dht, start=True, prefix="relay") as averager,
):
    print("ready", flush=True)
    for _ in sys.stdin:
        with averager.get_tensors():
            values += 1  # or it would hold all pieces already
        started_s = time.monotonic()
        state = averager.load_state_from_peers()
        print(json.dumps(time.monotonic() - started_s if state else None), flush=True)
