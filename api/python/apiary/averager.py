"""DecentralizedAverager: averages tensors in place with the other peers that use the same prefix."""

import contextlib
import math
import weakref
from collections.abc import Iterable, Iterator
from ctypes import c_char_p
from typing import Any, Literal, overload

from apiary._handles import Handle, Task
from apiary._library import (
    INSTANT_S,
    ApiaryError,
    Atomic,
    AveragerOptions,
    Bytes,
    Error,
    Status,
    StepOptions,
    Tensor,
    c_text,
    is_zero,
    library,
    refuse_zeros,
)
from apiary._packing import pack
from apiary._tensors import address_of, borrow, device_of, wait_for
from apiary.compression import Codec, Compression, CompressionBase, codec_of, codecs_of, is_adaptive
from apiary.dht import DHT, check_start, logger
from apiary.results import AveragingError, StepResult, log_warnings, result_of

__all__ = ["AveragingError", "Codec", "DecentralizedAverager", "StepControl", "StepResult"]


def _atomic(setting: object) -> Atomic:
    if setting not in (None, True, False):
        raise TypeError(f"atomic is None, True or False, and not {setting!r}")
    return Atomic.AUTO if setting is None else Atomic.TRUE if setting else Atomic.FALSE


def _compression_options(compression: object, tensors: list[Any]) -> dict[str, object]:
    if not is_adaptive(compression):
        return {"compression": codec_of("compression", compression)}
    codecs = codecs_of(compression, [math.prod(tensor.shape) for tensor in tensors])
    return {"tensor_compressions": (c_char_p * len(codecs))(*map(c_text, codecs))}


class StepControl:
    """A step that runs in the background. Leave the tensors alone until it is done."""

    def __init__(self, averager: "DecentralizedAverager", task: Task) -> None:
        self._averager, self._task = averager, task

    def done(self) -> bool:
        is_done = self._task.wait(0) != Status.PENDING
        self._averager._warn_of_last_step()
        return is_done

    def cancel(self) -> None:
        """Cancels the step, and returns once it has ended."""
        self._averager._cancel(self._task)

    def result(self, timeout: float | None = None) -> StepResult:
        """Raises TimeoutError if the step still runs after that time, and AveragingError if it has failed."""
        if self._task.wait(timeout) == Status.PENDING:
            raise TimeoutError("the step is still running")
        self._averager._warn_of_last_step()
        return result_of(self._task)


class DecentralizedAverager:
    """Averages the caller's own float32 tensors, which it keeps alive and never copies. The options are hivemind's.

    `atomic` makes steps all or nothing. With None they are whenever every member can. True also gives the same bits
    under every codec, and joins only groups that can. False needs no staging memory, and survivors of a loss may
    differ. After `allreduce_timeout` the group goes on without its slowest member.
    """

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
        allreduce_timeout: float | None = None,
        atomic: bool | None = None,
        compression: Compression = "none",
        state_compression: Codec | CompressionBase = "none",
        connections_per_peer: int | None = None,
        bandwidth: float | None = None,
        auxiliary: bool = False,
        allow_state_sharing: bool | None = True,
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
        borrowed = [borrow(tensor, index) for index, tensor in enumerate(self._tensors)]
        refuse_zeros(
            min_matchmaking_time=min_matchmaking_time,
            request_timeout=request_timeout,
            silence_timeout=silence_timeout,
            allreduce_timeout=allreduce_timeout,
            part_size_bytes=part_size_bytes,
        )
        if allow_state_sharing is None:
            allow_state_sharing = not dht.client_mode and not auxiliary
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
            keeps_values=is_zero(averaging_alpha),
            allreduce_timeout_s=allreduce_timeout,
            atomic=_atomic(atomic),
            state_compression=codec_of("state_compression", state_compression),
            connections_per_peer=connections_per_peer,
            bandwidth=bandwidth,
            owns_no_parts=is_zero(bandwidth),
            auxiliary=auxiliary,
            withholds_state=not allow_state_sharing,
            tags_rounds=tag_rounds,
            requires_grad=requires_grad,
            class_name=class_name,
            device=self._device,
            **_compression_options(compression, self._tensors),
        )
        self.dht = dht
        self._addresses = [address_of(tensor) for tensor in self._tensors]
        self._running: Task | None = None
        self._unreported_step: Task | None = None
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

    def _warn_of_last_step(self) -> None:
        """Logs an ended step's warnings at whichever call comes first, since its result may never be asked for."""
        with self._handle.lock:
            task = self._unreported_step
            if task is None or task.wait(0) == Status.PENDING:
                return
            self._unreported_step = None
        log_warnings(task, self.dht.peer_id)

    def _begin(self, function: Any, *arguments: object) -> Task:
        for index, tensor in enumerate(self._tensors):
            if address_of(tensor) != self._addresses[index]:
                raise ApiaryError(f"tensor {index} has other memory than at the start; change tensors in place")
        wait_for(self._device)
        self._running = Task(self._handle.call(function, *arguments))
        self._warn_of_last_step()
        return self._running

    def _cancel(self, task: Task) -> None:
        with self._handle.lock:
            if task.wait(0) == Status.PENDING:
                self._handle.call(library.apiary_cancel)
        task.wait()
        self._warn_of_last_step()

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
        weight: float | None = ...,
        timeout: float | None = ...,
        only_follow: bool = ...,
        wait: Literal[True] = ...,
    ) -> StepResult: ...

    @overload
    def step(
        self,
        gather: object = ...,
        *,
        weight: float | None = ...,
        timeout: float | None = ...,
        only_follow: bool = ...,
        wait: Literal[False],
    ) -> StepControl: ...

    def step(
        self,
        gather: object = None,
        *,
        weight: float | None = None,
        timeout: float | None = None,
        only_follow: bool = False,
        wait: bool = True,
    ) -> StepResult | StepControl:
        """Finds a group within `timeout`, and replaces the tensors with its weighted mean.

        The weight is 1 by default. A timeout of None sets no limit, and 0 gives up at once. If it fails, it raises
        AveragingError. With `only_follow` it only joins a group that others begin, as a late peer should.
        """
        timeout_s = INSTANT_S if is_zero(timeout) else timeout
        options = StepOptions(gather=Bytes.of(pack(gather)), only_follows=only_follow, timeout_s=timeout_s)
        task = self._unreported_step = self._begin(
            library.apiary_step, 1.0 if weight is None else float(weight), options
        )
        if not wait:
            return StepControl(self, task)
        self._await(task)
        return StepControl(self, task).result()

    def load_state_from_peers(self) -> tuple[dict[str, int], list[Any]] | None:
        """Overwrites the tensors with another peer's, all or nothing.

        Returns None, and logs the reason, if no peer gave its state. After a step that said `must_download`, it takes
        only a newer state; None then means that this peer goes on from its last committed one.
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
