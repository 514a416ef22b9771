"""What operators run into, in the Python package and apiary-server."""

import json
import os

import apiary
import pytest
import torch
from apiary.server_command import create, parse
from safetensors.torch import load_file, save_file

SMALL = {"expert_uids": ["e.0"], "hidden_dim": 8}


def test_a_forked_child_keeps_neither_the_port_nor_the_folder_of_a_server(tmp_path):
    (started, starting), (lifeline, held) = os.pipe(), os.pipe()
    with apiary.Server.create(**SMALL, checkpoint_dir=tmp_path) as server:
        address = server.dht.get_visible_maddrs()[0].split("/p2p/")[0]
        if (child := os.fork()) == 0:
            os.close(held)
            os.write(starting, b"!")
            os._exit(len(os.read(lifeline, 1)))
        os.read(started, 1)
    try:
        apiary.Server.create(**SMALL, checkpoint_dir=tmp_path, host_maddrs=[address]).shutdown()
    finally:
        for descriptor in (started, starting, lifeline, held):
            os.close(descriptor)
        os.waitpid(child, 0)


def test_unusable_addresses_are_skipped_and_named(new_dht, caplog):
    first = new_dht()
    quic = f"/ip4/127.0.0.1/udp/4001/quic/p2p/{first.peer_id}"
    with apiary.DHT([quic, *first.get_visible_maddrs()], announce_maddrs=["/ip4/127.0.0.1/tcp/0"]) as second:
        assert not second.client_mode and quic in caplog.text


def test_an_empty_setting_warns_but_an_empty_list_does_not(caplog):
    apiary.DHT([]).shutdown()
    assert not caplog.text
    apiary.DHT([""]).shutdown()
    create(parse(["--hidden_dim", "8", "--expert_uids", "e.0", "e.0", "--initial_peers"])).shutdown()
    assert caplog.text.count("initial_peers is empty") == 2
    with pytest.raises(ValueError, match="checkpoint_dir is empty"):
        apiary.Server.create(**SMALL, checkpoint_dir="")


def test_empty_values_in_a_config_file_are_named(tmp_path, caplog):
    (config := tmp_path / "c.yml").write_text('hidden_dim: 8\ninitial_peers: ""\nweights:\ncheckpoint_dir: null\n')
    options = parse(["-c", str(config), "--expert_uids", "e.0"])
    assert options["checkpoint_dir"] is None
    create(options).shutdown()
    assert "initial_peers is empty" in caplog.text and "weights is empty" in caplog.text


def test_an_identity_that_a_stock_peer_has_is_refused(swarm, tmp_path):
    root = swarm.stock()
    twin = swarm.stock(root.get_visible_maddrs(), identity_path=str(tmp_path / "a.id"), check_if_identity_free=False)
    for through in (twin, root):
        with pytest.raises(apiary.ApiaryError, match="already taken by another peer"):
            apiary.DHT(through.get_visible_maddrs(), identity_path=tmp_path / "a.id")


def test_a_server_that_nobody_can_reach_does_not_start(new_dht):
    joins = new_dht().get_visible_maddrs()
    dead = joins[0].replace("127.0.0.1", "127.0.0.2")
    with pytest.raises(apiary.ApiaryError, match="nobody can reach this server"):
        apiary.Server.create(**SMALL, initial_peers=joins, announce_maddrs=[dead], start=True).shutdown()


def test_experts_past_the_machine_are_refused_at_once():
    with pytest.raises(ValueError, match="weights need about"):
        apiary.Server.create(num_experts=1, hidden_dim=10**7, device="cpu")


def test_a_ruined_expert_is_neither_restored_nor_saved(tmp_path, caplog):
    weights = apiary.layers.Feedforward(8).state_dict()
    (own := tmp_path / "e.0").mkdir()
    save_file(weights, own / "checkpoint_1.safetensors")
    save_file(weights | {"ffn.bias": weights["ffn.bias"] + torch.inf}, own / "checkpoint_2.safetensors")
    save_file(weights, own / "checkpoint_3.safetensors", {"training_state": "UEsDBA=="})
    with apiary.Server.create(**SMALL, checkpoint_dir=tmp_path, keep_checkpoints=1) as server:
        backend = server.module_backends["e.0"]
        assert backend.module.ffn.bias.equal(weights["ffn.bias"]) and len(list(own.glob("*.damaged"))) == 2
        backend.module.ffn.bias.data += torch.nan
        server._save("e.0")
        with pytest.raises(apiary.ApiaryError, match="checkpoints of e.0 are missing"):
            server.shutdown()
        server._checkpoints.failed_uids.clear()
    assert load_file(own / "checkpoint_1.safetensors") and "holds a NaN" in caplog.text


def test_each_server_accepts_the_others_checksum_and_python_notices_changed_bytes(swarm, tmp_path, caplog):
    own = tmp_path / "e.0"
    swarm.apiary("server", "--hidden_dim", 8, "--expert_uids", "e.0", "--checkpoint_dir", tmp_path)
    assert swarm.stop_apiary(0) == 0
    (own / "checkpoint_2.safetensors").write_bytes((own / "checkpoint_1.safetensors").read_bytes()[:-400] + bytes(400))
    with apiary.Server.create(**SMALL, checkpoint_dir=tmp_path) as server:
        server._save("e.0")
    assert (
        "do not match its checksum" in caplog.text
        and b"apiary_checksum" in (own / "checkpoint_3.safetensors").read_bytes()
    )
    swarm.apiary("server", "--hidden_dim", 8, "--expert_uids", "e.0", "--checkpoint_dir", tmp_path)
    assert [path.name for path in own.glob("*.damaged")] == ["checkpoint_2.safetensors.damaged"]


@pytest.mark.parametrize("is_sharded", [True, False])
def test_both_servers_take_their_weights_from_a_published_folder(swarm, tmp_path, is_sharded):
    module, rows = apiary.layers.Feedforward(8), torch.eye(8)
    shards = {
        name: f"model-{index % 2}.safetensors" if is_sharded else "diffusion_pytorch_model.safetensors"
        for index, name in enumerate(module.state_dict())
    }
    for shard in set(shards.values()):
        save_file({name: each for name, each in module.state_dict().items() if shards[name] == shard}, tmp_path / shard)
    if is_sharded:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    joins = swarm.apiary("server", "--hidden_dim", 8, "--expert_uids", "c.0", "--weights", tmp_path)
    with apiary.Server.create(**SMALL, weights=tmp_path, initial_peers=joins, start=True), apiary.DHT(joins) as dht:
        for expert in apiary.get_experts(dht, ["c.0", "e.0"]):
            torch.testing.assert_close(expert(rows), module(rows))
