"""Finding out whether a loss decomposes: whether it is a sum of terms that each depend on one sample.

A loss that does not is coupled. Contrastive losses are, and so are a weighted mean, RMSE and Dice over a batch. The
test takes the loss of a few small batches, whole and in parts, and compares the results.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainctl.core.batch import Batch, Microbatch, is_stacked, length, rows
from trainctl.core.draws import generators_kept
from trainctl.core.modes import modes_kept, set_training_mode
from trainctl.core.task import Loss
from trainctl.engine.coupled_loss.comparison import SAME_OUTPUTS_TOLERANCE, agree, as_numbers, is_mean_of
from trainctl.engine.coupled_loss.outputs import OutputLayout, join_outputs, output_layout
from trainctl.engine.device_batch import DeviceBatch, split_stacked
from trainctl.engine.microbatch import ForwardRollback, batchnorms
from trainctl.engine.setup import PreparedJob
from trainctl.loading.sampler import LocalBatch
from trainctl.runtime.device import is_out_of_memory, release_memory
from trainctl.utils.errors import InputError, RunError
from trainctl.utils.tree import map_tensors, tensors_in

TaskLoss = Callable[[Any, Batch], Loss]

_BATCH_SIZE = 7  # its parts are unequal, since a mean of means is right for equal ones
_FORWARDED_BATCHES = 4  # further ones are tried with outputs that are at hand, if those are sure to fit
_MAX_BATCHES = 64  # enough to meet a class that one sample in a hundred has
_MAX_BYTES = 64 << 20

_DECLARE_HINT = "If the loss is a sum over samples after all, set `loss_decomposes = True` on the task."


@dataclass(frozen=True)
class Coupling:
    """What is known of a loss that does not decompose."""

    layout: OutputLayout | None
    """How to join the outputs of several passes. None if `forward` itself must see all samples at once."""
    is_mean: bool = False
    """Whether the only reason is that a mean stands in the place of the sum."""

    def require_layout(self) -> OutputLayout:
        """Return the layout, or raise if the outputs of several passes cannot be joined."""
        if self.layout is None:
            raise InputError(
                "The task's loss depends on which samples share a forward pass, so microbatches or several devices "
                "would change the update. Return values for each sample from `forward`, and compare or average them "
                f"in `loss`; or use one device without microbatch_size. {_DECLARE_HINT}"
            )
        return self.layout


def find_coupling(prepared: PreparedJob, training: bool, wrapped_loss: TaskLoss | None = None) -> Coupling | None:
    """Test the task's loss, leaving no trace. Every rank must call this, and all get the same answer.

    Args:
        prepared: The job.
        training: Whether to test the loss of training, or that of evaluation.
        wrapped_loss: The loss within the algorithms that wrap it, if there are any.

    Returns:
        None if the loss decomposes.

    Raises:
        InputError: If the loss gives a mean as its sum, which would be divided by the count twice.
    """
    task = prepared.state.task
    if prepared.state.device.type == "meta" or (task.loss_decomposes and wrapped_loss is None):
        return None
    coupling = _probe(prepared, training, wrapped_loss)
    if training:
        # Without the randomness of training, a test can also show that `forward` itself mixes the samples.
        in_evaluation = _probe(prepared, False, None)
        if in_evaluation is not None and in_evaluation.layout is None:
            coupling = in_evaluation
    coupling = prepared.strategy.gather(coupling)[0]
    if coupling is not None and coupling.is_mean:
        raise InputError(
            f"{type(task).__name__}.loss gives a mean where trainctl.Loss takes a sum, so it would be divided by the "
            'count twice. Use reduction="sum", or return trainctl.Loss(mean * count, count).'
        )
    return coupling


def require_decomposing(prepared: PreparedJob, batch: Batch, loss: Callable[[Batch], Loss]) -> None:
    """Refuse to split a loss that a `train_step` gave as one function, if it proves to be coupled."""
    if prepared.state.task.loss_decomposes or prepared.strategy.sharded or not is_stacked(batch) or length(batch) < 2:
        return
    first = rows(batch, 0, min(4, length(batch)))

    def value(part: Batch, seed: int) -> Loss:
        prepared.reseed("probe", seed)
        with prepared.precision.autocast():
            return as_numbers(loss(part))

    with _isolated(prepared, training=True):
        whole = value(first, 0)
        is_random = value(first, 1) != whole
        parts = [value(part.batch, 0) for part in split_stacked(first, math.ceil(length(first) / 2))]
    if not is_random and not agree([whole], parts, _pass_tolerance(prepared)):
        raise InputError(
            "The loss that the task's train_step gives to step.optimize depends on which samples share a pass, so "
            "microbatches or several devices would change the update. Make it the task's `forward` and `loss`, or use "
            f"one device without microbatch_size. {_DECLARE_HINT}"
        )


def _probe(prepared: PreparedJob, training: bool, wrapped_loss: TaskLoss | None) -> Coupling | None:
    """Run a `_Probe` with passes no larger than the job's own, and with smaller ones if memory runs out."""
    state = prepared.state
    job_pass_size = state.microbatch_size or math.ceil(state.settings.batch_size / prepared.strategy.size)
    if not training:
        job_pass_size = state.settings.eval_batch_size or job_pass_size
    pass_size = max(2, min(job_pass_size, _BATCH_SIZE))
    while True:
        try:
            with _isolated(prepared, training):
                return _Probe(prepared, wrapped_loss, pass_size).run()
        except Exception as error:
            if not is_out_of_memory(error):  # an error in the job itself is left for training to report
                return Coupling(None) if state.task.loss_decomposes is False else None
            if pass_size == 2 or prepared.strategy.sharded:
                raise RunError(
                    f"Out of memory while testing the loss on {pass_size} samples. {_DECLARE_HINT}"
                ) from error
        pass_size = (pass_size + 1) // 2
        release_memory(state.device)


class _Probe:
    """One test of the loss, in the mode that the task is in.

    Users' code may fail on its small batches, which is an answer too.
    """

    def __init__(self, prepared: PreparedJob, wrapped_loss: TaskLoss | None, pass_size: int) -> None:
        self._prepared = prepared
        self._pass_size = pass_size
        self._task = prepared.state.task
        self._state = prepared.state
        self._strategy = prepared.strategy
        self._precision = prepared.precision
        self._wrapped_loss = wrapped_loss
        self._rollback = ForwardRollback(self._task)
        self._needs_gradients = False  # as a loss does that differentiates the model by its inputs
        self._is_mean = False

    def run(self) -> Coupling | None:
        """Return None if the loss decomposes, and otherwise what is known about joining outputs."""
        loaders = self._prepared.loaders
        (first,) = loaders.mixed_batches(self._prepared.split, self._pass_size, 1)
        whole, parts = self._split(first)
        if len(parts) < 2:  # a ready loader's batch, which is never split
            return None
        layout, agrees = self._try_passes(whole, parts)
        if self._task.loss_decomposes is False:
            return Coupling(layout)
        if layout is None:
            return None if agrees else Coupling(None)
        with closing(loaders.mixed_batches(self._prepared.split, _BATCH_SIZE, _MAX_BATCHES)) as local_batches:
            return None if self._sums_agree(layout, local_batches) else Coupling(layout, self._is_mean)

    def _try_passes(self, whole: Batch, parts: list[Microbatch]) -> tuple[OutputLayout | None, bool]:
        """Return how outputs are joined, if they can be, and whether separate passes gave the loss of the whole."""
        whole_outputs, whole_loss = self._first_pass(whole)
        is_random = self._loss(self._forward(whole, seed=1), whole) != whole_loss
        outputs = []
        losses = []
        for part in parts:
            outputs.append(self._forward(part.batch))
            losses.append(self._loss(outputs[-1], part.batch))
        tolerance = _pass_tolerance(self._prepared)
        # BatchNorm without running statistics mixes the samples in any mode, as the manual says of all BatchNorm.
        comparable = not is_random and all(layer.track_running_stats for layer in batchnorms(self._task))
        agrees = not comparable or agree([whole_loss], losses, tolerance)
        # A loss that reads what the latest pass left on the task cannot be taken after several.
        if not agree([self._loss(outputs[0], parts[0].batch)], losses[:1], SAME_OUTPUTS_TOLERANCE):
            return None, agrees
        try:
            layout = output_layout(whole_outputs, outputs[-1])
            joined = join_outputs(layout, outputs, [part.size for part in parts])
        except (ValueError, RuntimeError, KeyError):
            return None, agrees
        joined_loss = self._loss(joined, whole)
        if (joined_loss is None) != (whole_loss is None):
            return None, agrees
        if comparable and not agree([joined_loss], [whole_loss], tolerance):
            return None, agrees
        return layout, agrees

    def _first_pass(self, whole: Batch) -> tuple[Any, Loss | None]:
        """Return the batch's outputs and loss, having found out how the loss can be called.

        It may need gradients, and an algorithm's wrapper may fail outside a step.
        """
        for wrapped_loss in dict.fromkeys((self._wrapped_loss, None)):
            for needs_gradients in (False, True):
                self._wrapped_loss = wrapped_loss
                self._needs_gradients = needs_gradients
                try:
                    outputs = self._forward(whole)
                except RuntimeError as error:
                    if is_out_of_memory(error):
                        raise
                    continue
                loss = self._loss(outputs, whole)
                if loss is not None:
                    return outputs, loss
        self._needs_gradients = False
        return self._forward(whole), None

    def _sums_agree(self, layout: OutputLayout, local_batches: Iterator[LocalBatch]) -> bool:
        """Return whether the loss of each batch is the sum of its parts' losses.

        Both are computed from the very same outputs, so that a small coupled term shows too.
        """
        outputs: list[Any] = []
        shapes = None
        output_shapes = set()
        passes = 0
        loaded_bytes = 0
        for number, local_batch in enumerate(local_batches):
            whole, parts = self._split(local_batch)
            batch_shapes = [tensor.shape for tensor in tensors_in([part.batch for part in parts])]
            if passes < _FORWARDED_BATCHES and batch_shapes != shapes:
                outputs = [self._forward(part.batch) for part in parts]
                shapes = batch_shapes
                output_shapes.add(tuple(tensor.shape for tensor in tensors_in(outputs)))
                passes += 1
            if batch_shapes == shapes or (len(output_shapes) == 1 and local_batch.total == _BATCH_SIZE):
                self._prepared.reseed("probe", "outputs", number)
                varied = map_tensors(_vary, outputs)
                for batch, pieces in self._with_varied_targets(whole, parts):
                    if not self._sum_agrees(layout, varied, batch, pieces):
                        return False
            loaded_bytes += sum(tensor.nbytes for tensor in tensors_in(whole))
            if loaded_bytes > _MAX_BYTES and number + 1 >= _FORWARDED_BATCHES:
                break
        return True

    def _sum_agrees(self, layout: OutputLayout, outputs: list[Any], whole: Batch, parts: list[Microbatch]) -> bool:
        whole_loss = self._loss(join_outputs(layout, outputs, [part.size for part in parts]), whole)
        losses = [self._loss(part_outputs, part.batch) for part_outputs, part in zip(outputs, parts, strict=True)]
        if whole_loss is None:
            return False
        self._is_mean = is_mean_of(whole_loss, losses)
        return agree([whole_loss], losses, SAME_OUTPUTS_TOLERANCE)

    def _with_varied_targets(self, whole: Batch, parts: list[Microbatch]) -> list[tuple[Batch, list[Microbatch]]]:
        varied = self._task.vary_targets(whole) if self._state.stacked_batches else whole
        if varied is whole:
            return [(whole, parts)]
        return [(whole, parts), (varied, split_stacked(varied, self._part_size(length(varied))))]

    def _split(self, local_batch: LocalBatch) -> tuple[Batch, list[Microbatch]]:
        batch = DeviceBatch(local_batch, self._prepared.prepare_for_evaluation, self._state.stacked_batches)
        return batch.whole, batch.parts(self._part_size(local_batch.total))

    def _part_size(self, total: int) -> int:
        return max(1, min(total - 1, total // 2 + 1, self._state.microbatch_size or total, self._pass_size))

    def _forward(self, batch: Batch, seed: int = 0) -> Any:
        self._prepared.reseed("probe", "forward", seed)
        self._rollback.mark()
        try:
            with torch.set_grad_enabled(self._needs_gradients), self._precision.autocast():
                return self._strategy.forward(lambda: self._task(batch))
        finally:
            self._rollback.revert()

    def _loss(self, outputs: Any, batch: Batch) -> Loss | None:
        """Return the loss as numbers: in full precision if it takes that, else under autocast. None if both fail."""
        loss = self._wrapped_loss or self._task.loss
        widened = map_tensors(lambda t: t.float() if t.dtype in (torch.float16, torch.bfloat16) else t, outputs)
        for loss_inputs, context in ((widened, nullcontext), (outputs, self._precision.autocast)):
            self._prepared.reseed("probe", "loss")
            self._rollback.mark()
            with torch.set_grad_enabled(self._needs_gradients), context():
                result = self._strategy.forward(lambda loss_inputs=loss_inputs: _attempt(loss, loss_inputs, batch))  # type: ignore[misc]
            self._rollback.revert()
            if result is not None:
                return result
        return None


@contextmanager
def _isolated(prepared: PreparedJob, training: bool) -> Iterator[None]:
    """Set the mode for a test. On exit, restore the modules' modes, buffers and attributes, and the RNG states."""
    task = prepared.state.task
    attributes = {module: dict(vars(module)) for module in task.modules()}
    rollback = ForwardRollback(task)
    rollback.mark()
    try:
        with modes_kept(task), generators_kept(prepared.state.device):
            if training:
                dropouts = [module for module in task.modules() if isinstance(module, nn.modules.dropout._DropoutNd)]
                set_training_mode(task, [*prepared.held_in_eval, *batchnorms(task), *dropouts])
            else:
                task.eval()
            yield
    finally:
        for module, saved in attributes.items():
            vars(module).update(saved)
        rollback.revert()


def _attempt(loss: TaskLoss, outputs: Any, batch: Batch) -> Loss | None:
    try:
        return as_numbers(loss(outputs, batch))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None


def _pass_tolerance(prepared: PreparedJob) -> float:
    """Return the relative tolerance between passes of different sizes.

    They may run different kernels, which a GPU or 16 bits round coarsely.
    """
    return 1e-4 if prepared.state.device.type == "cpu" and prepared.precision.dtype is None else 1e-2


def _vary(output: torch.Tensor) -> torch.Tensor:
    """Shrink each value at random, which keeps signs, and keeps probabilities in range.

    Without this, an untrained model's outputs are too much alike.
    """
    return output * (0.5 + 0.5 * torch.rand_like(output)) if output.is_floating_point() and output.ndim else output
