"""hivemind's compression classes. They only name a codec for each tensor; the library does the encoding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Literal, TypeAlias

Codec = Literal["none", "float16", "meanstd_16bit", "uniform_8bit", "quantile_8bit", "blockwise_8bit"]

WIRE_ORDER = ("none", "meanstd_16bit", "float16", "quantile_8bit", "uniform_8bit", "blockwise_8bit")


class CompressionBase:
    """One codec for every tensor. Its name does as well."""

    codec: ClassVar[Codec]


class NoCompression(CompressionBase):
    codec = "none"


class Float16Compression(CompressionBase):
    codec = "float16"


class ScaledFloat16Compression(CompressionBase):
    codec = "meanstd_16bit"


class Uniform8BitQuantization(CompressionBase):
    codec = "uniform_8bit"


class Quantile8BitQuantization(CompressionBase):
    codec = "quantile_8bit"


class BlockwiseQuantization(CompressionBase):
    codec = "blockwise_8bit"


@dataclass
class SizeAdaptiveCompression:
    """`less` for tensors of fewer than `threshold` values, and `greater_equal` for the others."""

    threshold: int
    less: "Compression"
    greater_equal: "Compression"


@dataclass
class PerTensorCompression:
    """A compression for each tensor, by its index among the averaged tensors. A plain list or dict does as well."""

    tensor_compressions: "Sequence[Compression] | Mapping[int, Compression]"


Compression: TypeAlias = (
    Codec
    | CompressionBase
    | SizeAdaptiveCompression
    | PerTensorCompression
    | Sequence["Compression"]
    | Mapping[int, "Compression"]
)


def is_adaptive(compression: object) -> bool:
    """hivemind's own adaptive classes have the same attributes as the two above."""
    is_container = isinstance(compression, Sequence | Mapping) and not isinstance(compression, str | bytes)
    return is_container or hasattr(compression, "greater_equal") or hasattr(compression, "tensor_compressions")


def codec_of(argument: str, compression: object) -> str:
    """Returns the name of a single codec, which the library checks."""
    if compression is None:
        return "none"
    if isinstance(compression, CompressionBase):
        return compression.codec
    if isinstance(compression, str | bytes):
        return compression if isinstance(compression, str) else compression.decode()
    if hasattr(compression, "compression_type"):  # one of hivemind's own
        return WIRE_ORDER[compression.compression_type]
    if is_adaptive(compression):
        raise TypeError(f"{argument} takes one codec for all tensors")
    raise TypeError(f"{argument} takes a codec's name or one of apiary's compression classes, and not {compression!r}")


def codecs_of(compression: object, sizes: Sequence[int]) -> list[str]:
    """Returns a codec's name for each tensor, given how many values each has."""
    return [_choose(compression, index, sizes) for index in range(len(sizes))]


def _choose(compression: Any, index: int, sizes: Sequence[int]) -> str:
    if hasattr(compression, "greater_equal"):
        threshold: object = compression.threshold
        if isinstance(threshold, bool) or not isinstance(threshold, Real):
            raise TypeError(f"compression: the threshold is a number of values, and not {threshold!r}")
        is_small = sizes[index] < compression.threshold
        return _choose(compression.less if is_small else compression.greater_equal, index, sizes)
    if hasattr(compression, "tensor_compressions"):
        return _choose(compression.tensor_compressions, index, sizes)
    if isinstance(compression, Mapping):
        if index not in compression:
            raise ValueError(f"compression has no codec for tensor {index}; its keys are the tensors' indices")
        return _choose(compression[index], index, sizes)
    if isinstance(compression, Sequence) and is_adaptive(compression):
        if len(compression) != len(sizes):
            raise ValueError(f"compression has {len(compression)} codecs for {len(sizes)} tensors")
        return _choose(compression[index], index, sizes)
    return codec_of("compression", compression)
