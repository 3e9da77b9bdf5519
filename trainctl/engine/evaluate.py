"""Scoring a split: every sample exactly once, whatever the batch size and the number of ranks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from trainctl.core.averages import Averages
from trainctl.core.batch import Batch, length, rows, to_device
from trainctl.core.errors import RunError, Stopped
from trainctl.core.hooks import Callback, overriding
from trainctl.engine.job import Job
from trainctl.engine.metrics import MetricSet
from trainctl.engine.microbatch import split as split_batch
from trainctl.engine.rig import Rig, rigged
from trainctl.engine.weights import load_trained, swapped
from trainctl.loading.sampler import Share
from trainctl.runtime import signals
from trainctl.runtime.device import is_out_of_memory, release_memory
from trainctl.runtime.parallel import Parallel
from trainctl.storage.checkpoint import Checkpoint


def evaluate(job: Job, parallel: Parallel, splits: list[str], checkpoint: Checkpoint | None = None) -> dict[str, float]:
    """Score the job's model, or `checkpoint`'s weights in it, outside a training run."""
    with rigged(job, parallel, splits[0], fresh=checkpoint is None) as rig:
        if checkpoint:
            load_trained(job.task, checkpoint)
        return Evaluator(rig)(splits)


class Evaluator:
    def __init__(self, rig: Rig) -> None:
        self._rig, self._state = rig, rig.state
        self._on_batch = overriding(rig.job.callbacks.values(), Callback, "on_eval_batch")
        self._most: int | None = None  # samples per pass, once memory has run out

    def __call__(
        self, splits: list[str], weights: Mapping[str, Any] | None = None, batches: int | None = None
    ) -> dict[str, float]:
        """Metrics such as `val/loss`, with `weights` in place of the model's own. A signal raises `Stopped`."""
        values: dict[str, float] = {}
        if self._state.phase:
            self._state.phase("evaluation")
        with swapped(self._state.model, weights or {}):
            for split in splits:
                with self._scoring() as metrics:
                    for number, share in enumerate(self._rig.feeds.evaluation(split, batches)):
                        self._rig.reseed("eval", split, number)
                        self._score(split, share, metrics)
                    averages = self._state.task.averages
                    averages.settle(self._rig.parallel.gather)
                    means = averages.take() | metrics.take()
                    means |= self._state.task.derived(means)
                    values |= {f"{split}/{name}": value for name, value in means.items()}
        return values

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
        training, averages, task.averages = task.training, task.averages, Averages()
        task.eval()
        try:
            with torch.no_grad():
                yield MetricSet(task, self._rig.parallel)
        finally:
            task.averages = averages
            task.train(training)

    def _score(self, split: str, share: Share, metrics: MetricSet) -> None:
        state, parallel, parts = self._state, self._rig.parallel, []
        if share.batch is not None:
            batch = self._rig.job.data.transform(to_device(share.batch, state.device), None)
            parts = split_batch(
                batch, self._most or (None if state.settings.eval_batch_size else state.microbatch_size)
            )
        agreed = parallel.exchange(signals.received(), len(parts))
        if signum := max(signum for signum, _ in agreed):
            raise Stopped(int(signum))
        for _ in range(int(max(passes for _, passes in agreed)) - len(parts) if parallel.sharded else 0):
            logged = len(state.task.averages.pending)
            self._forward(rows(state.example, 0, 1))  # the other ranks need this one's shards
            del state.task.averages.pending[logged:]
        while parts:
            part = parts.pop(0)
            try:
                outputs = self._forward(part)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if state.settings.microbatch_size != "auto" or length(part) == 1:
                    raise RunError(f"Out of memory in evaluation. Lower 'eval_batch_size'. {error}") from error
                self._most = (length(part) + 1) // 2
                parts[:0] = split_batch(part, self._most)
                release_memory(state.device)
                continue
            metrics.update(outputs, part)
            for hook in self._on_batch:
                hook(state, split, part, outputs)

    def _forward(self, batch: Batch) -> Any:
        with self._state.autocast():
            return self._rig.parallel.forward(partial(self._outputs, batch))

    def _outputs(self, batch: Batch) -> Any:
        task = self._state.task
        outputs = task(batch)
        task.log("loss", *task.loss(outputs, batch))
        return outputs
