"""Apiary's peers behind the NATs of nftables, each in a network namespace of its own."""

import json
import pathlib
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from validate.nat_network import PORT, NatNetwork

RELAY = ("dht", "--relay_service", "--refresh_period", 0.2)
EXPERTS = ("--expert_cls", "nop", "--hidden_dim", 1024, "--expert_uids", "expert.0", "--device", "cpu")
CALLS = ("train", "--grid_size", 1, "--hid_dim", 1024, "--batch_size", 256, "--k_best", 1, "--k_min", 1)


def call_expert(network, host, joins, *flags, steps):
    client = network.start_real(host, *CALLS, "--num_steps", steps, "--initial_peers", *joins, *flags)
    return json.loads(client.await_success())


def average(network, hosts, joins, folder):
    tensors = torch.randn(len(hosts), 4_000_000)
    members = []
    for host, values in zip(hosts, tensors, strict=True):
        save_file({"values": values}, folder / f"{host}.in")
        files = "--tensors", folder / f"{host}.in", "--out", folder / f"{host}.out"
        flags = "--target_group_size", len(hosts), "--use_auto_relay", "--no_listen"
        members.append(network.start_real(host, "average", *files, *flags, "--initial_peers", *joins))
    for host, member in zip(hosts, members, strict=True):
        member.await_success()
        assert "client" not in member.log.read_text()
        torch.testing.assert_close(load_file(folder / f"{host}.out")["values"], tensors.mean(0))


@pytest.mark.parametrize(("kind", "least", "most"), [("cone", 0, 0.01), ("symmetric", 0.99, 1.2)])
def test_hidden_peers_serve_experts_and_average(kind, least, most, tmp_path):
    with NatNetwork(["public", kind, kind]) as network:
        relay = network.start_peer(0, *RELAY)
        joins = relay.addresses[:1]
        flags = "--use_auto_relay", "--stats_report_interval", 0.2, "--initial_peers", *joins
        server = network.start_peer(1, "server", *EXPERTS, *flags)
        assert server.addresses[0].startswith(f"{joins[0]}/p2p-circuit/p2p/")

        def share_through_relay(work):
            before = [network.received_bytes(host) for host in range(3)]
            work()
            relayed, *others = (network.received_bytes(host) - before[host] for host in range(3))
            assert min(others) > 15e6
            print(f"{relayed / sum(others):.3%} of the bytes went through the relay")
            return relayed / sum(others)

        assert least <= share_through_relay(lambda: call_expert(network, 2, joins, steps=10)) < most
        server.await_log("reached through 1 relay")
        server.stop()
        assert least <= share_through_relay(lambda: average(network, [1, 2], joins, tmp_path)) < most
        relay.await_log("reached directly; a relay for 0 peers, with 0 circuits")
        relay.stop()


@pytest.mark.parametrize("is_silent", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_server_outlives_its_first_relay(is_silent):
    with NatNetwork(["public", "public", "symmetric", "symmetric"]) as network:
        first = network.start_peer(0, *RELAY)
        second = network.start_peer(1, *RELAY, "--initial_peers", first.addresses[0])
        relays = first.addresses[0], second.addresses[0]
        flags = "--no_listen", "--trusted_relays", *relays, "--stats_report_interval", 0.2
        server = network.start_peer(2, "server", *EXPERTS, *flags, "--initial_peers", relays[1])
        assert [address.split("/p2p-circuit")[0] for address in server.addresses] == list(relays)
        if is_silent:
            network.unplug(0)
        first.process.kill()
        call_expert(network, 3, relays[1:], steps=2)
        assert network.received_bytes(1) > 4e6
        server.await_log("reached through 1 relay")
        server.stop()


def test_a_forwarded_port_is_found_and_announced():
    with NatNetwork(["public", "cone"]) as network:
        joins = network.start_peer(0, "dht").addresses[:1]
        forward = f"add element ip nat forwarded {{ {PORT} : 192.168.1.2 . {PORT} }}"
        network.start(1, "nft", forward, at_gateway=True).await_success()
        peer = network.start_peer(1, "dht", "--initial_peers", *joins)
        assert peer.addresses[0].startswith(f"/ip4/{network.outside_address(1)}/tcp/{PORT}/")
        peer.await_log("serving: ")
        assert "reached directly" in peer.log.read_text()


@pytest.mark.parametrize("protocol", ["nat-pmp", "upnp"])
def test_a_port_is_mapped_at_the_router_and_removed(protocol):
    with NatNetwork(["public", "symmetric"]) as network:
        addresses = network.gateway_address(1), network.outside_address(1)
        script = pathlib.Path(__file__).with_name("router.py")
        router = network.start(1, sys.executable, script, protocol, *addresses, at_gateway=True).await_ready()
        peer = network.start_peer(1, "dht", "--nat_port_map", "--refresh_period", 0.2)
        added = ["added", str(PORT + 1), "192.168.1.2", str(PORT)]
        assert router.read_line().split() == added
        assert peer.addresses[0].startswith(f"/ip4/{addresses[1]}/tcp/{PORT + 1}/")
        network.start_real(0, "dht", "put", "key", 1, "--initial_peers", peer.addresses[0]).await_success()
        peer.await_log(f"reached directly; the router forwards /ip4/{addresses[1]}/tcp/{PORT + 1}")
        if protocol == "nat-pmp":  # whose lease is short
            assert router.read_line().split() == added
        peer.stop()
        assert router.await_success().splitlines()[-1] == f"removed {PORT + 1}"


@pytest.mark.slow
def test_without_a_router_or_a_relay_the_peer_says_so_and_goes_on_as_a_client():
    with NatNetwork(["public", "cone"]) as network:
        joins = network.start_peer(0, "dht").addresses[:1]
        peer = network.start_peer(1, "dht", "--nat_port_map", "--use_auto_relay", "--initial_peers", *joins)
        peer.await_log("not reachable; no port is mapped: by NAT-PMP no router answers, and by UPnP: no router answers")
        assert "goes on as a client" in peer.log.read_text()
        assert "it needs --relay_service" in peer.log.read_text()
