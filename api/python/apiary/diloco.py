"""DiLoCo: an outer optimizer around any PyTorch optimizer. The algorithms are the library's."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch

from apiary._handles import Handle, Task
from apiary._library import (
    ApiaryError,
    DilocoArrays,
    DilocoInfo,
    DilocoOptions,
    DilocoProgress,
    Error,
    ModelTensor,
    Outcome,
    Status,
    is_zero,
    library,
    refuse_zeros,
)
from apiary._tensors import (
    AVERAGED_TYPES,
    address_of,
    borrow,
    check_addresses,
    check_kind,
    device_of,
    dtype_of,
    untied,
    wait_for,
)
from apiary._training_log import logger, show_progress
from apiary.compression import Codec, CompressionBase, codec_of
from apiary.dht import DHT, check_dht

CHECKPOINT_KEY = "diloco"
CHECKPOINT_FORMAT = 1
ARRAY_NAMES = ("weights", "momenta", "errors")
PROGRESS_NAMES = [field[0] for field in DilocoProgress._fields_]
CANCEL_PAUSE_S = 0.1


def _deal_layers(parameters: list[torch.Tensor], count: int) -> list[int]:
    """Deals the layers in turn. A layer is a matrix or a kernel with the vectors after it, such as its bias."""
    layers, layer = [], -1
    for parameter in parameters:
        layer += parameter.dim() >= 2 or layer < 0
        layers.append(layer)
    if len(parameters) < count:
        raise ValueError(f"there cannot be {count} fragments of {len(parameters)} tensors")
    return [number % count for number in (layers if layer + 1 >= count else range(len(parameters)))]


def _fragments_of(parameters: list[torch.Tensor], fragments: Any) -> tuple[int, list[int]]:
    """Returns how many fragments there are, and each parameter's."""
    if not isinstance(fragments, Iterable):
        if isinstance(fragments, bool) or not isinstance(fragments, int) or fragments < 1:
            raise ValueError(
                f"fragments is a count from 1, or a list of modules or of lists of parameters: {fragments!r}"
            )
        return fragments, _deal_layers(parameters, fragments)
    listed = [each.parameters() if isinstance(each, torch.nn.Module) else each for each in fragments]
    numbers = {address_of(tensor): number for number, each in enumerate(listed) for tensor in each}
    for index, parameter in enumerate(parameters):
        if address_of(parameter) not in numbers:
            raise ValueError(f"parameter {index}, of the shape {list(parameter.shape)}, is in none of the fragments")
    return len(listed), [numbers[address_of(parameter)] for parameter in parameters]


class DiLoCo(torch.optim.Optimizer):  # type: ignore[misc]
    """Trains one model together with all peers of the same `run_id`. Use it in place of the optimizer that it wraps.

    Every `sync_every`-th step() takes an outer step with the others. A newcomer, or a peer that has fallen behind,
    overwrites its parameters with theirs. docs/training.md describes the options.
    """

    # A gradient scaler must unscale by itself, whatever the inner optimizer can do.
    _step_supports_amp_scaling = False

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        dht: DHT,
        *,
        run_id: str,
        sync_every: int = 500,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        min_group_size: int = 2,
        target_group_size: int | None = None,
        fragments: int | Iterable[Any] = 1,
        delay_steps: int = 0,
        mixing: float | None = None,
        compression: Codec | Literal["sparse"] | CompressionBase = "none",
        top_k: int | None = None,
        error_decay: float | None = None,
        buffers: Iterable[torch.Tensor] = (),
        timeout: float | None = None,
        min_matchmaking_time: float | None = None,
        request_timeout: float | None = None,
        silence_timeout: float | None = None,
        allreduce_timeout: float | None = None,
        bandwidth: float | None = None,
        plan: Literal["auto", "flat", "trees"] = "auto",
        client_mode: bool = False,
        verbose: bool = True,
    ) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer is a torch.optim.Optimizer, and not a {type(optimizer).__name__}")
        check_dht(dht)
        if not isinstance(run_id, str) or not run_id:
            raise ValueError(f"run_id is a text that names the run, and not {run_id!r}")
        self.optimizer, self.dht, self.run_id, self.sync_every = optimizer, dht, run_id, sync_every
        limits = {
            "min_matchmaking_time": min_matchmaking_time,
            "request_timeout": request_timeout,
            "silence_timeout": silence_timeout,
            "allreduce_timeout": allreduce_timeout,
            "timeout": timeout,
        }
        amounts = {
            "sync_every": sync_every,
            "outer_lr": outer_lr,
            "min_group_size": min_group_size,
            "top_k": top_k,
            "error_decay": error_decay,
            "bandwidth": bandwidth,
        }
        refuse_zeros(**limits, **amounts)
        descriptions = self._describe_model(fragments, list(buffers))
        options = DilocoOptions(
            run_id=run_id.replace("%", "%25").replace(".", "%2E") + "_diloco",
            outer_momentum=outer_momentum,
            has_no_momentum=is_zero(outer_momentum),
            target_group_size=target_group_size,
            fragments=self._fragment_count,
            delay_steps=delay_steps,
            mixing=(0.5 if delay_steps else 0.0) if mixing is None else mixing,
            compression=codec_of("compression", compression),
            plan=plan,
            device=self._device,
            client_mode=client_mode,
            **amounts,
            **{f"{name}_s": limit for name, limit in limits.items()},
        )
        error = Error()
        dht.wait_until_ready()
        with dht._handle.lock:
            pointer = dht._handle.call(library.apiary_diloco_create, options, descriptions, len(descriptions), error)
            if not pointer:
                raise ValueError(str(error))
            self._handle = Handle(pointer, library.apiary_diloco_close, dht._handle, self._borrowed)
        weakref.finalize(self, self._handle.close)
        if verbose:
            show_progress()
        self._log = logger.info if verbose else logger.debug
        self._round_syncs: list[DilocoInfo] = []
        self._has_stepped = False
        try:
            self._run(library.apiary_diloco_start)
        except BaseException:
            self.shutdown()
            raise

    def _describe_model(self, fragments: object, buffers: list[torch.Tensor]) -> Any:
        listed = [parameter for group in self.param_groups for parameter in group["params"]]
        self._frozen = [parameter for parameter in listed if not parameter.requires_grad]
        parameters = [parameter for parameter in listed if parameter.requires_grad]
        for index, tensor in enumerate(parameters + buffers):
            check_kind(tensor, index)
        if not parameters:
            raise ValueError("none of the optimizer's parameters requires a gradient")
        parameters = [parameters[index] for index in untied(parameters)]
        self._tensors = [(parameters + buffers)[index] for index in untied(parameters + buffers)]
        self._addresses = [address_of(tensor) for tensor in self._tensors]
        self._device = device_of(self._tensors)
        self._borrowed = [borrow(tensor, index) for index, tensor in enumerate(self._tensors)]
        self._fragment_count, numbers = _fragments_of(parameters, fragments)
        return (ModelTensor * len(self._tensors))(
            *(
                ModelTensor(description, numbers[index] if index < len(numbers) else 0, index >= len(numbers))
                for index, (description, _) in enumerate(self._borrowed)
            )
        )

    def _run(self, function: Callable[..., Any], *arguments: object, touches_model: bool = True) -> DilocoInfo:
        """Waits for one of the library's tasks. Ctrl-C cancels it, so that nothing writes the model after this call."""
        if touches_model:
            check_addresses(self._tensors, self._addresses)
            if any(parameter.requires_grad for parameter in self._frozen):
                raise ApiaryError("a parameter that was frozen at the start is trained now; wrap the optimizer anew")
            wait_for(self._device)
        task, info = Task(self._handle.call(function, *arguments)), DilocoInfo()
        try:
            task.wait()
        finally:
            while task.wait(0) == Status.PENDING:
                self._handle.call(library.apiary_diloco_cancel)
                task.wait(CANCEL_PAUSE_S)
        if task.wait(0) != Status.DONE:
            raise ApiaryError(task.message)
        library.apiary_diloco_describe(task.pointer, info)
        self._info = info
        self._report(info, task.message)
        return info

    def _report(self, info: DilocoInfo, message: str) -> None:
        if info.outcome == Outcome.MISSED:
            logger.warning("no outer step after round %d, so this peer trains on by itself: %s", self.round, message)
        elif info.outcome == Outcome.DOWNLOADED:
            self._round_syncs = []
            cause = f", since {message}" if message else ""
            self._log(
                "loaded the state after round %d from other peers, in %.3g s%s", self.round, info.download_s, cause
            )
        elif info.outcome == Outcome.SYNCED:
            self._round_syncs.append(info)
            if message:
                logger.warning("%s", message)
            if info.fragment + 1 == self._fragment_count:
                self._report_round()

    def _report_round(self) -> None:
        syncs, self._round_syncs = self._round_syncs, []
        self._log(
            "round %d: %d peers, %.3g s to meet, %.3g s to average, %.3g MB sent, state %016x",
            self.round,
            syncs[-1].member_count,
            sum(sync.matchmaking_s for sync in syncs),
            sum(sync.allreduce_s for sync in syncs),
            sum(sync.bytes_sent for sync in syncs) / 1e6,
            self.digest,
        )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes the inner optimizer's step, and then an outer one if that is due."""
        # Weights are often loaded after the optimizer has been made, and other peers may have come meanwhile.
        is_stale = not self._has_stepped and self._run(library.apiary_diloco_start).outcome == Outcome.DOWNLOADED
        self._has_stepped = True
        loss = None if is_stale and closure is None else self.optimizer.step(*[closure] if closure else [])
        self._run(library.apiary_diloco_step, touches_model=self._handle.call(library.apiary_diloco_is_due))
        return loss

    def finish_sync(self) -> None:
        """Waits for a fragment that is on its way, and works it into the model now, as at the end of a run."""
        self._run(library.apiary_diloco_finish_sync)

    @property
    def round(self) -> int:
        """How many rounds the run has completed. It jumps when this peer loads the state."""
        progress = self._info.progress
        return int(progress.revision - (progress.pending == Outcome.SYNCED)) // self._fragment_count

    @property
    def run_steps(self) -> int:
        """The local steps of a peer that has been there from the start. Schedules for late peers should go by this."""
        return int(self._info.progress.run_steps)

    @property
    def digest(self) -> int:
        """Peers with the same digest hold the same outer weights, bit for bit."""
        return int(self._info.progress.digest)

    def _save(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        arrays = {name: torch.empty(self._info.value_count, dtype=torch.float32, device="cpu") for name in names}
        self._run(library.apiary_diloco_save, DilocoArrays(**{name: address_of(each) for name, each in arrays.items()}))
        return arrays

    def _averaged_shapes(self) -> list[list[int]]:
        return [list(tensor.shape) for tensor in self._tensors if dtype_of(tensor) in AVERAGED_TYPES]

    def outer_weights(self) -> list[torch.Tensor]:
        """Returns a float32 copy of the weights that all peers share: the parameters, and then the averaged buffers."""
        shapes = [torch.Size(shape) for shape in self._averaged_shapes()]
        pieces = self._save(["weights"])["weights"].split([shape.numel() for shape in shapes])
        return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with the outer state under the key "diloco". Save the model's own beside it."""
        if not self._has_stepped:
            self._run(library.apiary_diloco_start)
        are_kept = (True, self._info.has_momenta, self._info.has_errors)
        outer: dict[str, Any] = self._save(name for name, is_kept in zip(ARRAY_NAMES, are_kept, strict=True) if is_kept)
        outer |= {name: getattr(self._info.progress, name) for name in PROGRESS_NAMES}
        outer |= {"format": CHECKPOINT_FORMAT, "shapes": self._averaged_shapes(), "fragments": self._fragment_count}
        return {**self.optimizer.state_dict(), CHECKPOINT_KEY: outer}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what state_dict gave, or the inner optimizer's alone. It leaves the parameters as they are."""
        outer = state_dict.get(CHECKPOINT_KEY)
        if outer is not None:
            self._check_checkpoint(outer)
        self.optimizer.load_state_dict({key: value for key, value in state_dict.items() if key != CHECKPOINT_KEY})
        if outer is None:
            return
        arrays = {name: outer[name].to("cpu", torch.float32).contiguous() for name in ARRAY_NAMES if name in outer}
        progress = DilocoProgress(**{name: outer[name] for name in PROGRESS_NAMES})
        self._run(
            library.apiary_diloco_load, progress, DilocoArrays(**{name: address_of(arrays[name]) for name in arrays})
        )
        self._has_stepped = True

    def _check_checkpoint(self, outer: dict[str, Any]) -> None:
        if outer.get("format") != CHECKPOINT_FORMAT:
            raise ValueError(
                f"the checkpoint has the format {outer.get('format')}, and this version reads {CHECKPOINT_FORMAT}"
            )
        if missing := {"weights", "shapes", "fragments", *PROGRESS_NAMES} - set(outer):
            raise ValueError(f"the checkpoint lacks {', '.join(sorted(missing))}")
        sizes = {outer[name].numel() for name in ARRAY_NAMES if name in outer}
        if outer["shapes"] != self._averaged_shapes() or sizes != {self._info.value_count}:
            raise ValueError("the checkpoint is of a model with other shapes")
        if outer["fragments"] != self._fragment_count:
            raise ValueError(f"the checkpoint has {outer['fragments']} fragments, and this run {self._fragment_count}")

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ApiaryError("all peers train the same parameters, so add them to the optimizer before it is wrapped")

    def __getattr__(self, name: str) -> Any:
        """param_groups, state, defaults and the hooks are the inner optimizer's."""
        if name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __repr__(self) -> str:
        return f"DiLoCo(run_id={self.run_id!r}, sync_every={self.sync_every}, optimizer={self.optimizer!r})"

    def shutdown(self) -> None:
        """Leaves the run, so that the others do not wait for this peer."""
        self._handle.close()

    def __enter__(self) -> "DiLoCo":
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
