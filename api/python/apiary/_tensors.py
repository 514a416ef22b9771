"""Describes NumPy arrays and PyTorch tensors to the C library, without importing either package."""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

from apiary._library import ApiaryError, TypedTensor, c_text

AVERAGED_TYPES = ("float32", "float16", "bfloat16", "float64")


def is_torch(tensor: object) -> bool:
    return "torch" in sys.modules and isinstance(tensor, sys.modules["torch"].Tensor)


def address_of(tensor: Any) -> int:
    return int(tensor.data_ptr() if is_torch(tensor) else tensor.__array_interface__["data"][0])


def device_of(tensors: Sequence[Any]) -> str:
    names = [str(tensor.device) if is_torch(tensor) else "cpu" for tensor in tensors]
    for index, name in enumerate(names):
        if name != names[0]:
            raise ValueError(f"tensor {index} is on {name}, and the first on {names[0]}; an averager takes one device")
    return names[0] if names else "cpu"


def wait_for(device: str) -> None:
    """Waits for PyTorch's queued GPU work, because the library's CUDA streams do not."""
    if device != "cpu":
        sys.modules["torch"].cuda.synchronize(device)


def dtype_of(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def check_kind(tensor: Any, index: int) -> None:
    if not is_torch(tensor) and not hasattr(tensor, "__array_interface__"):
        raise TypeError(f"tensor {index} is a {type(tensor).__name__}, and not a NumPy array or a PyTorch tensor")
    if dtype_of(tensor) not in AVERAGED_TYPES and not dtype_of(tensor).startswith(("int", "uint", "bool")):
        raise TypeError(f"tensor {index} is {tensor.dtype}; the types {', '.join(AVERAGED_TYPES)} are averaged")
    if is_torch(tensor) and (
        tensor.device.type not in ("cpu", "cuda") or tensor.layout != sys.modules["torch"].strided
    ):
        raise TypeError(f"tensor {index} is not a dense tensor on the CPU or on a CUDA device")


def untied(tensors: Sequence[Any]) -> list[int]:
    """Returns the indices of the tensors, without those that only show the memory of an earlier one again."""
    firsts: dict[object, int] = {}
    for index, tensor in enumerate(tensors):
        firsts.setdefault((address_of(tensor), tensor.nbytes, dtype_of(tensor)) if tensor.nbytes else index, index)
    return list(firsts.values())


def borrow(tensor: Any, index: int) -> tuple[TypedTensor, object]:
    """Returns the C description of a tensor that has passed check_kind, and a view that keeps its memory in place."""
    if is_torch(tensor):
        view, strides = tensor.detach(), tensor.stride()
        if tensor.device.type == "cpu" and tensor.numel():
            # PyTorch does not move a storage that NumPy has seen.
            view = sys.modules["torch"].empty(0, dtype=sys.modules["torch"].uint8).set_(view.untyped_storage()).numpy()
    else:
        view, strides = memoryview(tensor), [stride // tensor.itemsize for stride in tensor.strides]
        if view.readonly:
            raise ValueError(f"tensor {index} is read-only, and averaging is in place")
        if any(stride % tensor.itemsize for stride in tensor.strides):
            raise ValueError(f"tensor {index} is not contiguous")
    axes = ctypes.c_int64 * len(tensor.shape)
    dtype = c_text(dtype_of(tensor))
    return TypedTensor(address_of(tensor), axes(*tensor.shape), len(tensor.shape), dtype, axes(*strides)), view


def check_addresses(tensors: Sequence[Any], addresses: Sequence[int]) -> None:
    for index, tensor in enumerate(tensors):
        if address_of(tensor) != addresses[index]:
            raise ApiaryError(f"tensor {index} has other memory than at the start; change tensors in place")


def is_only_a_shape(tensor: Any) -> bool:
    return isinstance(tensor, tuple | list) or (is_torch(tensor) and tensor.is_meta)


def describe_shape(tensor: Any) -> tuple[TypedTensor, object]:
    """Like borrow, for what is_only_a_shape."""
    shape = getattr(tensor, "shape", tensor)
    return TypedTensor(None, (ctypes.c_int64 * len(shape))(*shape), len(shape), b"float32"), None
