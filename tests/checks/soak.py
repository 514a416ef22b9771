"""./run soak [MINUTES]: kills and restarts real peers, and watches the memory and descriptors of the rest."""

import array
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

REAL = str(Path(os.environ["APIARY_BIN"]) / "real")
KILL_PERIOD_S = 0.5
# A worker needs seconds to load PyTorch, and would never train if it were killed as often as the others.
WORKER_LIFETIME_S = 15
# Workers never pause, so they must leave the cores to the others.
WORKER = ["nice", sys.executable, str(Path(__file__).resolve().parents[2] / "examples/diloco.py")]
WORKER += ["--workers", "2", "--rounds", "1000000000"]
# A leak of one descriptor, or of 4 KiB, for each kill would be well past these after ten minutes.
DESCRIPTOR_SLACK = 8
MEMORY_SLACK_KIB = 1536
SERVER = ["server", "--device", "cpu", "--hidden_dim", "16", "--update_period", "5"]
AVERAGE = ["average", "--tensors", "model.safetensors", "--num_rounds", "1e9", "--allow_partial"]
AVERAGE += ["--min_matchmaking_time", "1", "--timeout", "1e6", "--min_group_size", "3"]
VICTIMS = [
    ["dht"],
    ["dht", "--identity_path", "returning.id"],
    [*SERVER, "--expert_uids", "expert.1"],
    ["train", "--grid_size", "2", "--k_best", "2", "--batch_size", "4", "--num_steps", "200"],
    ["dht", "put", "soak", "a value", "--lifetime", "10"],
    [*AVERAGE, "--out", "first.safetensors"],
    [*AVERAGE, "--out", "second.safetensors"],
]


def write_model(path: Path, count: int = 600_000) -> None:
    """Writes a safetensors model with enough parts for each member of a group to reduce one."""
    header = json.dumps({"w": {"dtype": "F32", "shape": [count], "data_offsets": [0, 4 * count]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + array.array("f", range(count)).tobytes())


class Swarm:
    def __init__(self) -> None:
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.join_flags: list[str] = []

    def start(self, name: str, arguments: list[str], program: Sequence[str] = (REAL,)) -> subprocess.Popen[bytes]:
        with open(f"{name}.out", "w") as output, open(f"{name}.log", "w") as log:
            self.processes[name] = subprocess.Popen([*program, *arguments, *self.join_flags], stdout=output, stderr=log)
        return self.processes[name]

    def start_root(self, name: str) -> None:
        root = self.start(name, ["dht"])
        while not (line := Path(f"{name}.out").read_text()).endswith("\n") and root.poll() is None:
            time.sleep(0.05)
        self.join_flags = ["--initial_peers", line.split()[1]]

    def kill(self, name: str) -> bool:
        """Kills the process, and returns whether it was still running."""
        process = self.processes.pop(name)
        was_running = process.poll() is None
        process.kill()
        if process.wait() not in (0, 1, -9):
            sys.exit(f"{process.args!r} ended with {process.returncode}:\n{Path(f'{name}.log').read_text()}")
        return was_running

    def measure(self, name: str) -> tuple[int, int]:
        """Returns the process's anonymous resident memory in KiB, and its number of open descriptors."""
        if self.processes[name].poll() is not None:
            sys.exit(f"The {name} has ended:\n{Path(f'{name}.log').read_text()[-2000:]}")
        folder = Path(f"/proc/{self.processes[name].pid}")
        return int((folder / "status").read_text().split("RssAnon:")[1].split()[0]), len(os.listdir(folder / "fd"))


def count_rounds(name: str) -> int:
    return Path(f"{name}.out").read_text().count("held_out_loss")


def churn(swarm: Swarm, minutes: float) -> dict[str, list[tuple[int, int]]]:
    swarm.start_root("dht")
    swarm.start("server", [*SERVER, "--expert_uids", "expert.0", "--stats_report_interval", "10"])
    swarm.start("averager", [*AVERAGE, "--out", "mean.safetensors"])
    # A second averager is never killed, so that no step loses all other members, which would end the first one.
    swarm.start("partner", [*AVERAGE, "--out", "same.safetensors"])
    swarm.start("worker", ["--shard", "0"], WORKER)
    swarm.start("coworker", ["--shard", "1"], WORKER)
    samples: dict[str, list[tuple[int, int]]] = {name: [] for name in swarm.processes}
    rng, kills, end = random.Random(1), 0, time.monotonic() + 60 * minutes
    for number, arguments in enumerate(VICTIMS):
        swarm.start(str(number), arguments)
    swarm.start("spot", ["--shard", "2"], WORKER)
    preemption, spot_rounds = time.monotonic() + WORKER_LIFETIME_S, 0
    while time.monotonic() < end:
        if time.monotonic() > preemption:
            kills += swarm.kill("spot")
            spot_rounds += count_rounds("spot")
            swarm.start("spot", ["--shard", "2"], WORKER)
            preemption = time.monotonic() + WORKER_LIFETIME_S
        time.sleep(rng.uniform(0, 2 * KILL_PERIOD_S))
        number = rng.randrange(len(VICTIMS))
        kills += swarm.kill(str(number))
        swarm.start(str(number), VICTIMS[number])
        for name, series in samples.items():
            series.append(swarm.measure(name))
    averaged, served = Path("averager.log").read_text(), Path("server.log").read_text().splitlines()
    full, partial = averaged.count("averaged in a group"), averaged.count("is partial")
    busy = sum("samples/s forward" in line and not line.startswith("0 ") for line in served)
    print(f"{kills} peers were killed in {minutes:g} minutes.")
    print(f"The averager took {full} full steps and {partial} partial ones.")
    print(f"The server had work in {busy} periods of 10 s.")
    print(f"A DiLoCo worker took {count_rounds('worker')} outer steps, and those that were killed {spot_rounds}.")
    if not full or not busy or not count_rounds("worker") or not spot_rounds:
        sys.exit("The survivors did not work, so their figures show nothing.")
    return samples


def steady_growth(levels: list[int]) -> float:
    """A leak adds to every period, whereas a pool of blocks takes another huge page only now and then."""
    return (len(levels) - 1) * statistics.median(later - earlier for earlier, later in itertools.pairwise(levels))


def is_flat(name: str, series: list[tuple[int, int]]) -> bool:
    """Returns whether memory and descriptors stayed level. The first fifth of the samples is warm-up."""
    fifths = [series[i * len(series) // 5 : (i + 1) * len(series) // 5] for i in range(5)]
    memory, descriptors = ([int(statistics.median_low(s[i] for s in fifth)) for fifth in fifths] for i in (0, 1))
    flat = steady_growth(memory[1:]) <= MEMORY_SLACK_KIB and descriptors[4] - descriptors[1] <= DESCRIPTOR_SLACK
    print(f"{name:9} {'flat' if flat else 'GROWS'}: medians of each fifth, {memory} KiB and {descriptors} descriptors")
    return flat


def main(arguments: list[str]) -> int:
    if len(arguments) > 1 or (arguments and not (arguments[0].isdigit() and int(arguments[0]) > 0)):
        sys.exit("Usage: ./run soak [MINUTES]; the default is 10")
    swarm = Swarm()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_model(Path("model.safetensors"))
        try:
            samples = churn(swarm, int(arguments[0]) if arguments else 10)
        finally:
            for process in swarm.processes.values():
                process.kill()
                process.wait()
    results = [is_flat(name, series) for name, series in samples.items()]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
