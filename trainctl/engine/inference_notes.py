"""Noting, at the start of training, what `predict` and `export` will need to know of a user's own data and task."""

from contextlib import suppress

from trainctl.core.batch_spec import BatchSpec, describe_batches
from trainctl.core.draws import generators_kept
from trainctl.core.preprocessor import CUSTOM
from trainctl.core.state import State
from trainctl.core.task import Task
from trainctl.engine.setup import PreparedJob

_PROBES = 8


def note_for_inference(prepared: PreparedJob) -> None:
    """Fill in the `batch_spec` and `predicts_from` of the data's description, which travels in every checkpoint."""
    state = prepared.state
    info = state.info
    with generators_kept(state.device):
        # The bundled preprocessors know their own shapes.
        if info.preprocessing.get("type") in (None, "tensor", CUSTOM):
            resumed = prepared.job.data.resumed
            info.batch_spec = (resumed and resumed.batch_spec) or _batch_spec(prepared)
        if not state.task.predicts:
            info.predicts_from = "nothing"
        elif _is_untested(state.task) and not prepared.strategy.sharded:
            _try_predicting(state)


def _batch_spec(prepared: PreparedJob) -> BatchSpec | None:
    """Compare single samples with the example batch, to see which axes vary."""
    batches = [prepared.state.example]
    sizes = [prepared.state.example_size]
    with suppress(Exception):  # a collate function need not take a single sample, and a bad sample shows in its step
        for local_batch in prepared.loaders.mixed_batches(prepared.split, 1, _PROBES):
            batches.append(prepared.prepare_for_evaluation(local_batch.batch))
            sizes.append(local_batch.total)
    return describe_batches(batches, sizes) if len(set(sizes)) > 1 else None


def _is_untested(task: Task) -> bool:
    """Whether the task is a user's. One with an `answer` of its own is taken at its word, as that may be slow."""
    return not type(task).__module__.startswith("trainctl.") and type(task).answer is Task.answer


def _try_predicting(state: State) -> None:
    batch = state.example
    if isinstance(batch, tuple | list) and _predicts(state, (batch[0], None)):
        state.info.predicts_from = "inputs"
    else:
        state.info.predicts_from = "splits" if _predicts(state, batch) else "nothing"


def _predicts(state: State, batch: object) -> bool:
    try:
        return len(state.task.predict(state.try_forward(batch))) == state.example_size
    except Exception:
        return False
