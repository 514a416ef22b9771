"""Compatibility with the release, on the wire and in stored files: the DHT, averaging, state download and experts."""

import contextlib
import itertools
import json
import subprocess
import time

import numpy
import pytest
import torch
from hivemind.moe.server.layers import name_to_block
from members import group_of, mean_of, within_a_step
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file, save_file
from versions import RELEASE, TODAY, both_directions, either_version, needs_release

pytestmark = needs_release

TIMEOUT_S = 20

# The DHT


@either_version("bootstrap")
@both_directions("writer", "reader")
def test_dht_records_stored_by_one_version_are_read_by_the_other(swarm, bootstrap, writer, reader):
    root = swarm.apiary("dht", real=bootstrap.real)
    value = {"step": 7, "loss": 0.25, "names": ["ä", None, True], "bytes": {"$hex": "00ff"}}
    started = time.time()
    swarm.put("plain", value, "--lifetime", "100s", joins=root, real=writer.real)
    record = swarm.get("plain", root, real=reader.real)
    assert record["value"] == value
    assert started + 99 < record["expiration_time"] < time.time() + 101

    older = swarm.run_dht_command("put", "plain", "older", "--lifetime", "10s", joins=root, real=reader.real)
    assert older.returncode == 1 and "not stored" in older.stderr

    for version in writer, reader:
        swarm.put("votes", [version.name], "--subkey", version.name, joins=root, real=version.real)
    entries = swarm.get("votes", root, real=reader.real)["entries"]
    assert {entry["subkey"]: entry["value"] for entry in entries} == {"release": ["release"], "today": ["today"]}


@either_version("bootstrap")
@both_directions("owner", "other")
def test_a_signed_record_is_read_but_not_overwritten_by_the_other_version(
    swarm, release_identity, bootstrap, owner, other
):
    root = swarm.apiary("dht", real=bootstrap.real)
    signing = ["--sign", "--identity_path", release_identity[0]]
    swarm.put("signed", "first", *signing, joins=root, real=owner.real)
    with other.package.DHT(root, client_mode=True) as dht:
        ((subkey, entry),) = dht.get("signed", latest=True).value.items()
        assert entry.value == "first" and subkey.startswith(b"[owner:ssh-rsa ")
        assert not dht.store("signed", "unsigned", time.time() + 900, subkey=subkey)

    # With the owner's identity file, the other version may overwrite the record.
    swarm.put("signed", "second", *signing, joins=root, real=other.real)
    assert [entry["value"] for entry in swarm.get("signed", root, real=owner.real)["entries"]] == ["second"]


# Averaging

# With parts of the default 512 KiB, every member of a group of four owns some.
SHAPES = [(300, 1001), (), (7,), (600, 700)]
# The largest error that each codec may leave, for values between -1 and 1.
TOLERANCES = {
    "none": 1e-6,
    "float16": 2e-3,
    "meanstd_16bit": 2e-3,
    "uniform_8bit": 0.1,
    "quantile_8bit": 0.3,
    "blockwise_8bit": 0.05,
}


class Peer:
    """A DHT peer with one averager, of either version."""

    def __init__(self, version, dht, seed, **options):
        self.version, self.dht, self.random = version, dht, numpy.random.default_rng(seed)
        self.tensors = [numpy.array(self.random.uniform(-1, 1, shape), numpy.float32) for shape in SHAPES]
        self.averager = version.package.DecentralizedAverager(self.tensors, dht, prefix="mixed", **options)

    def values(self):
        return numpy.concatenate([tensor.ravel() for tensor in self.tensors])

    def randomize(self):
        with self.averager.get_tensors():
            for tensor in self.tensors:
                tensor[...] = self.random.uniform(-1, 1, tensor.shape)


@pytest.fixture
def make_peer():
    """Returns a function that starts a Peer. The first peer is the bootstrap peer, and the leader of its groups."""
    peers = []
    with contextlib.ExitStack() as stack:

        def start(version, client_mode=False, security="noise", **options):
            root = peers[0].dht.get_visible_maddrs() if peers else None
            dht = stack.enter_context(version.package.DHT(root, client_mode=client_mode, security=security))
            # The peer whose matchmaking time ends first leads. A full group starts at once, so nobody waits this long.
            options["min_matchmaking_time"] = TIMEOUT_S if peers else TIMEOUT_S / 2
            peers.append(Peer(version, dht, seed=len(peers), **options))
            return peers[-1]

        yield start


def step_together(peers, weights):
    """Runs one step on every peer, in which each gathers its index. Returns the results."""
    steps = [
        peer.averager.step(("peer", index), weight=weight, timeout=TIMEOUT_S, wait=False)
        for index, (peer, weight) in enumerate(zip(peers, weights, strict=True))
    ]
    results = [step.result(2 * TIMEOUT_S) for step in steps]
    assert [(result.status, result.lost) for result in results] == [("full", {})] * len(peers)
    released = {peer.dht.peer_id for peer in peers if peer.version is RELEASE}
    for peer, result in zip(peers, results, strict=True):
        assert peer.version is RELEASE or result.atomic == released.isdisjoint(result)
    return results


def expect_weighted_mean(peers, codec="none"):
    weights = [0.5 + index for index in range(len(peers))]
    mean = numpy.average([peer.values() for peer in peers], axis=0, weights=weights)
    gathered = {peer.dht.peer_id: ("peer", index) for index, peer in enumerate(peers)}
    assert step_together(peers, weights) == [gathered] * len(peers)
    errors = [numpy.abs(peer.values() - mean) for peer in peers]
    assert numpy.max(errors) < TOLERANCES[codec]
    assert numpy.mean(errors) < TOLERANCES[codec] / 10
    assert codec == "none" or numpy.max(errors) > TOLERANCES["none"], "nothing was compressed"


@pytest.mark.parametrize("codec", TOLERANCES)
@both_directions("leader", "other")
def test_a_mixed_pair_averages(make_peer, leader, other, codec):
    peers = [make_peer(version, target_group_size=2, compression=codec) for version in (leader, other)]
    expect_weighted_mean(peers, codec)


@pytest.mark.parametrize("codec", ["none", "float16", "uniform_8bit"])
@both_directions("leader", "other")
def test_two_peers_of_each_version_average(make_peer, leader, other, codec):
    peers = [make_peer(version, target_group_size=4, compression=codec) for version in [leader, other] * 2]
    expect_weighted_mean(peers, codec)


@both_directions("leader", "other")
def test_a_leader_and_two_peers_of_the_other_version_take_several_steps(make_peer, leader, other):
    peers = [make_peer(version, target_group_size=3) for version in (leader, other, other)]
    for step in range(1, 5):
        expect_weighted_mean(peers)
        assert [peer.averager.round for peer in peers] == [step] * 3
        for peer in peers:
            peer.randomize()


@either_version("client")
@both_directions("leader", "other")
def test_a_group_has_a_member_in_client_mode(make_peer, leader, other, client):
    peers = [make_peer(version, target_group_size=3) for version in (leader, other)]
    expect_weighted_mean([*peers, make_peer(client, client_mode=True, target_group_size=3)])


@both_directions("leader", "other")
def test_an_auxiliary_member_reduces_but_its_values_do_not_count(make_peer, leader, other):
    peers = [make_peer(leader, target_group_size=3) for _ in range(2)]
    auxiliary = make_peer(other, target_group_size=3, auxiliary=True)
    mean = (peers[0].values() + 3 * peers[1].values()) / 4
    step_together([*peers, auxiliary], weights=[1, 3, 5])
    for peer in *peers, auxiliary:
        assert_allclose(peer.values(), mean, rtol=0, atol=TOLERANCES["none"])


# Every member computes the shares from the bandwidths by itself, so the two versions must get the same shares.
@pytest.mark.parametrize("bandwidths", [(100, 10), (100, 90, 70, 60), (1, 100, 80)], ids=str)
@both_directions("leader", "other")
def test_members_with_unequal_bandwidths_agree_on_their_shares(make_peer, leader, other, bandwidths):
    options = {"target_group_size": len(bandwidths), "part_size_bytes": 50_000}
    versions = [leader, other] * 2
    expect_weighted_mean([make_peer(versions[i], bandwidth=each, **options) for i, each in enumerate(bandwidths)])


@pytest.mark.parametrize("security", ["noise", "none"])
@both_directions("leader", "other")
def test_members_send_over_several_connections(make_peer, leader, other, security):
    options = {"target_group_size": 3, "connections_per_peer": 3, "part_size_bytes": 50_000, "security": security}
    expect_weighted_mean([make_peer(version, **options) for version in (leader, other, other)])


@both_directions("leader", "other")
def test_a_moshpit_grid_with_tagged_rounds_has_the_exact_mean_after_two_steps(make_peer, leader, other):
    peers = [
        make_peer(version, target_group_size=2, initial_group_bits=bits, tag_rounds=True)
        for bits in "01"
        for version in (leader, other)
    ]
    mean = numpy.mean([peer.values() for peer in peers], axis=0)
    for _ in range(2):
        step_together(peers, weights=[1] * 4)
    for peer in peers:
        assert_allclose(peer.values(), mean, rtol=0, atol=TOLERANCES["none"])


@pytest.mark.parametrize("codec", ["none", "float16"])
@both_directions("donor_version", "other")
def test_state_and_round_are_downloaded_from_the_other_version(make_peer, donor_version, other, codec):
    donor = make_peer(donor_version, target_group_size=2, state_compression=codec)
    downloader = make_peer(other, target_group_size=2, allow_state_sharing=False)
    step_together([donor, make_peer(other, target_group_size=2, allow_state_sharing=False)], weights=[1, 1])
    deadline = time.monotonic() + TIMEOUT_S
    while not (state := downloader.averager.load_state_from_peers()):  # The donor's DHT record may not be stored yet.
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert state[0]["round"] == downloader.averager.round == 1
    assert_array_equal(downloader.values(), donor.values().astype("float16" if codec == "float16" else "float32"))
    expect_weighted_mean([donor, downloader])


@pytest.mark.parametrize("place", [0, 2], ids=["it would lead", "it would follow"])
def test_a_peer_that_insists_on_atomic_steps_stays_out_and_costs_the_others_nothing(make_peer, place):
    peers = [
        make_peer(TODAY, target_group_size=2, atomic=True)
        if index == place
        else make_peer(RELEASE, target_group_size=2)
        for index in range(3)
    ]
    strict = peers.pop(place)
    before = strict.values()
    for _ in range(2):
        step = strict.averager.step(timeout=TIMEOUT_S, wait=False)
        time.sleep(0.1)  # so that the others find it in the DHT
        started = time.monotonic()
        expect_weighted_mean(peers)
        assert time.monotonic() - started < TIMEOUT_S / 4, "they waited out a matchmaking time"
        assert not step.done()
        step.cancel()
    assert_array_equal(strict.values(), before)


@both_directions("leader", "other")
def test_a_member_is_killed_in_a_mixed_group(tmp_path, leader, other):
    with group_of([leader, other, other], tmp_path) as members:
        *survivors, victim = members
        with within_a_step(members):
            victim.process.kill()
        reports = [member.answer() for member in survivors]
    for version, member, report in zip((leader, other), survivors, reports, strict=True):
        assert (report["status"], list(report["lost"])) == ("partial", [victim.id])
        assert version is RELEASE or not report["atomic"]
        errors = [numpy.abs(member.values() - mean_of(some)) for some in ([member], survivors, members)]
        assert numpy.min(errors, axis=0).max() < 1e-6 and (errors[1] < 1e-6).mean() > 0.3


def causes_of(peers, values, weights=(1, 1, 1)):
    """Runs a step in which each peer holds one value throughout. Returns what each was told; "" for a full step."""
    for peer, value in zip(peers, values, strict=True):
        for tensor in peer.tensors:
            tensor[...] = value
    steps = [peer.averager.step(weight=weights[i], timeout=TIMEOUT_S, wait=False) for i, peer in enumerate(peers)]
    causes = []
    for peer, step in zip(peers, steps, strict=True):
        try:
            causes.append("; ".join(step.result(2 * TIMEOUT_S).lost.values()))
        except peer.version.package.AveragingError as error:
            causes.append(str(error))
    return causes


@pytest.mark.parametrize(
    ("weights", "words"), [((0, 0), "all members have the weight 0"), ((1, 1e38), "1e30 or more")], ids=["0", "1e38"]
)
def test_weights_that_give_no_mean_are_named_beside_the_release(make_peer, weights, words):
    peers = [make_peer(version, target_group_size=2) for version in (TODAY, RELEASE)]
    assert words in causes_of(peers, [1, 3], weights)[0]
    assert set(numpy.unique(peers[0].values())) <= ({1, 3} if any(weights) else {1})  # 3 is the mean under 1e38


@pytest.mark.parametrize("odd", [{"compression": "float16"}, {"part_size_bytes": 100_000}], ids=str)
def test_other_parts_are_named_beside_the_release(make_peer, odd):
    # A released reducer resets the stream without a reason, so today's peer owns all parts and sees the cause itself.
    peers = [make_peer(TODAY, target_group_size=2), make_peer(RELEASE, client_mode=True, target_group_size=2, **odd)]
    assert "compression and part_size_bytes" in causes_of(peers, [1, 3])[0]


@pytest.mark.parametrize("values", [(3e5, 1, 1), (1, 1, 3e5), (6e4, 6e4, -6e4), (-6e4, 6e4, 6e4)], ids=str)
def test_large_float16_values_are_right_or_named_beside_the_release(make_peer, values):
    peers = [make_peer(version, target_group_size=3, compression="float16") for version in (TODAY, TODAY, RELEASE)]
    causes = causes_of(peers, values)[:2]
    assert not any(causes) or "float16" in str(causes)
    for peer, cause in zip(peers, causes, strict=False):
        counts = (1, 2, 3) if cause else (3,)
        means = [numpy.mean(some) for count in counts for some in itertools.combinations(values, count)]
        for value in numpy.unique(peer.values()):
            assert numpy.isclose(value, means, rtol=3e-3).any(), cause


@both_directions("first", "second")
def test_real_average_averages_files_with_the_other_version(swarm, tmp_path, first, second):
    inputs, root = [{"weight": torch.randn(50, 40), "bias": torch.randn(40)} for _ in range(2)], []
    for index, version in enumerate([first, second]):
        save_file(inputs[index], tmp_path / f"in{index}")
        flags = ["--tensors", tmp_path / f"in{index}", "--out", tmp_path / f"out{index}", "--weight", 1 + 2 * index]
        root = swarm.apiary("average", *flags, "--target_group_size", 2, joins=root, real=version.real)
    assert [process.wait(TIMEOUT_S) for process in swarm.processes] == [0, 0]
    mean = {name: (inputs[0][name] + 3 * inputs[1][name]) / 4 for name in inputs[0]}
    for index in range(2):
        torch.testing.assert_close(load_file(tmp_path / f"out{index}"), mean)


# Experts


def start_server(swarm, version, hidden, *flags):
    flags = ["--num_experts", 2, "--expert_pattern", "ffn.[0:2]", "--hidden_dim", hidden, "--device", "cpu", *flags]
    return swarm.apiary("server", *flags, real=version.real)


def train(version, server, hidden, steps, *flags):
    """Runs `real train`, and returns its first and last loss. Its gate is frozen, so only the experts can learn."""
    flags = ["--expert_prefix", "ffn", "--grid_size", 2, "--hid_dim", hidden, "--num_steps", steps, *flags]
    flags += ["--k_best", 2, "--k_min", 2, "--backward_k_min", 2, "--train_gate", "false", "--timeout", f"{TIMEOUT_S}s"]
    command = [version.real, "train", *map(str, flags), "--initial_peers", *server]
    figures = json.loads(subprocess.check_output(command, timeout=3 * TIMEOUT_S))
    assert (figures["steps"], figures["failed_steps"], figures["failed_calls"]) == (steps, 0, 0)
    return figures["initial_loss"], figures["final_loss"]


# A batch of 9,000 rows is too large for a unary call, so it is streamed.
@pytest.mark.parametrize(
    ("codec", "hidden", "batch", "steps"), [("none", 16, 256, 30), ("float16", 16, 256, 30), ("none", 64, 9000, 2)]
)
@both_directions("client", "other")
def test_a_client_trains_the_other_versions_experts_as_it_does_its_own(
    swarm, tmp_path, client, other, codec, hidden, batch, steps
):
    save_file(name_to_block["ffn"](hidden).state_dict(), tmp_path / "weights")
    server_flags = ["--weights", tmp_path / "weights", "--compression", codec]
    server_flags += ["--optimizer", "sgd", "--learning_rate", 0.3]  # Adam would hide a gradient of the wrong scale.
    client_flags = ["--batch_size", batch, "--compression", codec]
    (own_initial, own_final), (initial, final) = (
        train(client, start_server(swarm, server, hidden, *server_flags), hidden, steps, *client_flags)
        for server in (client, other)
    )
    # The first loss depends only on forward passes over fixed data. The batches for training differ from run to run.
    assert initial == pytest.approx(own_initial, rel=1e-5)
    assert own_final < 0.99 * own_initial
    assert initial - final == pytest.approx(own_initial - own_final, rel=0.1)


# Stored files


def test_a_server_resumes_from_the_checkpoint_folder_of_the_release(swarm, tmp_path):
    flags = ["--checkpoint_dir", tmp_path]
    untrained_loss, saved_loss = train(TODAY, start_server(swarm, RELEASE, 16, *flags), 16, 20)
    assert swarm.stop_apiary(0) == 0
    resumed_loss, _ = train(TODAY, start_server(swarm, TODAY, 16, *flags), 16, 1)
    assert resumed_loss == pytest.approx(saved_loss, rel=1e-5) and saved_loss < 0.95 * untrained_loss


def test_an_identity_file_of_the_release_keeps_its_peer_id(swarm, release_identity):
    path, peer_id = release_identity
    (address,) = swarm.apiary("dht", "--identity_path", path)
    assert address.endswith(f"/p2p/{peer_id}")
    swarm.put("key", 1, joins=[address], real=RELEASE.real)  # The handshake proves that the peer has the key.


def test_a_result_database_of_the_release_is_read_and_added_to(tmp_path):
    def run(*command):
        return json.loads(
            subprocess.check_output([*command, "--json", "--db", tmp_path / "runs.db"], timeout=TIMEOUT_S)
        )

    flags = ["--preset", "nop", "--device", "cpu", "--num_clients", "1", "--num_batches_per_client", "1"]
    recorded = [run(version.real, *flags, "--label", version.name) for version in (RELEASE, TODAY)]
    for run_id, expected in enumerate(recorded, 1):
        shown = run(TODAY.build / "bin/results", "show", str(run_id))
        assert (shown["label"], shown["params"]) == (expected["label"], expected["params"])
        assert expected["metrics"] and shown["metrics"] == pytest.approx(expected["metrics"])
