"""What a download tells its caller: LoadedState, and the warnings in the log."""

import importlib
from typing import Any

from apiary._handles import Task
from apiary._library import ApiaryError, DownloadInfo, Error, Status, library, text
from apiary._state import metadata_of
from apiary._tensors import address_of, is_torch
from apiary.dht import logger

# NumPy has none of these types, so it gets their bits.
BIT_TYPES = {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}


class LoadedState(tuple[Any, list[Any]]):
    """The pair that load_state_from_peers returns, with what else is known of the download."""

    # How many rounds the state has been through; None if a stock donor did not say.
    revision: int | None
    # How many bytes each donor has sent, by peer id.
    donors: dict[str, int]
    # How many bytes this peer held already.
    reused_bytes: int
    # How much further the donors were when it ended.
    rounds_behind: int
    # The donor's own metadata, or None.
    metadata: Any
    # How many of the first tensors are this peer's own, overwritten in place. The others are new.
    written_count: int
    # None, unless the link cannot keep up. Then its rate, and that at which the swarm's state changes.
    bytes_per_s: float | None
    needed_bytes_per_s: float | None


def _read_tensor(task: Task, index: int, as_torch: bool) -> Any:
    description = library.apiary_tensor_at(task.pointer, index).contents
    shape, dtype, error = description.shape[: description.rank], text(description.dtype), Error()
    package = importlib.import_module("torch" if as_torch else "numpy")
    if as_torch:
        tensor = package.empty(shape, dtype=getattr(package, dtype), device="cpu")
    else:
        tensor = package.empty(shape, BIT_TYPES.get(dtype, dtype))
    if not library.apiary_tensor_read(task.pointer, index, address_of(tensor), tensor.nbytes, error):
        raise ApiaryError(str(error))
    if dtype == "bfloat16" and not as_torch:
        tensor = tensor.astype("uint32")
        tensor <<= 16
        return tensor.view("float32")
    return tensor


def _log_warnings(state: LoadedState, own_count: int, has_further: bool) -> None:
    if state.bytes_per_s and state.needed_bytes_per_s:
        logger.warning(
            "this link cannot keep up with the swarm: it gave %.3g Mbit/s, and the state changes at %.3g Mbit/s",
            state.bytes_per_s * 8e-6,
            state.needed_bytes_per_s * 8e-6,
        )
    if state.revision == 0:
        logger.warning("only a state of revision 0 was to be had, which has never been averaged")
    if has_further and state.written_count < own_count:
        logger.warning(
            "the donor's tensors have other types or shapes, so only %d of this peer's %d were overwritten",
            state.written_count,
            own_count,
        )


def state_of(task: Task, averaged: list[Any], further: list[Any], is_any_state: bool) -> LoadedState | None:
    """Returns the result of a download that has ended, and logs what its caller must learn."""
    info = DownloadInfo()
    library.apiary_download_describe(task.pointer, info)
    if info.has_timed_out:
        raise TimeoutError(task.message)
    if task.wait(0) != Status.DONE:
        logger.warning("no state was loaded: %s", task.message)
        return None
    metadata, tensors = metadata_of(info), (averaged + further)[: info.written_count]
    if is_any_state:
        tensors += [
            _read_tensor(task, index, is_torch(averaged[0])) for index in range(len(tensors), info.tensor_count)
        ]
    state = LoadedState((metadata if is_any_state else {"round": info.round}, tensors))
    state.revision = info.revision if info.has_revision else None
    state.donors = {text(donor.id): donor.bytes for donor in task.items(library.apiary_donor_at)}
    state.reused_bytes, state.rounds_behind = info.reused_bytes, info.rounds_behind
    state.metadata, state.written_count = metadata, info.written_count
    state.bytes_per_s, state.needed_bytes_per_s = info.bytes_per_s or None, info.needed_bytes_per_s or None
    _log_warnings(state, len(averaged) + len(further), bool(further))
    return state
