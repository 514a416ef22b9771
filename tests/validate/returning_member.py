"""One peer of coming_back.py. It reads a command as a line of JSON, and prints the result as another."""

import json
import logging
import sys
from typing import Any

import apiary
import numpy as np  # type: ignore[import-not-found, unused-ignore]

LIFETIME_S = 3600


class Member:
    dht: apiary.DHT
    averager: apiary.DecentralizedAverager

    def join(self, options: dict[str, Any]) -> None:
        self.dht = apiary.DHT(**options)

    def addresses(self) -> list[str]:
        return self.dht.get_visible_maddrs()

    def store(self, key: str) -> bool:
        return self.dht.store(key, 1, apiary.get_dht_time() + LIFETIME_S)

    def finds(self, key: str) -> bool:
        return self.dht.get(key) is not None

    def start_averager(self, is_donor: bool) -> None:
        self.averager = apiary.DecentralizedAverager(
            [np.zeros(4, np.float32)],
            self.dht,
            prefix="back",
            allow_state_sharing=is_donor,
        )

    def downloads(self) -> bool:
        return self.averager.load_state_from_peers() is not None


def main() -> None:
    logging.disable(logging.WARNING)
    member = Member()
    print("null", flush=True)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(member, name)(*arguments)), flush=True)


if __name__ == "__main__":
    main()
