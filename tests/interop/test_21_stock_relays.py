"""Relays and AutoNAT between stock peers and Apiary's, on loopback. A peer is hidden by not listening."""

import math
import subprocess

import apiary
import pytest
import torch
from hivemind.moe import Server
from hivemind.moe.server.dht_handler import get_experts
from training import PROCESSES

EXPERTS = ("--expert_cls", "nop", "--hidden_dim", 16, "--device", "cpu")
WIDE_EXPERTS = ("--expert_cls", "nop", "--hidden_dim", 128, "--expert_uids", "wide.0", "--device", "cpu")
NOBODY = "/ip4/127.0.0.1/tcp/1"


@torch.no_grad()
def test_a_stock_client_calls_a_server_through_apiarys_relay(swarm):
    with apiary.DHT(relay_service=True, relay_max_time=math.inf) as relay:
        joins = relay.get_visible_maddrs()
        (address,) = swarm.apiary(
            "server", *EXPERTS, "--max_batch_size", 40_000, "--no_listen", "--use_auto_relay", joins=joins
        )
        assert address.startswith(f"{joins[0]}/p2p-circuit/p2p/")
        # Without an address that works, the client is not dialed back.
        client = swarm.stock(joins, client_mode=True, announce_maddrs=[NOBODY])
        (expert,) = get_experts(client, ["expert.0"])
        for rows in 3, 40_000:  # The second batch is streamed.
            inputs = torch.randn(rows, 16)
            assert torch.equal(expert(inputs), inputs)
        status = relay.get_reachability()
        assert (status.status, status.relay_reservations) == ("public", 1)
        assert status.relay_bytes > 2 * inputs.nbytes


def test_a_hidden_peer_gives_its_state_through_a_relay(new_dht):
    relay = new_dht(relay_service=True, relay_max_circuits=1, relay_max_rate=1e9)
    hidden = new_dht(no_listen=True, trusted_relays=relay.get_visible_maddrs(), auto_nat=False)
    assert not hidden.client_mode
    assert str(hidden.get_reachability()) == "reached through 1 relay"
    values, copy = torch.randn(500_000), torch.zeros(500_000)
    with (
        apiary.DecentralizedAverager([values], hidden, start=True, prefix="state"),
        apiary.DecentralizedAverager([copy], new_dht(client_mode=True), start=True, prefix="state") as joiner,
    ):
        assert torch.equal(joiner.load_state_from_peers()[1][0], values)
    assert relay.get_reachability().relay_bytes > values.nbytes
    with pytest.raises(apiary.ApiaryError, match="switched off"):
        apiary.DHT(use_auto_relay=True, use_relay=False)


def train(swarm, joins, *more_flags):
    flags = "--grid_size", 1, "--k_best", 1, "--k_min", 1, "--num_steps", 5, "--batch_size", 4, *more_flags
    command = [swarm.real, "train", *flags, "--no_auto_nat", "--initial_peers", *joins]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120)


def test_a_server_reserves_at_a_stock_relay_and_keeps_to_its_limit(swarm):
    joins = [str(address) for address in swarm.stock().get_visible_maddrs()]
    (address,) = swarm.apiary("server", *EXPERTS, "--no_listen", "--trusted_relays", *joins, joins=joins)
    assert address.startswith(f"{joins[0]}/p2p-circuit/p2p/")
    assert train(swarm, joins).returncode == 0
    # A stock peer that has not found itself public passes 128 KiB.
    swarm.apiary("server", *WIDE_EXPERTS, "--no_listen", "--use_auto_relay", joins=joins)
    refused = train(swarm, joins, "--expert_prefix", "wide", "--hid_dim", 128)
    assert refused.returncode == 1
    assert "would pass the limit of 128 KiB" in refused.stderr


def serve_behind_stock_relays(relays, ready):
    server = Server.create(
        expert_uids=["expert.0"],
        expert_cls="ffn",
        hidden_dim=16,
        num_handlers=1,
        device="cpu",
        initial_peers=relays,
        start=True,
        announce_maddrs=[NOBODY],  # It must have an address.
        use_auto_relay=True,
        trusted_relays=relays,
        force_reachability="private",
    )
    ready.put(str(server.dht.peer_id))
    server.join()


@pytest.mark.slow
def test_a_client_calls_a_stock_server_through_a_stock_relay(swarm, start_process):
    # With fewer than four candidates, a stock peer waits for three minutes before it reserves.
    relays = [str(swarm.stock().get_visible_maddrs()[0])]
    relays += [str(swarm.stock(relays).get_visible_maddrs()[0]) for _ in range(3)]
    ready = PROCESSES.Queue()
    start_process(serve_behind_stock_relays, relays, ready)
    server = ready.get(timeout=120)
    assert train(swarm, relays[:1]).returncode == 1
    # It announces circuits only at public addresses, so they are named here.
    result = train(swarm, [relays[0], *(f"{relay}/p2p-circuit/p2p/{server}" for relay in relays)])
    assert result.returncode == 0, result.stderr
