"""hivemind's DHT, averaging and optimizer, and DiLoCo, in C. docs/library.md and docs/training.md are the manual."""

import importlib
from typing import TYPE_CHECKING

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
from apiary.controls import AveragingStage
from apiary.dht import DHT, ValueWithExpiration, get_dht_time
from apiary.downloads import LoadedState
from apiary.peer_id import PeerID
from apiary.validators import DHTRecord, RecordValidatorBase, RSASignatureValidator, SchemaValidator

if TYPE_CHECKING:
    from apiary.diloco import DiLoCo as DiLoCo
    from apiary.optimizer import Optimizer as Optimizer

__version__ = _version()
__all__ = [
    "DHT",
    "ApiaryError",
    "AveragingError",
    "AveragingStage",
    "DHTRecord",
    "DecentralizedAverager",
    "PeerID",
    "RSASignatureValidator",
    "RecordValidatorBase",
    "SchemaValidator",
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


def __getattr__(name: str) -> object:
    """The optimizers need PyTorch, and nothing else does."""
    if name in ("DiLoCo", "Optimizer"):
        return getattr(importlib.import_module(f"apiary.{name.lower()}"), name)
    raise AttributeError(f"module 'apiary' has no attribute {name!r}")
