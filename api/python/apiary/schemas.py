"""What an expert takes and gives, as hivemind describes it: nested tuples, lists and dicts of tensors' descriptors."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgpack
import torch

from apiary._library import ApiaryError
from apiary._packing import pack, unpack
from apiary.compression import WIRE_ORDER, codec_of

DESCRIPTOR_CODE = 0x51


def flatten(nested: Any) -> Iterator[Any]:
    """Gives the leaves in the order in which they travel."""
    if isinstance(nested, dict):
        nested = [nested[key] for key in sorted(nested)]
    if isinstance(nested, list | tuple):
        for item in nested:
            yield from flatten(item)
    else:
        yield nested


def map_leaves(function: Callable[[Any], Any], nested: Any) -> Any:
    """Visits them in the same order. A named tuple becomes a plain one, and any dict a plain one."""
    if isinstance(nested, dict):
        return {key: map_leaves(function, nested[key]) for key in sorted(nested)}
    if isinstance(nested, list | tuple) and not isinstance(nested, msgpack.ExtType):
        return (list if isinstance(nested, list) else tuple)(map_leaves(function, item) for item in nested)
    return function(nested)


def fill(structure: Any, leaves: Sequence[Any]) -> Any:
    rest = iter(leaves)
    return map_leaves(lambda _: next(rest), structure)


def wire_codec(compression: object) -> int:
    """Takes hivemind's CompressionType, a codec's name in any case, or a compression object."""
    if isinstance(compression, int) and 0 <= compression < len(WIRE_ORDER):
        return compression
    name = codec_of("compression", compression).lower()
    if name not in WIRE_ORDER:
        raise ValueError(f"compression is one of {', '.join(WIRE_ORDER)}, and not {compression!r}")
    return WIRE_ORDER.index(name)


@dataclasses.dataclass(init=False)
class BatchTensorDescriptor:
    """A tensor whose first axis is the batch's. Give the lengths of the other axes."""

    size: tuple[Any, ...]
    dtype: torch.dtype | None
    requires_grad: bool
    compression: int

    def __init__(
        self, *size: Any, dtype: torch.dtype | None = None, requires_grad: bool = False, compression: object = 0
    ) -> None:
        self.size = (None, *map(int, size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size))
        self.dtype, self.requires_grad, self.compression = dtype, requires_grad, wire_codec(compression)

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor, compression: object = 0) -> "BatchTensorDescriptor":
        if not torch.is_tensor(tensor) or tensor.ndim == 0:
            raise TypeError(f"an expert takes and gives only tensors with a row for each sample, and not {tensor!r}")
        codec = wire_codec(compression) if tensor.is_floating_point() else 0
        return cls(tensor.shape[1:], dtype=tensor.dtype, requires_grad=tensor.requires_grad, compression=codec)

    @classmethod
    def like(cls, other: Any) -> "BatchTensorDescriptor":
        """Takes hivemind's own class too."""
        return cls(other.size[1:], dtype=other.dtype, requires_grad=other.requires_grad, compression=other.compression)

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.size

    @property
    def row_bytes(self) -> int:
        """hivemind may send any smaller type at 4 bytes a value."""
        return int(math.prod(self.size[1:]) * max((self.dtype or torch.float32).itemsize, 4))

    def make_zeros(self, *batch_size: int, **options: Any) -> torch.Tensor:
        return torch.zeros(*batch_size, *self.size[1:], **{"dtype": self.dtype} | options)


def _to_wire(descriptor: BatchTensorDescriptor) -> object:
    fields = {
        "size": descriptor.size,
        "dtype": descriptor.dtype and str(descriptor.dtype),
        "layout": "torch.strided",
        "requires_grad": descriptor.requires_grad,
        "pin_memory": False,
        "compression": descriptor.compression,
        "device_type": "cpu",
        "device_index": None,
    }
    return msgpack.ExtType(DESCRIPTOR_CODE, pack(fields))


def _from_wire(leaf: Any) -> BatchTensorDescriptor:
    if leaf.code != DESCRIPTOR_CODE:
        raise ValueError("it is no descriptor")
    fields = unpack(leaf.data)
    dtype = fields["dtype"] and getattr(torch, fields["dtype"].removeprefix("torch."))
    if not isinstance(dtype, torch.dtype | None) or any(length < 0 for length in fields["size"][1:]):
        raise ValueError("it has no such type or shape")
    return BatchTensorDescriptor(
        fields["size"][1:], dtype=dtype, requires_grad=bool(fields["requires_grad"]), compression=fields["compression"]
    )


def pack_info(info: dict[str, Any]) -> bytes:
    return pack(info | {name: map_leaves(_to_wire, info[name]) for name in ("forward_schema", "outputs_schema")})


def unpack_info(data: bytes) -> dict[str, Any]:
    """The bytes are another peer's, and may be anything."""
    try:
        info = unpack(data)
        arguments, keywords = map_leaves(_from_wire, info["forward_schema"])
        schemas = {
            "forward_schema": (tuple(arguments), dict(keywords)),
            "outputs_schema": map_leaves(_from_wire, info["outputs_schema"]),
        }
        if not all(list(flatten(schema)) for schema in schemas.values()):
            raise ValueError("it has no inputs or no outputs")
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ApiaryError(f"the expert's schema is malformed: {error}") from error
    return schemas | {"keyword_names": tuple(keywords)}
