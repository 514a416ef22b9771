"""The DHT, in swarms that mix stock hivemind peers and Apiary peers."""

import os
import stat
from functools import partial

import pytest
from hivemind.dht import DHTID
from hivemind.dht.crypto import RSASignatureValidator
from hivemind.moe.server.dht_handler import declare_experts, get_experts
from hivemind.p2p import PeerID
from hivemind.utils import get_dht_time
from hivemind.utils.crypto import RSAPrivateKey


def later(seconds=300):
    return get_dht_time() + seconds


def peer_id_of(address):
    return PeerID.from_base58(str(address).rsplit("/", 1)[1])


def validator():
    return RSASignatureValidator(RSAPrivateKey())


@pytest.fixture(params=["stock starts it", "apiary starts it"])
def mixed(request, swarm):
    """Three stock peers and four of Apiary's, each of which joins through one of the other kind."""
    address = None
    swarm.validators = []
    kinds = "SASASAA" if request.param.startswith("stock") else "ASASASA"
    for kind in kinds:
        joins = address or []
        if kind == "S":
            swarm.validators.append(validator())
            stock = swarm.stock(
                joins, record_validators=swarm.validators[-1:], cache_locally=False, cache_on_store=False
            )
            address = stock.get_visible_maddrs()
        else:
            address = swarm.apiary_maddrs = swarm.apiary("dht", joins=joins)
    return swarm


def check_plain_records(swarm):
    value = {"step": 7, "loss": 0.25, "names": ["ä", None, True]}
    for index, writer in enumerate(swarm.stock_peers):
        assert writer.store(f"from stock {index}", value, later())
        assert swarm.get(f"from stock {index}", swarm.apiary_maddrs)["value"] == value
    swarm.put("from apiary", {"$tuple": [value, {"$hex": "00ff"}]}, joins=swarm.apiary_maddrs)
    for reader in swarm.stock_peers:
        assert reader.get("from apiary").value == (value, b"\x00\xff")
    assert not swarm.stock_peers[0].store("from apiary", "older", later(10))
    older = swarm.run_dht_command("put", "from stock 0", "older", "--lifetime", "10s", joins=swarm.apiary_maddrs)
    assert older.returncode == 1 and "not stored" in older.stderr


def check_dictionaries(swarm):
    first, second, third = swarm.stock_peers
    assert first.store("votes", "a", later(), subkey="stock")
    assert second.store("votes", "b", later(), subkey=2)
    swarm.put("votes", "c", "--subkey", "apiary", joins=swarm.apiary_maddrs)
    expected = {"stock": "a", 2: "b", "apiary": "c"}
    assert {subkey: entry.value for subkey, entry in third.get("votes", latest=True).value.items()} == expected
    assert {entry["subkey"]: entry["value"] for entry in swarm.get("votes", swarm.apiary_maddrs)["entries"]} == expected


def check_signed_records(swarm, identity_path):
    first, second, _ = swarm.stock_peers
    stock_owner = swarm.validators[0].local_public_key
    assert first.store("signed", "by stock", later(), subkey=stock_owner)
    swarm.put("signed", "by apiary", "--sign", "--identity_path", identity_path, joins=swarm.apiary_maddrs)
    seen = {subkey: entry.value for subkey, entry in second.get("signed", latest=True).value.items()}
    assert seen.pop(stock_owner) == "by stock"
    ((apiary_owner, value),) = seen.items()
    assert value == "by apiary" and apiary_owner.startswith(b"[owner:ssh-rsa ")
    assert not second.store("signed", "forged", later(900), subkey=apiary_owner)
    entries = swarm.get("signed", swarm.apiary_maddrs)["entries"]
    assert sorted(entry["value"] for entry in entries) == ["by apiary", "by stock"]


def check_experts(swarm):
    first, second, _ = swarm.stock_peers
    assert all(declare_experts(first, ["theirs.1.2", "theirs.1.3"], later()).values())
    assert swarm.get("theirs.1.2", swarm.apiary_maddrs)["value"] == first.peer_id.to_base58()
    assert sorted(entry["subkey"] for entry in swarm.get("theirs.1.", swarm.apiary_maddrs)["entries"]) == [2, 3]
    flags = ["--expert_prefix", "ours.4", "--num_experts", 2, "--hidden_dim", 16]
    (server,) = swarm.apiary("server", *flags, joins=swarm.apiary_maddrs)
    found = get_experts(second, ["ours.4.0", "ours.4.1", "ours.4.2"])
    assert [expert and expert.peer_id for expert in found] == [peer_id_of(server), peer_id_of(server), None]
    assert set(second.get("ours.4.", latest=True).value) == {0, 1}
    assert found[1].info["forward_schema"][0][0].size == (None, 16)


# The four checks share one test, since a stock peer takes a second or more to start.
def test_records_written_by_either_kind_are_read_by_the_other(mixed, tmp_path):
    check_plain_records(mixed)
    check_dictionaries(mixed)
    check_signed_records(mixed, tmp_path / "signer.id")
    check_experts(mixed)


def test_apiary_refuses_a_forgery_that_no_stock_peer_would_check(swarm):
    root = swarm.apiary("dht")
    forger = swarm.stock(root, client_mode=True, cache_on_store=False)
    forger.store("signed", "forged", later(), subkey=validator().local_public_key)
    assert forger.store("unsigned", "honest", later())
    assert swarm.get("unsigned", root)["value"] == "honest"
    assert swarm.run_dht_command("get", "signed", joins=root).returncode == 1


async def ping(_dht, node, peer_id):
    return await node.protocol.call_ping(peer_id) is not None


async def store_locally(_dht, node, key, packed_value):
    return node.protocol.storage.store(DHTID.generate(key), packed_value, later())


@pytest.mark.parametrize("third_kind", ["stock", "apiary"])
def test_a_stock_peer_reaches_one_whose_address_only_apiary_knows(swarm, third_kind):
    root = swarm.apiary("dht")
    client = swarm.stock(root, client_mode=True)  # The third peer can neither learn of a client nor dial it.
    third = swarm.stock(root).peer_id if third_kind == "stock" else peer_id_of(swarm.apiary("dht", joins=root)[0])
    assert client.run_coroutine(partial(ping, peer_id=third))


def test_apiary_reaches_one_whose_address_only_a_stock_peer_knows(swarm):
    root = swarm.stock(cache_locally=False, cache_nearest=0).get_visible_maddrs()
    holder = swarm.stock(root)
    assert holder.run_coroutine(partial(store_locally, key="secret", packed_value=b"\x2a"))
    assert swarm.get("secret", root)["value"] == 42


def test_identity_files_go_both_ways(swarm, tmp_path):
    theirs, ours = tmp_path / "theirs.id", tmp_path / "ours.id"
    stock = swarm.stock(identity_path=str(theirs))
    stock_id = stock.peer_id
    stock.shutdown()
    assert peer_id_of(swarm.apiary("dht", "--identity_path", theirs)[0]) == stock_id
    apiary_id = peer_id_of(swarm.apiary("dht", "--identity_path", ours)[0])
    assert swarm.stop_apiary(-1) == 0
    assert stat.S_IMODE(os.stat(ours).st_mode) == 0o600
    assert swarm.stock(identity_path=str(ours)).peer_id == apiary_id


def test_ipv6_and_dns_names(swarm):
    over_ipv6 = swarm.apiary("dht", listen="/ip6/::1/tcp/0")
    stock = swarm.stock(over_ipv6, host_maddrs=["/ip6/::1/tcp/0", "/ip4/127.0.0.1/tcp/0"])
    assert stock.store("key", 6, later())
    by_name = [
        str(a).replace("/ip4/127.0.0.1", "/dns4/localhost") for a in stock.get_visible_maddrs() if "ip4" in str(a)
    ]
    assert swarm.get("key", by_name)["value"] == 6


@pytest.mark.slow
def test_records_outlive_every_stock_peer(swarm):
    stock = [swarm.stock()]
    for _ in range(5):
        stock.append(swarm.stock(stock[-1].get_visible_maddrs()))
    for index in range(20):
        assert stock[index % 6].store(f"key{index}", index, later())
    ours = [swarm.apiary("dht", joins=stock[index % 6].get_visible_maddrs()) for index in range(24)]
    assert swarm.get("key0", ours[0])["value"] == 0
    for peer in stock:
        peer.shutdown()
    assert [swarm.get(f"key{index}", ours[index])["value"] for index in range(20)] == list(range(20))
