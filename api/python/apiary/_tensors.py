"""Describes NumPy arrays and PyTorch tensors to the C library, without importing either package."""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

from apiary._library import Tensor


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


def borrow(tensor: Any, index: int) -> tuple[Tensor, object]:
    """Returns the tensor's C description, and a view that keeps its memory alive and in place."""
    if not is_torch(tensor) and not hasattr(tensor, "__array_interface__"):
        raise TypeError(f"tensor {index} is a {type(tensor).__name__}, and not a NumPy array or a PyTorch tensor")
    if str(tensor.dtype).removeprefix("torch.") != "float32":
        raise TypeError(f"tensor {index} is {tensor.dtype}; only float32 is averaged, so keep a float32 copy")
    if is_torch(tensor) and (tensor.device.type not in ("cpu", "cuda") or tensor.is_sparse):
        raise TypeError(f"tensor {index} is not a dense tensor on the CPU or on a CUDA device")
    if is_torch(tensor) and tensor.device.type == "cuda":
        view, is_contiguous = tensor.detach(), tensor.is_contiguous()
    else:
        view = memoryview(tensor.detach().numpy() if is_torch(tensor) else tensor)
        is_contiguous = view.c_contiguous
        if view.readonly:
            raise ValueError(f"tensor {index} is read-only, and averaging is in place")
    if not is_contiguous:
        raise ValueError(f"tensor {index} is not contiguous")
    rank = len(tensor.shape)
    return Tensor(address_of(tensor), (ctypes.c_int64 * rank)(*tensor.shape), rank), view


def is_only_a_shape(tensor: Any) -> bool:
    return isinstance(tensor, tuple | list) or (is_torch(tensor) and tensor.is_meta)


def describe_shape(tensor: Any) -> tuple[Tensor, object]:
    """Like borrow, for what is_only_a_shape."""
    shape = getattr(tensor, "shape", tensor)
    return Tensor(None, (ctypes.c_int64 * len(shape))(*shape), len(shape)), None
