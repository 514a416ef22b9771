"""Members of an averaging group in processes of their own, which a test can kill or freeze within a step."""

import contextlib
import json
import os
import select
import subprocess
import sys
import time
from pathlib import Path

import numpy

TIMEOUT_S = 30
VALUE_COUNT = 1 << 20

# It answers each line of its input with one of JSON. It runs on the release's package too.
PROGRAM = """
import apiary, json, logging, numpy, sys
folder, seed, count, joins, options = json.loads(sys.argv[1])
warnings, handler = [], logging.Handler()
handler.emit = lambda record: warnings.append(record.getMessage())
logging.getLogger("apiary").addHandler(handler)
values = numpy.random.default_rng(seed).random(count, numpy.float32)
dht = apiary.DHT(joins)
averager = apiary.DecentralizedAverager([values], dht, prefix="members", **options)
print(json.dumps([dht.peer_id, dht.get_visible_maddrs()]), flush=True)
for line in sys.stdin:
    try:
        report = vars(averager.step(timeout=20)) if line == "step\\n" else {"state": averager.load_state_from_peers()}
    except apiary.AveragingError as error:
        report = vars(error) | {"status": "failed", "cause": str(error)}
    numpy.save(f"{folder}/{seed}.npy", values)
    print(json.dumps(report | {"warnings": warnings}, default=list if line == "step\\n" else len), flush=True)
    warnings.clear()
"""


class Member:
    def __init__(self, version, folder, seed, joins, options):
        self.path = folder / f"{seed}.npy"
        self.first_values = numpy.random.default_rng(seed).random(VALUE_COUNT, numpy.float32)
        paths = {"PYTHONPATH": str(version.python_path), "APIARY_LIBRARY": str(version.library)}
        self.process = subprocess.Popen(
            [sys.executable, "-c", PROGRAM, json.dumps([str(folder), seed, VALUE_COUNT, joins, options])],
            env=os.environ | paths | {"OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def tell(self, command):
        print(command, file=self.process.stdin, flush=True)

    def answer(self):
        assert select.select([self.process.stdout], [], [], TIMEOUT_S)[0], "it did not answer"
        return json.loads(self.process.stdout.readline())

    def values(self):
        """Its values at the time of its last answer."""
        return numpy.load(self.path)


@contextlib.contextmanager
def group_of(versions, folder, **options):
    """Starts a Member of each version. The first one leads, since its matchmaking time ends first."""
    members, joins = [], []
    try:
        for seed, version in enumerate(versions):
            own = {"target_group_size": len(versions), "min_matchmaking_time": 20 if seed else 10}
            members.append(Member(version, folder, seed, joins, own | options))
            if not joins:
                members[0].id, joins = members[0].answer()
        for member in members[1:]:
            member.id, _ = member.answer()
        yield members
    finally:
        for member in members:
            member.process.kill()
            member.process.communicate()


def loopback_bytes():
    (line,) = (line for line in Path("/proc/self/net/dev").read_text().splitlines() if line.split()[0] == "lo:")
    return int(line.split()[1])


@contextlib.contextmanager
def within_a_step(members):
    """Starts a step, and slows the tests' own loopback so that the all-reduce lasts while the block runs."""
    qdisc = ["dev", "lo", "root"]
    subprocess.run(["tc", "qdisc", "add", *qdisc, "tbf", "rate", "20mbit", "burst", "300k", "limit", "1m"], check=True)
    try:
        started, deadline = loopback_bytes(), time.monotonic() + TIMEOUT_S
        for member in members:
            member.tell("step")
        while loopback_bytes() - started < 600_000:  # far more than matchmaking sends
            assert time.monotonic() < deadline, "no all-reduce began"
            time.sleep(0.01)
        yield
    finally:
        subprocess.run(["tc", "qdisc", "delete", *qdisc], check=True)


def mean_of(members):
    return numpy.mean([member.first_values for member in members], axis=0)
