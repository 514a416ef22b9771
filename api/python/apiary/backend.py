"""ModuleBackend: one served expert, which is a PyTorch module with its schemas, its optimizer and its scheduler."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from apiary.schemas import BatchTensorDescriptor, fill, flatten, map_leaves

logger = logging.getLogger("apiary")
TRIAL_BATCH_SIZE = 3


class ModuleBackend:
    """The arguments are hivemind's, and `clip_grad_norm`. A subclass may override forward, backward and on_backward.

    Without `outputs_schema`, it runs the module once on zeros to find that.
    """

    def __init__(
        self,
        name: str,
        module: torch.nn.Module,
        *,
        optimizer: Any = None,
        scheduler: Any = None,
        args_schema: Sequence[Any] | None = None,
        kwargs_schema: Mapping[str, Any] | None = None,
        outputs_schema: Any = None,
        min_batch_size: int = 1,
        max_batch_size: int = 4096,
        clip_grad_norm: float | None = None,
    ) -> None:
        if not args_schema and not kwargs_schema:
            raise ValueError("an expert needs an input; give args_schema or kwargs_schema")
        if scheduler is not None and optimizer is None:
            raise ValueError("a scheduler needs an optimizer")
        if not 1 <= min_batch_size <= max_batch_size:
            raise ValueError("min_batch_size must be from 1 to max_batch_size")
        if clip_grad_norm is not None and not clip_grad_norm > 0:
            raise ValueError("clip_grad_norm must be more than 0")
        self.name, self.module, self.optimizer, self.scheduler = name, module, optimizer, scheduler
        self.min_batch_size, self.max_batch_size, self.clip_grad_norm = min_batch_size, max_batch_size, clip_grad_norm
        self.forward_schema = map_leaves(
            BatchTensorDescriptor.like, (tuple(args_schema or ()), dict(kwargs_schema or {}))
        )
        self.args_schema, self.kwargs_schema = self.forward_schema
        self.outputs_schema = (
            self._try_out() if outputs_schema is None else map_leaves(BatchTensorDescriptor.like, outputs_schema)
        )
        self.input_count = len(list(flatten(self.forward_schema)))
        self.update_count = 0

    def _try_out(self) -> Any:
        """The trial must not count in running statistics."""
        device = next((each.device for each in self.module.state_dict().values() if torch.is_tensor(each)), "cpu")
        buffers = {name: each.clone() for name, each in self.module.named_buffers()}
        arguments, keywords = map_leaves(lambda e: e.make_zeros(TRIAL_BATCH_SIZE, device=device), self.forward_schema)
        outputs = self.module(*arguments, **keywords)
        with torch.no_grad():
            for name, each in self.module.named_buffers():
                if name in buffers and buffers[name].shape == each.shape:
                    each.copy_(buffers[name])
        if any(torch.is_tensor(each) and each.shape[:1] != (TRIAL_BATCH_SIZE,) for each in flatten(outputs)):
            raise ValueError(f"each output of {self.name} needs one row for each sample, along its first axis")
        return map_leaves(BatchTensorDescriptor.from_tensor, outputs)

    def _run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        arguments, keywords = fill(self.forward_schema, inputs)
        return list(flatten(self.module(*arguments, **keywords)))

    def forward(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        with torch.no_grad():
            return self._run(inputs)

    def backward(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        """Takes the inputs and then the outputs' gradients. It computes the outputs anew, with the present weights."""
        inputs = [
            each.detach().requires_grad_(each.is_floating_point() or each.is_complex())
            for each in tensors[: self.input_count]
        ]
        try:
            with torch.enable_grad():
                # Autograd forbids in-place work on a leaf, which a module may do to its input.
                outputs = self._run([_Alias.apply(each) if each.requires_grad else each for each in inputs])
            pairs = [pair for pair in zip(outputs, tensors[self.input_count :], strict=True) if pair[0].requires_grad]
            torch.autograd.backward(
                [output for output, _ in pairs], [gradient.to(output) for output, gradient in pairs]
            )
            self.on_backward(len(inputs[0]))
        except BaseException:
            self.module.zero_grad()
            raise
        return [torch.zeros_like(each) if each.grad is None else each.grad for each in inputs]

    def _are_gradients_finite(self) -> bool:
        gradients = [each.grad for each in self.module.parameters() if each.grad is not None]
        sums = [each.sum(dtype=torch.promote_types(each.dtype, torch.float32)).isfinite() for each in gradients]
        return all(sums)

    def on_backward(self, batch_size: int) -> None:
        """Takes the optimizer's step, unless that would let one caller's NaN ruin the expert."""
        if self.optimizer is not None and self._are_gradients_finite():
            if self.clip_grad_norm:
                torch.nn.utils.clip_grad_norm_(self.module.parameters(), self.clip_grad_norm)
            self.optimizer.step()
            if self.scheduler is not None:
                self.scheduler.step()
            self.update_count += 1
        elif self.optimizer is not None:
            logger.warning("%s has skipped a step, since its gradients held a NaN or an infinity", self.name)
        self.module.zero_grad()

    def get_info(self) -> dict[str, Any]:
        names = tuple(self.kwargs_schema)
        return {"forward_schema": self.forward_schema, "outputs_schema": self.outputs_schema, "keyword_names": names}

    def _parts(self) -> dict[str, Any]:
        parts = {"module": self.module, "optimizer": self.optimizer, "scheduler": self.scheduler}
        return {name: part for name, part in parts.items() if part is not None}

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """What the state lacks stays as it is."""
        for name, part in self._parts().items():
            if name in state_dict:
                part.load_state_dict(state_dict[name])


class _Alias(torch.autograd.Function):  # type: ignore[misc]
    """The identity, whose result is neither a leaf nor a view, and needs no copy."""

    @staticmethod
    def forward(_: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()

    @staticmethod
    def backward(_: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient
