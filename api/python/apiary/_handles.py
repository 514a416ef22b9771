"""Wrappers that manage the lifetimes of the C library's peers, averagers and tasks."""

import itertools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from apiary._library import ApiaryError, Status, library, text

# Python runs its signal handlers only between C calls, so a long wait is cut into waits of this length.
SIGNAL_DELAY_MAX_S = 0.05


class Handle:
    """Owns one of the C objects, and keeps `borrowed` alive until it is closed. Later calls raise ApiaryError."""

    def __init__(
        self, pointer: int, closer: Callable[[int], None], parent: "Handle | None" = None, borrowed: object = None
    ) -> None:
        self.pointer, self.closer, self.parent, self.borrowed = pointer, closer, parent, borrowed
        self.lock: threading.RLock = parent.lock if parent else threading.RLock()
        self.children: set[Handle] = set()
        self.process = os.getpid()
        self.absence = "it has been shut down"  # why there is no pointer
        if parent:
            parent.children.add(self)

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        if os.getpid() != self.process:
            raise ApiaryError("it belongs to the process that this one was forked from")
        with self.lock:
            if not self.pointer:
                raise ApiaryError(self.absence)
            return function(self.pointer, *arguments)

    def close(self) -> None:
        if os.getpid() != self.process:  # a forked child has none of the library's threads
            return
        with self.lock:
            for child in list(self.children):
                child.close()
            pointer, self.pointer = self.pointer, 0
            self.closer(pointer)  # the C functions ignore NULL
            self.borrowed = None
            if self.parent:
                self.parent.children.discard(self)


class Task:
    def __init__(self, pointer: int) -> None:
        self.pointer = pointer
        weakref.finalize(self, library.apiary_release, pointer).atexit = False
        if self.wait(0) == Status.INVALID:
            raise ApiaryError(self.message)

    def wait(self, timeout_s: float | None = None) -> Status:
        deadline_s = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        while True:
            left_s = max(deadline_s - time.monotonic(), 0)
            status = Status(library.apiary_wait(self.pointer, min(left_s, SIGNAL_DELAY_MAX_S)))
            if status != Status.PENDING or left_s == 0:
                return status

    @property
    def message(self) -> str:
        return text(library.apiary_message(self.pointer))

    def check(self) -> "Task":
        """Waits, and raises ApiaryError unless all went well."""
        if self.wait() != Status.DONE:
            raise ApiaryError(self.message)
        return self

    @property
    def result(self) -> bytes:
        return bytes(library.apiary_result(self.pointer))

    def items(self, item_at: Callable[[int, int], Any]) -> Iterator[Any]:
        """Iterates over the task's entries or members, which are valid as long as the task lives."""
        pointers = (item_at(self.pointer, index) for index in itertools.count())
        return (pointer.contents for pointer in itertools.takewhile(bool, pointers))

    def has_members(self) -> bool:
        return bool(library.apiary_member_at(self.pointer, 0))
