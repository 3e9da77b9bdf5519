"""What the model makes of a few validation samples, at each evaluation."""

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
    """Logs `count` samples beside their predictions and labels: the same ones each time, spread over the split.

    It looks at the outputs that evaluation computes anyway. Only a language model makes further passes, to write.
    """

    def __init__(self, count: Annotated[int, Range(1, 64)] = 8) -> None:
        self.count = count
        self._kept: list[Any] | None = None  # None outside validation, so sanity and test batches are passed over

    def on_fit_start(self, state: State) -> None:
        task = state.task
        self._writer = task if isinstance(task, GenerativeTask) and task.codec.size else None
        refusal = f"The predictions callback cannot show what the task {type(task).__name__} makes of a sample"
        if self._writer:
            return
        if not state.stacked_batches:
            raise InputError(f"{refusal}. It needs batches in which each entry has one row for each sample.")
        if not task.predicts:
            raise InputError(f"{refusal}. Leave it out. {task.instead_of_predicting}".strip())
        self._display = SampleDisplay(state.info)
        outputs = state.try_forward(state.example)
        try:
            self._show(state, state.example, outputs, 0)
        except (AttributeError, TypeError, IndexError, InputError) as error:
            raise InputError(f"{refusal} ({describe(error)}). It needs a predict() that takes its outputs.") from None

    def on_eval_start(self, state: State) -> None:
        self._kept, self._split = [], ""
        self._seen, self._stride = 0, 1

    def on_eval_batch(self, state: State, split: str, batch: Batch, outputs: Any) -> None:
        """How many samples will come is not known, so every other one is let go whenever there are too many."""
        if self._kept is None or state.ranks.rank or split != (self._split or split):
            return
        first, self._seen, self._split = self._seen, self._seen + length(batch), split
        while self._seen > 4 * self.count * self._stride:
            self._kept, self._stride = self._kept[::2], self._stride * 2
        for row in range(-first % self._stride, length(batch), self._stride):
            self._kept.append(self._show(state, batch, outputs, row))

    def on_eval_end(self, state: State, metrics: dict[str, float]) -> None:
        kept, self._kept = self._kept or [], None
        count = min(self.count, len(kept))
        kept = [kept[int((place + 0.5) * len(kept) / count)] for place in range(count)]
        if not state.ranks.gather(count)[0]:  # there is no validation data
            outputs = None if self._writer else state.try_forward(state.example)
            samples = range(min(self.count, length(state.example)))
            kept = [self._show(state, state.example, outputs, row) for row in samples]
        if self._writer:
            _log_completions(state, self._writer, state.ranks.gather(kept)[0])
        else:
            _log_samples(state, kept)

    def _show(self, state: State, batch: Batch, outputs: Any, row: int) -> Any:
        sample = rows(batch, row, row + 1)
        if self._writer:
            return self._writer.prompt_and_reference(sample)
        return self._display(sample, state.task.predict(rows(outputs, row, row + 1))[0])


def _log_samples(state: State, samples: list[ShownSample]) -> None:
    if pictured := [(each.image, each.lines) for each in samples if each.image is not None]:
        captions = ["\n".join(_lines(lines)).removeprefix("predicted: ") for _, lines in pictured]
        state.log_images(_NAME, [image for image, _ in pictured], captions)
    state.log_text(_NAME, "\n\n".join("\n".join(_lines(each.lines)) for each in samples))


def _lines(lines: dict[str, str]) -> list[str]:
    return [f"{name}: {text}" for name, text in lines.items()]


def _log_completions(state: State, task: GenerativeTask, pairs: list[tuple[list[int], list[int]]]) -> None:
    codec = task.codec
    texts = [
        f"prompt: {codec.decode(prompt)}\npredicted: {written}\nexpected: {codec.after(prompt, sequel)}"
        for (prompt, sequel), written in zip(pairs, completions(state, [prompt for prompt, _ in pairs]), strict=True)
    ]
    state.log_text(_NAME, BETWEEN_TEXTS.join(texts))
