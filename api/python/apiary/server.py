"""Server: serves PyTorch modules as experts. The library does all but the computing, which this thread does."""

import contextlib
import ctypes
import functools
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from apiary import _checkpoints, layers
from apiary._experts_library import (
    Batch,
    ComputeFunction,
    SchemaTensor,
    ServedExpert,
    ServerInfo,
    ServerOptions,
    array_of,
    describe,
    dtype_name,
    views_of,
)
from apiary._handles import Handle, Task
from apiary._library import ApiaryError, Bytes, Error, Status, c_text, library, refuse_zeros, text
from apiary.backend import TRIAL_BATCH_SIZE, ModuleBackend
from apiary.compression import WIRE_ORDER
from apiary.dht import DHT, check_dht
from apiary.schemas import BatchTensorDescriptor, flatten, map_leaves, pack_info

logger = logging.getLogger("apiary")
# The thread leaves the library this often, for checkpoints and reports.
CHORE_PERIOD_S = 0.1
GRACE_S = 60
FilePath = str | os.PathLike[str]


def _describe_schema(schema: Any) -> Any:
    tensors = [
        SchemaTensor(
            array_of(ctypes.c_int64, each.size[1:]),
            len(each.size) - 1,
            dtype_name(each.dtype or torch.float32),
            WIRE_ORDER[each.compression].encode(),
        )
        for each in flatten(schema)
    ]
    return array_of(SchemaTensor, tensors)


def _describe_expert(uid: str, backend: ModuleBackend) -> ServedExpert:
    inputs, outputs = _describe_schema(backend.forward_schema), _describe_schema(backend.outputs_schema)
    info, sizes = Bytes.of(pack_info(backend.get_info())), (backend.min_batch_size, backend.max_batch_size)
    return ServedExpert(c_text(uid), inputs, outputs, len(inputs), len(outputs), info, *sizes)


def _refuse_empty(**paths: FilePath | None) -> None:
    """pathlib would take an empty path for the current folder."""
    for name, path in paths.items():
        if path == "":
            raise ValueError(f"{name} is empty")


def _choose_uids(dht: DHT, count: int, pattern: str | None, checkpoint_dir: FilePath | None) -> list[str]:
    if count < 1:
        raise ValueError("num_experts must be 1 or more")
    saved = _checkpoints.saved_uids(Path(checkpoint_dir)) if checkpoint_dir else []
    preferred = array_of(ctypes.c_char_p, [os.fsencode(uid) for uid in saved])
    task = Task(dht._handle.call(library.apiary_choose_uids, pattern and c_text(pattern), count, preferred, len(saved)))
    return [text(each.uid) for each in task.check().items(library.apiary_expert_at)]


def _scheduler_factory(scheduler: Any, warmup_steps: int | None, total_steps: int | None) -> Any:
    if scheduler is None or scheduler == "none" or callable(scheduler):
        return scheduler if callable(scheduler) else None
    if scheduler != "linear":
        raise ValueError(f"scheduler is 'none', 'linear' or a function that makes one, and not {scheduler!r}")
    if warmup_steps is None or total_steps is None:
        raise ValueError("the linear scheduler needs num_warmup_steps and num_training_steps")

    def factor(step: int) -> float:
        rising = step < warmup_steps
        return step / warmup_steps if rising else max(total_steps - step, 0) / max(total_steps - warmup_steps, 1)

    return functools.partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=factor)


def _choose_device(name: Any) -> torch.device:
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name in (None, "auto") else name)
    except RuntimeError as error:
        raise ValueError(f"device: {error}") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"PyTorch finds no device {name}")
    return device


def _check_memory(block: Any, hidden_dim: int, count: int) -> None:
    """A user's class may not work without values, so it is tried for real, and only if several are to be made."""
    is_built_in = block.__module__ == layers.__name__
    if not is_built_in and count == 1:
        return
    with torch.random.fork_rng(devices=[]), torch.device("meta") if is_built_in else contextlib.nullcontext():
        needed_bytes = count * sum(each.nbytes for each in block(hidden_dim).parameters())
    if needed_bytes > (available_bytes := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise ValueError(
            f"the experts' weights need about {needed_bytes / 2**30:,.1f} GiB of memory, and this machine has "
            f"{available_bytes / 2**30:,.1f} GiB; lower num_experts or hidden_dim"
        )


class Server(threading.Thread):
    """Serves `module_backends`, a ModuleBackend for each uid, and declares them in the DHT. `create` makes all that.

    As in hivemind, shutdown ends the DHT too. With `checkpoint_dir` it first resumes from there. `device` is where the
    modules are moved to, and by default where they are. `num_connection_handlers` has no effect.
    """

    def __init__(
        self,
        dht: DHT,
        module_backends: Mapping[str, ModuleBackend],
        num_connection_handlers: int | None = None,
        update_period: float = 30,
        expiration: float | None = None,
        start: bool = False,
        checkpoint_dir: FilePath | None = None,
        *,
        device: Any = None,
        stats_report_interval: float | None = None,
        keep_checkpoints: int = 3,
        memory_limit: int | None = None,
    ) -> None:
        super().__init__(name="apiary-server")
        check_dht(dht)
        _refuse_empty(checkpoint_dir=checkpoint_dir)
        refuse_zeros(update_period=update_period, expiration=expiration, memory_limit=memory_limit)
        if keep_checkpoints < 1 or not all(isinstance(each, ModuleBackend) for each in module_backends.values()):
            raise ValueError("each backend must be an apiary.ModuleBackend, and keep_checkpoints 1 or more")
        self.dht, self.module_backends, self.update_period = dht, dict(module_backends), update_period
        self.stats_report_interval, self.ready = stats_report_interval, threading.Event()
        self._experts = [(uid, backend, self._place(backend, device)) for uid, backend in module_backends.items()]
        self._unsaved: set[str] = set()
        self._reported, self._is_running = ServerInfo(), threading.RLock()
        self._checkpoints: _checkpoints.Checkpoints | None = None
        options = ServerOptions(
            update_period_s=update_period,
            expiration_s=expiration,
            memory_limit=memory_limit,
            batches_at_once=1 + any(each.type != "cpu" for _, _, each in self._experts),
        )
        experts, error = array_of(ServedExpert, [_describe_expert(*each) for each in module_backends.items()]), Error()
        dht.wait_until_ready()
        with contextlib.ExitStack() as undo:
            with dht._handle.lock:
                self._pointer = dht._handle.call(library.apiary_server_create, options, experts, len(experts), error)
                if not self._pointer:
                    raise ApiaryError(str(error))
                self._server = Handle(self._pointer, self._close, dht._handle)
            undo.callback(self._server.close)
            if checkpoint_dir is not None:
                self._resume(_checkpoints.Checkpoints(Path(checkpoint_dir), keep_checkpoints))
            if start:
                self.run_in_background()
            undo.pop_all()

    @staticmethod
    def _place(backend: ModuleBackend, device: Any) -> torch.device:
        if device is None:
            return next((each.device for each in backend.module.parameters()), torch.device("cpu"))
        backend.module.to(chosen := _choose_device(device))
        return chosen

    def _resume(self, checkpoints: _checkpoints.Checkpoints) -> None:
        self._checkpoints = checkpoints
        self._unsaved = {uid for uid, backend, _ in self._experts if not checkpoints.restore(uid, backend)}

    @classmethod
    def create(
        cls,
        num_experts: int | None = None,
        expert_uids: Iterable[str] | None = None,
        expert_pattern: str | None = None,
        expert_cls: str = "ffn",
        hidden_dim: int = 1024,
        optim_cls: Callable[..., Any] | None = torch.optim.Adam,
        scheduler: Any = "none",
        num_warmup_steps: int | None = None,
        num_training_steps: int | None = None,
        clip_grad_norm: float | None = None,
        num_handlers: int | None = None,
        min_batch_size: int = 1,
        max_batch_size: int = 4096,
        device: Any = None,
        initial_peers: Sequence[Any] = (),
        checkpoint_dir: FilePath | None = None,
        compression: object = "none",
        stats_report_interval: float | None = None,
        custom_module_path: FilePath | None = None,
        update_period: float = 30,
        expiration: float | None = None,
        *,
        start: bool = False,
        weights: FilePath | None = None,
        keep_checkpoints: int = 3,
        memory_limit: int | None = None,
        **dht_options: Any,
    ) -> "Server":
        """The arguments are hivemind's, and any others go to the DHT. docs/experts.md describes them."""
        if expert_uids is not None and (num_experts is not None or expert_pattern or isinstance(expert_uids, str)):
            raise ValueError("name the experts in one way: a list of expert_uids, or num_experts with expert_pattern")
        if hidden_dim < 1:
            raise ValueError("hidden_dim must be 1 or more")
        _refuse_empty(weights=weights, custom_module_path=custom_module_path)
        if custom_module_path is not None:
            layers.add_custom_models_from_file(custom_module_path)
        block, sample_input = layers.find_class(expert_cls)
        make_scheduler, place = (
            _scheduler_factory(scheduler, num_warmup_steps, num_training_steps),
            _choose_device(device),
        )
        if make_scheduler and not optim_cls:
            raise ValueError("a scheduler needs an optimizer")
        expert_uids = None if expert_uids is None else list(dict.fromkeys(expert_uids))
        if place.type == "cpu":
            _check_memory(block, hidden_dim, len(expert_uids) if expert_uids else num_experts or 1)
        sample = sample_input(TRIAL_BATCH_SIZE, hidden_dim)
        schema = map_leaves(lambda each: BatchTensorDescriptor.from_tensor(each, compression), sample)

        def make_backend(uid: str) -> ModuleBackend:
            module = block(hidden_dim).to(place)
            optimizer = optim_cls(module.parameters()) if optim_cls and list(module.parameters()) else None
            backend = ModuleBackend(
                uid,
                module,
                optimizer=optimizer,
                scheduler=make_scheduler(optimizer) if make_scheduler and optimizer else None,
                args_schema=schema if isinstance(schema, tuple) else (schema,),
                min_batch_size=min_batch_size,
                max_batch_size=max_batch_size,
                clip_grad_norm=clip_grad_norm,
            )
            if weights is not None:
                _checkpoints.load(backend, _checkpoints.find_weights(Path(weights), uid), only_weights=True)
            return backend

        if num_handlers:
            dht_options.setdefault("io_threads", min(num_handlers, len(os.sched_getaffinity(0))))
        with contextlib.ExitStack() as undo:
            dht = undo.enter_context(DHT(initial_peers, **dht_options))
            if expert_uids is None:
                expert_uids = _choose_uids(
                    dht, 1 if num_experts is None else num_experts, expert_pattern, checkpoint_dir
                )
            server = cls(
                dht,
                {uid: make_backend(uid) for uid in expert_uids},
                update_period=update_period,
                expiration=expiration,
                start=start,
                checkpoint_dir=checkpoint_dir,
                device=place,
                stats_report_interval=stats_report_interval,
                keep_checkpoints=keep_checkpoints,
                memory_limit=memory_limit,
            )
            undo.pop_all()
        return server

    def run_in_background(self, await_ready: bool = True, timeout: float | None = None) -> None:
        """With `await_ready` it returns once the experts are served and declared."""
        self.start()
        deadline_s = time.monotonic() + (math.inf if timeout is None else timeout)
        while await_ready and not self.ready.wait(CHORE_PERIOD_S):
            if not self.is_alive():
                raise ApiaryError("the server has stopped before it was ready")
            if time.monotonic() >= deadline_s:
                raise TimeoutError("the server is still declaring its experts")

    def _compute(self, _: object, pointer: int) -> None:
        batch = Batch.from_address(pointer)
        uid, backend, device = self._experts[batch.expert]
        try:
            inputs = [each.to(device) for each in views_of(batch, Task(library.apiary_batch_keep(pointer)))]
            if batch.is_backward:
                self._unsaved.add(uid)
            results = describe((backend.backward if batch.is_backward else backend.forward)(*inputs))
            library.apiary_batch_answer(pointer, results, len(results))
        except BaseException as error:
            logger.warning("a batch of %s has failed", uid, exc_info=True)
            library.apiary_batch_fail(pointer, f"{type(error).__name__}: {error}".encode(errors="replace"))

    def run(self) -> None:
        """Serves until shutdown. It never takes the DHT's lock, under which _close waits for it."""
        with self._is_running, contextlib.suppress(ApiaryError):  # it may have been stopped before it began
            if self._server.pointer:
                self._serve(Task(library.apiary_server_declare(self._pointer)))
        self.ready.clear()

    def _serve(self, declaring: Task) -> None:
        compute, due, problem = ComputeFunction(self._compute), list[str](), b""
        save_time_s, report_time_s = 0.0, time.monotonic() + (self.stats_report_interval or math.inf)
        while library.apiary_serve(self._pointer, compute, None, CHORE_PERIOD_S if self.ready.is_set() else 0.005):
            if declaring.wait(0) != Status.PENDING:
                self.ready.set()
            if (now_s := time.monotonic()) >= save_time_s and not due:
                library.apiary_server_describe(self._pointer, info := ServerInfo())
                if info.problem and info.problem != problem:
                    logger.warning("not all experts could be declared: %s", text(info.problem))
                save_time_s, due, problem = now_s + self.update_period, self._to_save(), info.problem
            if due and self._checkpoints and not self._checkpoints.is_busy:
                self._save(due.pop())
            if self.stats_report_interval and now_s >= report_time_s:
                report_time_s = now_s + self.stats_report_interval
                self._report(self.stats_report_interval)
        for uid in self._to_save():
            self._save(uid)

    def _to_save(self) -> list[str]:
        return sorted(self._unsaved | self._checkpoints.failed_uids) if self._checkpoints else []

    def _save(self, uid: str) -> None:
        self._unsaved.discard(uid)
        if self._checkpoints:
            self._checkpoints.save(uid, self.module_backends[uid])

    def _report(self, interval_s: float) -> None:
        before, now = self._reported, ServerInfo()
        library.apiary_server_describe(self._pointer, now)
        forward, backward = now.forward_samples - before.forward_samples, now.backward_samples - before.backward_samples
        batches = now.forward_batches + now.backward_batches - before.forward_batches - before.backward_batches
        logger.info(
            "%.0f samples/s forward and %.0f backward, in batches of %.1f; %.0f%% busy; %d requests in hand",
            forward / interval_s,
            backward / interval_s,
            (forward + backward) / max(batches, 1),
            min(100 * (now.busy_s - before.busy_s) / interval_s, 100),
            now.requests,
        )
        self._reported = now

    def _close(self, pointer: int) -> None:
        """The handle calls it, also when the DHT is shut down first."""
        if not pointer:
            return
        library.apiary_server_stop(pointer, 0)
        with self._is_running:
            library.apiary_server_close(pointer)
        if self._checkpoints:
            self._checkpoints.close()

    def stop(self, timeout: float = GRACE_S) -> None:
        """Refuses new requests, and ends the thread once those in hand are answered, or after `timeout`."""
        with contextlib.suppress(ApiaryError):  # it has been shut down
            self._server.call(library.apiary_server_stop, timeout)

    def shutdown(self, timeout: float = GRACE_S) -> None:
        """Stops, saves the experts that have changed, and shuts the DHT down. A failed save raises ApiaryError."""
        self.stop(timeout)
        with self._is_running:  # without the DHT's lock, which a module that calls other experts needs
            pass
        self.dht.shutdown()
        if self.ident and self is not threading.current_thread():
            self.join()
        if self._checkpoints and self._checkpoints.failed_uids:
            raise ApiaryError(f"the last checkpoints of {', '.join(sorted(self._checkpoints.failed_uids))} are missing")

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
