"""The thread that answers other peers' downloads with a subclass's get_current_state."""

import atexit
import contextlib
import threading
import weakref
from typing import Any, Protocol

from apiary._handles import Handle, Task
from apiary._library import FOREVER, ApiaryError, Error, Status, library
from apiary._state import describe, list_of, on_host
from apiary.dht import logger

# How long the interpreter's exit waits for a call of get_current_state.
EXIT_WAIT_S = 10


class StateOwner(Protocol):
    def get_current_state(self) -> tuple[Any, ...]: ...


class StateService(threading.Thread):
    """Ends when the handle is closed. It refers to its owner only while it answers, so the owner can be collected."""

    def __init__(self, owner: StateOwner, handle: Handle) -> None:
        super().__init__(name="apiary-state", daemon=True)
        self.owner, self.averager = weakref.ref(owner), handle
        self.is_reading = False

    def lock_reading(self) -> None:
        """The lock lasts until the answer has been copied, since that may hold the very tensors."""
        if self.is_reading:
            return
        task = Task(self.averager.call(library.apiary_lock_reading))
        self.is_reading = True
        if task.wait() != Status.DONE:
            raise ApiaryError(task.message)

    def run(self) -> None:
        with contextlib.suppress(ApiaryError):  # it has been shut down
            while True:
                request = Task(self.averager.call(library.apiary_await_state_request))
                if library.apiary_wait(request.pointer, FOREVER) != Status.DONE:
                    return
                self.answer()

    def answer(self) -> None:
        try:
            if (owner := self.owner()) is not None:
                self.give(owner.get_current_state())
        except BaseException as error:  # even SystemExit must not end this thread, or downloads would wait for it
            reason = f"get_current_state has failed: {type(error).__name__}: {error}"
            self.averager.call(library.apiary_withhold_state, reason.encode(errors="replace"))
            logger.warning("a download was refused, since %s", reason, exc_info=True)
        finally:
            self.is_reading = False
            self.averager.call(library.apiary_unlock_reading)

    def give(self, state: object) -> None:
        if not isinstance(state, tuple | list) or len(state) not in (2, 3):
            raise TypeError("it must return (metadata, tensors) or (metadata, tensors, infos)")
        self.lock_reading()
        tensors, error = [on_host(tensor) for tensor in list_of(state[1])], Error()
        if not self.averager.call(library.apiary_give_state, describe(state[0], tensors), error):
            raise ValueError(str(error))


@atexit.register
def _end_services() -> None:
    """A thread that the exit cuts off within PyTorch would abort the process."""
    services = [thread for thread in threading.enumerate() if isinstance(thread, StateService)]
    for service in services:
        service.averager.close()
    for service in services:
        service.join(EXIT_WAIT_S)
