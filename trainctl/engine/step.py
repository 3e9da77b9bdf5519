"""One optimizer step. Nothing here waits for the device, unless `on_nonfinite` is `skip`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from trainctl.core.batch import Batch, map_columns, rows, to_device
from trainctl.core.draws import Draws
from trainctl.core.errors import InputError, RunError, suggest
from trainctl.core.hooks import Algorithm, Callback, overriding
from trainctl.core.messages import log
from trainctl.core.task import Loss
from trainctl.engine.clipping import clip
from trainctl.engine.gradients import Gradients
from trainctl.engine.metrics import MetricSet
from trainctl.engine.microbatch import Undo
from trainctl.engine.rig import Rig
from trainctl.loading.sampler import Share
from trainctl.runtime.shards import local

MAX_SKIPS_IN_A_ROW = 50


class Step:
    def __init__(self, rig: Rig) -> None:
        self._rig, self._state = rig, rig.state
        state, algorithms = rig.state, rig.job.algorithms
        self.groups = [group for optimizer in state.optimizers.values() for group in optimizer.param_groups]
        self.metrics = MetricSet(state.task, rig.parallel) if state.task.train_metrics else None
        self._parameters = {
            name: [parameter for group in optimizer.param_groups for parameter in group["params"]]
            for name, optimizer in state.optimizers.items()
        }
        self._before = overriding(algorithms.values(), Algorithm, "before_step")
        self._transforms = [
            (name, hook) for name in algorithms for hook in overriding([algorithms[name]], Algorithm, "transform_batch")
        ]
        self._around_gradients = overriding(algorithms.values(), Algorithm, "gradients")
        self._on_gradients = overriding(rig.job.callbacks.values(), Callback, "on_gradients")
        self._task_loss = state.task.loss
        for wrapper in overriding(algorithms.values(), Algorithm, "loss"):
            self._task_loss = partial(wrapper, self._task_loss)
        self._gradients = Gradients(rig)
        self._undo = Undo(state.task) if state.settings.on_nonfinite == "skip" else None
        self._measured: list[tuple[Any, Batch]] = []
        self.skipped = self._skipped_in_a_row = 0

    def __call__(self, share: Share) -> int:
        """Train on this rank's share of a batch. Returns its number of tokens."""
        state, clock = self._state, self._state.clock
        self._real, self._total, self._updates = share.batch is not None, share.total, 0
        state.task.averages.step = clock.step + 1
        self._reseed()
        for group in self.groups:
            group["lr"] = group["initial_lr"] * group["schedule"](clock)
        for hook in self._before:
            hook(state)

        if state.phase:
            state.phase("transform")
        start, stop = (share.start, share.stop) if self._real else (0, 1)
        draws = Draws((state.settings.seed, "batch", clock.step), start, stop, share.total, clock.epoch, share.indices)
        batch = to_device(share.batch if self._real else rows(self._rig.filler, 0, 1), state.device)
        batch = self._rig.job.data.transform(batch, draws)
        for name, transform in self._transforms:
            if (batch := transform(state, batch, draws.named(name))) is None:
                raise InputError(f"algorithm.{name}: transform_batch must return the batch, but returned None.")

        self.draws = draws.named("task")
        state.task.train_step(self, batch)
        self._rig.parallel.share_buffers()
        return int(state.task.count_tokens(share.batch)) if self._real else 0

    def optimize(self, batch: Batch, loss: Callable[[Batch], Loss] | None = None, optimizer: str = "") -> None:
        state, precision = self._state, self._rig.precision
        if optimizer not in state.optimizers:
            raise InputError(f"The task has no parameter set '{optimizer}'. {suggest(optimizer, state.optimizers)}")
        logged = len(state.task.averages.pending)
        if self._undo:
            self._undo.mark()
        with self._only(optimizer) if len(self._parameters) > 1 else nullcontext():
            self._backward(batch, loss or self._loss, optimizer)
        self._updates += 1
        if state.phase:
            state.phase("optimizer")
        if self._undo and self._skip(optimizer, logged):
            self._undo.revert()
            return
        if self._on_gradients or state.settings.grad_clip.threshold is not None:
            precision.unscale(state.optimizers[optimizer])
            for hook in self._on_gradients:
                hook(state)
            clip(self._parameters[optimizer], state.settings.grad_clip)
        precision.step(state.optimizers[optimizer])
        if state.phase:
            state.phase("other")
        if self.metrics and self._real:
            for outputs, part in self._measured:
                self.metrics.update(outputs, part)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._rig.parallel.sum(tensor if self._real else torch.zeros_like(tensor))

    def state_dict(self) -> dict[str, Any]:
        rates = [group["lr"] for group in self.groups]  # still to be logged if the step is saved unscored
        found = self._state.microbatch_size if self._state.settings.microbatch_size == "auto" else None
        return {"skipped": self.skipped, "in_a_row": self._skipped_in_a_row, "rates": rates, "microbatch_size": found}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.skipped, self._skipped_in_a_row = saved["skipped"], saved["in_a_row"]
        for group, rate in zip(self.groups, saved["rates"], strict=False):
            group["lr"] = rate
        if self._state.settings.microbatch_size == "auto":
            self._state.microbatch_size = saved["microbatch_size"]

    def _backward(self, batch: Batch, loss: Callable[[Batch], Loss], optimizer: str) -> None:
        """An algorithm such as SAM may take the gradient twice. Only the first time is logged and measured."""
        pending, first, attempts = self._state.task.averages.pending, None, 0

        def restart() -> None:
            nonlocal attempts
            self._measured = []
            if attempts or self._updates or self._transforms:
                self._reseed()
            attempts += 1

        def compute() -> None:
            nonlocal first
            self._gradients.compute(batch, self._real, self._total, loss, optimizer, restart)
            first = first or (len(pending), self._measured)
            del pending[first[0] :]
            self._measured = first[1]

        wrapped: Callable[[], None] = compute
        for wrapper in self._around_gradients:
            wrapped = partial(wrapper, self._state, wrapped)
        wrapped()
        if first is None:
            raise InputError("An algorithm's `gradients` did not call compute(), so the step has no gradient.")

    def _loss(self, batch: Batch) -> Loss:
        outputs = self._state.task(batch)
        if self.metrics:
            self._measured.append((map_columns(_detach, outputs), batch))
        return self._task_loss(outputs, batch)

    def _reseed(self) -> None:
        self._rig.reseed("step", self._state.clock.step, self._updates)

    @contextmanager
    def _only(self, optimizer: str) -> Iterator[None]:
        """The other optimizers' parameters pass gradients on but collect none."""
        own = set(self._parameters[optimizer])
        others = [p for group in self._parameters.values() for p in group if p.requires_grad and p not in own]
        _require_grad(others, False)
        try:
            yield
        finally:
            _require_grad(others, True)

    def _skip(self, optimizer: str, logged: int) -> bool:
        """Whether the loss or the gradient is non-finite on any rank. An fp16 overflow is the scaler's to skip."""
        values = [entry[2] for entry in self._state.task.averages.pending[logged:] if entry[1].startswith("loss")]
        if not self._rig.precision.scaler:
            values += [local(p.grad).sum() for p in self._parameters[optimizer] if p.grad is not None]
        finite = all(bool(torch.as_tensor(value).isfinite()) for value in values)
        if all(flag for (flag,) in self._rig.parallel.exchange(finite)):
            self._skipped_in_a_row = 0
            return False
        self.skipped += 1
        self._skipped_in_a_row += 1
        step = self._state.clock.step + 1
        if self._skipped_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise RunError(f"The loss was not finite in {MAX_SKIPS_IN_A_ROW} steps in a row, up to step {step}.")
        if self.skipped <= 5 or self.skipped % 100 == 0:
            log.warning(f"Skipped step {step}, whose loss or gradient is not finite ({self.skipped} so far).")
        return True


def _require_grad(parameters: list[nn.Parameter], on: bool) -> None:
    for parameter in parameters:
        parameter.requires_grad_(on)


def _detach(column: Any) -> Any:
    return column.detach() if isinstance(column, torch.Tensor) else column
