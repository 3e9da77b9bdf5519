"""The passes over the data that a task makes before training or evaluation."""

import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from trainctl.core.batch import Batch
from trainctl.core.hooks import overriding
from trainctl.core.modes import isolated_evaluation
from trainctl.core.task import Task
from trainctl.engine.device_batch import DeviceBatch
from trainctl.engine.setup import PreparedJob
from trainctl.engine.weights import swapped
from trainctl.loading.sampler import LocalBatch
from trainctl.runtime.device import is_out_of_memory, release_memory
from trainctl.utils.errors import RunError
from trainctl.utils.messages import log
from trainctl.utils.tree import map_tensors

_PROGRESS_SECONDS = 30


def precompute(prepared: PreparedJob, splits: list[str]) -> None:
    """Run the task's `precompute` for a job that will read `splits`, if the task has one."""
    for hook in overriding([prepared.state.task], Task, "precompute"):
        hook(_Passes(prepared, splits))


class _Passes:
    """The engine's `Passes`."""

    def __init__(self, prepared: PreparedJob, splits: list[str]) -> None:
        state = prepared.state
        self._prepared = prepared
        self._pass_size = state.microbatch_size
        self.data = prepared.job.data
        if state.settings.debug.overfit_batches:  # every split is then the start of the training data
            splits = ["train"]
        self.used = {split: prepared.loaders.used_indices(split, state.clock) for split in splits}

    def map(
        self,
        compute: Callable[[Batch], Any],
        split: str,
        indices: np.ndarray,
        weights: Mapping[str, torch.Tensor] | None = None,
    ) -> list[Any]:
        prepared = self._prepared
        state = prepared.state
        strategy = prepared.strategy
        per_rank = math.ceil(state.settings.batch_size / strategy.size)
        results = []
        done = 0
        last_logged = time.monotonic()
        with swapped(state.model, weights or {}), isolated_evaluation(state.task, state.device, state.autocast):
            for local_batch in prepared.loaders.read(split, indices, per_rank, self._pass_size):
                results += self._run(compute, local_batch)
                done += local_batch.total
                if time.monotonic() - last_logged > _PROGRESS_SECONDS:
                    log.info(f"  {done:,} of {len(indices):,} {split} samples")
                    last_logged = time.monotonic()
        on_cpu = map_tensors(torch.Tensor.cpu, results)
        return [result for rank_results in strategy.gather(on_cpu) for result in rank_results]

    def _run(self, compute: Callable[[Batch], Any], local_batch: LocalBatch) -> list[Any]:
        """Return `compute` of each microbatch. With `microbatch_size=auto`, halve them until they fit."""
        prepared = self._prepared
        state = prepared.state
        strategy = prepared.strategy
        batch = DeviceBatch(local_batch, prepared.prepare_for_evaluation, state.stacked_batches)
        while True:
            parts = [] if local_batch.batch is None else batch.parts(self._pass_size)
            if strategy.sharded:  # the other ranks need this one's shards for each of their passes
                for _ in range(strategy.max_over_ranks(len(parts)) - len(parts)):
                    strategy.forward(partial(compute, state.example))
            try:
                return [strategy.forward(partial(compute, part.batch)) for part in parts]
            except (RuntimeError, MemoryError) as error:
                size = max(part.size for part in parts)
                if not is_out_of_memory(error):
                    raise
                if size == 1 or state.settings.microbatch_size != "auto":
                    raise RunError(f"Out of memory before the first step. Lower 'microbatch_size'. {error}") from error
            self._pass_size = (size + 1) // 2
            release_memory(state.device)
