"""The benchmark cases for relays, between network namespaces. Each case runs one round."""

import json
import sys
import time
from collections.abc import Callable

from bench.runner import Runner
from bench.table import SKIPPED, Baseline, Figure, Row
from validate.nat_network import NatNetwork

LINK_BITS_PER_S = 200e6
STATE_BYTES = 200e6
UNLIMITED = ("--relay_max_bytes", "unlimited", "--relay_max_time", "unlimited")
FAILOVER_LIMIT_S = 10


def start_member(network: NatNetwork, host: int, state_bytes: float, relays: list[str]) -> Callable[[], float | None]:
    """Returns a function that has it download the other's state, and gives the seconds, or None after a failure."""
    member = network.start(host, sys.executable, "-m", "bench.relay_member", int(state_bytes), *relays).await_ready()

    def download() -> float | None:
        print(file=member.process.stdin, flush=True)
        time_s: float | None = json.loads(member.read_line())
        return time_s

    return download


def download_bits_per_s(kind: str) -> float:
    with NatNetwork(["public", kind, kind], LINK_BITS_PER_S) as network:
        relays = network.start_peer(0, "dht", "--relay_service", *UNLIMITED).addresses[:1]
        start_member(network, 1, STATE_BYTES, relays)
        time_s = start_member(network, 2, STATE_BYTES, relays)()
        assert time_s and (network.received_bytes(0) > STATE_BYTES) == (kind == "symmetric")
        return 8 * STATE_BYTES / time_s


def failover_s(is_silent: bool) -> float:
    """Returns how long two peers that use a relay cannot reach each other after it has died."""
    with NatNetwork(["public", "public", "symmetric", "symmetric"]) as network:
        peers = [network.start_peer(0, "dht", "--relay_service")]
        peers.append(network.start_peer(1, "dht", "--relay_service", "--initial_peers", peers[0].addresses[0]))
        relays = [peer.addresses[0] for peer in peers]
        start_member(network, 2, 4e6, relays)
        download = start_member(network, 3, 4e6, relays)
        assert download()
        used = max(0, 1, key=network.received_bytes)
        if is_silent:
            network.unplug(used)
        peers[used].process.kill()
        died_s = time.monotonic()
        while not download():
            assert time.monotonic() - died_s < 10 * FAILOVER_LIMIT_S
        assert network.received_bytes(1 - used) > 4e6
        return time.monotonic() - died_s


def relay(_: Runner) -> list[Row]:
    direct = Baseline("a direct one", download_bits_per_s("public") / 1e6, 0.9)
    rate = Figure(download_bits_per_s("symmetric") / 1e6, SKIPPED)
    limit = Baseline("limit", FAILOVER_LIMIT_S, 1)
    return [
        Row("a download through a relay, on links of 200 Mbit/s", "Mbit/s", rate, [direct], release_target=None),
        *(
            Row(f"a download after the relay {what}", "s", Figure(failover_s(is_silent), SKIPPED), [limit], True, None)
            for what, is_silent in (("is killed", False), ("falls silent", True))
        ),
    ]


CASES: dict[str, Callable[[Runner], list[Row]]] = {"relay": relay}
