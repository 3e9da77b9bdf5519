"""Logging of the predictions for a few validation samples."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from trainctl.callbacks.sample_display import SampleDisplay, ShownSample
from trainctl.core.batch import Batch, length, rows
from trainctl.core.completions import BETWEEN_TEXTS, completions
from trainctl.core.generative import GenerativeTask
from trainctl.core.hooks import Callback
from trainctl.core.schema import Range
from trainctl.core.state import State
from trainctl.utils.errors import InputError, describe

_NAME = "predictions"


class Predictions(Callback):
    """A callback that logs a few validation samples with their predictions and labels, at each evaluation.

    The samples are the same each time, and spread over rank 0's part of the first validation split. Without validation
    data they are two training samples. A wrong class is marked `WRONG`. The results go to the loggers and to
    `samples/predictions/` in the run's folder. Pictures have only Latin letters, so a text file lies beside each.

    It reuses the outputs of evaluation, which with EMA or SWA are the averaged model's. Only a language model runs
    further passes, with the weights in training. A task of your own needs `predict`. GANs are refused.

    Args:
        count: How many samples to log.
    """

    def __init__(self, count: Annotated[int, Range(1, 64)] = 8) -> None:
        self.count = count
        self._kept: list[Any] | None = None  # None outside validation, so sanity and test batches are skipped

    def on_fit_start(self, state: State) -> None:
        """Raise `InputError` if the task's predictions cannot be shown."""
        task = state.task
        self._generative_task = task if isinstance(task, GenerativeTask) and task.codec.size else None
        refusal = f"The predictions callback cannot show the predictions of the task {type(task).__name__}"
        if self._generative_task:
            return
        if not state.stacked_batches:
            raise InputError(f"{refusal}. It needs batches in which each entry has one row for each sample.")
        if not task.predicts:
            raise InputError(f"{refusal}. Leave it out. {task.instead_of_predicting}".strip())
        self._display = SampleDisplay(state.info, task.output_spec())
        outputs = state.try_forward(state.example)
        try:
            self._describe_sample(state, state.example, outputs, 0)
        except (AttributeError, TypeError, IndexError, InputError) as error:
            raise InputError(f"{refusal} ({describe(error)}). It needs a predict() that takes its outputs.") from None

    def on_eval_start(self, state: State) -> None:
        self._kept = []
        self._split = ""
        self._seen = 0
        self._stride = 1

    def on_eval_batch(self, state: State, split: str, batch: Batch, outputs: Any) -> None:
        """Keep evenly spaced samples of the first validation split, on rank 0.

        The split's length is not known, so whenever too many are kept, every second one is dropped.
        """
        if self._kept is None or state.ranks.rank or self._split not in ("", split):
            return
        self._split = split
        first = self._seen
        count, describe_row = self._rows(state, batch, outputs)
        self._seen += count
        while self._seen > 4 * self.count * self._stride:
            self._kept = self._kept[::2]
            self._stride *= 2
        for row in range(-first % self._stride, count, self._stride):
            self._kept.append(describe_row(row))

    def on_eval_end(self, state: State, metrics: dict[str, float]) -> None:
        """Log `count` of the kept samples, or of the example batch if there is no validation data."""
        kept = self._kept or []
        self._kept = None
        count = min(self.count, len(kept))
        kept = [kept[int((index + 0.5) * len(kept) / count)] for index in range(count)]
        if not state.ranks.gather(count)[0]:  # there is no validation data
            outputs = None if self._generative_task else state.try_forward(state.example)
            count, describe_row = self._rows(state, state.example, outputs)
            kept = [describe_row(row) for row in range(min(self.count, count))]
        if self._generative_task:
            _log_completions(state, self._generative_task, state.ranks.gather(kept)[0])
        else:
            _log_samples(state, kept)

    def _rows(self, state: State, batch: Batch, outputs: Any) -> tuple[int, Callable[[int], Any]]:
        """Return the batch's size, and what gives a row as a `ShownSample`, or as its prompt and reference."""
        if self._generative_task:
            pairs = self._generative_task.prompts_and_references(batch)
            return len(pairs), pairs.__getitem__
        return length(batch), partial(self._describe_sample, state, batch, outputs)

    def _describe_sample(self, state: State, batch: Batch, outputs: Any, row: int) -> ShownSample:
        sample = rows(batch, row, row + 1)
        return self._display(sample, state.task.predict(rows(outputs, row, row + 1))[0])


def _log_samples(state: State, samples: list[ShownSample]) -> None:
    images = []
    captions = []
    for sample in samples:
        if sample.image is not None:
            images.append(sample.image)
            captions.append(_as_text(sample).removeprefix("predicted: "))
        if sample.target_image is not None:
            images.append(sample.target_image)
            captions.append("as annotated")
    if images:
        state.log_images(_NAME, images, captions)
    state.log_text(_NAME, "\n\n".join(map(_as_text, samples)))


def _as_text(sample: ShownSample) -> str:
    return "\n".join(f"{name}: {text}" for name, text in sample.lines.items())


def _log_completions(state: State, task: GenerativeTask, pairs: list[tuple[list[int], list[int]]]) -> None:
    """Generate a completion of each prompt, and log it with its reference. Every rank must call this."""
    codec = task.codec
    generated = completions(state, [prompt for prompt, _ in pairs])
    texts = []
    for (prompt, reference), completion in zip(pairs, generated, strict=True):
        expected = codec.after(prompt, reference)
        texts.append(f"prompt: {codec.decode(prompt)}\npredicted: {completion}\nexpected: {expected}")
    state.log_text(_NAME, BETWEEN_TEXTS.join(texts))
