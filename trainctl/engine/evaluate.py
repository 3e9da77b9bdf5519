"""Scoring a split: every sample exactly once, whatever the batch size and the number of ranks."""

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
from trainctl.engine.setup import PreparedJob, prepare_job
from trainctl.engine.weights import load_trained, swapped
from trainctl.loading.sampler import LocalBatch
from trainctl.runtime import signals
from trainctl.runtime.device import is_out_of_memory, release_memory
from trainctl.storage.checkpoint import Checkpoint
from trainctl.utils.errors import RunError, Stopped


def evaluate(job: Job, strategy: Strategy, splits: list[str], checkpoint: Checkpoint | None = None) -> dict[str, float]:
    """Score the job's model, or `checkpoint`'s weights in it, outside a training run."""
    with prepare_job(job, strategy, splits[0], fresh=checkpoint is None) as prepared:
        if checkpoint:
            load_trained(job.task, checkpoint)
        evaluator = Evaluator(prepared)
        if checkpoint:
            announce_corrections(checkpoint, prepared, evaluator.coupling is not None, resuming=False)
        return evaluator(splits)


class Evaluator:
    def __init__(self, prepared: PreparedJob) -> None:
        self._prepared, self._state = prepared, prepared.state
        self._on_batch = overriding(prepared.job.callbacks.values(), Callback, "on_eval_batch")
        self._most: int | None = None  # samples per pass, once memory has run out
        scores = prepared.split != "train" or prepared.loaders.splits("val") or prepared.loaders.splits("test")
        self.coupling = find_coupling(prepared, training=False) if scores else None
        """Set if the loss is not a sum over samples. It is then taken on each run of `batch_size` samples."""

    def __call__(
        self, splits: list[str], weights: Mapping[str, Any] | None = None, batches: int | None = None
    ) -> dict[str, float]:
        """Metrics such as `val/loss`, with `weights` in place of the model's own. A signal raises `Stopped`."""
        values: dict[str, float] = {}
        if self._state.phase:
            self._state.phase("evaluation")
        with swapped(self._state.model, weights or {}):
            for split in splits:
                values |= self._scores(split, batches)
        return values

    def without_copies(self, weights: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """For each split that shares inputs with training: how many it shares, and its scores on the others."""
        report = {}
        with swapped(self._state.model, weights):
            for split, copies in self._prepared.job.data.copies.items():
                if split in self._prepared.loaders.splits(split):
                    scores = {} if copies.all() else self._scores(split, only=np.flatnonzero(~copies))
                    report[split] = {"samples": len(copies), "copies": int(copies.sum()), "scores": scores}
        return report

    def _scores(self, split: str, batches: int | None = None, only: np.ndarray | None = None) -> dict[str, float]:
        """Callbacks are not shown a pass over `only` some samples, which would repeat them."""
        hooks = self._on_batch if only is None else []
        with self._scoring() as metrics:
            shares = self._prepared.loaders.evaluation(
                split, batches, self._pass_size(), self.coupling is not None, only
            )
            for number, share in enumerate(shares):
                self._prepared.reseed("eval", split, number)
                for outputs, batch in self._score(share):
                    metrics.update(outputs, batch)
                    for hook in hooks:
                        hook(self._state, split, batch, outputs)
            averages = self._state.task.averages
            averages.sync(self._prepared.strategy.gather)
            means = averages.take() | metrics.take()
            means |= self._state.task.derived(means)
        return {f"{split}/{name}": value for name, value in means.items()}

    def names(self) -> tuple[list[str], dict[str, Any]]:
        """What scoring will log and which torchmetrics it will compute, learnt from the example batch."""
        task, example = self._state.task, self._state.example
        with self._scoring() as metrics:
            outputs = self._forward(example)
            metrics.update(outputs, example)
            logged = [name for _, name, _, _ in task.averages.pending]
            return [*logged, *task.derived(dict.fromkeys([*logged, *metrics.metrics], 1.0))], metrics.metrics

    @contextmanager
    def _scoring(self) -> Iterator[MetricSet]:
        task = self._state.task
        averages = task.averages
        task.averages = Averages()
        try:
            with evaluation_mode(task), torch.no_grad():
                yield MetricSet(task, self._prepared.strategy)
        finally:
            task.averages = averages

    def _pass_size(self) -> int | None:
        """The most samples in a forward pass, where a share may have more."""
        state = self._state
        if self.coupling is None:
            return self._most or (None if state.settings.eval_batch_size else state.microbatch_size)
        if self.coupling.layout is None:
            return None
        return self._most or state.settings.eval_batch_size or state.microbatch_size

    def _score(self, share: LocalBatch) -> Iterable[tuple[Any, Batch]]:
        """Make the passes for a share and log their loss. Gives their outputs, each with its batch."""
        state, strategy = self._state, self._prepared.strategy
        may_split = self._pass_size() is not None or state.settings.microbatch_size == "auto"
        batch = DeviceBatch(share, self._prepared.prepare_for_evaluation, state.stacked_batches, may_split)
        passes = 0 if share.batch is None else len(batch.parts(self._pass_size()))
        agreed = strategy.all_gather_scalars(signals.received(), passes)
        if signum := max(signum for signum, _ in agreed):
            raise Stopped(int(signum))
        if strategy.sharded:
            self._lend_shards(int(max(most for _, most in agreed)) - passes, has_samples=bool(passes))
        if not passes:
            return ()
        return self._passes_by_rows(batch) if batch.cuts_by_rows and not self.coupling else self._passes(batch)

    def _lend_shards(self, passes: int, has_samples: bool) -> None:
        """Make passes for nothing, since the other ranks need this one's shards for theirs."""
        example = self._state.example
        with self._state.task.averages.discarding():
            for _ in range(passes):
                if self._joins:
                    self._run(partial(self._state.task, example))
                else:
                    self._forward(example)
            if self._joins and not has_samples:
                self._run(lambda: None)  # for the loss

    def _passes_by_rows(self, batch: DeviceBatch) -> Iterator[tuple[Any, Batch]]:
        """Yield outputs and their batch pass by pass. One that runs out of memory is cut in two."""
        parts = list(batch.parts(self._pass_size()))
        while parts:
            part = parts.pop(0)
            if self._most and part.size > self._most:
                parts[:0] = split_stacked(part.batch, self._most)
                continue
            try:
                outputs = self._forward(part.batch)
            except (RuntimeError, MemoryError) as error:
                parts[:0] = split_stacked(part.batch, self._halve(part.size, error))
                continue
            yield outputs, part.batch

    def _passes(self, batch: DeviceBatch) -> list[tuple[Any, Batch]]:
        """Return outputs and their batches. If memory runs out, the whole share is split anew."""
        pending = self._state.task.averages.pending
        logged = len(pending)
        while True:
            parts = batch.parts(self._pass_size())
            try:
                if self._joins:
                    return [(self._joined_outputs(batch, parts), batch.whole)]
                return [(self._forward(part.batch), part.batch) for part in parts]
            except (RuntimeError, MemoryError) as error:
                self._halve(max(part.size for part in parts), error)
                del pending[logged:]

    def _joined_outputs(self, batch: DeviceBatch, parts: list[Microbatch]) -> Any:
        assert self.coupling is not None
        task = self._state.task
        separate = [self._run(partial(task, part.batch)) for part in parts]
        outputs = join_outputs(self.coupling.require_layout(), separate, [part.size for part in parts])
        self._run(lambda: task.log("loss", *task.loss(outputs, batch.whole)))
        return outputs

    def _halve(self, size: int, error: Exception) -> int:
        """Return a smaller size for passes after `error`, if it means that memory ran out and that may be mended."""
        if not is_out_of_memory(error):
            raise error
        stuck = size == 1 or (self._most is not None and size > self._most)
        if self._state.settings.microbatch_size != "auto" or stuck:
            raise RunError(f"Out of memory in evaluation. Lower 'eval_batch_size'. {error}") from error
        self._most = (size + 1) // 2
        release_memory(self._state.device)
        return self._most

    @property
    def _joins(self) -> bool:
        return self.coupling is not None and self.coupling.layout is not None

    def _run(self, compute: Callable[[], Any]) -> Any:
        with self._state.autocast():
            return self._prepared.strategy.forward(compute)

    def _forward(self, batch: Batch) -> Any:
        return self._run(partial(self._outputs, batch))

    def _outputs(self, batch: Batch) -> Any:
        task = self._state.task
        outputs = task(batch)
        task.log("loss", *task.loss(outputs, batch))
        return outputs
