"""The ctypes bindings of apiary_experts.h, and PyTorch's views of its tensors."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char, c_char_p, c_double, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

import torch

from apiary._library import Bytes, Error, Sized, StateTensor, bind
from apiary._state import on_host


class Expert(ctypes.Structure):
    _fields_ = [("uid", c_char_p), ("server", c_char_p)]


class Share(ctypes.Structure):
    _fields_ = [("expert", Expert), ("first_row", c_size_t), ("row_count", c_size_t)]


class Call(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("shares", POINTER(Share)),
        ("share_count", c_size_t),
        ("tensors", POINTER(StateTensor)),
        ("tensor_count", c_size_t),
        ("compressions", POINTER(c_char_p)),
        ("is_backward", c_bool),
        ("reply_row_bytes", c_size_t),
        ("timeout_s", c_double),
        ("timeout_after_k_min_s", c_double),
        ("k_min", c_size_t),
        ("samples", c_void_p),
    ]


class Reply(ctypes.Structure):
    _fields_ = [("error", c_char_p), ("tensors", POINTER(StateTensor)), ("tensor_count", c_size_t)]


class Routes(ctypes.Structure):
    _fields_ = [
        ("shares", POINTER(Share)),
        ("share_count", c_size_t),
        ("samples", c_void_p),
        ("ranks", c_void_p),
        ("coordinates", c_void_p),
        ("row_count", c_size_t),
    ]


class SchemaTensor(ctypes.Structure):
    _fields_ = [("shape", POINTER(c_int64)), ("rank", c_size_t), ("dtype", c_char_p), ("compression", c_char_p)]


class ServedExpert(ctypes.Structure):
    _fields_ = [
        ("uid", c_char_p),
        ("inputs", POINTER(SchemaTensor)),
        ("outputs", POINTER(SchemaTensor)),
        ("input_count", c_size_t),
        ("output_count", c_size_t),
        ("info", Bytes),
        ("min_batch_size", c_size_t),
        ("max_batch_size", c_size_t),
    ]


class ServerOptions(Sized):
    _fields_ = [
        ("size", c_size_t),
        ("update_period_s", c_double),
        ("expiration_s", c_double),
        ("memory_limit", c_size_t),
        ("batches_at_once", c_size_t),
    ]


class Batch(ctypes.Structure):
    _fields_ = [
        ("expert", c_size_t),
        ("is_backward", c_bool),
        ("tensors", POINTER(StateTensor)),
        ("tensor_count", c_size_t),
    ]


class ServerInfo(Sized):
    _fields_ = [
        ("size", c_size_t),
        ("forward_batches", c_uint64),
        ("forward_samples", c_uint64),
        ("backward_batches", c_uint64),
        ("backward_samples", c_uint64),
        ("refusals", c_uint64),
        ("requests", c_size_t),
        ("held_bytes", c_size_t),
        ("busy_s", c_double),
        ("problem", c_char * 128),
    ]


ComputeFunction = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)

bind(
    {
        "find_experts": (c_void_p, [c_void_p, POINTER(c_char_p), c_size_t]),
        "choose_uids": (c_void_p, [c_void_p, c_char_p, c_size_t, POINTER(c_char_p), c_size_t]),
        "expert_at": (POINTER(Expert), [c_void_p, c_size_t]),
        "get_expert_info": (c_void_p, [c_void_p, POINTER(Expert), c_double]),
        "call_experts": (c_void_p, [c_void_p, POINTER(Call)]),
        "reply_at": (POINTER(Reply), [c_void_p, c_size_t]),
        "grid_open": (c_void_p, [c_void_p, c_char_p, POINTER(c_int64), c_size_t, POINTER(Error)]),
        "grid_search": (c_void_p, [c_void_p, c_void_p, c_size_t, c_size_t, c_size_t, c_double]),
        "routes_of": (POINTER(Routes), [c_void_p]),
        "grid_exclude": (None, [c_void_p, c_void_p]),
        "server_create": (
            c_void_p,
            [c_void_p, POINTER(ServerOptions), POINTER(ServedExpert), c_size_t, POINTER(Error)],
        ),
        "server_declare": (c_void_p, [c_void_p]),
        "serve": (c_bool, [c_void_p, ComputeFunction, c_void_p, c_double]),
        "server_stop": (None, [c_void_p, c_double]),
        "server_describe": (None, [c_void_p, POINTER(ServerInfo)]),
        "server_close": (None, [c_void_p]),
        "batch_answer": (None, [c_void_p, POINTER(StateTensor), c_size_t]),
        "batch_fail": (None, [c_void_p, c_char_p]),
        "batch_keep": (c_void_p, [c_void_p]),
    }
)


def array_of(kind: Any, items: Sequence[Any]) -> Any:
    return (kind * len(items))(*items)


def dtype_name(dtype: torch.dtype) -> bytes:
    return str(dtype).removeprefix("torch.").encode()


def view(address: int, shape: Sequence[int], dtype: torch.dtype, owner: object) -> torch.Tensor:
    """Returns the library's memory as a tensor, without a copy. That keeps `owner` alive."""
    byte_count = math.prod(shape) * dtype.itemsize
    if byte_count == 0:
        return torch.empty(shape, dtype=dtype)
    memory: Any = (c_char * byte_count).from_address(address)
    memory.owner = owner
    # Autograd restricts in-place work on views, so the result must not count as one.
    return torch.frombuffer(memory, dtype=dtype).view(shape).detach()


def views_of(holder: Any, owner: object) -> list[torch.Tensor]:
    """Returns the tensors of a Batch or a Reply."""
    return [
        view(each.data, each.shape[: each.rank], getattr(torch, each.dtype.decode()), owner)
        for each in holder.tensors[: holder.tensor_count]
    ]


def describe(tensors: Sequence[torch.Tensor]) -> Any:
    """Returns a C array, which keeps alive the tensors' contiguous copies on the host if it needs any."""
    descriptions: Any = (StateTensor * len(tensors))()
    descriptions.values = [on_host(tensor) for tensor in tensors]
    for index, values in enumerate(descriptions.values):
        shape = array_of(c_int64, values.shape)
        descriptions[index] = StateTensor(values.data_ptr(), shape, len(shape), dtype_name(values.dtype))
    return descriptions
