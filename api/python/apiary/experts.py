"""RemoteExpert: an expert on an Apiary or a stock server, as a PyTorch module."""

import ctypes
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from apiary._experts_library import Call, Expert, Share, array_of, describe, views_of
from apiary._handles import Task
from apiary._library import INSTANT_S, ApiaryError, c_text, library, text
from apiary.compression import WIRE_ORDER
from apiary.dht import DHT, check_dht
from apiary.peer_id import PeerID
from apiary.schemas import fill, flatten, map_leaves, unpack_info

# An input of every call, so that autograd runs the backward pass, which trains the expert, even if no other needs it.
ANCHOR = torch.empty(0, requires_grad=True)
ROW_BYTES_MAX = 2**40


class ExpertInfo(NamedTuple):
    uid: str
    peer_id: PeerID


def seconds(timeout: float | None) -> float:
    """The library reads 0 as its default."""
    return 0 if timeout is None else timeout or INSTANT_S


class Signature:
    """An expert's schemas, with what each call needs of them."""

    def __init__(self, dht: DHT, expert: Expert, timeout: float | None) -> None:
        task = Task(dht._handle.call(library.apiary_get_expert_info, expert, seconds(timeout)))
        task.wait()
        if task.message:
            raise ApiaryError(f"{text(expert.uid)}: {task.message}")
        self.info = unpack_info(task.result)
        self.inputs, self.outputs = (list(flatten(self.info[name])) for name in ("forward_schema", "outputs_schema"))
        self.codecs = array_of(
            ctypes.c_char_p, [WIRE_ORDER[e.compression].encode() for e in self.inputs + self.outputs]
        )
        self._structure = map_leaves(lambda _: None, self.info["forward_schema"])
        self._input_bytes, self._output_bytes = (sum(e.row_bytes for e in side) for side in (self.inputs, self.outputs))

    def flatten_inputs(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[torch.Tensor]:
        inputs = list(flatten((arguments, keywords)))
        if map_leaves(lambda _: None, (arguments, keywords)) != self._structure:
            positional, named = self._structure
            raise TypeError(f"the expert takes {len(positional)} positional inputs, and the keywords {sorted(named)}")
        if not all(torch.is_tensor(each) and each.ndim > 0 for each in inputs):
            raise TypeError("an expert takes only tensors with a row for each sample")
        return inputs

    def reply_row_bytes(self, inputs: Sequence[torch.Tensor]) -> int:
        """Outputs are taken to grow with the inputs, as they do with a sequence's length."""
        row_bytes = sum(each.numel() * max(each.itemsize, 4) for each in inputs) // max(len(inputs[0]), 1)
        return int(min(self._output_bytes * max(-(-row_bytes // max(self._input_bytes, 1)), 1), ROW_BYTES_MAX))

    def call(self, dht: DHT, shares: Any, tensors: Sequence[torch.Tensor], **options: Any) -> list[Any]:
        """Returns for each share its tensors, or why it has none. More tensors than inputs make a backward pass."""
        is_backward = len(tensors) > len(self.inputs)
        row_bytes = 0 if is_backward else self.reply_row_bytes(tensors)
        described = describe(tensors)
        call = Call(
            ctypes.sizeof(Call),
            shares,
            len(shares),
            described,
            len(tensors),
            self.codecs,
            is_backward,
            row_bytes,
            **options,
        )
        task = Task(dht._handle.call(library.apiary_call_experts, call))
        task.wait()
        inputs = tensors[: len(self.inputs)] if is_backward else None
        return [self._read_reply(task, index, share, inputs) for index, share in enumerate(shares)]

    def _read_reply(self, task: Task, index: int, share: Share, inputs: Sequence[torch.Tensor] | None) -> Any:
        reply = library.apiary_reply_at(task.pointer, index).contents
        if reply.error:
            return text(reply.error)
        shapes = [each.shape[: each.rank] for each in reply.tensors[: reply.tensor_count]]
        if inputs is None:
            fits = [shape[:1] for shape in shapes] == [[share.row_count]] * len(self.outputs)
        else:
            fits = shapes == [[share.row_count, *each.shape[1:]] for each in inputs]
        return views_of(reply, task) if fits else f"{text(share.expert.uid)}: its answer has the wrong shapes {shapes}"


class _CallOne(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, _: torch.Tensor, expert: "RemoteExpert", *inputs: torch.Tensor) -> tuple[Any, ...]:
        context.expert = expert
        context.save_for_backward(*inputs)
        return tuple(output.to(inputs[0].device) for output in expert._call(inputs))

    @staticmethod
    @once_differentiable  # type: ignore[misc]
    def backward(context: Any, *output_gradients: torch.Tensor) -> tuple[Any, ...]:
        inputs = context.saved_tensors
        gradients = zip(context.expert._call([*inputs, *output_gradients]), inputs, strict=True)
        return None, None, *(gradient.to(tensor.device) for gradient, tensor in gradients)


class RemoteExpert(torch.nn.Module):  # type: ignore[misc]
    """Calls the expert in `forward`. Its backward pass gives the inputs' gradients, and lets the server train it.

    A call that fails, or takes longer than `timeout`, raises ApiaryError. Outputs come on the first input's device.
    """

    def __init__(self, expert_info: ExpertInfo, dht: DHT, timeout: float | None = None) -> None:
        super().__init__()
        check_dht(dht)
        self.uid, self.peer_id = expert_info.uid, PeerID(str(expert_info.peer_id))
        self.dht, self.timeout = dht, timeout
        self._expert = Expert(c_text(self.uid), c_text(self.peer_id))

    @functools.cached_property
    def _signature(self) -> Signature:
        self.dht.wait_until_ready()
        return Signature(self.dht, self._expert, self.timeout)

    @property
    def info(self) -> dict[str, Any]:
        return self._signature.info

    def _call(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        shares = (Share * 1)(Share(self._expert, 0, len(tensors[0])))
        (reply,) = self._signature.call(self.dht, shares, tensors, timeout_s=seconds(self.timeout))
        if isinstance(reply, str):
            raise ApiaryError(reply)
        return list(reply)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        inputs = self._signature.flatten_inputs(arguments, keywords)
        return fill(self.info["outputs_schema"], _CallOne.apply(ANCHOR, self, *inputs))

    def extra_repr(self) -> str:
        return f"uid={self.uid}, server_peer_id={self.peer_id}"


def get_experts(
    dht: DHT, uids: Iterable[str], expiration_time: float | None = None, return_future: bool = False
) -> Any:
    """Returns a RemoteExpert for each uid, or None if no server has declared it. `expiration_time` has no effect."""
    check_dht(dht)
    if isinstance(uids, str):
        raise TypeError("give a list of uids; put a single one in brackets")
    names = array_of(ctypes.c_char_p, [c_text(uid) for uid in uids])
    dht.wait_until_ready()
    task = Task(dht._handle.call(library.apiary_find_experts, names, len(names)))

    def collect() -> list[RemoteExpert | None]:
        return [
            RemoteExpert(ExpertInfo(text(found.uid), PeerID(text(found.server))), dht) if found.server else None
            for found in task.check().items(library.apiary_expert_at)
        ]

    return dht._waiters.submit(collect) if return_future else collect()
