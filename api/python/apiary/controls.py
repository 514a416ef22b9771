"""The handles of a step and of a download that run in the background."""

import asyncio
import concurrent.futures
import enum
import math
import threading
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

from apiary._handles import Task
from apiary._library import ApiaryError, Status
from apiary.downloads import LoadedState, state_of
from apiary.results import AveragingError, StepResult, result_of

if TYPE_CHECKING:
    from apiary.averager import DecentralizedAverager


class AveragingStage(enum.Enum):
    IDLE = 0
    LOOKING_FOR_GROUP = 1
    AWAITING_TRIGGER = 2
    RUNNING_ALLREDUCE = 3
    FINISHED = 4


class StepCancelled(AveragingError, concurrent.futures.CancelledError):
    """The step was cancelled before it had a result."""


class StepControl:
    """A step that runs in the background. Once it is triggered, leave the tensors alone until it is done."""

    def __init__(
        self,
        averager: "DecentralizedAverager",
        task: Task,
        weight: float,
        triggered: bool,
        scheduled_time: float,
        deadline: float,
        allow_retries: bool,
    ) -> None:
        self._averager, self._task, self._weight, self._is_cancelled = averager, task, weight, False
        self.triggered, self.scheduled_time, self.deadline = triggered, scheduled_time, deadline
        self.allow_retries = allow_retries

    @property
    def weight(self) -> float:
        return self._weight

    @weight.setter
    def weight(self, weight: float) -> None:
        if not (weight >= 0 and math.isfinite(weight)):
            raise ValueError("the weight is negative or not finite")
        if self.triggered and weight != self._weight:
            raise ApiaryError("the weight can be changed only before the trigger; pass require_trigger=True")
        self._weight = float(weight)

    def allow_allreduce(self) -> None:
        """Lets a step with require_trigger read the tensors and the weight, and average once it has its group."""
        if not self.triggered:
            self._averager._trigger(self._task, self._weight)
        self.triggered = True

    @property
    def stage(self) -> AveragingStage:
        info = self._averager._describe(self._task)
        if info is None:
            return AveragingStage.FINISHED
        if not info.has_group:
            return AveragingStage.LOOKING_FOR_GROUP
        return AveragingStage.RUNNING_ALLREDUCE if self.triggered else AveragingStage.AWAITING_TRIGGER

    @property
    def began_allreduce(self) -> bool:
        stage = self.stage
        if stage == AveragingStage.FINISHED:
            return self.triggered and self._task.has_members()
        return stage == AveragingStage.RUNNING_ALLREDUCE

    @property
    def is_awaited(self) -> bool:
        """Whether other members of its group have begun to send, and wait for this peer's trigger."""
        info = self._averager._describe(self._task)
        return bool(info and info.is_awaited)

    def done(self) -> bool:
        is_done = self._task.wait(0) != Status.PENDING
        self._averager._warn_of_last_step()
        return is_done

    def cancel(self) -> bool:
        """Cancels the step, and returns once it has ended. False if it has ended otherwise."""
        was_running = self._task.wait(0) == Status.PENDING
        self._averager._cancel(self._task)
        self._is_cancelled |= was_running and self._task.wait(0) == Status.FAILED
        return self._is_cancelled

    def cancelled(self) -> bool:
        return self._is_cancelled

    def result(self, timeout: float | None = None) -> StepResult:
        """Raises TimeoutError if the step still runs after that time, and AveragingError if it has failed."""
        if self._task.wait(timeout) == Status.PENDING:
            raise TimeoutError("the step is still running")
        self._averager._warn_of_last_step()
        return result_of(self._task, StepCancelled if self._is_cancelled else AveragingError)

    def exception(self, timeout: float | None = None) -> AveragingError | None:
        try:
            self.result(timeout)
        except AveragingError as error:
            return error
        return None

    def add_done_callback(self, callback: Callable[["StepControl"], object]) -> None:
        """The callback runs on another thread."""
        self._averager.dht._waiters.submit(self._task.wait).add_done_callback(lambda _: callback(self))

    def __await__(self) -> Generator[Any, None, StepResult]:
        return asyncio.wrap_future(self._averager.dht._waiters.submit(self.result)).__await__()


class DownloadControl:
    """A download that runs in the background. Leave the tensors alone until it is done."""

    def __init__(self, averager: "DecentralizedAverager", task: Task, is_any_state: bool) -> None:
        self._averager, self._further, self._is_any_state = averager, averager._further, is_any_state
        self._task: Task | None = task  # None once it has been read, which frees its copy of the tensors
        self._state: LoadedState | None = None
        self._lock = threading.Lock()

    def done(self) -> bool:
        task = self._task
        return task is None or task.wait(0) != Status.PENDING

    def cancel(self) -> None:
        """Cancels the download, and returns once it has ended."""
        if task := self._task:
            self._averager._cancel(task)

    def result(self, timeout: float | None = None) -> LoadedState | None:
        """As load_state_from_peers. It also raises TimeoutError if the download still runs after that time."""
        task = self._task
        if task and task.wait(timeout) == Status.PENDING:
            raise TimeoutError("the download is still running")
        with self._lock:
            if self._task:
                self._state = state_of(self._task, self._averager._averaged, self._further.tensors, self._is_any_state)
                self._averager._forget(self._task)
                if self._state is not None and not self._is_any_state:
                    self._state[1][:] = self._averager._tensors
                self._task = None
        return self._state
