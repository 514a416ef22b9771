"""How the processor time of a run's server divides among its threads, read from /proc while it runs."""

import contextlib
import threading
import time
from pathlib import Path

from bench.processes import RunError

SAMPLE_EVERY_S = 0.1
# Field indices in /proc/PID/stat, counted from the field after the name.
PARENT_FIELD, USER_TICKS_FIELD, SYSTEM_TICKS_FIELD = 1, 11, 12


def stat_fields(folder: Path) -> dict[int, list[str]]:
    """Returns the stat fields by process or thread id, leaving out those that end while being read."""
    fields = {}
    with contextlib.suppress(OSError):
        for entry in folder.iterdir():
            if entry.name.isdigit():
                with contextlib.suppress(OSError):
                    fields[int(entry.name)] = (entry / "stat").read_text().rpartition(")")[2].split()
    return fields


def grandchild_of(ancestor: int) -> int | None:
    parents = {pid: int(fields[PARENT_FIELD]) for pid, fields in stat_fields(Path("/proc")).items()}
    return next((pid for pid, parent in parents.items() if parents.get(parent) == ancestor), None)


class ServerThreadTimes:
    """Samples the server's threads.

    `real` forks a process for the run, which hosts the clients and in turn forks the server.
    """

    def __init__(self) -> None:
        self.samples: list[tuple[float, dict[int, int]]] = []  # the time, and each thread's ticks until then
        self.stopping = threading.Event()

    def start(self, launched: int) -> None:
        self.sampler = threading.Thread(target=self.sample, args=(launched,), daemon=True)
        self.sampler.start()

    def sample(self, launched: int) -> None:
        server = None
        ticks: dict[int, int] = {}
        while not self.stopping.wait(SAMPLE_EVERY_S):
            server = server or grandchild_of(launched)
            threads = stat_fields(Path(f"/proc/{server}/task")).items() if server else ()
            latest = {tid: int(fields[USER_TICKS_FIELD]) + int(fields[SYSTEM_TICKS_FIELD]) for tid, fields in threads}
            if ticks | latest != ticks:
                ticks = ticks | latest
                self.samples.append((time.monotonic(), ticks))

    def largest_share(self, serve_time_s: float) -> float:
        """Returns the busiest thread's share of the processor time.

        It covers the server's last `serve_time_s` of work, which is the serving phase to within a sample.
        """
        self.stopping.set()
        self.sampler.join()
        if len(self.samples) < 2:
            raise RunError("the server's threads were not seen at work in /proc")
        end_s, last = self.samples[-1]
        first = next(ticks for time_s, ticks in self.samples if time_s >= end_s - serve_time_s)
        spent = [ticks - first.get(tid, 0) for tid, ticks in last.items()]
        return max(spent) / sum(spent)
