"""The classes that a server can be asked for by name: hivemind's own, and those of a user's file."""

import contextlib
import importlib.util
import os
import sys
import time
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

SampleInput = Callable[[int, int], Any]
Class = TypeVar("Class")
STOCK_REGISTRY = "hivemind.moe.server.layers"
POSITIONS, HEADS, DROPOUT, KEPT_SHARE = 128, 16, 0.1, 0.8

name_to_block: dict[str, Any] = {}
name_to_input: dict[str, SampleInput] = {}
_loaded_paths: set[str] = set()


def register_expert_class(name: str, sample_input: SampleInput) -> Callable[[Class], Class]:
    """A decorator for a module whose constructor takes `hidden_dim`.

    `sample_input(batch_size, hidden_dim)` returns an input, or a tuple of them, of the right types and shapes.
    """

    def register(block: Class) -> Class:
        if name in name_to_block:
            raise RuntimeError(f"there is an expert class {name!r} already")
        name_to_block[name], name_to_input[name] = block, sample_input
        return block

    return register


def find_class(name: str) -> tuple[Any, SampleInput]:
    """Where hivemind is installed, a file that is written for it registers its classes there."""
    registries = [sys.modules[module] for module in (__name__, STOCK_REGISTRY) if module in sys.modules]
    for registry in registries:
        if name in registry.name_to_block:
            return registry.name_to_block[name], registry.name_to_input[name]
    known = sorted({each for registry in registries for each in registry.name_to_block})
    raise ValueError(f"there is no expert class {name!r}; there are {', '.join(known)}")


@contextlib.contextmanager
def _hivemind_stand_in() -> Iterator[None]:
    """Lets a file import hivemind's decorator, by any of its names, where hivemind is not installed."""
    path = f"{STOCK_REGISTRY}.custom_experts".split(".")
    names = [] if importlib.util.find_spec("hivemind") else [".".join(path[:end]) for end in range(1, len(path) + 1)]
    for name in names:
        module = sys.modules[name] = types.ModuleType(name)
        vars(module).update(register_expert_class=register_expert_class, __path__=[])
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]


def add_custom_models_from_file(path: str | os.PathLike[str]) -> None:
    """Runs a Python file, once for each process."""
    real_path = os.path.realpath(path)
    if real_path in _loaded_paths:
        return
    if not os.path.isfile(real_path):
        raise FileNotFoundError(f"custom_module_path: there is no file {os.fspath(path)}")
    name = f"apiary_custom_module_{len(_loaded_paths)}"
    specification = importlib.util.spec_from_file_location(name, real_path)
    if not specification or not specification.loader:
        raise ValueError(f"custom_module_path: {os.fspath(path)} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(specification)
    with _hivemind_stand_in():
        specification.loader.exec_module(module)
    _loaded_paths.add(real_path)


# The weights of the classes below have hivemind's names, so that checkpoints carry over.


def _rows(batch_size: int, hidden_dim: int) -> torch.Tensor:
    return torch.empty(batch_size, hidden_dim)


@register_expert_class("ffn", _rows)
class Feedforward(nn.Module):  # type: ignore[misc]
    def __init__(self, hidden_dim: int) -> None:
        super().__init__()
        self.ffn, self.ffn_output = nn.Linear(hidden_dim, 4 * hidden_dim), nn.Linear(4 * hidden_dim, hidden_dim)
        self.layer_norm = nn.LayerNorm(hidden_dim, eps=1e-12)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return self.layer_norm(rows + self.ffn_output(nn.functional.gelu(self.ffn(rows), approximate="tanh")))


def _sequences(batch_size: int, hidden_dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.empty(batch_size, POSITIONS, hidden_dim), torch.empty(batch_size, POSITIONS, dtype=torch.bool)


@register_expert_class("transformer", _sequences)
class Transformer(nn.TransformerEncoderLayer):  # type: ignore[misc]
    def __init__(self, hidden_dim: int) -> None:
        if hidden_dim % HEADS:
            raise ValueError(f"a transformer has {HEADS} heads, so hidden_dim must be a multiple of that")
        super().__init__(hidden_dim, HEADS, 4 * hidden_dim, DROPOUT, nn.GELU("tanh"), batch_first=True)

    def forward(self, sequences: torch.Tensor, is_hidden: torch.Tensor) -> torch.Tensor:
        return super().forward(sequences, src_key_padding_mask=is_hidden)


@register_expert_class("det_dropout", lambda rows, width: (_rows(rows, width), _rows(rows, width).long()))
class GivenDropout(nn.Module):  # type: ignore[misc]
    def __init__(self, hidden_dim: int) -> None:
        super().__init__()
        self.linear_in, self.linear_out = nn.Linear(hidden_dim, 2 * hidden_dim), nn.Linear(2 * hidden_dim, hidden_dim)

    def forward(self, rows: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.linear_out(self.linear_in(rows * mask / KEPT_SHARE if self.training else rows).relu())


@register_expert_class("nop", _rows)
class Nop(nn.Module):  # type: ignore[misc]
    def __init__(self, hidden_dim: int) -> None:
        super().__init__()
        self.w = nn.Parameter(torch.zeros(0))  # an optimizer needs one

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return rows


@register_expert_class("nop_delay", _rows)
class DelayedNop(Nop):
    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        time.sleep(0.5)
        return rows
