"""Follows the README and the walk-through, and checks the messages that the manual quotes."""

import os
import pathlib
import re
import shlex
import subprocess
import sys

import pytest

from validate.nat_network import NatNetwork

ROOT = pathlib.Path(__file__).parents[2]
PAGE = (ROOT / "docs/walkthrough.md").read_text()


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    return sys.executable, "train.py"


def address_of(peer):
    return next(word for word in peer.read_line().split() if word.startswith("/ip4/") and "/127.0.0.1/" not in word)


def assert_one_model(*workers):
    ends = [re.search(r"loss (\S+), weights (\S+)", worker.await_success()) for worker in workers]
    assert len({end[2] for end in ends}) == 1 and all(float(end[1]) < 0.1 for end in ends)


@pytest.mark.parametrize("second", [pytest.param("public", marks=pytest.mark.slow), "cone"])
def test_the_second_machine_joins_the_first(train, second):
    with NatNetwork(["public", second]) as network:
        first = network.start(0, *train)
        assert_one_model(first, network.start(1, *train, address_of(first)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cone", "symmetric"])
def test_two_hidden_machines_meet_through_the_relay(train, kind):
    with NatNetwork(["public", kind, kind]) as network:
        # Only a wheel has the command `apiary`, which runs this same program.
        arguments = re.search(r"^apiary real (dht .*)", PAGE, re.MULTILINE)[1].split()
        relay = network.start(0, f"{os.environ['APIARY_BIN']}/real", *arguments)
        address = address_of(relay)
        assert_one_model(network.start(1, *train, address), network.start(2, *train, address))


def test_every_message_in_the_manual_is_in_the_source():
    folders = "api", "base", "cli", "compute", "net", "results", "scenarios", "sim"
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in (".c", ".py")]
    source = re.sub(r'"\s*\n\s*"', "", "".join(path.read_text() for path in paths))
    messages = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/messages.md").read_text(), re.MULTILINE)
    assert len(messages) > 20
    assert [part for message in messages for part in message.split(" ... ") if part not in source] == []


def test_the_commands_of_the_readme_work(tmp_path, monkeypatch):
    """The tests' set-up has built and installed, and tests/scenarios/manual_test.c runs the simulations."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    lines = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)).splitlines()
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith(("python", "./run real"))]
    assert len(commands) == 2
    for first, *rest in commands:
        command = [sys.executable, *rest] if first == "python" else [f"{os.environ['APIARY_BIN']}/{rest[0]}", *rest[1:]]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            if "server" in rest:
                assert process.stdout.readline().startswith("ready")
                process.terminate()
            process.communicate(timeout=120)
        assert process.returncode == 0, command
