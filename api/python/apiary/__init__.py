"""hivemind's DHT and decentralized averaging, in C. docs/library.md is the manual."""

from apiary._library import ApiaryError
from apiary._library import version as _version
from apiary.averager import AveragingError, DecentralizedAverager, DownloadControl, StepControl, StepResult
from apiary.compression import (
    BlockwiseQuantization,
    Float16Compression,
    NoCompression,
    PerTensorCompression,
    Quantile8BitQuantization,
    ScaledFloat16Compression,
    SizeAdaptiveCompression,
    Uniform8BitQuantization,
)
from apiary.dht import DHT, ValueWithExpiration, get_dht_time
from apiary.downloads import LoadedState

__version__ = _version()
__all__ = [
    "DHT",
    "ApiaryError",
    "AveragingError",
    "DecentralizedAverager",
    "DownloadControl",
    "LoadedState",
    "StepControl",
    "BlockwiseQuantization",
    "Float16Compression",
    "NoCompression",
    "PerTensorCompression",
    "Quantile8BitQuantization",
    "ScaledFloat16Compression",
    "SizeAdaptiveCompression",
    "Uniform8BitQuantization",
    "StepResult",
    "ValueWithExpiration",
    "get_dht_time",
]
