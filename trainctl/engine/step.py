"""One optimizer step. Nothing here waits for the device, unless `on_nonfinite` is `skip`."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from trainctl.core.batch import Batch, WithTargets, to_device
from trainctl.core.draws import Draws
from trainctl.core.hooks import Algorithm, Callback, overriding
from trainctl.core.task import Loss, Task
from trainctl.distributed.shards import local
from trainctl.engine.clipping import clip
from trainctl.engine.compiler import Compiler
from trainctl.engine.coupled_loss.detection import Coupling, TaskLoss, find_coupling, require_decomposing
from trainctl.engine.coupled_loss.gradient_cache import GradientCache
from trainctl.engine.device_batch import DeviceBatch
from trainctl.engine.gradients import Gradients
from trainctl.engine.metrics import MetricSet
from trainctl.engine.microbatch import ForwardRollback
from trainctl.engine.setup import PreparedJob
from trainctl.loading.sampler import LocalBatch
from trainctl.runtime.update import skip_capture_check
from trainctl.utils.errors import InputError, RunError, suggest
from trainctl.utils.messages import log
from trainctl.utils.tree import map_tensors

MAX_SKIPS_IN_A_ROW = 50


class Step:
    """Trains on one batch: transforms it, computes the gradient, clips it and steps the optimizer.

    It is also the `Stepper` that a task's own `train_step` is given.
    """

    def __init__(self, prepared: PreparedJob) -> None:
        self._prepared = prepared
        self._state = state = prepared.state
        self._strategy = prepared.strategy
        self._precision = prepared.precision
        self._task = state.task
        self.groups = [group for optimizer in state.optimizers.values() for group in optimizer.param_groups]
        if state.device.type == "cpu":
            for optimizer in state.optimizers.values():
                skip_capture_check(optimizer)
        self.metrics = MetricSet(state.task, prepared.strategy) if state.task.train_metrics else None
        self._parameters = {
            name: [parameter for group in optimizer.param_groups for parameter in group["params"]]
            for name, optimizer in state.optimizers.items()
        }

        algorithms = prepared.job.algorithms
        self._before_step = overriding(algorithms.values(), Algorithm, "before_step")
        self._transforms = [
            (name, hook) for name in algorithms for hook in overriding([algorithms[name]], Algorithm, "transform_batch")
        ]
        self._around_gradients = overriding(algorithms.values(), Algorithm, "gradients")
        self._on_gradients = overriding(prepared.job.callbacks.values(), Callback, "on_gradients")
        self._task_loss: TaskLoss = state.task.loss
        wrappers = overriding(algorithms.values(), Algorithm, "loss")
        for wrapper in wrappers:
            self._task_loss = partial(wrapper, self._task_loss)

        self._default_train_step = type(state.task).train_step is Task.train_step
        has_microbatches = state.settings.microbatch_size is not None
        several_passes = has_microbatches or prepared.strategy.size > 1
        coupling = self._find_coupling(wrapped=bool(wrappers)) if several_passes else None
        self._compiler = Compiler(prepared, plain_loss=self._default_train_step and not wrappers and coupling is None)
        self._gradients = Gradients(prepared, self._compiler)
        self.gradient_cache: GradientCache | None = None
        """Set if the loss is coupled and the step may take several passes."""
        if coupling:
            self.gradient_cache = GradientCache(
                prepared, coupling, self._task_loss, self._reseed_microbatch, self._compiler
            )
        self._loads_whole_batch = self.gradient_cache is not None and self.gradient_cache.loads_whole_batch
        self._may_split = has_microbatches or self._loads_whole_batch
        self._tested_losses: set[str] = set()  # by optimizer

        self._rollback = ForwardRollback(state.task) if state.settings.on_nonfinite == "skip" else None
        self._measured: list[tuple[Any, Batch]] = []
        self.skipped = 0
        self._skipped_in_a_row = 0

    def batches(self) -> Generator[LocalBatch, None, None]:
        """Yield this rank's part of each training batch, without end. The caller advances the clock after each."""
        state = self._state
        microbatch_size = (
            self.gradient_cache.microbatch_size if self.gradient_cache else lambda total: state.microbatch_size
        )
        return self._prepared.loaders.training(state.clock, microbatch_size, self._loads_whole_batch)

    def __call__(self, local_batch: LocalBatch) -> int:
        """Train on this rank's part of a batch, and return its number of tokens."""
        state = self._state
        clock = state.clock
        self._has_samples = local_batch.batch is not None
        self._global_size = local_batch.total
        self._updates = 0
        # Where every rank holds the whole batch, only rank 0 counts it.
        is_duplicate = self._loads_whole_batch and self._strategy.rank != 0
        self._counts_batch = self._has_samples and not is_duplicate

        self._task.averages.step = clock.step + 1
        self._compiler.begin_step(local_batch.total)
        self._reseed()
        for group in self.groups:
            group["lr"] = group["initial_lr"] * group["schedule"](clock)
        for hook in self._before_step:
            hook(state)

        if state.phase:
            state.phase("transform")
        if self._has_samples:
            self._local_batch = local_batch
        else:
            dummy_batch = self._prepared.dummy_batch
            self._local_batch = dummy_batch._replace(total=local_batch.total, indices=local_batch.indices)
        self._batch = DeviceBatch(self._local_batch, self._transform, state.stacked_batches, self._may_split)
        if self._default_train_step:
            self._batch.parts(state.microbatch_size)  # the transforms run now, before the passes are seeded
            self._update(self._batch, None, "")
        else:
            self.draws = self._draws(self._local_batch.start, self._local_batch.stop).named("task")
            state.task.train_step(self, self._batch.whole)
        self._strategy.share_buffers()
        return int(state.task.count_tokens(local_batch.batch)) if self._counts_batch else 0

    def optimize(self, batch: Batch, loss: Callable[[Batch], Loss] | None = None, optimizer: str = "") -> None:
        """Make one update for a task's own `train_step`. See `Stepper.optimize`."""
        device_batch = self._batch
        if batch is not device_batch.whole:
            device_batch = DeviceBatch.ready(batch, device_batch.size, self._state.stacked_batches)
        is_split = self._strategy.size > 1 or device_batch.size > (self._state.microbatch_size or device_batch.size)
        if loss is not None and is_split and self._has_samples and optimizer not in self._tested_losses:
            self._tested_losses.add(optimizer)
            require_decomposing(self._prepared, batch, loss)
        self._update(device_batch, loss, optimizer)

    def _update(self, batch: DeviceBatch, loss: Callable[[Batch], Loss] | None, optimizer: str) -> None:
        """Compute the gradient for one optimizer, clip it, and step that optimizer."""
        state = self._state
        precision = self._precision
        if optimizer not in state.optimizers:
            raise InputError(f"The task has no parameter set '{optimizer}'. {suggest(optimizer, state.optimizers)}")
        log_mark = self._task.averages.mark()
        if self._rollback:
            self._rollback.mark()
        with self._freezing_other_parameters(optimizer) if len(self._parameters) > 1 else nullcontext():
            self._compute_gradients(batch, loss, optimizer)
        self._updates += 1
        if state.phase:
            state.phase("optimizer")
        if self._rollback and self._should_skip(optimizer, log_mark):
            self._rollback.revert()
            return
        if self._on_gradients or state.settings.grad_clip.threshold is not None:
            precision.unscale(state.optimizers[optimizer])
            for hook in self._on_gradients:
                hook(state)
            clip(self._parameters[optimizer], state.settings.grad_clip)
        precision.step(state.optimizers[optimizer])
        if state.phase:
            state.phase("other")
        if self.metrics and self._has_samples:
            for outputs, part in self._measured:
                self.metrics.update(outputs, part)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """All-reduce a tensor that was counted on this step's batch. See `Stepper.sum`."""
        return self._strategy.sum(tensor if self._counts_batch else torch.zeros_like(tensor))

    def state_dict(self) -> dict[str, Any]:
        rates = [group["lr"] for group in self.groups]  # still to be logged if the step is saved before its evaluation
        auto_size = self._state.microbatch_size if self._state.settings.microbatch_size == "auto" else None
        return {
            "skipped": self.skipped,
            "in_a_row": self._skipped_in_a_row,
            "rates": rates,
            "microbatch_size": auto_size,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.skipped = saved["skipped"]
        self._skipped_in_a_row = saved["in_a_row"]
        for group, rate in zip(self.groups, saved["rates"], strict=False):
            group["lr"] = rate
        if self._state.settings.microbatch_size == "auto":
            self._state.microbatch_size = saved["microbatch_size"]

    def _find_coupling(self, wrapped: bool) -> Coupling | None:
        """Test whether the loss is coupled, and refuse at once a job that cannot be split as it asks."""
        prepared = self._prepared
        state = self._state
        coupling = find_coupling(prepared, training=True, wrapped_loss=self._task_loss if wrapped else None)
        if coupling is None:
            return None
        if prepared.strategy.size > 1 or (state.microbatch_size or math.inf) < state.clock.batch_size:
            coupling.require_layout()
        for name, algorithm in prepared.job.algorithms.items():
            if algorithm.needs_decomposing_loss:
                raise InputError(
                    f"'{name}' works on each pass by itself, but this loss is not a sum over samples and must be "
                    "taken on the whole step. Use one device without microbatch_size, or leave the algorithm out."
                )
        log.info("The loss is not a sum over samples, so it is taken once on the outputs of the whole step.")
        return coupling

    def _transform(self, batch: Batch, start: int, stop: int) -> Batch:
        """Move samples `start` to `stop` of the step to the device, and apply the data's and algorithms' transforms."""
        state = self._state
        draws = self._draws(start, stop)
        batch = self._prepared.job.data.transform(to_device(batch, state.device), draws)
        for name, transform in self._transforms:
            batch = transform(state, batch, draws.named(name))
            if batch is None:
                raise InputError(f"algorithm.{name}: transform_batch must return the batch, but returned None.")
        return batch

    def _draws(self, start: int, stop: int) -> Draws:
        """Return the random numbers for samples `start` to `stop` of the step."""
        local_batch = self._local_batch
        clock = self._state.clock
        indices = local_batch.indices
        if indices is not None:
            indices = indices[start - local_batch.start : stop - local_batch.start]
        place = (self._state.settings.seed, "batch", clock.step)
        return Draws(place, start, stop, local_batch.total, clock.epoch, indices)

    def _compute_gradients(self, batch: DeviceBatch, loss: Callable[[Batch], Loss] | None, optimizer: str) -> None:
        """Compute the gradient, inside the algorithms' `gradients` hooks.

        An algorithm such as SAM may compute it twice. Only the first time is logged and measured.
        """
        averages = self._task.averages
        cache = None if loss else self.gradient_cache
        attempts = 0
        mark_after_first: int | None = None

        def restart() -> None:
            nonlocal attempts
            if attempts or self._updates or self._transforms:  # otherwise the step's own seed is still unused
                self._reseed()
            attempts += 1

        def compute() -> None:
            nonlocal mark_after_first
            self._gradients.compute(
                batch, self._has_samples, self._global_size, loss or self._loss, cache, optimizer, restart
            )
            if mark_after_first is None:
                mark_after_first = averages.mark()
                self._measured = self._gradients.measured
            else:
                averages.discard(since=mark_after_first)

        wrapped: Callable[[], None] = compute
        for wrapper in self._around_gradients:
            wrapped = partial(wrapper, self._state, wrapped)
        wrapped()
        if mark_after_first is None:
            raise InputError("An algorithm's `gradients` did not call compute(), so the step has no gradient.")

    def _loss(self, batch: Batch) -> Loss:
        """Run the forward pass on a microbatch, and return its loss."""
        task_batch = batch.batch if isinstance(batch, WithTargets) else batch
        if whole_pass := self._compiler.whole_pass:
            outputs, loss = whole_pass(self._task, batch, self.metrics is not None)
        else:
            outputs = self._task(task_batch)
            loss = self._task_loss(outputs, batch)
        if self.metrics:
            self._gradients.measured.append((map_tensors(torch.Tensor.detach, outputs), task_batch))
        return loss

    def _reseed(self) -> None:
        self._prepared.reseed("step", self._state.clock.step, self._updates)

    def _reseed_microbatch(self, index: int) -> None:
        self._prepared.reseed("step", self._state.clock.step, self._updates, "microbatch", index)

    @contextmanager
    def _freezing_other_parameters(self, optimizer: str) -> Iterator[None]:
        """Let the other optimizers' parameters pass gradients on without accumulating any."""
        updated = set(self._parameters[optimizer])
        others = [p for group in self._parameters.values() for p in group if p.requires_grad and p not in updated]
        _require_grad(others, False)
        try:
            yield
        finally:
            _require_grad(others, True)

    def _should_skip(self, optimizer: str, log_mark: int) -> bool:
        """Return whether the loss or the gradient is non-finite on any rank, and count the skip if so.

        An fp16 overflow is left for the gradient scaler to skip.
        """
        entries = self._task.averages.entries(since=log_mark)
        values = [entry.total for entry in entries if entry.name.startswith("loss")]
        if not self._precision.scaler:
            values += [local(p.grad).sum() for p in self._parameters[optimizer] if p.grad is not None]
        finite = all(bool(torch.as_tensor(value).isfinite()) for value in values)
        if all(flag for (flag,) in self._strategy.all_gather_scalars(finite)):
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


def _require_grad(parameters: list[nn.Parameter], requires_grad: bool) -> None:
    for parameter in parameters:
        parameter.requires_grad_(requires_grad)
