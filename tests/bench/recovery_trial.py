"""Times healthy steps, harms one process, and times the survivors. It prints the metrics.

python -m bench.recovery_trial apiary|torchft VALUES SIGNAL VICTIM MOMENT

MOMENT is how much of a healthy step has passed when the signal comes; 0 is between steps. A step lasts from the common
start until the last process has returned. Setting the values before it and checking them after it are not timed.
"""

import hashlib
import importlib
import json
import multiprocessing
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np  # type: ignore[import-not-found, unused-ignore]

from bench.recovery_peers import PROCESS_COUNT, ApiaryPeer, Lighthouse, Peer, TorchftPeer

WARM_UP_STEPS = 2
HEALTHY_STEPS = 6
LATER_STEPS = 6
LATER_STEPS_MAX_S = 5
ATTEMPTS_MAX = 20
ANSWER_TIMEOUT_S = 90
# The peer that starts first leads Apiary's group. So process 0 starts this much earlier in the steps around the harm.
HEAD_START_S = 0.02
PEERS: dict[str, Callable[[Any, list[str]], Peer]] = {"apiary": ApiaryPeer, "torchft": TorchftPeer}


def serve_lighthouse(pipe: Connection) -> None:
    lighthouse = Lighthouse()
    pipe.send(lighthouse.address)
    pipe.recv()


def serve_steps(pipe: Connection, name: str, own_values: Any, addresses: list[str]) -> None:
    values = own_values.copy()
    peer = PEERS[name](values, addresses)
    pipe.send(peer.address)
    while True:
        command, mean = pipe.recv()
        if command == "reset":
            values[:] = own_values
            pipe.send(None)
        elif command == "step":
            pipe.send((peer.step(), time.monotonic()))
        else:
            pipe.send(bool(np.allclose(sample_of(values), mean, rtol=0, atol=1e-5)))
            pipe.send(hashlib.sha1(values.data).digest() if command == "check bits" else None)


def sample_of(values: Any) -> Any:
    return values[::1009]


class Process:
    def __init__(self, serve: Callable[..., None], *arguments: object) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=serve, args=(theirs, *arguments))
        self.process.start()
        theirs.close()
        self.address: str = self.answer()

    def tell(self, command: str, mean: Any = None) -> None:
        self.pipe.send((command, mean))

    def answer(self) -> Any:
        if not self.pipe.poll(ANSWER_TIMEOUT_S):
            raise TimeoutError(f"a process has not answered in {ANSWER_TIMEOUT_S} s")
        return self.pipe.recv()


@dataclass(frozen=True)
class Harm:
    signal: signal.Signals
    victim: int
    delay_s: float  # from the start of the step; 0 for just before it


@dataclass(frozen=True)
class Step:
    time_s: float  # from the harm, if there was one
    is_good: bool  # all survivors have accepted it, and hold their mean to within rounding


class Swarm:
    def __init__(self, name: str, value_count: int) -> None:
        self.lighthouse = Process(serve_lighthouse) if name == "torchft" else None
        addresses = [self.lighthouse.address] if self.lighthouse else []
        self.alive: dict[int, Process] = {}
        self.samples = []
        self.diverged_steps = 0
        for rank in range(PROCESS_COUNT):
            values = np.random.default_rng(rank).standard_normal(value_count, np.float32)
            self.samples.append(sample_of(values).copy())
            self.alive[rank] = Process(serve_steps, name, values, addresses)
            addresses.append(self.alive[rank].address)

    def inflict(self, harm: Harm) -> float:
        time.sleep(harm.delay_s)
        pid = self.alive.pop(harm.victim).process.pid
        assert pid
        harmed_s = time.monotonic()
        os.kill(pid, harm.signal)
        return harmed_s

    def step(self, harm: Harm | None = None, head_start_s: float = 0, checks_bits: bool = False) -> Step:
        for process in self.alive.values():
            process.tell("reset")
        for process in self.alive.values():
            process.answer()
        started_s = self.inflict(harm) if harm and not harm.delay_s else time.monotonic()
        for rank, process in self.alive.items():
            process.tell("step")
            if rank == 0 and head_start_s:
                time.sleep(head_start_s)
        if harm and harm.delay_s:
            started_s = self.inflict(harm)
        accepted, ends_s = zip(*(process.answer() for process in self.alive.values()), strict=True)
        return Step(max(0, max(ends_s) - started_s), self.check(accepted, checks_bits))

    def check(self, accepted: Sequence[bool], checks_bits: bool) -> bool:
        mean = np.mean([self.samples[rank] for rank in self.alive], axis=0)
        for process in self.alive.values():
            process.tell("check bits" if checks_bits else "check", mean)
        right, digests = zip(*((process.answer(), process.answer()) for process in self.alive.values()), strict=True)
        self.diverged_steps += len({digest for digest, has in zip(digests, accepted, strict=True) if has}) > 1
        return all(accepted) and all(right)

    def time_to_good_step_s(
        self, harm: Harm | None = None, head_start_s: float = 0, checks_bits: bool = False
    ) -> float:
        """Steps until a step is good, as a user would, and returns the time of all attempts."""
        time_s = 0.0
        for attempt in range(ATTEMPTS_MAX):
            step = self.step(None, 0, checks_bits) if attempt else self.step(harm, head_start_s, checks_bits)
            time_s += step.time_s
            if step.is_good:
                return time_s
        raise RuntimeError(f"none of {ATTEMPTS_MAX} steps has left the survivors with their mean")


def run_trial(swarm: Swarm, harm_signal: signal.Signals, victim: int, moment: float) -> dict[str, float]:
    times_s = [swarm.time_to_good_step_s() for _ in range(WARM_UP_STEPS + HEALTHY_STEPS)]
    healthy_s = statistics.median(times_s[WARM_UP_STEPS:])
    swarm.time_to_good_step_s(None, HEAD_START_S, checks_bits=True)
    harm = Harm(harm_signal, victim, moment * healthy_s)
    recovery_s = swarm.time_to_good_step_s(harm, HEAD_START_S if moment else 0, checks_bits=True)
    later_s: list[float] = []
    while len(later_s) < LATER_STEPS and sum(later_s) < LATER_STEPS_MAX_S:
        later_s.append(swarm.time_to_good_step_s(checks_bits=not later_s))
    return {
        "step_p50_s": healthy_s,
        "recovery_time_s": recovery_s,
        "mean_later_step_time_s": statistics.mean(later_s),  # a median would hide one step that waits for the dead
        "diverged_steps": swarm.diverged_steps,
    }


def main() -> None:
    name, value_count, signal_name, victim, moment = sys.argv[1:]
    if name == "torchft":
        os.environ["RUST_LOG"] = "ERROR"  # it would log every step
        importlib.import_module(name)  # once for all processes, since it takes seconds
    try:
        metrics = run_trial(Swarm(name, int(value_count)), signal.Signals[signal_name], int(victim), float(moment))
    finally:
        for process in multiprocessing.active_children():
            process.kill()
    print(json.dumps(metrics))


if __name__ == "__main__":
    main()
