"""A script written for the release's Python package. It uses every public name and option, and checks the results.

It stands for the scripts that users already have, so do not adapt it to a later interface.
Its arguments are an identity file and the peer id in it. It writes one file into the current folder.
"""

import sys
import time
from pathlib import Path

import apiary
import numpy

identity_path, peer_id = sys.argv[1:]
assert isinstance(apiary.__version__, str) and issubclass(apiary.AveragingError, apiary.ApiaryError)

root = apiary.DHT()
Path("allowed.txt").write_text(f"{root.peer_id}\n")
signer = apiary.DHT(
    initial_peers=root.get_visible_maddrs(),
    start=True,
    host_maddrs=["/ip4/127.0.0.1/tcp/0"],
    announce_maddrs=None,
    identity_path=Path(identity_path),
    client_mode=False,
    sign_records=True,
    security="noise",
    join_timeout=20,
    wait_timeout=10,
    allow_peers="allowed.txt",
    max_queued_bytes=2**28,
)
assert signer.peer_id == peer_id and not signer.client_mode

later = apiary.get_dht_time() + 100
assert root.store("plain", {"step": (1, [2.5, b"\0"])}, later)
assert not root.store(key="plain", value="older", expiration_time=later - 1)
record = signer.get("plain")
assert isinstance(record, apiary.ValueWithExpiration)
assert (record.value, record.expiration_time) == ({"step": (1, [2.5, b"\0"])}, later)
assert signer.store("signed", 7, later, subkey=signer.local_public_key)
assert root.get(key="signed", latest=True) == ({signer.local_public_key: (7, later)}, later)
assert root.get("nothing") is None

options = {
    "prefix": "script",
    "start": True,
    "target_group_size": 2,
    "min_group_size": 2,
    "initial_group_bits": "",
    "min_matchmaking_time": 10,
    "request_timeout": 5,
    "silence_timeout": 10,
    "averaging_alpha": 0.5,
    "part_size_bytes": 1024,
    "compression": "float16",
    "state_compression": "none",
    "connections_per_peer": 2,
    "bandwidth": 100,
    "auxiliary": False,
    "tag_rounds": True,
    "requires_grad": True,
    "class_name": "GradientAverager",
}
ours, theirs = numpy.full((30, 50), 1, numpy.float32), numpy.full((30, 50), 9, numpy.float32)
donor = apiary.DecentralizedAverager([ours], root, allow_state_sharing=True, **options)
with apiary.DecentralizedAverager(averaged_tensors=[theirs], dht=signer, allow_state_sharing=False, **options) as other:
    step = donor.step("hello", weight=3, timeout=20, wait=False)
    assert isinstance(step, apiary.StepControl) and not step.done()
    result = other.step(gather=(1, 2), timeout=20, only_follow=True)
    assert isinstance(result, apiary.StepResult) and (result.status, result.lost) == ("full", {})
    assert result == step.result(timeout=20) == {root.peer_id: "hello", signer.peer_id: (1, 2)}
    # The weighted mean is 3, and averaging_alpha moves each peer half of the way there.
    assert (ours == 2).all() and (theirs == 6).all() and donor.round == 1 and other.dht is signer

    with donor.get_tensors() as tensors:
        tensors[0][...] = 0.1
    while not (state := other.load_state_from_peers()):
        time.sleep(0.05)
    metadata, tensors = state
    assert metadata["round"] == 1 and tensors[0] is theirs and (theirs == ours).all()

step = donor.step(wait=False)
step.cancel()
assert step.done()
try:
    donor.step(timeout=0.05)
    sys.exit("a step without a group did not raise")
except apiary.AveragingError:
    assert (ours == numpy.float32(0.1)).all()

donor.shutdown()
signer.shutdown()
with apiary.DHT(root.get_visible_maddrs(), client_mode=True, security="none") as client:
    assert client.client_mode
root.shutdown()
