"""Mixtures of remote experts behind a trainable gate. The library searches the grid and calls the experts."""

import collections
import ctypes
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from apiary._experts_library import Share, array_of, view
from apiary._handles import Task
from apiary._library import ApiaryError, Error, c_text, library
from apiary.dht import DHT, check_dht
from apiary.experts import ANCHOR, Signature, seconds
from apiary.schemas import fill

INFO_TIMEOUT_S = 10


class TooFewAnswersError(ApiaryError, TimeoutError):
    """Some sample has fewer answers than k_min. hivemind raises TimeoutError then."""


@dataclasses.dataclass
class Routing:
    """One batch's routes, each of which takes a sample to an expert. Those to one expert lie together."""

    search: Task  # which owns the memory of the rest
    shares: list[Share]
    sample_count: int
    samples: torch.Tensor
    ranks: torch.Tensor
    coordinates: torch.Tensor
    answered: torch.Tensor  # in the forward pass


def _rows(share: Share) -> slice:
    return slice(share.first_row, share.first_row + share.row_count)


def _join(replies: list[Any], shares: list[Share], empty: list[torch.Tensor]) -> list[torch.Tensor]:
    for share, reply in zip(shares, replies, strict=True):
        for whole, part in zip(empty, reply, strict=True):
            whole[_rows(share)] = part
    return empty


class _CallMany(torch.autograd.Function):  # type: ignore[misc]
    """Takes and gives a row for each route. Those of an expert that has not answered are zeros."""

    @staticmethod
    def forward(context: Any, _: torch.Tensor, layer: Any, routing: Routing, *inputs: torch.Tensor) -> tuple[Any, ...]:
        shares, replies, routing.answered = layer._call(routing, routing.shares, inputs, is_backward=False)
        context.layer, context.routing, context.shares = layer, routing, shares
        context.save_for_backward(*inputs)
        models = replies[0] if replies else [each.make_zeros(0) for each in layer._signature.outputs]
        empty = [each.new_zeros(len(routing.samples), *each.shape[1:]) for each in models]
        return tuple(each.to(inputs[0].device) for each in _join(replies, shares, empty))

    @staticmethod
    @once_differentiable  # type: ignore[misc]
    def backward(context: Any, *output_gradients: torch.Tensor) -> tuple[Any, ...]:
        inputs, tensors = context.saved_tensors, [*context.saved_tensors, *output_gradients]
        shares, replies, _ = context.layer._call(context.routing, context.shares, tensors, is_backward=True)
        gradients = _join(replies, shares, [torch.zeros_like(each, device="cpu") for each in inputs])
        return None, None, None, *(gradient.to(each.device) for gradient, each in zip(gradients, inputs, strict=True))


def _is_finite(tensors: Sequence[torch.Tensor]) -> bool:
    return all(each.isfinite().all() for each in tensors if each.is_floating_point())


class RemoteMixtureOfExperts(torch.nn.Module):  # type: ignore[misc]
    """Sends each sample to its `k_best` experts among `uid_prefix` + "X.Y...", and weighs their outputs by the gate.

    The arguments are hivemind's, and docs/experts.md says what differs. Those for its DHT lookups have no effect.
    """

    def __init__(
        self,
        *,
        in_features: int,
        grid_size: Sequence[int],
        dht: DHT,
        uid_prefix: str,
        k_best: int,
        k_min: int = 1,
        forward_timeout: float | None = None,
        timeout_after_k_min: float | None = None,
        backward_k_min: int = 1,
        backward_timeout: float | None = None,
        detect_anomalies: bool = False,
        allow_zero_outputs: bool = False,
        num_workers: int | None = None,
        negative_caching: bool = True,
        cache_expiration: float | None = None,
    ) -> None:
        super().__init__()
        check_dht(dht)
        if k_best < 1 or not 0 <= k_min <= k_best or not 0 <= backward_k_min <= k_best:
            raise ValueError("k_best must be 1 or more, and k_min and backward_k_min from 0 to k_best")
        self.dht, self.grid_size, self.uid_prefix = dht, tuple(grid_size), uid_prefix.removesuffix(".") + "."
        self.k_best, self.k_min, self.backward_k_min = k_best, k_min, backward_k_min
        self.forward_timeout, self.backward_timeout = forward_timeout, backward_timeout
        self.timeout_after_k_min = timeout_after_k_min
        self.detect_anomalies, self.allow_zero_outputs = detect_anomalies, allow_zero_outputs
        dht.wait_until_ready()
        sizes, error = array_of(ctypes.c_int64, self.grid_size), Error()
        self._grid = dht._handle.call(library.apiary_grid_open, c_text(self.uid_prefix[:-1]), sizes, len(sizes), error)
        if not self._grid:
            raise ValueError(str(error))
        self.proj = torch.nn.Linear(in_features, sum(self.grid_size))
        self._signature: Signature | None = None

    @property
    def info(self) -> dict[str, Any]:
        return self._learn_signature(self._route(torch.zeros(1, sum(self.grid_size)))).info

    def _on_grid(self, function: Any, *arguments: object) -> Any:
        """The grid lives as long as the peer, and the handle makes sure that this does."""
        return self.dht._handle.call(lambda _: function(self._grid, *arguments))

    def _route(self, scores: torch.Tensor) -> Routing:
        values = scores.detach().to("cpu", torch.float32).contiguous()
        least = max(self.k_min, self._signature is None)
        timeout_s = seconds(self.forward_timeout and self.forward_timeout / 2)
        task = Task(
            self._on_grid(library.apiary_grid_search, values.data_ptr(), len(values), self.k_best, least, timeout_s)
        )
        routes = library.apiary_routes_of(task.check().pointer).contents
        count = routes.row_count
        samples, ranks = (view(address, [count], torch.int64, task) for address in (routes.samples, routes.ranks))
        coordinates = view(routes.coordinates, [count, len(self.grid_size)], torch.int64, task)
        shares, answered = routes.shares[: routes.share_count], torch.zeros(count, dtype=torch.bool)
        return Routing(task, shares, len(values), samples, ranks, coordinates, answered)

    def _exclude(self, routing: Routing, share: Share) -> None:
        self._on_grid(library.apiary_grid_exclude, routing.coordinates[share.first_row].data_ptr())

    def _learn_signature(self, routing: Routing) -> Signature:
        """One expert's schemas serve for all."""
        cause = f"none is declared under {self.uid_prefix} within the grid {self.grid_size}"
        for share in routing.shares:
            try:
                self._signature = self._signature or Signature(
                    self.dht, share.expert, self.forward_timeout or INFO_TIMEOUT_S
                )
                break
            except ApiaryError as error:
                cause = str(error)
                self._exclude(routing, share)
        if not self._signature:
            raise ApiaryError(f"no expert has answered: {cause}")
        return self._signature

    def _sift(self, replies: list[Any]) -> list[Any]:
        """Puts a reason in place of each reply that cannot be used, such as one that is shaped unlike most others."""
        layouts = [None if isinstance(reply, str) else tuple(each.shape[1:] for each in reply) for reply in replies]
        usual = collections.Counter(filter(None, layouts)).most_common(1)
        for index, (reply, layout) in enumerate(zip(replies, layouts, strict=True)):
            if layout and layout != usual[0][0]:
                replies[index] = "an answer was shaped unlike the others"
            elif layout and self.detect_anomalies and not _is_finite(reply):
                replies[index] = "an answer held a NaN or an infinity"
        return replies

    def _call(
        self, routing: Routing, shares: list[Share], tensors: Sequence[torch.Tensor], is_backward: bool
    ) -> tuple[list[Share], list[Any], torch.Tensor]:
        """Returns the shares that were answered, their replies, and whether each route is among them."""
        if self.detect_anomalies and not _is_finite(tensors):
            raise ValueError("an input or a gradient holds a NaN or an infinity")
        least = self.backward_k_min if is_backward else self.k_min
        options = {
            "timeout_s": seconds(self.backward_timeout if is_backward else self.forward_timeout),
            "timeout_after_k_min_s": seconds(self.timeout_after_k_min),
            "k_min": least,
            "samples": routing.samples.data_ptr(),
        }
        replies = self._learn_signature(routing).call(self.dht, array_of(Share, shares), tensors, **options)
        answered, cause, good = torch.zeros_like(routing.answered), "too few experts were found", {}
        for index, (share, reply) in enumerate(zip(shares, self._sift(replies), strict=True)):
            if isinstance(reply, str):
                cause = reply
                self._exclude(routing, share)
            else:
                answered[_rows(share)], good[index] = True, reply
        short = int((routing.samples[answered].bincount(minlength=routing.sample_count) < least).sum())
        if short or not (good or self.allow_zero_outputs or is_backward):
            raise TooFewAnswersError(
                f"{short or 'all'} of {routing.sample_count} samples had fewer than {max(least, 1)} answers: {cause}"
            )
        return [shares[index] for index in good], list(good.values()), answered

    def _gate_input(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.mean(tuple(range(1, tensor.ndim - 1))) if tensor.ndim > 2 else tensor

    def _ask_experts(
        self, scores: torch.Tensor, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[Routing, Any]:
        routing = self._route(scores)
        inputs = self._learn_signature(routing).flatten_inputs(arguments, keywords)
        routed = [each.index_select(0, routing.samples.to(each.device)) for each in inputs]
        return routing, _CallMany.apply(ANCHOR, self, routing, *routed)

    def _pick(self, values: torch.Tensor, routing: Routing) -> torch.Tensor:
        """From a value for each sample and index of each axis, returns one for each route and axis."""
        firsts = torch.tensor([0, *self.grid_size[:-1]]).cumsum(0)
        return values[routing.samples[:, None].to(values.device), (routing.coordinates + firsts).to(values.device)]

    def _weigh(self, routing: Routing, outputs: Sequence[torch.Tensor], weights: torch.Tensor) -> list[torch.Tensor]:
        weighed = [each * weights.view(-1, *[1] * (each.ndim - 1)) for each in outputs]
        samples = routing.samples.to(weights.device)
        return [each.new_zeros(routing.sample_count, *each.shape[1:]).index_add(0, samples, each) for each in weighed]

    def forward(self, input: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        """The gate sees `input`, averaged over any axes between its first and last. The experts get all inputs."""
        scores = self.proj(self._gate_input(input))
        routing, outputs = self._ask_experts(scores, (input, *arguments), keywords)
        answered, lowest = routing.answered.to(scores.device), torch.finfo(scores.dtype).min
        places = routing.samples.to(scores.device), routing.ranks.to(scores.device)
        logits = self._pick(scores, routing).sum(1).masked_fill(~answered, lowest)
        weights = scores.new_full((len(scores), self.k_best), lowest).index_put(places, logits).softmax(1)[places]
        return fill(
            self._learn_signature(routing).info["outputs_schema"], self._weigh(routing, outputs, weights * answered)
        )


class RemoteSwitchMixtureOfExperts(RemoteMixtureOfExperts):
    """The Switch Transformer's layer. It adds the input to the outputs, and returns them with a load-balancing loss.

    `grid_dropout` is the chance that an index is kept. That and the jitter apply only in training mode.
    """

    grid_utilization: torch.Tensor

    def __init__(
        self,
        *,
        grid_size: Sequence[int],
        utilization_alpha: float = 0.9,
        grid_dropout: float = 1.0,
        jitter_eps: float = 1e-2,
        k_best: int = 1,
        k_min: int = 0,
        backward_k_min: int = 0,
        allow_zero_outputs: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(
            grid_size=grid_size,
            k_best=k_best,
            k_min=k_min,
            backward_k_min=backward_k_min,
            allow_zero_outputs=allow_zero_outputs,
            **options,
        )
        self.utilization_alpha, self.grid_dropout, self.jitter_eps = utilization_alpha, grid_dropout, jitter_eps
        self.register_buffer("grid_utilization", torch.cat([torch.full((size,), 1 / size) for size in self.grid_size]))

    def _drop_indices(self, scores: torch.Tensor) -> torch.Tensor:
        """One index of each axis always stays."""
        draws = [torch.rand(size, device=scores.device) for size in self.grid_size]
        is_kept = torch.cat([(each < self.grid_dropout) | (each == each.min()) for each in draws])
        return scores.masked_fill(~is_kept, -math.inf)

    def _balancing_loss(self, routing: Routing, probabilities: torch.Tensor) -> torch.Tensor:
        cells = routing.coordinates[routing.answered]
        if self.training and len(cells):
            counts = torch.cat([cells[:, axis].bincount(minlength=size) for axis, size in enumerate(self.grid_size)])
            shares = (counts / len(cells)).to(self.grid_utilization)
            self.grid_utilization = shares.lerp(self.grid_utilization, self.utilization_alpha)
        terms = (probabilities.mean(0) * self.grid_utilization).split(self.grid_size)
        return sum(len(each) * each.sum() for each in terms)

    def forward(self, input: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        gate_input = self._gate_input(input)
        if self.training:
            gate_input = gate_input * torch.empty_like(gate_input).uniform_(1 - self.jitter_eps, 1 + self.jitter_eps)
        scores = self._drop_indices(self.proj(gate_input)) if self.training else self.proj(gate_input)
        probabilities = torch.cat([each.softmax(1) for each in scores.split(self.grid_size, 1)], 1)
        routing, outputs = self._ask_experts(scores, (input, *arguments), keywords)
        weights = self._pick(probabilities, routing).prod(1) * routing.answered.to(scores.device)
        first, *others = self._weigh(routing, outputs, weights)
        schema = self._learn_signature(routing).info["outputs_schema"]
        return fill(schema, [first + input, *others]), self._balancing_loss(routing, probabilities)
