"""Tensor transfer: the bindings of apiary_transfer.h, behind DHT.offer, fetch and release."""

import importlib.util
import logging
from ctypes import POINTER, c_bool, c_char, c_char_p, c_int64, c_size_t, c_void_p
from typing import Any

from apiary._handles import Handle, Task
from apiary._library import ApiaryError, Bytes, Error, Sized, StateTensor, Status, bind, c_text, library, text
from apiary._state import on_host
from apiary._tensors import address_of, device_of, dtype_of, is_torch, wait_for

logger = logging.getLogger("apiary")


class OfferOptions(Sized):
    _fields_ = [
        ("size", c_size_t),
        ("device", c_char_p),
        ("transport", c_char_p),
        ("receiver", c_char_p),
        ("borrows", c_bool),
        ("tag", c_char_p),
    ]


class FetchOptions(Sized):
    _fields_ = [("size", c_size_t), ("device", c_char_p), ("transport", c_char_p)]


class ReferenceInfo(Sized):
    _fields_ = [
        ("size", c_size_t),
        ("dtype", c_char_p),
        ("rank", c_size_t),
        ("shape", c_int64 * 8),
        ("byte_count", c_size_t),
        ("owner", c_char * 56),
        ("tag", c_char * 32),
    ]


bind(
    {
        "offer": (c_void_p, [c_void_p, POINTER(StateTensor), POINTER(OfferOptions)]),
        "withdraw": (c_void_p, [c_void_p, Bytes]),
        "reference_describe": (c_bool, [Bytes, POINTER(ReferenceInfo), POINTER(Error)]),
        "fetch": (c_void_p, [c_void_p, Bytes, c_void_p, c_size_t, POINTER(FetchOptions)]),
        "cancel_fetch": (None, [c_void_p, c_void_p]),
    }
)


def _check_kind(name: str, tensor: Any) -> None:
    if not is_torch(tensor) and not hasattr(tensor, "__array_interface__"):
        raise TypeError(f"{name} is a {type(tensor).__name__}, and not a NumPy array or a PyTorch tensor")
    if is_torch(tensor) and (tensor.device.type not in ("cpu", "cuda") or str(tensor.layout) != "torch.strided"):
        raise TypeError(f"{name} is not a dense tensor on the CPU or on a CUDA device")


def _contiguous(tensor: Any) -> Any:
    return tensor.detach().resolve_conj().resolve_neg().contiguous() if is_torch(tensor) else on_host(tensor)


def _reference_bytes(reference: object) -> Bytes:
    if not isinstance(reference, bytes | bytearray | memoryview):
        raise TypeError(f"a reference is the bytes that offer has returned, and not a {type(reference).__name__}")
    return Bytes.of(bytes(reference))


def _outwait(task: Task) -> None:
    """The library uses the caller's memory until the task has ended, so not even Ctrl-C may end this wait."""
    library.apiary_wait(task.pointer, -1.0)


class Offers:
    """Keeps the tensors alive that are offered without a copy."""

    def __init__(self) -> None:
        self._borrowed: dict[bytes, Any] = {}

    def add(self, peer: Handle, tensor: Any, copy: bool, transport: str, receiver: str | None) -> bytes:
        _check_kind("the tensor", tensor)
        values, device = _contiguous(tensor), device_of([tensor])
        shape = (c_int64 * len(values.shape))(*values.shape)
        options = OfferOptions(
            device=device,
            transport=transport,
            receiver=None if receiver is None else str(receiver),
            borrows=not copy,
            tag="torch" if is_torch(tensor) else "numpy",
        )
        wait_for(device)
        description = StateTensor(address_of(values), shape, len(shape), c_text(dtype_of(values)))
        task = Task(peer.call(library.apiary_offer, description, options))
        _outwait(task)
        reference = task.check().result
        if not copy:
            self._borrowed[reference] = values
        return reference

    def release(self, peer: Handle, reference: bytes) -> None:
        Task(peer.call(library.apiary_withdraw, _reference_bytes(reference))).check()
        self._borrowed.pop(bytes(reference), None)


def _allocate(info: ReferenceInfo) -> Any:
    """A peer without the owner's package gets the other kind."""
    dtype, shape = text(info.dtype), tuple(info.shape[: info.rank])
    for name in ("numpy", "torch") if info.tag == b"numpy" else ("torch", "numpy"):
        if importlib.util.find_spec(name) and hasattr(package := importlib.import_module(name), dtype):
            return package.empty(shape, dtype=getattr(package, dtype))
    raise ApiaryError(f"a tensor of {dtype} needs PyTorch, or NumPy if that has the type")


def _check_destination(out: Any, info: ReferenceInfo) -> None:
    _check_kind("out", out)
    offered, given = (text(info.dtype), list(info.shape[: info.rank])), (dtype_of(out), list(out.shape))
    if offered != given:
        raise ValueError("the tensor is {} {}, and out is {} {}".format(*offered, *given))
    if not is_torch(out) and not out.flags.writeable:
        raise ValueError("out is read-only")
    if info.byte_count and address_of(_contiguous(out)) != address_of(out):
        raise ValueError("out is not contiguous")


def fetch(peer: Handle, reference: bytes, out: Any, transport: str, timeout: float | None) -> Any:
    packed, info, error = _reference_bytes(reference), ReferenceInfo(), Error()
    if not library.apiary_reference_describe(packed, info, error):
        raise ValueError(str(error))
    if out is None:
        out = _allocate(info)
    else:
        _check_destination(out, info)
    options = FetchOptions(device=(device := device_of([out])), transport=transport)
    wait_for(device)
    task = Task(peer.call(library.apiary_fetch, packed, address_of(out), info.byte_count, options))
    try:
        if task.wait(timeout) == Status.PENDING:
            raise TimeoutError(f"the tensor has not come within {timeout} s")
    except BaseException:
        try:
            peer.call(library.apiary_cancel_fetch, task.pointer)
        finally:
            _outwait(task)
        raise
    if task.wait(0) != Status.DONE:
        raise ApiaryError(f"cannot fetch the tensor from {text(info.owner)}: {task.message}")
    logger.debug("fetched %d bytes through %s", info.byte_count, text(task.result))
    return out
