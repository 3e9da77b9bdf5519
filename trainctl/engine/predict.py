"""Predicting on a split of a job's data."""

from collections.abc import Iterator
from typing import Any

from trainctl.core.batch import Batch
from trainctl.core.modes import isolated_evaluation
from trainctl.core.state import State
from trainctl.core.task import Task
from trainctl.engine.setup import PreparedJob
from trainctl.utils.errors import InputError


def predict_split(prepared: PreparedJob, split: str, top_k: int) -> Iterator[dict[str, Any]]:
    """Yield a row for each sample of `split`, in order, on every rank."""
    state = prepared.state
    strategy = prepared.strategy
    has_own_answer = type(state.task).answer is not Task.answer
    if has_own_answer and strategy.sharded:
        raise InputError(
            f"{type(state.task).__name__} takes several passes for a prediction, which ranks that share a model "
            "cannot do apart. Use trainctl.load(RUN).predict."
        )
    state.task.eval()
    for number, local_batch in enumerate(prepared.loaders.evaluation(split)):
        prepared.reseed("predict", number)
        rows: list[dict[str, Any]] = []
        if local_batch.batch is not None:
            batch = prepared.prepare_for_evaluation(local_batch.batch)
            rows = (
                _answer(state, batch, top_k) if has_own_answer else state.task.predict(state.try_forward(batch), top_k)
            )
        elif strategy.sharded:
            state.try_forward(state.example)  # the other ranks need this one's shards
        for rank_rows in strategy.gather(rows):
            yield from rank_rows


def _answer(state: State, batch: Batch, top_k: int) -> list[dict[str, Any]]:
    inputs = batch[0] if isinstance(batch, tuple | list) else batch
    with isolated_evaluation(state.task, state.device, state.autocast):
        return state.task.answer(inputs, top_k)
