"""The gradients of an Optimizer's epoch, and their averager, which meets hivemind's GradientAverager."""

from typing import Any

import torch

from apiary.averager import DecentralizedAverager
from apiary.dht import DHT


class GradientAverager(DecentralizedAverager):
    """Its tensors are float32 on the CPU. Joiners need none of them, so it shares no state."""

    def __init__(self, parameters: list[torch.Tensor], dht: DHT, reuses_buffers: bool, **options: Any) -> None:
        self.parameters, self.reuse_grad_buffers = parameters, reuses_buffers
        self.gradients = [torch.zeros(each.shape, dtype=torch.float32, device="cpu") for each in parameters]
        self.local_samples_accumulated = self._batch_count = self._first_batch_size = 0
        self._sums = [] if reuses_buffers else [torch.zeros_like(each, dtype=torch.float32) for each in parameters]
        super().__init__(self.gradients, dht, class_name="GradientAverager", allow_state_sharing=False, **options)

    def accumulate(self, batch_size: int) -> None:
        self._first_batch_size = self._first_batch_size or batch_size
        self.local_samples_accumulated += batch_size
        self._batch_count += 1
        for parameter, total in zip(self.parameters, self._sums, strict=False):
            if self._batch_count == 1:  # and not at the epoch's end, when the group is waiting
                total.zero_()
            if parameter.grad is not None:
                total.add_(parameter.grad, alpha=batch_size / self._first_batch_size)

    def _accumulators(self) -> list[torch.Tensor | None]:
        return [parameter.grad for parameter in self.parameters] if self.reuse_grad_buffers else list(self._sums)

    def load_mean(self) -> None:
        """Moves the mean over this epoch's batches into the averaged tensors, and starts the sums anew."""
        with self.get_tensors():
            for gradient, total in zip(self.gradients, self._accumulators(), strict=True):
                if total is None or not self._batch_count:
                    gradient.zero_()
                else:
                    torch.mul(total.detach().to(gradient), 1 / self._batch_count, out=gradient)
        self.reset()

    def reset(self) -> None:
        self.local_samples_accumulated = self._batch_count = self._first_batch_size = 0
        for parameter in self.parameters if self.reuse_grad_buffers else ():
            if parameter.grad is not None:
                parameter.grad.zero_()
