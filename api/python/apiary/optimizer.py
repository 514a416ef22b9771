"""Optimizer: hivemind.Optimizer on Apiary's averagers. It shares a run with stock peers."""

import concurrent.futures
import contextlib
import inspect
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from apiary._gradients import GradientAverager
from apiary._library import ApiaryError
from apiary._training_log import logger, show_progress
from apiary._training_state import TrainingStateAverager
from apiary.averager import DecentralizedAverager
from apiary.compression import Codec, Compression, CompressionBase
from apiary.controls import AveragingStage, StepControl
from apiary.dht import DHT, check_dht, get_dht_time
from apiary.progress import LocalTrainingProgress, ProgressTracker

# While it waits for a group, it looks this often whether the others have gone on without it.
LOOK_PAUSE_S = 0.1
# A stock peer may learn of an epoch's end this much later: its DHT's process sometimes stalls for a timeout of 3 s.
STOCK_LAG_S = 5.0


def _refuse_factory(factory: object) -> None:
    inner = getattr(factory, "func", factory)  # through functools.partial
    name = getattr(inner, "__name__", type(inner).__name__)
    if factory is not None and (name != "GradientAverager" or inner is not factory):
        raise NotImplementedError(
            f"grad_averager_factory: {name} is not supported, and neither is PowerSGD; use grad_compression, or "
            "apiary.DiLoCo to send less"
        )


def _check_options(name: str, options: dict[str, Any], function: Callable[..., Any]) -> None:
    if unknown := set(options) - set(inspect.signature(function).parameters):
        raise NotImplementedError(f"{name}: {', '.join(sorted(unknown))} is not supported")


class Optimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """Takes one step of the inner optimizer for each `target_batch_size` samples that all peers have seen together.

    The arguments are hivemind's. docs/hivemind.md lists what differs.
    """

    def __init__(
        self,
        *,
        dht: DHT,
        run_id: str,
        target_batch_size: int,
        batch_size_per_step: int | None = None,
        optimizer: Any,
        params: Iterable[Any] | None = None,
        scheduler: Any = None,
        matchmaking_time: float = 15.0,
        averaging_timeout: float | None = 60.0,
        allreduce_timeout: float | None = None,
        next_chunk_timeout: float | None = None,
        load_state_timeout: float = 600.0,
        reuse_grad_buffers: bool = False,
        offload_optimizer: bool | None = None,
        delay_optimizer_step: bool | None = None,
        delay_grad_averaging: bool = False,
        delay_state_averaging: bool = True,
        average_state_every: int = 1,
        use_local_updates: bool = False,
        client_mode: bool | None = None,
        auxiliary: bool = False,
        grad_compression: Compression = "none",
        grad_averager_factory: object = None,
        state_averaging_compression: Compression = "none",
        load_state_compression: Codec | CompressionBase = "none",
        average_opt_statistics: Sequence[str] = (),
        extra_tensors: Sequence[torch.Tensor] = (),
        averager_opts: dict[str, Any] | None = None,
        tracker_opts: dict[str, Any] | None = None,
        performance_ema_alpha: float = 0.1,
        shutdown_timeout: float = 5,
        verbose: bool = False,
    ) -> None:
        check_dht(dht)
        dht.wait_until_ready()
        _refuse_factory(grad_averager_factory)
        _check_options("averager_opts", averager_opts or {}, DecentralizedAverager)
        _check_options("tracker_opts", tracker_opts or {}, ProgressTracker)
        self.dht, self.run_id, self.auxiliary = dht, run_id, auxiliary
        self.shutdown_timeout = shutdown_timeout
        self.client_mode = bool(client_mode or dht.client_mode)
        self.batch_size_per_step, self.target_batch_size = batch_size_per_step, target_batch_size
        self.matchmaking_time, self.averaging_timeout = matchmaking_time, averaging_timeout
        self.load_state_timeout, self.average_state_every = load_state_timeout, average_state_every
        self.use_local_updates, self.use_gradient_averaging = use_local_updates, not use_local_updates
        self.delay_grad_averaging, self.delay_state_averaging = delay_grad_averaging, delay_state_averaging
        self.delay_optimizer_step = delay_grad_averaging if delay_optimizer_step is None else delay_optimizer_step
        is_made_here = not hasattr(optimizer, "param_groups")
        self.offload_optimizer = (
            is_made_here and not use_local_updates if offload_optimizer is None else offload_optimizer
        )
        self._check_modes(is_made_here, params, scheduler, reuse_grad_buffers)
        if verbose:
            show_progress()
        self._log = logger.info if verbose else logger.debug
        shared = {
            "min_matchmaking_time": matchmaking_time,
            "allreduce_timeout": allreduce_timeout,
            "next_chunk_timeout": max(matchmaking_time, 10) if next_chunk_timeout is None else next_chunk_timeout,
            "client_mode": self.client_mode,
            "auxiliary": auxiliary,
        }
        state_options = shared | {
            "compression": state_averaging_compression,
            "state_compression": load_state_compression,
        }
        with contextlib.ExitStack() as stack:
            self.state_averager = TrainingStateAverager(
                dht,
                optimizer,
                params,
                scheduler,
                self.offload_optimizer,
                average_opt_statistics,
                extra_tensors,
                prefix=f"{run_id}_state_averager",
                **state_options | {"allow_state_sharing": None} | (averager_opts or {}),
            )
            stack.enter_context(self.state_averager)
            self.grad_averager: GradientAverager | None = None
            if not use_local_updates:
                parameters, prefix = self.state_averager.main_parameters, f"{run_id}_grad_averager"
                self.grad_averager = GradientAverager(
                    parameters, dht, reuse_grad_buffers, prefix=prefix, compression=grad_compression, **shared
                )
                stack.enter_context(self.grad_averager)
            tracker_options = {"performance_ema_alpha": performance_ema_alpha} | (tracker_opts or {})
            self.tracker = ProgressTracker(
                dht, run_id, target_batch_size, client_mode=self.client_mode, **tracker_options
            )
            stack.callback(self.tracker.shutdown, shutdown_timeout)
            self._close = weakref.finalize(self, stack.pop_all().close)
        self._background = concurrent.futures.ThreadPoolExecutor(1, "apiary-optimizer")
        self._delayed_step: concurrent.futures.Future[None] | None = None
        self._gradient_round: StepControl | None = None
        self._checks_epoch = True

    def _check_modes(self, is_made_here: bool, params: object, scheduler: object, reuses_buffers: bool) -> None:
        if is_made_here and params is None:
            raise ValueError("give an optimizer, or `params` and a function that makes one from them")
        if is_made_here and hasattr(scheduler, "step"):
            raise ValueError("an optimizer that is made here needs a function that makes its scheduler")
        if not is_made_here and (self.offload_optimizer or self.delay_optimizer_step):
            raise ValueError(
                "offload_optimizer and delayed steps need `params` and a function that makes the optimizer"
            )
        if self.delay_optimizer_step and not self.offload_optimizer:
            raise ValueError("delay_optimizer_step needs offload_optimizer")
        if self.delay_grad_averaging and not self.delay_optimizer_step:
            raise ValueError("delay_grad_averaging needs delay_optimizer_step")
        if self.use_local_updates and (reuses_buffers or self.delay_grad_averaging):
            raise ValueError("use_local_updates goes with neither reuse_grad_buffers nor delay_grad_averaging")
        if self.auxiliary and self.batch_size_per_step is not None:
            raise ValueError("an auxiliary peer has no batches, so leave batch_size_per_step out")
        if min(self.target_batch_size, self.average_state_every) < 1:
            raise ValueError("target_batch_size and average_state_every must be 1 or more")

    @property
    def local_epoch(self) -> int:
        return self.local_progress.epoch

    @property
    def local_progress(self) -> LocalTrainingProgress:
        return self.tracker.local_progress

    def is_synchronized_with_peers(self) -> bool:
        return self.local_epoch >= self.tracker.global_epoch - 1

    def is_alive(self) -> bool:
        return self.state_averager.is_alive()

    def step(
        self, closure: Callable[[], Any] | None = None, batch_size: int | None = None, grad_scaler: object = None
    ) -> Any:
        """Counts a batch whose gradients the parameters hold, and ends the epoch if the run has seen enough."""
        if grad_scaler is not None:
            raise NotImplementedError("hivemind.GradScaler is not supported; use PyTorch's, without reuse_grad_buffers")
        batch_size = self.batch_size_per_step if batch_size is None else batch_size
        if self.auxiliary != (batch_size is None) or (self.auxiliary and closure):
            raise ValueError("give batch_size here or batch_size_per_step at the start; an auxiliary peer takes none")
        if not self.is_alive():
            raise ApiaryError("it has been shut down")
        self._apply_delayed_updates()
        with torch.enable_grad():
            loss = closure() if closure else None
        if not self.auxiliary and self._is_behind():
            self.load_state_from_peers()
            return loss
        if batch_size is not None:
            self._take_batch(batch_size)
        if self.grad_averager:
            self._schedule_gradient_round(self.grad_averager)
        control = self._gradient_round
        if self.tracker.ready_to_update_epoch or (control and not control.triggered and control.is_awaited):
            with self.tracker.pause_updates():
                self._end_epoch()
        return loss

    def _is_behind(self) -> bool:
        """A peer that is one epoch behind has usually just not noticed its end, unless it was so from the beginning."""
        if self._checks_epoch and self.tracker.has_fetched_this_epoch:
            self._checks_epoch = False
            # Peers that delay their averaging go to the next epoch without waiting for the others.
            if not (self.delay_grad_averaging and self._gradient_round):
                return self.local_epoch != self.tracker.global_epoch
        return not self.is_synchronized_with_peers()

    def _take_batch(self, batch_size: int) -> None:
        state = self.state_averager
        if self.grad_averager:
            self.grad_averager.accumulate(batch_size)
        elif self.delay_optimizer_step:
            self._apply_delayed_updates(waits=True)
            gradients = [
                None if each.grad is None else each.grad.to("cpu", copy=True) for each in state.main_parameters
            ]
            self._delayed_step = self._background.submit(state.step_optimizer, gradients)
        else:
            state.step_optimizer([each.grad for each in state.main_parameters] if state.is_offloaded else None)
            state.update_model()
        self.tracker.report_local_progress(self.local_epoch, self.local_progress.samples_accumulated + batch_size)

    def _apply_delayed_updates(self, waits: bool = False) -> None:
        delayed = self._delayed_step
        if delayed and (waits or delayed.done()):
            self._delayed_step = None
            delayed.result()
            self.state_averager.update_model()
        if not self._delayed_step:
            self.state_averager.end_round()

    def _search(self, averager: GradientAverager, end_time: float) -> StepControl:
        """A group forms as soon as all known peers are in it, and waits for late ones beyond the epoch's end."""
        patience_s = max(self.matchmaking_time, min(STOCK_LAG_S, (self.averaging_timeout or math.inf) / 2))
        return averager.step(
            scheduled_time=max(end_time, get_dht_time()) + patience_s,
            timeout=self.averaging_timeout,
            require_trigger=True,
            wait=False,
            enough_members=self.tracker.level_peer_count,
        )

    def _schedule_gradient_round(self, averager: GradientAverager) -> None:
        """Finds the group while the epoch's last batches are computed."""
        if self._delayed_step or (self._gradient_round and not self._gradient_round.done()):
            return
        end_time = self.tracker.global_progress.eta_next_epoch
        is_due = end_time - get_dht_time() <= self.matchmaking_time and self.tracker.level_peer_count > 1
        self._gradient_round = self._search(averager, end_time) if is_due else None

    def _begin_gradient_round(self, averager: GradientAverager, has_company: bool) -> StepControl | None:
        control, weight = self._gradient_round, averager.local_samples_accumulated
        self._gradient_round = None
        averager.load_mean()
        if control and not control.triggered and not control.done():
            if not has_company and control.stage == AveragingStage.LOOKING_FOR_GROUP and control.cancel():
                return None
        elif has_company:
            control = self._search(averager, 0)
        else:
            return None
        control.weight = weight
        control.allow_allreduce()
        return control

    def _is_left_out(self, control: StepControl) -> bool:
        """Waits for the round. If the others end the epoch without this peer, no group will come."""
        while control.stage == AveragingStage.LOOKING_FOR_GROUP:
            # Peers that delay their averaging go to the next epoch at once, and may still be searching.
            if self.tracker.global_epoch > self.local_epoch and get_dht_time() > control.scheduled_time:
                return control.cancel()
            with contextlib.suppress(TimeoutError):
                control.exception(LOOK_PAUSE_S)
        error = control.exception()
        return bool(error and error.must_download)

    def _step_globally(self, control: StepControl | None, epoch: int, averages_state: bool) -> None:
        """The rest of an epoch's end, which may run in the background."""
        state = self.state_averager
        if control and (error := control.exception()):
            logger.warning("the gradients were not averaged, so this peer takes its own: %s", error)
        if self.grad_averager:
            state.end_round(waits=True, gives_up_search=True)
        with state.lock:
            if self.grad_averager and not self.auxiliary:
                state.step_optimizer(self.grad_averager.gradients, may_overwrite=True)
            state.set_epoch(epoch)
        if averages_state and not state.averaging_in_progress:
            keeps_local_steps = self.use_local_updates and self.delay_state_averaging
            options = {"timeout": self.averaging_timeout, "enough_members": self.tracker.level_peer_count}
            state.begin_round(keeps_local_steps, **options)

    def _end_epoch(self) -> None:
        state, control = self.state_averager, None
        self._apply_delayed_updates(waits=True)
        if self.tracker.level_peer_count <= 1:
            self.tracker.fetch()
        has_company = self.tracker.level_peer_count > 1
        if self.grad_averager:
            state.end_round(waits=self.delay_optimizer_step, gives_up_search=True)
            control = self._begin_gradient_round(self.grad_averager, has_company)
        if control and not self.delay_grad_averaging and self._is_left_out(control) and not self.auxiliary:
            self.tracker.fetch()
            if self.tracker.global_epoch > self.local_epoch:
                self.load_state_from_peers()
                return
        epoch = max(self.local_epoch + 1, self.tracker.global_epoch if self.auxiliary else 0)
        averages_state = has_company and epoch % self.average_state_every == 0
        if self.delay_optimizer_step and self.grad_averager:
            self._delayed_step = self._background.submit(self._step_globally, control, epoch, averages_state)
        else:
            self._step_globally(control, epoch, averages_state)
            state.update_model()
            state.end_round(waits=self.auxiliary or not self.delay_state_averaging)
        if self.grad_averager:
            self.grad_averager.reset()  # the step has left the mean in the buffers that it reuses
        self._begin_epoch(epoch)
        self._log("epoch %d begins, with %d peers", epoch, self.tracker.level_peer_count)

    def _begin_epoch(self, epoch: int) -> None:
        self._checks_epoch = True
        self.tracker.report_local_progress(epoch, 0)

    def load_state_from_peers(self) -> None:
        """Takes the parameters, the optimizer's state and the epoch of the peer that is furthest.

        It stays in a group that has formed, so that the others cannot leave it behind again meanwhile.
        """
        self._apply_delayed_updates(waits=True)
        with self.tracker.pause_updates():
            if self.state_averager.load_newest_state(self.load_state_timeout):
                self._log("loaded the state of epoch %d from other peers", self.state_averager.local_epoch)
        if self.state_averager.local_epoch == self.tracker.global_epoch - 1:
            self.state_averager.set_epoch(self.tracker.global_epoch)
        if self.grad_averager:
            self.grad_averager.reset()
        self._begin_epoch(self.state_averager.local_epoch)

    def state_dict(self) -> dict[str, Any]:
        self._apply_delayed_updates(waits=True)
        state_dict = dict(self.opt.state_dict())
        state_dict["state"] = state_dict["state"] | {"local_epoch": self.local_epoch}
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the model's first: an offloaded optimizer takes its parameters from there."""
        state, saved = self.state_averager, dict(state_dict["state"])
        self._apply_delayed_updates(waits=True)
        state.end_round(waits=True, gives_up_search=True)
        with state.lock, torch.no_grad():
            state.set_epoch(saved.pop("local_epoch", self.local_epoch))
            self.opt.load_state_dict(state_dict | {"state": saved})
            for optimized, main in zip(state.optimized_parameters, state.main_parameters, strict=True):
                optimized.copy_(main)
        self._begin_epoch(state.local_epoch)

    @property
    def opt(self) -> torch.optim.Optimizer:
        return self.state_averager.optimizer

    @property
    def state(self) -> dict[Any, Any]:
        return dict(self.opt.state) | {"local_epoch": self.local_epoch}

    @property
    def defaults(self) -> dict[str, Any]:
        return dict(self.opt.defaults)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """They have the model's parameters, also where the optimizer is offloaded."""
        if not self.offload_optimizer:
            return list(self.opt.param_groups)
        main = iter(self.state_averager.main_parameters)
        return [group | {"params": [next(main) for _ in group["params"]]} for group in self.opt.param_groups]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ApiaryError("all peers train the same parameters, so give all groups at the start")

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self.grad_averager and self.grad_averager.reuse_grad_buffers:
            raise ValueError("with reuse_grad_buffers the gradients add up until the epoch ends, so do not zero them")
        for parameter in self.state_averager.main_parameters:
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.zero_()

    def __repr__(self) -> str:
        return f"Optimizer(run_id={self.run_id!r}, epoch={self.local_epoch})"

    def shutdown(self) -> None:
        """Completes the rounds that have begun, and leaves the run."""
        if self.is_alive():
            self._apply_delayed_updates(waits=True)
            self.state_averager.await_round(self.shutdown_timeout)
            self.state_averager.end_round(waits=True, gives_up_search=True)
        self._close()
        self._background.shutdown()
