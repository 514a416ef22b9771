"""Runs subprocesses to completion, and detects those that hang."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

LIMIT_S = 3600
POLL_PERIOD_S = 20
RENDEZVOUS = "127.0.0.1:29500"  # in a network namespace of our own


class RunError(Exception):
    """A program has failed, or hangs."""


def busy_time_s() -> float:
    """Returns the busy time of all processors since the machine started."""
    with open("/proc/stat") as counters:
        user, nice, system = map(int, counters.readline().split()[1:4])
    return (user + nice + system) / os.sysconf("SC_CLK_TCK")


def wait_while_working(process: subprocess.Popen[str], stdin: str, may_idle: bool) -> tuple[str, str]:
    for poll in range(LIMIT_S // POLL_PERIOD_S):
        busy_before_s = busy_time_s()
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.communicate(None if poll else stdin, POLL_PERIOD_S)
        if not may_idle and busy_time_s() - busy_before_s < 0.1 * POLL_PERIOD_S:
            break
    raise RunError(f"{process.args!r} hangs")


def output_of(
    command: list[str],
    stdin: str = "",
    environment: dict[str, str] | None = None,
    on_start: Callable[[int], None] | None = None,
    may_idle: bool = False,
) -> str:
    """Runs the command and returns its output.

    Any process that it leaves behind is killed. `on_start` is called with its process id. An idle machine counts as a
    hang, unless the command `may_idle`; it must then have deadlines of its own.
    """
    pipe = subprocess.PIPE
    with (
        subprocess.Popen(
            command,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            text=True,
            env=os.environ | (environment or {}),
            start_new_session=True,
        ) as process,
    ):
        try:
            if on_start:
                on_start(process.pid)
            output, errors = wait_while_working(process, stdin, may_idle)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        raise RunError(f"{' '.join(command)} exited with {process.returncode}:\n{errors[-3000:]}")
    return output


def output_of_ranks(command: list[str], count: int) -> str:
    def run_rank(rank: int) -> str:
        return output_of([*command, "--rendezvous", RENDEZVOUS], "", {"RANK": str(rank), "WORLD_SIZE": str(count)})

    with ThreadPoolExecutor(count) as threads:
        return "".join(threads.map(run_rank, range(count)))
