"""The workloads on stock hivemind: python -m bench.stock WORKLOAD PARAMS_JSON prints the metrics as JSON."""

import json
import multiprocessing
import random
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from hivemind.dht import DHT
from hivemind.moe import ModuleBackend, RemoteExpert, Server
from hivemind.moe.client.remote_expert_worker import RemoteExpertWorker
from hivemind.moe.expert_uid import ExpertInfo
from hivemind.moe.server.dht_handler import declare_experts, get_experts
from hivemind.moe.server.layers import name_to_block
from hivemind.p2p import P2P
from hivemind.utils import get_dht_time
from hivemind.utils.tensor_descr import BatchTensorDescriptor

Params = dict[str, Any]
Metrics = dict[str, float]
TIMEOUT_S = 1800


def run_client(params: Params, addresses: list[Any], server: Any, barrier: Any, startup_slots: Any) -> None:
    torch.set_num_threads(1)
    with startup_slots:  # daemons that start together can miss their deadline
        p2p = RemoteExpertWorker.run_coroutine(P2P.create(initial_peers=addresses))
        experts = [RemoteExpert(ExpertInfo(f"expert.{i}", server), p2p) for i in range(params["num_experts"])]
        assert all(expert.info for expert in experts)  # fetched and cached before the clock starts
    batch = torch.randn(params["batch_size"], params["hid_dim"])
    barrier.wait(TIMEOUT_S)
    for _ in range(params["num_batches_per_client"]):
        output = random.choice(experts)(batch)
        if params["backprop"]:
            output.sum().backward()
    barrier.wait(TIMEOUT_S)
    RemoteExpertWorker.run_coroutine(p2p.shutdown())


def make_backend(params: Params, uid: str) -> Any:
    module = name_to_block[params["expert_cls"]](params["hid_dim"])
    schema = BatchTensorDescriptor(params["hid_dim"])
    optimizer = torch.optim.Adam(module.parameters())
    return ModuleBackend(
        uid,
        module,
        optimizer=optimizer,
        args_schema=(schema,),
        outputs_schema=schema,
        max_batch_size=params["max_batch_size"],
    )


def throughput(params: Params) -> Metrics:
    dht = DHT(start=True)
    barrier = multiprocessing.Barrier(params["num_clients"] + 1)
    serving, startup_slots = multiprocessing.Event(), multiprocessing.Semaphore(2)

    def client() -> None:
        serving.wait(TIMEOUT_S)
        try:
            run_client(params, addresses, server_id, barrier, startup_slots)
        except Exception:
            barrier.abort()
            raise

    addresses, server_id = dht.get_visible_maddrs(), dht.peer_id
    clients = [multiprocessing.Process(target=client, daemon=True) for _ in range(params["num_clients"])]
    for process in clients:
        process.start()
    backends = {f"expert.{i}": make_backend(params, f"expert.{i}") for i in range(params["num_experts"])}
    server = Server(dht, backends, num_connection_handlers=params["num_handlers"], device="cpu", start=True)
    try:
        serving.set()
        barrier.wait(TIMEOUT_S)
        started_s = time.perf_counter()
        barrier.wait(TIMEOUT_S)
        took_s = time.perf_counter() - started_s
        for process in clients:
            process.join(TIMEOUT_S)
    finally:
        server.shutdown()
    return {"samples_per_s": params["num_clients"] * params["num_batches_per_client"] * params["batch_size"] / took_s}


def dht(params: Params) -> Metrics:
    peers: list[Any] = []
    try:
        for _ in range(params["num_peers"]):
            initial_peers = random.choice(peers).get_visible_maddrs() if peers else None
            peers.append(DHT(initial_peers, start=True, wait_timeout=params["wait_timeout"]))
        cells = random.sample(range(10**9), params["num_experts"])
        uids = [f"expert.{cell // 10**6}.{cell // 1000 % 1000}.{cell % 1000}" for cell in cells]
        batches = [uids[i : i + params["expert_batch_size"]] for i in range(0, len(uids), params["expert_batch_size"])]
        writer, reader = peers[-2:]
        server = writer.peer_id
        started_s = time.perf_counter()
        stored = [ok for batch in batches for ok in declare_experts(writer, batch, get_dht_time() + 300).values()]
        stored_s = time.perf_counter()
        found = [expert for batch in batches for expert in get_experts(reader, batch)]
        found_s = time.perf_counter()
    finally:
        for peer in peers:
            peer.shutdown()
    return {
        "mean_store_time_s": (stored_s - started_s) / len(stored),
        "store_success_rate": sum(stored) / len(stored),
        "mean_get_time_s": (found_s - stored_s) / len(found),
        "get_success_rate": sum(expert is not None and expert.peer_id == server for expert in found) / len(found),
    }


def matmul(params: Params) -> Metrics:
    """Times the same matrix products as matmul.c, in PyTorch."""
    rows, hidden = params["batch_size"], params["hid_dim"]
    inputs, inner, outputs = torch.rand(rows, hidden), torch.rand(rows, 4 * hidden), torch.rand(rows, hidden)
    first, second = torch.rand(4 * hidden, hidden), torch.rand(hidden, 4 * hidden)
    ends_s: list[float] = []
    while len(ends_s) < 2 or ends_s[-1] - ends_s[0] < params["duration"]:
        torch.mm(torch.mm(inputs, first.T, out=inner), second.T, out=outputs)
        ends_s.append(time.perf_counter())
    return {"samples_per_s": rows * (len(ends_s) - 1) / (ends_s[-1] - ends_s[0])}


def local(params: Params) -> Metrics:
    """Times one transformer in this process, without a network, on the batches that the clients would send."""
    module = name_to_block["transformer"](params["hid_dim"])
    optimizer = torch.optim.Adam(module.parameters())
    inputs = torch.randn(params["batch_size"], 128, params["hid_dim"], requires_grad=bool(params["backprop"]))
    mask = torch.rand(params["batch_size"], 128) < 0.2
    ends_s = []
    for _ in range(1 + params["num_clients"]):  # the first only warms up
        with torch.no_grad():
            module(inputs, mask)
        if params["backprop"]:  # a server keeps nothing, and computes the forward pass again
            module(inputs, mask).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        ends_s.append(time.perf_counter())
    return {"samples_per_s": params["batch_size"] * params["num_clients"] / (ends_s[-1] - ends_s[0])}


WORKLOADS: dict[str, Callable[[Params], Metrics]] = {
    "throughput": throughput,
    "dht": dht,
    "matmul": matmul,
    "local": local,
}

if __name__ == "__main__":
    print(json.dumps(WORKLOADS[sys.argv[1]](json.loads(sys.argv[2]))), flush=True)
