"""Evaluating a split: every sample exactly once, whatever the batch size and the number of ranks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from trainctl.core.averages import Averages
from trainctl.core.batch import Batch, Microbatch
from trainctl.core.hooks import Callback, overriding
from trainctl.core.modes import evaluation_mode
from trainctl.distributed.strategy import Strategy
from trainctl.engine.corrections import announce_corrections
from trainctl.engine.coupled_loss.detection import find_coupling
from trainctl.engine.coupled_loss.outputs import join_outputs
from trainctl.engine.device_batch import DeviceBatch, split_stacked
from trainctl.engine.job import Job
from trainctl.engine.metrics import MetricSet
from trainctl.engine.microbatch import checked_loss
from trainctl.engine.precompute import precompute
from trainctl.engine.setup import PreparedJob, prepare_job
from trainctl.engine.weights import load_trained, swapped
from trainctl.loading.sampler import LocalBatch
from trainctl.runtime import signals
from trainctl.runtime.device import is_out_of_memory, release_memory
from trainctl.storage.checkpoint import Checkpoint
from trainctl.utils.errors import RunError, Stopped


def evaluate(
    job: Job, strategy: Strategy, splits: list[str], checkpoint: Checkpoint | None = None, *, other_task: bool = False
) -> dict[str, float]:
    """Evaluate the job's model, with `checkpoint`'s weights if there is one, outside a training run.

    For `other_task`, see `load_trained`.
    """
    with prepare_job(job, strategy, splits[0], fresh=checkpoint is None) as prepared:
        if checkpoint:
            load_trained(job.task, checkpoint, other_task=other_task)
        precompute(prepared, splits)
        evaluator = Evaluator(prepared)
        if checkpoint:
            announce_corrections(checkpoint, prepared, evaluator.coupling is not None, resuming=False)
        return evaluator(splits)


class Evaluator:
    """Computes the loss and metrics of splits. With `microbatch_size=auto` it shrinks passes that do not fit.

    Args:
        prepared: The job.
        max_pass_size: The most samples in a forward pass, if that is to be fewer than the settings say.
    """

    def __init__(self, prepared: PreparedJob, max_pass_size: int | None = None) -> None:
        self._prepared = prepared
        self._state = prepared.state
        self._task = prepared.state.task
        self._strategy = prepared.strategy
        self._loaders = prepared.loaders
        self.on_batch = list(overriding(prepared.job.callbacks.values(), Callback, "on_eval_batch"))
        """What is called after each forward pass, as `Callback.on_eval_batch` is."""
        self._max_pass_size = max_pass_size  # lowered when memory runs out
        is_training = prepared.split == "train" and not prepared.job.data.evaluates_train
        will_evaluate = not is_training or prepared.loaders.splits("val") or prepared.loaders.splits("test")
        self.coupling = find_coupling(prepared, training=False) if will_evaluate else None
        """Set if the loss is not a sum over samples. It is then taken on each run of `batch_size` samples."""

    def __call__(
        self, splits: list[str], weights: Mapping[str, Any] | None = None, batches: int | None = None
    ) -> dict[str, float]:
        """Return metrics such as `val/loss` for each of `splits`. A stop signal raises `Stopped`.

        Args:
            splits: Their names.
            weights: Used for now in place of the model's own.
            batches: The most batches to read from each split.
        """
        values: dict[str, float] = {}
        if self._state.phase:
            self._state.phase("evaluation")
        with swapped(self._state.model, weights or {}):
            for split in splits:
                values |= self._evaluate_split(split, batches)
        return values

    def without_copies(self, weights: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """Report, for each split that shares inputs with training, how many it shares and its metrics on the rest."""
        report = {}
        with swapped(self._state.model, weights):
            for split, copies in self._prepared.job.data.copies.items():
                if split in self._loaders.splits(split):
                    scores = {} if copies.all() else self._evaluate_split(split, only=np.flatnonzero(~copies))
                    report[split] = {"samples": len(copies), "copies": int(copies.sum()), "scores": scores}
        return report

    def _evaluate_split(
        self, split: str, batches: int | None = None, only: np.ndarray | None = None
    ) -> dict[str, float]:
        """Return a split's metrics. Callbacks are not called for `only` some samples, which they have seen already."""
        hooks = self.on_batch if only is None else []
        with self._evaluating() as metrics:
            local_batches = self._loaders.evaluation(split, batches, self._pass_size(), self.coupling is not None, only)
            for number, local_batch in enumerate(local_batches):
                self._prepared.reseed("eval", split, number)
                for outputs, batch in self._evaluate_batch(local_batch):
                    metrics.update(outputs, batch)
                    for hook in hooks:
                        hook(self._state, split, batch, outputs)
            averages = self._task.averages
            averages.sync(self._strategy.gather)
            means = averages.take() | metrics.take()
            means |= self._task.derived(means)
        return {f"{split}/{name}": value for name, value in means.items()}

    def names(self) -> tuple[list[str], dict[str, Any]]:
        """Return the names that evaluation will log and the torchmetrics it will compute, by trying one batch."""
        task = self._task
        example = self._state.example
        with self._evaluating() as metrics:
            outputs = self._forward(example)
            metrics.update(outputs, example)
            logged = [entry.name for entry in task.averages.entries()]
            computed = metrics.by_logged_name()
            derived = task.derived(dict.fromkeys([*logged, *computed], 1.0))
            return [*logged, *derived], computed

    @contextmanager
    def _evaluating(self) -> Iterator[MetricSet]:
        """Switch to evaluation mode, and give the task empty averages so that those of training stay apart.

        Unlike in `isolated_evaluation`, logged values are read, and the RNGs stay as the batches have seeded them.
        """
        task = self._task
        averages = task.averages
        task.averages = Averages()
        try:
            with evaluation_mode(task), torch.no_grad():
                yield MetricSet(task, self._strategy)
        finally:
            task.averages = averages

    def _pass_size(self) -> int | None:
        """Return the most samples in a forward pass, or None if a loaded batch is not split."""
        state = self._state
        if self.coupling is not None and self.coupling.layout is None:
            return None
        if self._max_pass_size:
            return self._max_pass_size
        if self.coupling is not None:
            return state.settings.eval_batch_size or state.microbatch_size
        return None if state.settings.eval_batch_size else state.microbatch_size

    def _evaluate_batch(self, local_batch: LocalBatch) -> Iterable[tuple[Any, Batch]]:
        """Run the forward passes of a batch and log their loss. Return each one's outputs with its batch."""
        state = self._state
        strategy = self._strategy
        may_split = self._pass_size() is not None or state.settings.microbatch_size == "auto"
        batch = DeviceBatch(local_batch, self._prepared.prepare_for_evaluation, state.stacked_batches, may_split)
        passes = 0 if local_batch.batch is None else len(batch.parts(self._pass_size()))
        per_rank = strategy.all_gather_scalars(signals.received(), passes)
        if signum := max(signum for signum, _ in per_rank):
            raise Stopped(int(signum))
        if strategy.sharded:
            self._dummy_passes(int(max(rank_passes for _, rank_passes in per_rank)) - passes, has_samples=bool(passes))
        if not passes:
            return ()
        return self._passes_by_rows(batch) if batch.cuts_by_rows and not self.coupling else self._passes(batch)

    def _dummy_passes(self, passes: int, has_samples: bool) -> None:
        """Run forward passes whose results are dropped, since the other ranks need this one's shards."""
        example = self._state.example
        with self._task.averages.discarding():
            for _ in range(passes):
                if self._joins_outputs:
                    self._run(partial(self._task, example))
                else:
                    self._forward(example)
            if self._joins_outputs and not has_samples:
                self._run(lambda: None)  # for the loss

    def _passes_by_rows(self, batch: DeviceBatch) -> Iterator[tuple[Any, Batch]]:
        """Yield outputs and their batch pass by pass. One that runs out of memory is split in two."""
        parts = list(batch.parts(self._pass_size()))
        while parts:
            part = parts.pop(0)
            if self._max_pass_size and part.size > self._max_pass_size:
                parts[:0] = split_stacked(part.batch, self._max_pass_size)
                continue
            try:
                outputs = self._forward(part.batch)
            except (RuntimeError, MemoryError) as error:
                parts[:0] = split_stacked(part.batch, self._halve(part.size, error))
                continue
            yield outputs, part.batch

    def _passes(self, batch: DeviceBatch) -> list[tuple[Any, Batch]]:
        """Return outputs and their batches. If memory runs out, the whole batch is split again."""
        averages = self._task.averages
        log_mark = averages.mark()
        while True:
            parts = batch.parts(self._pass_size())
            try:
                if self._joins_outputs:
                    return [(self._joined_outputs(batch, parts), batch.whole)]
                return [(self._forward(part.batch), part.batch) for part in parts]
            except (RuntimeError, MemoryError) as error:
                self._halve(max(part.size for part in parts), error)
                averages.discard(since=log_mark)

    def _joined_outputs(self, batch: DeviceBatch, parts: list[Microbatch]) -> Any:
        """Run a forward pass on each part, and log a coupled loss once on the joined outputs."""
        assert self.coupling is not None
        task = self._task
        separate = [self._run(partial(task, part.batch)) for part in parts]
        outputs = join_outputs(self.coupling.require_layout(), separate, [part.size for part in parts])
        self._run(lambda: task.log("loss", *checked_loss(task.loss(outputs, batch.whole))))
        return outputs

    def _halve(self, size: int, error: Exception) -> int:
        """Return a smaller pass size after `error`. Raise unless memory ran out and a smaller size may help."""
        if not is_out_of_memory(error):
            raise error
        stuck = size == 1 or (self._max_pass_size is not None and size > self._max_pass_size)
        if self._state.settings.microbatch_size != "auto" or stuck:
            raise RunError(f"Out of memory in evaluation. Lower 'eval_batch_size'. {error}") from error
        self._max_pass_size = (size + 1) // 2
        release_memory(self._state.device)
        return self._max_pass_size

    @property
    def _joins_outputs(self) -> bool:
        return self.coupling is not None and self.coupling.layout is not None

    def _run(self, compute: Callable[[], Any]) -> Any:
        with self._state.autocast():
            return self._strategy.forward(compute)

    def _forward(self, batch: Batch) -> Any:
        return self._run(partial(self._forward_and_log_loss, batch))

    def _forward_and_log_loss(self, batch: Batch) -> Any:
        task = self._task
        outputs = task(batch)
        task.log("loss", *checked_loss(task.loss(outputs, batch)))
        return outputs
