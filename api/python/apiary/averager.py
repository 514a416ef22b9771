"""DecentralizedAverager: averages tensors in place with the other peers that use the same prefix."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Literal, overload

from apiary._handles import Handle, Task
from apiary._library import ApiaryError, AveragerOptions, Bytes, Error, Status, StepOptions, Tensor, library, text
from apiary._packing import pack, unpack
from apiary._tensors import address_of, borrow, device_of, wait_for
from apiary.dht import DHT, check_start, logger

Codec = Literal["none", "float16", "meanstd_16bit", "uniform_8bit", "quantile_8bit", "blockwise_8bit"]


class AveragingError(ApiaryError):
    """A step has failed, and no value has changed."""


class StepResult(dict[str, Any]):
    """Maps the peer id of each member of the group to the `gather` value that it gave.

    After a partial step, each value is untouched or a mean of some of the members; `lost` says who was lost, and why.
    """

    status: Literal["full", "partial"]
    lost: dict[str, str]


class StepControl:
    """A step that runs in the background. Leave the tensors alone until it is done."""

    def __init__(self, averager: "DecentralizedAverager", task: Task) -> None:
        self._averager, self._task = averager, task

    def done(self) -> bool:
        return self._task.wait(0) != Status.PENDING

    def cancel(self) -> None:
        """Cancels the step, and returns once it has ended."""
        self._averager._cancel(self._task)

    def result(self, timeout: float | None = None) -> StepResult:
        """Raises TimeoutError if the step still runs after that time, and AveragingError if it has failed."""
        status = self._task.wait(timeout)
        if status == Status.PENDING:
            raise TimeoutError("the step is still running")
        if status == Status.FAILED:
            raise AveragingError(self._task.message)
        members = list(self._task.items(library.apiary_member_at))
        result = StepResult({text(member.id): unpack(bytes(member.gather)) for member in members})
        result.status = "full" if status == Status.DONE else "partial"
        result.lost = {text(member.id): text(member.loss) for member in members if member.loss}
        return result


class DecentralizedAverager:
    """Averages the caller's own float32 tensors, which it keeps alive and never copies. The options are hivemind's."""

    def __init__(
        self,
        averaged_tensors: Iterable[Any],
        dht: DHT,
        *,
        prefix: str,
        start: bool = True,
        target_group_size: int | None = None,
        min_group_size: int = 2,
        initial_group_bits: str = "",
        min_matchmaking_time: float = 5,
        request_timeout: float = 3,
        silence_timeout: float = 10,
        averaging_alpha: float = 1,
        part_size_bytes: int = 2**19,
        compression: Codec = "none",
        state_compression: Codec = "none",
        connections_per_peer: int | None = None,
        bandwidth: float | None = None,
        auxiliary: bool = False,
        allow_state_sharing: bool = True,
        tag_rounds: bool = False,
        requires_grad: bool = False,
        class_name: str = "DecentralizedAverager",
    ) -> None:
        check_start(start)
        if hasattr(averaged_tensors, "shape"):
            raise TypeError("averaged_tensors is a list of tensors; put a single one in brackets")
        if not isinstance(dht, DHT):
            raise TypeError(f"dht must be an apiary.DHT, and is a {type(dht).__module__}.{type(dht).__name__}")
        self._tensors = list(averaged_tensors)
        self._device = device_of(self._tensors)
        options = AveragerOptions(
            prefix=prefix,
            target_group_size=target_group_size,
            min_group_size=min_group_size,
            initial_group_bits=initial_group_bits,
            min_matchmaking_time_s=min_matchmaking_time,
            request_timeout_s=request_timeout,
            silence_timeout_s=silence_timeout,
            averaging_alpha=averaging_alpha,
            part_size_bytes=part_size_bytes,
            compression=compression,
            state_compression=state_compression,
            connections_per_peer=connections_per_peer,
            bandwidth=bandwidth,
            auxiliary=auxiliary,
            withholds_state=not allow_state_sharing,
            tags_rounds=tag_rounds,
            requires_grad=requires_grad,
            class_name=class_name,
            device=self._device,
        )
        self.dht = dht
        borrowed = [borrow(tensor, index) for index, tensor in enumerate(self._tensors)]
        self._addresses = [address_of(tensor) for tensor in self._tensors]
        self._running: Task | None = None
        descriptions, error = (Tensor * len(borrowed))(*(description for description, _ in borrowed)), Error()
        wait_for(self._device)
        with dht._handle.lock:
            pointer = dht._handle.call(library.apiary_averager_create, options, descriptions, len(borrowed), error)
            if not pointer:
                raise ValueError(str(error))
            self._handle = Handle(pointer, library.apiary_averager_close, dht._handle, borrowed)
        weakref.finalize(self, self._handle.close)

    @property
    def round(self) -> int:
        """How many steps have found a group. After a download, the count continues from the other peer's."""
        return int(self._handle.call(library.apiary_round))

    def _begin(self, function: Any, *arguments: object) -> Task:
        for index, tensor in enumerate(self._tensors):
            if address_of(tensor) != self._addresses[index]:
                raise ApiaryError(f"tensor {index} has other memory than at the start; change tensors in place")
        wait_for(self._device)
        self._running = Task(self._handle.call(function, *arguments))
        return self._running

    def _cancel(self, task: Task) -> None:
        with self._handle.lock:
            if task.wait(0) == Status.PENDING:
                self._handle.call(library.apiary_cancel)
        task.wait()

    def _await(self, task: Task) -> Status:
        """Waits for the task. Ctrl-C cancels it, so that nothing writes to the tensors after this call."""
        try:
            return task.wait()
        finally:
            self._cancel(task)

    @overload
    def step(
        self,
        gather: object = ...,
        *,
        weight: float = ...,
        timeout: float | None = ...,
        only_follow: bool = ...,
        wait: Literal[True] = ...,
    ) -> StepResult: ...

    @overload
    def step(
        self,
        gather: object = ...,
        *,
        weight: float = ...,
        timeout: float | None = ...,
        only_follow: bool = ...,
        wait: Literal[False],
    ) -> StepControl: ...

    def step(
        self,
        gather: object = None,
        *,
        weight: float = 1,
        timeout: float | None = None,
        only_follow: bool = False,
        wait: bool = True,
    ) -> StepResult | StepControl:
        """Finds a group within `timeout`, and replaces the tensors with its weighted mean.

        With `only_follow` it only joins a group that others begin. Use that for a peer that has come late.
        """
        options = StepOptions(gather=Bytes.of(pack(gather)), only_follows=only_follow, timeout_s=timeout)
        task = self._begin(library.apiary_step, float(weight), options)
        if not wait:
            return StepControl(self, task)
        self._await(task)
        return StepControl(self, task).result()

    def load_state_from_peers(self) -> tuple[dict[str, int], list[Any]] | None:
        """Overwrites the tensors with another peer's, all or nothing.

        Returns None, and logs the reason, if no peer gave its state.
        """
        task = self._begin(library.apiary_download)
        if self._await(task) == Status.DONE:
            return {"round": self.round}, list(self._tensors)
        logger.warning("no state was loaded: %s", task.message)
        return None

    @contextlib.contextmanager
    def get_tensors(self) -> Iterator[list[Any]]:
        """Locks the tensors for writing, after any running step. Other peers' downloads wait, so keep it short."""
        if self._running:
            self._running.wait()
        task = self._begin(library.apiary_lock)
        try:
            self._await(task)
            yield list(self._tensors)
            wait_for(self._device)
        finally:
            with contextlib.suppress(ApiaryError):  # if it was shut down meanwhile
                self._handle.call(library.apiary_unlock)

    def shutdown(self) -> None:
        self._handle.close()

    def __enter__(self) -> "DecentralizedAverager":
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
