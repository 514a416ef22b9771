"""Experts' checkpoints, in the files and the format of `real server`: FOLDER/UID/checkpoint_N.safetensors.

The weights have their own names, and an optimizer's tensor that is shaped like its parameter is optimizer.KEY.NAME. All
else, such as the scheduler's state, is in the metadata's `training_state`, which is PyTorch's format in base64.
"""

import base64
import binascii
import concurrent.futures
import contextlib
import fcntl
import hashlib
import io
import json
import logging
import os
import pickle
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from apiary.backend import ModuleBackend

logger = logging.getLogger("apiary")
FORMAT = 1
NAME = re.compile(r"checkpoint_(\d+)\.safetensors")
STOCK_NAME = "checkpoint_last.pt"
CHECKSUM_KEY = "apiary_checksum"


# A lock lasts as long as any process has its descriptor, so a forked child must not keep one from a restart.
_locks: set[int] = set()


def _close_locks() -> None:
    while _locks:
        os.close(_locks.pop())


os.register_at_fork(after_in_child=_close_locks)


class DamagedError(ValueError):
    """The file cannot be read, its values are not finite, or they do not match its checksum."""


def _numbered(folder: Path) -> list[tuple[int, Path]]:
    """The oldest comes first."""
    return sorted((int(match[1]), path) for path in folder.glob("*") if (match := NAME.fullmatch(path.name)))


def saved_uids(folder: Path) -> list[str]:
    return sorted(own.name for own in folder.glob("*") if _numbered(own) or (own / STOCK_NAME).exists())


def _optimized(backend: ModuleBackend) -> list[tuple[str | None, torch.Tensor]]:
    """The optimizer's parameters in the order of its state, each with its name if it is the module's."""
    names = {parameter: name for name, parameter in backend.module.named_parameters()}
    groups = backend.optimizer.param_groups if backend.optimizer else []
    return [(names.get(parameter), parameter) for group in groups for parameter in group["params"]]


def _snapshot(backend: ModuleBackend) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    state = backend.state_dict()
    tensors = {name: value for name, value in state["module"].items() if torch.is_tensor(value)}
    rest = {"module": {name: value for name, value in state["module"].items() if name not in tensors}}
    if "optimizer" in state:
        rest["optimizer"] = state["optimizer"] | {"state": {i: dict(e) for i, e in state["optimizer"]["state"].items()}}
    for index, (name, parameter) in enumerate(_optimized(backend)):
        own = rest["optimizer"]["state"].get(index, {})
        for key in [
            key for key, value in own.items() if name and torch.is_tensor(value) and value.shape == parameter.shape
        ]:
            tensors[f"optimizer.{key}.{name}"] = own.pop(key)
    packed = io.BytesIO()
    torch.save(state | rest, packed)
    metadata = {
        "format": "pt",
        "apiary_format": str(FORMAT),
        "steps": str(backend.update_count),
        "training_state": base64.b64encode(packed.getvalue()).decode(),
    }
    copies = {
        name: each.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, each in tensors.items()
    }
    return copies, metadata


def _check_values(backend: ModuleBackend, tensors: dict[str, Any], subject: str) -> None:
    """Only a weight must be finite. A buffer may be a mask of infinities."""
    weights = dict(backend.module.named_parameters())
    for name, tensor in tensors.items():
        if torch.is_tensor(tensor) and tensor.is_floating_point() and tensor.itemsize > 1:
            if tensor.isnan().any():
                raise DamagedError(f"{subject} is damaged: its {name} holds a NaN")
            if name in weights and tensor.isinf().any():
                raise DamagedError(f"{subject} is damaged: its {name} holds an infinity")


def _checksum(tensors: dict[str, torch.Tensor]) -> str:
    """As compute/expert_state.h defines it."""
    digest = bytes(32)
    for name in sorted(tensors):
        chained = hashlib.sha256(hashlib.sha256(digest + name.encode()).digest())
        if tensors[name].numel():
            chained.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
        digest = chained.digest()
    return digest.hex()


def find_weights(path: Path, uid: str) -> Path:
    """A folder has a file for each expert, or is one published model for all of them."""
    own = path / f"{uid}.safetensors"
    if not path.is_dir() or own.exists():
        return own if path.is_dir() else path
    # A uid ends with a number, so an expert's file is not taken for a model.
    for pattern in (
        "model.safetensors.index.json",
        "*.safetensors.index.json",
        "model.safetensors",
        "*[!0-9].safetensors",
    ):
        found = sorted(each for each in path.glob(pattern) if not each.name.startswith("."))
        if len(found) > 1:
            raise ValueError(f"{path} has both {found[0].name} and {found[1].name}; name the file or the index to use")
        if found:
            return found[0]
    return own


def _read_shards(index: Path) -> dict[str, torch.Tensor]:
    try:
        shards = [
            index.with_name(name) for name in dict.fromkeys(json.loads(index.read_bytes())["weight_map"].values())
        ]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{index} has no weight_map of the files beside it: {error}") from error
    return {name: tensor for shard in shards for name, tensor in _read(shard)[0].items()}


def _read(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str], dict[str, Any]]:
    if path.name.endswith(".safetensors.index.json"):
        return _read_shards(path), {}, {"module": {}}
    try:
        with safetensors.safe_open(path, "pt") as file:  # type: ignore[no-untyped-call]
            tensors, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise DamagedError(f"{path} is damaged: {error}") from error
    if int(metadata.get("apiary_format", FORMAT)) > FORMAT:
        raise ValueError(f"a newer Apiary has written {path}")
    if "training_state" not in metadata:
        return tensors, metadata, {"module": {}}
    try:
        packed = io.BytesIO(base64.b64decode(metadata["training_state"]))
        return tensors, metadata, torch.load(packed, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(f"{path} has a state that PyTorch does not load safely: {error}") from error
    except (binascii.Error, EOFError, RuntimeError) as error:
        raise DamagedError(f"{path} is damaged: its training_state cannot be read: {error}") from error


def _catch_up(backend: ModuleBackend, state: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
    """`real server` saves only Adam's moments and the number of steps."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the scheduler steps without the optimizer
        for _ in range(backend.update_count if backend.scheduler else 0):
            backend.scheduler.step()
    if isinstance(backend.optimizer, torch.optim.Adam) and any(
        name.startswith("optimizer.exp_avg.") for name in tensors
    ):
        steps = {
            index: {"step": torch.tensor(float(backend.update_count))} for index, _ in enumerate(_optimized(backend))
        }
        state["optimizer"] = backend.optimizer.state_dict() | {"state": steps}


def load(backend: ModuleBackend, path: Path, only_weights: bool = False) -> None:
    tensors, metadata, state = _read(path)
    _check_values(backend, tensors, str(path))
    # Weights that the user names may have been edited, so only checkpoints are held to their checksums.
    if not only_weights and CHECKSUM_KEY in metadata and metadata[CHECKSUM_KEY] != _checksum(tensors):
        raise DamagedError(f"{path} is damaged: its tensors do not match its checksum")
    own = backend.module.state_dict()
    weights = {name: each for name, each in tensors.items() if name in own or not name.startswith("optimizer.")}
    state = {"module": state["module"]} if only_weights else state
    state["module"] |= weights
    backend.update_count = 0 if only_weights else int(metadata.get("steps", 0))
    if not only_weights and "training_state" not in metadata:
        _catch_up(backend, state, tensors)
    indices = {name: index for index, (name, _) in enumerate(_optimized(backend))}
    for full_name in tensors.keys() - weights.keys() if "optimizer" in state else ():
        _, key, name = full_name.split(".", 2)
        if name in indices:
            state["optimizer"]["state"].setdefault(indices[name], {})[key] = tensors[full_name]
    _apply(backend, state, path)


def _apply(backend: ModuleBackend, state: dict[str, Any], path: Path) -> None:
    if backend.optimizer and "optimizer" in state:
        saved, own = (set(each["param_groups"][0]) for each in (state["optimizer"], backend.optimizer.state_dict()))
        # PyTorch would take another kind's settings, and fail at the first step. Its versions differ in a few keys.
        if len(saved & own) < 0.8 * max(len(saved), len(own)):
            logger.warning("%s is of another kind of optimizer, so only its weights are taken", path)
            state = {"module": state["module"]}
    try:
        backend.load_state_dict(state)
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{path} does not fit this expert: {error}") from error


def _load_stock(backend: ModuleBackend, path: Path) -> None:
    try:
        state = torch.load(path, "cpu", weights_only=True)
    except (EOFError, OSError, RuntimeError, pickle.UnpicklingError) as error:
        raise DamagedError(f"{path} cannot be read: {error}") from error
    _check_values(backend, state.get("module", {}), str(path))
    _apply(backend, state, path)


class Checkpoints:
    """Locks the folder. It copies an expert's state on the caller's thread, and writes that on its own."""

    def __init__(self, folder: Path, kept_count: int) -> None:
        self.folder, self.kept_count = folder, kept_count
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise ValueError(f"another server is using the folder {folder}") from None
        except OSError as error:
            logger.warning("%s cannot be locked against other servers: %s", folder, error)
        _locks.add(self._lock)
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "apiary-checkpoints")
        self._writing: concurrent.futures.Future[None] | None = None
        self.failed_uids: set[str] = set()  # whose last checkpoint could not be written

    def restore(self, uid: str, backend: ModuleBackend) -> bool:
        """Loads the newest checkpoint that is sound. A damaged one is named, and renamed so that it is never pruned."""
        own, damaged = self.folder / uid, []
        for _, path in reversed(_numbered(own)):
            try:
                load(backend, path)
            except DamagedError as error:
                damaged.append((path, error))
                continue
            for other, cause in damaged:
                logger.warning("%s; it is kept as %s", cause, other.rename(f"{other}.damaged").name)
            logger.info("%s resumes from %s", uid, path)
            return True
        if damaged:
            raise ValueError(f"{uid} has no sound checkpoint: {damaged[0][1]}")
        if (own / STOCK_NAME).exists():
            _load_stock(backend, own / STOCK_NAME)
        return (own / STOCK_NAME).exists()

    @property
    def is_busy(self) -> bool:
        return bool(self._writing and not self._writing.done())

    def save(self, uid: str, backend: ModuleBackend) -> None:
        """Waits for the last write first, so that there is one copy at a time."""
        if self._writing:
            self._writing.result()
        with self._noting_failure(uid):
            self._writing = self._writer.submit(self._write, uid, backend, *_snapshot(backend))

    @contextlib.contextmanager
    def _noting_failure(self, uid: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failed_uids.add(uid)
            logger.warning("the checkpoint of %s was not written: %s", uid, error)

    def _write(
        self, uid: str, backend: ModuleBackend, tensors: dict[str, torch.Tensor], metadata: dict[str, str]
    ) -> None:
        with self._noting_failure(uid):
            _check_values(backend, tensors, "the expert")  # or it would push the sound checkpoints out
            own = self.folder / uid
            own.mkdir(exist_ok=True)
            for left_over in own.glob("checkpoint_*.safetensors.partial-*"):
                left_over.unlink()
            numbers = [int(match[1]) for path in own.iterdir() if (match := NAME.match(path.name))]
            path = own / f"checkpoint_{max(numbers, default=0) + 1}.safetensors"
            partial = Path(f"{path}.partial-{os.getpid()}")
            safetensors.torch.save_file(tensors, partial, metadata | {CHECKSUM_KEY: _checksum(tensors)})
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.rename(path)
            for _, old in _numbered(own)[: -self.kept_count]:
                old.unlink()
            self.failed_uids.discard(uid)

    def close(self) -> None:
        self._writer.shutdown()
        _locks.discard(self._lock)
        os.close(self._lock)
