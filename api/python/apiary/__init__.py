"""hivemind's DHT, averaging, optimizer and experts, and DiLoCo, in C. docs/library.md is where the manual begins."""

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
    from apiary.backend import ModuleBackend as ModuleBackend
    from apiary.diloco import DiLoCo as DiLoCo
    from apiary.experts import ExpertInfo as ExpertInfo
    from apiary.experts import RemoteExpert as RemoteExpert
    from apiary.experts import get_experts as get_experts
    from apiary.layers import register_expert_class as register_expert_class
    from apiary.mixture import RemoteMixtureOfExperts as RemoteMixtureOfExperts
    from apiary.mixture import RemoteSwitchMixtureOfExperts as RemoteSwitchMixtureOfExperts
    from apiary.optimizer import Optimizer as Optimizer
    from apiary.schemas import BatchTensorDescriptor as BatchTensorDescriptor
    from apiary.server import Server as Server

# These need PyTorch, and nothing else does. So each is imported from its module at its first use.
_MODULES = {
    "BatchTensorDescriptor": "schemas",
    "DiLoCo": "diloco",
    "ExpertInfo": "experts",
    "ModuleBackend": "backend",
    "Optimizer": "optimizer",
    "RemoteExpert": "experts",
    "RemoteMixtureOfExperts": "mixture",
    "RemoteSwitchMixtureOfExperts": "mixture",
    "Server": "server",
    "get_experts": "experts",
    "register_expert_class": "layers",
}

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
    if name not in _MODULES:
        raise AttributeError(f"module 'apiary' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"apiary.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        message = f"apiary.{name} needs {error.name}; install Apiary with its extra [torch]"
        raise ModuleNotFoundError(message, name=error.name) from error
