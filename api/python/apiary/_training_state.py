"""An Optimizer's parameters and inner optimizer, and their averager, which meets hivemind's TrainingStateAverager."""

import contextlib
import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from apiary._training_log import logger
from apiary.averager import DecentralizedAverager
from apiary.controls import AveragingStage, StepControl
from apiary.dht import DHT


def _leaves(tree: Any) -> Iterator[Any]:
    """Walks a state dict in hivemind's order: depth first, by sorted keys."""
    if isinstance(tree, dict | list | tuple):
        for branch in [tree[key] for key in sorted(tree)] if isinstance(tree, dict) else tree:
            yield from _leaves(branch)
    else:
        yield tree


def _with_leaves(tree: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(tree, dict):
        return {key: _with_leaves(tree[key], leaves) for key in sorted(tree)}
    if isinstance(tree, list | tuple):
        return type(tree)([_with_leaves(branch, leaves) for branch in tree])
    return next(leaves)


def _parameters_of(groups: Iterable[dict[str, Any]]) -> list[torch.Tensor]:
    return [parameter for group in groups for parameter in group["params"]]


def _groups_of(params: Iterable[Any]) -> list[dict[str, Any]]:
    listed = list(params)
    if not listed:
        raise ValueError("there are no parameters to optimize")
    groups = [{"params": listed}] if isinstance(listed[0], torch.Tensor) else listed
    return [
        group | {"params": [group["params"]] if torch.is_tensor(group["params"]) else list(group["params"])}
        for group in groups
    ]


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)


class TrainingStateAverager(DecentralizedAverager):
    """Averages float32 copies on the CPU, so training goes on meanwhile. `lock` guards the optimizer and the epoch."""

    def __init__(
        self,
        dht: DHT,
        optimizer: Any,
        params: Iterable[Any] | None,
        scheduler: Any,
        is_offloaded: bool,
        statistics: Sequence[str],
        extra_tensors: Sequence[torch.Tensor],
        **options: Any,
    ) -> None:
        groups = _groups_of(optimizer.param_groups if params is None else params)
        self.main_parameters, self.is_offloaded = _parameters_of(groups), is_offloaded
        if is_offloaded:
            groups = [
                group | {"params": [_host_copy(each).requires_grad_(each.requires_grad) for each in group["params"]]}
                for group in groups
            ]
        self.optimizer = optimizer if hasattr(optimizer, "param_groups") else optimizer(groups)
        self.optimized_parameters = _parameters_of(self.optimizer.param_groups)
        self._initialize_optimizer()
        self.scheduler = scheduler if scheduler is None or hasattr(scheduler, "step") else scheduler(self.optimizer)
        self.local_epoch, self.lock = 0, threading.RLock()
        self._statistics, self._extra_tensors = tuple(statistics), list(extra_tensors)
        self._copies = [_host_copy(tensor) for tensor in self._local_tensors()]
        self._round: StepControl | None = None
        self._sent: list[torch.Tensor] | None = None  # the values that went into the round, if training goes on
        super().__init__(self._copies, dht, class_name="TrainingStateAverager", **options)

    def _initialize_optimizer(self) -> None:
        """Peers pour a donor's state into the shape of their own, which hivemind fills by a step on zero gradients."""
        if any(torch.is_tensor(leaf) for leaf in _leaves(self.optimizer.state_dict())):
            return
        gradients = [parameter.grad for parameter in self.optimized_parameters]
        for parameter in self.optimized_parameters:
            parameter.grad = torch.zeros_like(parameter)
        self.optimizer.step()
        for parameter, gradient in zip(self.optimized_parameters, gradients, strict=True):
            parameter.grad = gradient

    def _local_tensors(self) -> list[torch.Tensor]:
        parameters, state = self.optimized_parameters, self.optimizer.state
        for name in self._statistics:
            if name not in state[parameters[0]]:
                raise ValueError(
                    f"average_opt_statistics: the optimizer has no {name!r}, only {list(state[parameters[0]])}"
                )
        return (
            parameters + [state[each][name] for name in self._statistics for each in parameters] + self._extra_tensors
        )

    def update_model(self) -> None:
        """Copies an offloaded optimizer's parameters into the model."""
        with self.lock, torch.no_grad():
            for main, optimized in zip(self.main_parameters, self.optimized_parameters, strict=True):
                if main is not optimized:
                    main.copy_(optimized)

    def step_optimizer(self, gradients: Sequence[torch.Tensor | None] | None, may_overwrite: bool = False) -> None:
        """Without `gradients`, it takes those that the optimizer's parameters have.

        With `may_overwrite` they are float32 on the CPU, and an offloaded optimizer uses them without a copy.
        """
        with self.lock, torch.no_grad():
            for parameter, gradient in zip(self.optimized_parameters, gradients or (), strict=False):
                if gradient is None or not parameter.requires_grad:
                    parameter.grad = None
                elif may_overwrite and self.is_offloaded:
                    parameter.grad = gradient
                elif parameter.grad is None:
                    parameter.grad = torch.empty_like(parameter).copy_(gradient)
                else:
                    parameter.grad.copy_(gradient)
            self.optimizer.step()

    def set_epoch(self, epoch: int) -> None:
        """Also brings the scheduler there, and tells joiners."""
        with self.lock:
            self.local_epoch = epoch
            while self.scheduler and self.scheduler.last_epoch < epoch:
                self.scheduler.step()
        if self._can_share:
            self.state_sharing_priority = epoch

    @property
    def averaging_in_progress(self) -> bool:
        return self._round is not None

    def begin_round(self, keeps_local_steps: bool, **options: Any) -> None:
        with self.lock, torch.no_grad(), self.get_tensors():
            for copy, tensor in zip(self._copies, self._local_tensors(), strict=True):
                copy.copy_(tensor)
        self._sent = [copy.clone() for copy in self._copies] if keeps_local_steps else None
        self._round = self.step(self.local_epoch, wait=False, **options)

    def await_round(self, timeout: float) -> None:
        if self._round:
            with contextlib.suppress(TimeoutError):
                self._round.exception(timeout)

    def end_round(self, waits: bool = False, gives_up_search: bool = False) -> None:
        """Applies the result of a round that has ended."""
        control = self._round
        if control and gives_up_search and control.stage == AveragingStage.LOOKING_FOR_GROUP:
            control.cancel()
        if not control or not (waits or control.done()):
            return
        error, sent = control.exception(), self._sent
        self._round = self._sent = None
        if error:
            logger.log(
                logging.DEBUG if control.cancelled() else logging.WARNING, "the state was not averaged: %s", error
            )
            return
        with self.lock, torch.no_grad():
            for index, (tensor, mean) in enumerate(zip(self._local_tensors(), self._copies, strict=True)):
                tensor.copy_(mean if sent is None else tensor + (mean - sent[index]).to(tensor.device))
        self.update_model()

    def get_current_state(self) -> tuple[Any, ...]:
        bits = self.get_group_bits()
        with self.lock:
            tensors, described = self.optimized_parameters + self._extra_tensors, []
            first = len(tensors)
            for leaf in _leaves(self.optimizer.state_dict()):
                is_tensor = torch.is_tensor(leaf)
                described.append(
                    {"type": "tensor", "index": len(tensors) - first} if is_tensor else {"type": "value", "value": leaf}
                )
                tensors += [leaf] if is_tensor else []
            metadata = {"epoch": self.local_epoch, "group_bits": bits, "optimizer_metadata": described}
            return metadata, [tensor.detach().to("cpu", copy=True) for tensor in tensors]

    def _read_state(self, metadata: Any, tensors: list[torch.Tensor]) -> dict[str, Any]:
        """Returns the optimizer's state dict, or raises ValueError unless all of a donor's state fits."""
        own, first = self.optimizer.state_dict(), len(self.optimized_parameters + self._extra_tensors)
        try:
            leaves = [
                tensors[first:][leaf["index"]] if leaf["type"] == "tensor" else leaf["value"]
                for leaf in metadata["optimizer_metadata"]
            ]
        except (KeyError, IndexError, TypeError) as error:
            raise ValueError("it is not an optimizer's") from error
        if type(metadata.get("epoch")) is not int or metadata["epoch"] < self.local_epoch:
            raise ValueError(f"it is of epoch {metadata.get('epoch')}, and this peer of {self.local_epoch}")
        if [each.shape for each in tensors[:first]] != [
            each.shape for each in self.optimized_parameters + self._extra_tensors
        ]:
            raise ValueError("its parameters have other shapes")
        if [getattr(leaf, "shape", None) for leaf in leaves] != [getattr(leaf, "shape", None) for leaf in _leaves(own)]:
            raise ValueError("it is of another kind of optimizer, or another version of PyTorch")
        # The tensors that the download has written in place are the averager's own.
        return dict(_with_leaves(own, (leaf.clone() if torch.is_tensor(leaf) else leaf for leaf in leaves)))

    def load_newest_state(self, timeout: float | None) -> bool:
        self.end_round(waits=True, gives_up_search=True)
        try:
            state = self.load_state_from_peers(timeout=timeout, allow_older=True)
            if state is None:
                return False
            metadata, tensors = state
            optimizer_state = self._read_state(metadata, tensors)
        except (TimeoutError, ValueError) as error:
            logger.warning("the state of other peers was not loaded: %s", error)
            return False
        with self.lock, torch.no_grad():
            for own, loaded in zip(self.optimized_parameters + self._extra_tensors, tensors, strict=False):
                own.copy_(loaded)
            # A scheduler that goes by the last rate must catch up first, and the donor's rate then stands.
            self.set_epoch(metadata["epoch"])
            self.optimizer.load_state_dict(optimizer_state)
        self.update_model()
        return True
