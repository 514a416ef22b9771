"""DecentralizedAverager: averages tensors in place with the other peers that use the same prefix."""

import contextlib
import ctypes
import math
import threading
import weakref
from collections.abc import Iterable, Iterator
from ctypes import c_char_p
from numbers import Real
from typing import Any, Literal, overload

from apiary._handles import Handle, Task
from apiary._library import (
    INSTANT_S,
    ApiaryError,
    Atomic,
    AveragerInfo,
    AveragerOptions,
    Bytes,
    DownloadOptions,
    Error,
    Status,
    StepOptions,
    TypedTensor,
    c_text,
    is_zero,
    library,
    refuse_zeros,
    text,
)
from apiary._packing import pack
from apiary._state import CarriedTensors, FurtherState, list_of
from apiary._state_service import StateService
from apiary._tensors import (
    AVERAGED_TYPES,
    address_of,
    borrow,
    check_addresses,
    check_kind,
    describe_shape,
    device_of,
    dtype_of,
    is_only_a_shape,
    untied,
    wait_for,
)
from apiary.compression import Codec, Compression, CompressionBase, codec_of, codecs_of, is_adaptive
from apiary.controls import DownloadControl, StepControl
from apiary.dht import DHT, check_dht, get_dht_time
from apiary.downloads import LoadedState
from apiary.peer_id import PeerID
from apiary.results import AveragingError, StepResult, log_warnings

__all__ = ["AveragingError", "Codec", "DecentralizedAverager", "DownloadControl", "StepControl", "StepResult"]

GROUP_BITS_MAX = 64


def _atomic(setting: object) -> Atomic:
    if setting not in (None, True, False):
        raise TypeError(f"atomic is None, True or False, and not {setting!r}")
    return Atomic.AUTO if setting is None else Atomic.TRUE if setting else Atomic.FALSE


def _compression_options(compression: object, tensors: list[Any], indices: list[int]) -> dict[str, object]:
    """The indices are those of the tensors that are averaged."""
    if not is_adaptive(compression):
        return {"compression": codec_of("compression", compression)}
    codecs = codecs_of(compression, [math.prod(getattr(tensor, "shape", tensor)) for tensor in tensors])
    return {"tensor_compressions": (c_char_p * len(indices))(*(c_text(codecs[index]) for index in indices))}


class DecentralizedAverager:
    """Averages the caller's own tensors in place, and keeps them alive. The options are hivemind's.

    The tensors may be float32, float16, bfloat16 or float64, in any dense layout, and tied ones may come twice. Those
    of integers are not averaged, and only travel with the state.

    `atomic` makes steps all or nothing. With None they are whenever every member can. True also gives the same bits
    under every codec, and joins only groups that can. False needs no staging memory, and survivors of a loss may
    differ. After `allreduce_timeout` the group goes on without its slowest member. `plan` says whether the group
    measures its network and reduces along trees. An auxiliary peer may give shapes, or meta tensors, for its tensors.

    Other peers download the averaged tensors. To give them more, pass `further_state` as for set_state, or override
    get_current_state.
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
        silence_timeout: float | None = None,
        averaging_alpha: float = 1,
        part_size_bytes: int = 2**19,
        allreduce_timeout: float | None = None,
        atomic: bool | None = None,
        plan: Literal["auto", "flat", "trees"] = "auto",
        compression: Compression = "none",
        state_compression: Codec | CompressionBase = "none",
        connections_per_peer: int | None = None,
        bandwidth: float | None = None,
        auxiliary: bool = False,
        allow_state_sharing: bool | None = True,
        tag_rounds: bool = False,
        requires_grad: bool = False,
        class_name: str = "DecentralizedAverager",
        further_state: tuple[Any, Iterable[Any]] | None = None,
        client_mode: bool | None = None,
        next_chunk_timeout: float | None = None,
        sender_timeout: float | None = None,
        reducer_timeout: float | None = None,
        shutdown_timeout: float | None = None,
        declare_state_period: float | None = None,
        daemon: bool = True,
    ) -> None:
        if hasattr(averaged_tensors, "shape"):
            raise TypeError("averaged_tensors is a list of tensors; put a single one in brackets")
        check_dht(dht)
        given = list(averaged_tensors)
        has_no_values = bool(auxiliary and given) and all(map(is_only_a_shape, given))
        self._tensors = [] if has_no_values else given
        for index, tensor in enumerate(self._tensors):
            check_kind(tensor, index)
        distinct = untied(self._tensors)
        indices = [index for index in distinct if dtype_of(given[index]) in AVERAGED_TYPES]
        self._averaged = [given[index] for index in indices]
        self._carried = CarriedTensors([given[i] for i in distinct if dtype_of(given[i]) not in AVERAGED_TYPES])
        self._device = device_of(self._averaged)
        self._borrowed = [borrow(given[index], index) for index in indices]
        if has_no_values:
            self._borrowed, indices = [*map(describe_shape, given)], list(range(len(given)))
        if client_mode is False and dht.client_mode:
            raise ValueError("client_mode cannot be False on a DHT that is a client")
        self.client_mode = bool(client_mode or dht.client_mode)
        # hivemind's three limits on waiting for a member are one here, which counts only while nothing moves.
        waits = {"next_chunk_timeout": next_chunk_timeout, "sender_timeout": sender_timeout}
        waits["reducer_timeout"] = reducer_timeout
        refuse_zeros(**waits)
        if silence_timeout is None:
            silence_timeout = max((wait for wait in waits.values() if wait is not None), default=None)
        refuse_zeros(
            min_matchmaking_time=min_matchmaking_time,
            request_timeout=request_timeout,
            silence_timeout=silence_timeout,
            allreduce_timeout=allreduce_timeout,
            part_size_bytes=part_size_bytes,
        )
        if allow_state_sharing is None:
            allow_state_sharing = not self.client_mode and not auxiliary
        is_on_request = type(self).get_current_state is not DecentralizedAverager.get_current_state
        if further_state is not None and not (isinstance(further_state, tuple) and len(further_state) == 2):
            raise TypeError("further_state is a tuple of the metadata and a list of tensors")
        self._further = self._with_carried(*further_state or (None, []))
        self._options = AveragerOptions(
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
            plan=plan,
            has_no_values=has_no_values,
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
            further_state=ctypes.pointer(self._further.description)
            if (further_state or self._carried.mirrors) and not (is_on_request and not further_state)
            else None,
            gives_state_on_request=is_on_request,
            client_mode=client_mode and not dht.client_mode,
            **_compression_options(compression, given, indices),
        )
        self.dht, self.prefix, self.auxiliary = dht, prefix, auxiliary
        self.matchmaking_kwargs = {
            "prefix": prefix,
            "initial_group_bits": initial_group_bits,
            "target_group_size": target_group_size,
            "min_group_size": min_group_size,
            "request_timeout": request_timeout,
            "min_matchmaking_time": min_matchmaking_time,
        }
        self._addresses = [address_of(tensor) for tensor in self._tensors]
        self._can_share = not self.client_mode and not auxiliary
        self._shares_state = bool(allow_state_sharing) and self._can_share
        self._sharing_priority = 0.0
        self._lock_holder: int | None = None  # the thread that is within get_tensors
        self._running: Task | None = None
        self._unreported_step: Task | None = None
        self._untriggered_step: Task | None = None
        self._state_service: StateService | None = None
        self._handle = Handle(0, library.apiary_averager_close)
        self._handle.absence = "it has not been started; call run_in_background"
        if start:
            self.run_in_background()

    def _with_carried(self, metadata: Any, tensors: Iterable[Any]) -> FurtherState:
        further = FurtherState(metadata, [*self._carried.mirrors, *list_of(tensors)])
        further.is_given = metadata is not None or len(further.tensors) > len(self._carried.mirrors)
        return further

    def run_in_background(self, await_ready: bool = True, timeout: float | None = None) -> None:
        """Starts an averager that was created with start=False. It is ready when this returns."""
        if self._handle.parent:
            raise ApiaryError("it has been started already")
        count, error, peer = len(self._borrowed), Error(), self.dht._handle
        descriptions = (TypedTensor * count)(*(description for description, _ in self._borrowed))
        self.dht.wait_until_ready(timeout)
        wait_for(self._device)
        with peer.lock:
            pointer = peer.call(library.apiary_averager_create_typed, self._options, descriptions, count, error)
            if not pointer:
                raise ValueError(str(error))
            self._handle = Handle(pointer, library.apiary_averager_close, peer, (self._borrowed, self._further))
        weakref.finalize(self, self._handle.close)
        if self._options.gives_state_on_request:
            self._state_service = StateService(self, self._handle)
            self._state_service.start()

    def wait_until_ready(self, timeout: float | None = None) -> None:
        self._handle.call(lambda _: None)

    def is_alive(self) -> bool:
        return bool(self._handle.pointer)

    @property
    def peer_id(self) -> PeerID:
        return self.dht.peer_id

    @property
    def round(self) -> int:
        """How many steps have found a group. After a download, the count continues from the other peer's."""
        return int(self._handle.call(library.apiary_round))

    @property
    def revision(self) -> int:
        """How many rounds the state has been through. A download takes the donors' revision along with their state."""
        return int(self._handle.call(library.apiary_revision))

    @property
    def allow_state_sharing(self) -> bool:
        """Whether other peers can download this one's state."""
        return self._shares_state

    @allow_state_sharing.setter
    def allow_state_sharing(self, is_allowed: bool) -> None:
        if isinstance(is_allowed, str):
            raise TypeError(f"allow_state_sharing cannot be {is_allowed!r}")
        if is_allowed and not self._can_share:
            raise ValueError("a client or an auxiliary peer cannot share its state")
        with self._handle.lock:
            self._handle.call(library.apiary_allow_sharing, bool(is_allowed))
            self._shares_state = bool(is_allowed)

    @property
    def state_sharing_priority(self) -> float:
        """Among donors of one revision, downloads take the highest. Stock peers look at nothing else."""
        return self._sharing_priority

    @state_sharing_priority.setter
    def state_sharing_priority(self, priority: float) -> None:
        given: object = priority
        if not isinstance(given, Real):
            raise TypeError(f"state_sharing_priority is a number, and not {priority!r}")
        if math.isnan(priority):
            raise ValueError("state_sharing_priority cannot be NaN")
        if priority and not self._can_share:
            raise ValueError("a client or an auxiliary peer cannot share its state, so it has no priority")
        with self._handle.lock:
            self._handle.call(library.apiary_set_priority, float(priority))
            self._sharing_priority = float(priority)

    def get_group_bits(self, wait: bool = True) -> str:
        bits = ctypes.create_string_buffer(GROUP_BITS_MAX + 1)
        self._handle.call(library.apiary_group_bits, bits)
        return text(bits.value)

    def set_group_bits(self, group_bits: str, wait: bool = True) -> None:
        error = Error()
        if not self._handle.call(library.apiary_set_group_bits, c_text(group_bits), error):
            raise ValueError(str(error))

    def _describe(self, step: Task) -> AveragerInfo | None:
        """Returns None once that step has ended."""
        info = AveragerInfo()
        with self._handle.lock:
            if step.wait(0) == Status.PENDING:
                self._handle.call(library.apiary_averager_describe, info)
            return info if step.wait(0) == Status.PENDING else None

    def _trigger(self, step: Task, weight: float) -> None:
        check_addresses(self._tensors, self._addresses)
        wait_for(self._device)
        with self._handle.lock:
            if step.wait(0) == Status.PENDING:
                self._handle.call(library.apiary_trigger, weight)
                self._untriggered_step = None

    def _warn_of_last_step(self) -> None:
        """Logs an ended step's warnings at whichever call comes first, since its result may never be asked for."""
        with self._handle.lock:
            task = self._unreported_step
            if task is None or task.wait(0) == Status.PENDING:
                return
            self._unreported_step = None
        log_warnings(task, self.dht.peer_id)

    def _begin(self, function: Any, *arguments: object) -> Task:
        check_addresses(self._tensors, self._addresses)
        wait_for(self._device)
        with self._handle.lock:
            task = Task(self._handle.call(function, *arguments))
            if not self._awaits_trigger():
                self._forget(self._running)
                self._running = task
        self._warn_of_last_step()
        return task

    def _awaits_trigger(self) -> bool:
        return self._untriggered_step is not None and self._untriggered_step.wait(0) == Status.PENDING

    def _forget(self, task: Task | None) -> None:
        """Lets go of the last task, which has ended. If it was a download, its metadata may now be this peer's."""
        with self._handle.lock:
            if task and task is self._running:
                if self._further.take_download(task, len(self._averaged)):
                    self._carried.write_back()
                self._running = None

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
        scheduled_time: float | None = ...,
        weight: float | None = ...,
        timeout: float | None = ...,
        allow_retries: bool = ...,
        require_trigger: bool = ...,
        wait: Literal[True] = ...,
        *,
        only_follow: bool = ...,
        enough_members: int | None = ...,
    ) -> StepResult: ...

    @overload
    def step(
        self,
        gather: object = ...,
        scheduled_time: float | None = ...,
        weight: float | None = ...,
        timeout: float | None = ...,
        allow_retries: bool = ...,
        require_trigger: bool = ...,
        *,
        wait: Literal[False],
        only_follow: bool = ...,
        enough_members: int | None = ...,
    ) -> StepControl: ...

    def step(
        self,
        gather: object = None,
        scheduled_time: float | None = None,
        weight: float | None = None,
        timeout: float | None = None,
        allow_retries: bool = True,
        require_trigger: bool = False,
        wait: bool = True,
        *,
        only_follow: bool = False,
        enough_members: int | None = None,
    ) -> StepResult | StepControl:
        """Finds a group within `timeout`, and replaces the tensors with its weighted mean.

        The weight is 1 by default. A timeout of None sets no limit, and 0 gives up at once. If it fails, it raises
        AveragingError. With `only_follow` it only joins a group that others begin, as a late peer should. A group that
        is not full waits until `scheduled_time` at least, or without a target size until it has `enough_members`. With
        `require_trigger` it reads the tensors and the weight only at the control's allow_allreduce.
        """
        if require_trigger and wait:
            raise ValueError("require_trigger needs wait=False, since only the control can give the trigger")
        now, weight = get_dht_time(), 1.0 if weight is None else float(weight)
        options = StepOptions(
            gather=Bytes.of(pack(gather)),
            only_follows=only_follow,
            timeout_s=INSTANT_S if is_zero(timeout) else timeout,
            awaits_trigger=require_trigger,
            forbids_retries=not allow_retries,
            least_wait_s=None if scheduled_time is None else max(scheduled_time - now, 0),
            enough_members=enough_members,
        )
        self._further.check_addresses()
        if not self._running or self._running.wait(0) != Status.PENDING:
            self._forget(self._running)
            self._carried.read()
        task = self._unreported_step = self._begin(library.apiary_step, weight, options)
        self._untriggered_step = task if require_trigger else None
        if scheduled_time is None:
            scheduled_time = now + (self._options.min_matchmaking_time_s or 0)
        deadline = math.inf if timeout is None else now + timeout
        control = StepControl(self, task, weight, not require_trigger, scheduled_time, deadline, allow_retries)
        if not wait:
            return control
        self._await(task)
        return control.result()

    @overload
    def load_state_from_peers(
        self, wait: Literal[True] = ..., timeout: float | None = ..., allow_older: bool = ..., *, any_state: bool = ...
    ) -> LoadedState | None: ...

    @overload
    def load_state_from_peers(
        self, wait: Literal[False], timeout: float | None = ..., allow_older: bool = ..., *, any_state: bool = ...
    ) -> DownloadControl: ...

    def load_state_from_peers(
        self, wait: bool = True, timeout: float | None = None, allow_older: bool = False, *, any_state: bool = False
    ) -> LoadedState | DownloadControl | None:
        """Overwrites the tensors with the newest state that other peers offer, all or nothing.

        Returns ({"round": n}, the averaged tensors). With `any_state`, further state or an own get_current_state, it
        takes a state of any layout, and returns (the donor's metadata, all of its tensors).

        Returns None, and logs the reason, if no peer gave its state. Without `allow_older` it takes no state that is
        older than its own, and after a step that said `must_download` only a newer one; None then means that this peer
        goes on from its last committed one. After `timeout` it gives up, and raises TimeoutError.
        """
        is_any_state = bool(any_state or self._state_service or self._further.is_given)
        options = DownloadOptions(
            allows_older=allow_older, takes_any_state=is_any_state, timeout_s=INSTANT_S if is_zero(timeout) else timeout
        )
        self._further.check_addresses()
        task = self._begin(library.apiary_download_with, options)
        control = DownloadControl(self, task, is_any_state)
        if not wait:
            return control
        self._await(task)
        return control.result()

    def get_current_state(self) -> tuple[Any, ...]:
        """Returns (metadata, tensors, None), as other peers get them. An override may leave the third item out.

        An override is called on a thread of the averager, once for all downloads that come together. Its tensors may
        have any type, shape and device, and are copied. There, get_tensors takes a read lock that lasts until they
        have been copied, so take any locks of your own before it. An exception refuses the download.
        """
        with self.get_tensors():
            metadata = self._further.metadata
            if metadata is None:
                metadata = {"group_key": self.get_group_bits()}
            return metadata, self._averaged + self._further.tensors, None

    def set_state(self, metadata: Any, tensors: Iterable[Any] = ()) -> None:
        """Makes metadata and further tensors a part of the state, after the averaged ones and in place of earlier ones.

        The tensors may have any type, and must be contiguous and on the CPU. They are not copied: write them under
        get_tensors, where this may be called too. A download with the same types and shapes overwrites them.
        """
        if self._state_service:
            raise ApiaryError("this class overrides get_current_state, which gives the whole state")
        further, error = self._with_carried(metadata, tensors), Error()
        is_locked = self._lock_holder == threading.get_ident()
        with contextlib.nullcontext() if is_locked else self.get_tensors(), self._handle.lock:
            if not self._handle.call(library.apiary_set_state, further.description, error):
                raise ValueError(str(error))
            self._further = further
            self._handle.borrowed = self._borrowed, further

    @contextlib.contextmanager
    def get_tensors(self) -> Iterator[list[Any]]:
        """Locks the tensors for writing, after any triggered step. Other peers' downloads wait, so be brief."""
        if self._state_service and self._state_service is threading.current_thread():
            self._state_service.lock_reading()
            yield list(self._tensors)
            return
        if (running := self._running) and not self._awaits_trigger():
            running.wait()
        task = self._begin(library.apiary_lock)
        try:
            self._await(task)
            self._lock_holder = threading.get_ident()
            yield list(self._tensors)
            wait_for(self._device)
            self._carried.read()
        finally:
            self._lock_holder = None
            with contextlib.suppress(ApiaryError):  # if it was shut down meanwhile
                self._handle.call(library.apiary_unlock)

    def shutdown(self) -> None:
        self._handle.close()

    def __enter__(self) -> "DecentralizedAverager":
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
