"""Describes a state, which is metadata and tensors of any type, to the C library."""

import ctypes
import importlib
import sys
from collections.abc import Iterable
from typing import Any

from apiary._handles import Task
from apiary._library import ApiaryError, Bytes, DownloadInfo, State, StateTensor, c_text, library
from apiary._packing import pack, unpack
from apiary._tensors import address_of, is_torch


def list_of(tensors: Iterable[Any]) -> list[Any]:
    if hasattr(tensors, "shape"):
        raise TypeError("a state has a list of tensors; put a single one in brackets")
    listed = list(tensors)
    for index, tensor in enumerate(listed):
        if not is_torch(tensor) and not hasattr(tensor, "__array_interface__"):
            kind = type(tensor).__name__
            raise TypeError(f"tensor {index} of the state is a {kind}, and not a NumPy array or a PyTorch tensor")
        if is_torch(tensor) and tensor.layout != sys.modules["torch"].strided:
            raise TypeError(f"tensor {index} of the state is not dense")
    return listed


def on_host(tensor: Any) -> Any:
    """Returns the values as contiguous, little-endian memory of the host. It copies only if they are not."""
    if is_torch(tensor):
        return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    numpy = importlib.import_module("numpy")
    array = numpy.asarray(tensor, order="C")
    return array.astype(array.dtype.newbyteorder("<")) if array.dtype.byteorder == ">" else array


def describe(metadata: Any, tensors: list[Any]) -> State:
    """The tensors come from on_host, and must outlive the description."""
    descriptions = (StateTensor * len(tensors))()
    for index, tensor in enumerate(tensors):
        shape, dtype = (ctypes.c_int64 * len(tensor.shape))(*tensor.shape), str(tensor.dtype).removeprefix("torch.")
        descriptions[index] = StateTensor(address_of(tensor), shape, len(shape), c_text(dtype))
    packed = b"" if metadata is None else pack(metadata)
    return State(metadata=Bytes.of(packed), tensors=descriptions, tensor_count=len(tensors))


def metadata_of(info: DownloadInfo) -> Any:
    return unpack(bytes(info.metadata)) if info.metadata.size else None


class FurtherState:
    """What set_state has added to the averaged tensors. It keeps their memory alive."""

    def __init__(self, metadata: Any, tensors: Iterable[Any]) -> None:
        self.metadata, self.tensors = metadata, list_of(tensors)
        self.is_given = metadata is not None or bool(self.tensors)
        self.views = [on_host(tensor) for tensor in self.tensors]
        for index, (tensor, view) in enumerate(zip(self.tensors, self.views, strict=True)):
            if address_of(tensor) != address_of(view) and 0 not in view.shape:
                raise ValueError(
                    f"tensor {index} of the state is not a contiguous array on the CPU, so it cannot be written in "
                    "place; override get_current_state to give it"
                )
            if not is_torch(view) and not view.flags.writeable:
                raise ValueError(f"tensor {index} of the state is read-only, and a download writes it in place")
        self.addresses = [address_of(tensor) for tensor in self.tensors]
        self.description = describe(metadata, self.views)

    def check_addresses(self) -> None:
        for index, tensor in enumerate(self.tensors):
            if address_of(tensor) != self.addresses[index]:
                raise ApiaryError(f"tensor {index} of the state has other memory now; call set_state again")

    def take_download(self, task: Task, averaged_count: int) -> bool:
        """Whether the task was a download that has written all tensors. The library then takes its metadata too."""
        info = DownloadInfo()
        library.apiary_download_describe(task.pointer, info)
        is_written = bool(info.written_count == info.tensor_count == averaged_count + len(self.tensors))
        if is_written and self.is_given:
            self.metadata = metadata_of(info)
        return is_written


class CarriedTensors:
    """The integer tensors among an averager's. One that is not contiguous on the host travels as a copy, its mirror."""

    def __init__(self, tensors: list[Any]) -> None:
        views = [on_host(tensor) for tensor in tensors]
        self.copies = [pair for pair in zip(tensors, views, strict=True) if address_of(pair[0]) != address_of(pair[1])]
        self.mirrors = views

    def read(self) -> None:
        for tensor, mirror in self.copies:
            mirror[...] = tensor

    def write_back(self) -> None:
        for tensor, mirror in self.copies:
            tensor[...] = mirror
