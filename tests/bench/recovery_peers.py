"""One process of the recovery benchmark, on Apiary's Python package or on torchft over Gloo."""

import logging
import os
import socket
from datetime import timedelta
from typing import Any, Protocol

PROCESS_COUNT = 4
# torchft's defaults are 5 s and 60 s. These are about as short as healthy steps on two busy cores allow.
HEARTBEAT_PERIOD = timedelta(seconds=0.05)
HEARTBEAT_TIMEOUT_MS = 300
GLOO_TIMEOUT = timedelta(seconds=0.5)
QUORUM_TICK_MS = 10
# The lighthouse waits this long only for processes whose heartbeats still come, so a shorter time gains nothing.
JOIN_TIMEOUT_MS = 5000
SEARCH_TIMEOUT_S = 30


class Peer(Protocol):
    address: str  # for later processes to join through; empty if they need none

    def step(self) -> bool:
        """Averages the values in place, and returns whether the caller is told to use the result."""


class ApiaryPeer:
    """Joins through all earlier processes. The swarm has no other peer, so the one that started it may die too."""

    def __init__(self, values: Any, addresses: list[str]) -> None:
        import apiary

        self.failure = apiary.AveragingError
        dht = apiary.DHT(addresses, security="none")
        self.averager = apiary.DecentralizedAverager([values], dht, prefix="recovery", target_group_size=PROCESS_COUNT)
        self.address = dht.get_visible_maddrs()[0]

    def step(self) -> bool:
        try:
            self.averager.step(timeout=SEARCH_TIMEOUT_S)
        except self.failure:
            return False
        return True


class Lighthouse:
    """torchft's coordinator. It has a process of its own, which is never harmed, since the run would end with it."""

    def __init__(self) -> None:
        from torchft.coordination import LighthouseServer  # type: ignore

        self.server = LighthouseServer("127.0.0.1:0", 2, JOIN_TIMEOUT_MS, QUORUM_TICK_MS, HEARTBEAT_TIMEOUT_MS)
        self.address = f"http://127.0.0.1:{self.server.address().rpartition(':')[2]}"


class TorchftPeer:
    """A replica group of one process. `addresses` begins with the lighthouse's."""

    address = ""

    def __init__(self, values: Any, addresses: list[str]) -> None:
        import torch
        import torchft  # type: ignore

        class Gloo(torchft.ProcessGroupGloo):  # type: ignore[misc]
            def _create_pg(self, *arguments: Any) -> Any:
                self._global_ranks = None  # PyTorch 2.7 has no option for them
                return super()._create_pg(*arguments)

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        socket.gethostname = lambda: "localhost"  # torchft announces this name, and only loopback is there
        logging.disable()
        torch.set_num_threads(1)
        self.tensor = torch.from_numpy(values)
        self.store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        # A process that has missed a commit must be healed to take part again. An empty state makes that cheap.
        self.manager = torchft.Manager(
            Gloo(GLOO_TIMEOUT),
            load_state_dict=lambda state: None,
            state_dict=dict,
            min_replica_size=2,
            use_async_quorum=False,
            timeout=GLOO_TIMEOUT,
            rank=0,
            world_size=1,
            store_addr="127.0.0.1",
            store_port=self.store.port,
            lighthouse_addr=addresses[0],
            replica_id=f"replica{len(addresses) - 1}",
            hostname="127.0.0.1",
            heartbeat_interval=HEARTBEAT_PERIOD,
            init_sync=False,
        )

    def step(self) -> bool:
        self.manager.start_quorum()
        self.manager.allreduce(self.tensor).wait()
        return bool(self.manager.should_commit())
