"""Fixtures that start stock hivemind peers and Apiary peers, and stop them when the test ends."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from hivemind.dht import DHT
from hivemind.utils.mpfuture import MPFuture

LOOPBACK = "/ip4/127.0.0.1/tcp/0"
TIMEOUT_S = 60
IO_THREADS = "4"  # Fixed, so that several I/O threads are tested on any machine.


def pytest_sessionstart():
    # Refuse to run outside the isolated namespace, since hivemind's daemon asks the local router for port mappings.
    routes = subprocess.run(["ip", "route", "show", "default"], capture_output=True, text=True, check=True).stdout
    if routes or socket.if_nameindex()[0][1] != "lo" or "APIARY_BIN" not in os.environ:
        pytest.exit("start these with ./run interop, which gives them a network with no way out", 2)


class Swarm:
    """The peers that one test has started.

    In every method, `joins` is the list of initial peers, and `real` is a program to run instead of today's `real`.
    """

    def __init__(self):
        self.real = os.path.join(os.environ["APIARY_BIN"], "real")
        self.processes = []
        self.stock_peers = []
        self.stock_servers = []

    def apiary(self, *arguments, joins=(), listen=LOOPBACK, real=None):
        """Starts `real ARGUMENTS`, and returns its addresses once it is ready."""
        command = [real or self.real, *map(str, arguments), "--host_maddrs", listen]
        if command[0] == self.real:  # The release does not have this flag.
            command += ["--io_threads", IO_THREADS]
        return self._start(command, joins)

    def apiary_server(self, *flags, joins=(), without=()):
        """Starts apiary-server, for which the packages `without` are not installed. Returns its addresses."""
        code = f"import sys; sys.modules |= dict.fromkeys({without!r}); from apiary.server_command import main"
        return self._start([sys.executable, "-c", f"{code}; sys.exit(main())", *map(str, flags)], joins)

    def _start(self, command, joins):
        command += ["--initial_peers", *map(str, joins)]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.processes.append(process)
        assert select.select([process.stdout], [], [], TIMEOUT_S)[0], "it did not get ready"
        word, *addresses = process.stdout.readline().split()
        assert word == "ready"
        return addresses

    def stock(self, joins=(), **options):
        if not options.get("client_mode"):
            options.setdefault("host_maddrs", [LOOPBACK])
        peer = DHT(initial_peers=[str(address) for address in joins], start=True, **options)
        self.stock_peers.append(peer)
        return peer

    def stock_server(self, *flags, joins, log_path):
        """Starts hivemind-server. Waits for its log, since it declares its experts before it can answer calls."""
        program = os.path.join(os.path.dirname(sys.executable), "hivemind-server")
        command = [program, *map(str, flags), "--device", "cpu", "--initial_peers", *joins]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        with log_path.open("w") as log:
            self.stock_servers.append(subprocess.Popen(command, stderr=log, start_new_session=True, env=environment))
        deadline = time.monotonic() + TIMEOUT_S
        while "] Started\n" not in log_path.read_text():
            assert time.monotonic() < deadline, log_path.read_text()
            time.sleep(0.1)

    def wait_for_entries(self, key, count, joins):
        deadline = time.monotonic() + TIMEOUT_S
        while (got := self.run_dht_command("get", key, joins=joins)).returncode or len(
            json.loads(got.stdout)["entries"]
        ) < count:
            assert time.monotonic() < deadline, f"{key} never had {count} entries"
            time.sleep(0.2)

    def run_dht_command(self, *arguments, joins, real=None):
        command = [real or self.real, "dht", *map(str, arguments), "--initial_peers", *map(str, joins)]
        return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)

    def put(self, key, value, *flags, joins, real=None):
        result = self.run_dht_command("put", key, json.dumps(value), *flags, joins=joins, real=real)
        assert result.returncode == 0, result.stderr

    def get(self, key, joins, real=None):
        result = self.run_dht_command("get", key, joins=joins, real=real)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def stop_apiary(self, index):
        process = self.processes[index]
        process.send_signal(signal.SIGTERM)
        try:
            return process.wait(TIMEOUT_S)
        finally:
            process.kill()

    def close(self):
        for server in self.stock_servers:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()
        for peer in self.stock_peers:
            if peer.is_alive():
                peer.shutdown()
        statuses = [self.stop_apiary(index) for index in range(len(self.processes))]
        assert not any(statuses), f"Apiary's peers ended with {statuses}"


@pytest.fixture(autouse=True)
def fixed_torch_seed():
    torch.manual_seed(0)


@pytest.fixture
def swarm():
    peers = Swarm()
    yield peers
    try:
        peers.close()
    finally:
        MPFuture.reset_backend()  # A stock peer that was ended may hold a lock that it shares with all later ones.


@pytest.fixture
def new_dht():
    """Returns a function that starts an apiary.DHT. All are in one swarm, and are shut down when the test ends."""
    import apiary  # not before pytest_sessionstart has checked the environment

    with contextlib.ExitStack() as stack:
        addresses = []

        def start(package=apiary, **options):
            dht = stack.enter_context(package.DHT(list(addresses), **options))
            addresses.extend([] if addresses else dht.get_visible_maddrs())
            return dht

        yield start


@pytest.fixture(scope="session")
def release_identity(tmp_path_factory):
    """Returns an identity file that the release has created, and its peer id. Tests share it, since keygen is slow."""
    path = tmp_path_factory.mktemp("identity") / "peer.id"
    command = [os.path.join(os.environ["APIARY_RELEASE_BUILD"], "bin/real"), "dht", "id", "--identity_path", path]
    return path, subprocess.check_output(command, text=True).strip()


@pytest.fixture
def start_process():
    """Returns a function that runs another in a process group of its own, which is killed when the test ends."""
    from training import PROCESSES, lead_process_group

    processes = []

    def start(function, *arguments):
        processes.append(PROCESSES.Process(target=lead_process_group, args=(function, *arguments)))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()
