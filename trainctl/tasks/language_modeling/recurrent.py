"""Next-token prediction by a recurrent model, with truncated back-propagation through time."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from trainctl.core.batch import Batch, columns, map_columns
from trainctl.core.completions import completions
from trainctl.core.generative import Generation
from trainctl.core.hooks import Callback
from trainctl.core.info import DataInfo
from trainctl.core.state import State
from trainctl.core.task import Stepper
from trainctl.tasks.language_modeling.base import NextTokenTask
from trainctl.tasks.language_modeling.causality import require_causal
from trainctl.tasks.language_modeling.generation import recurrent_continuation
from trainctl.utils.errors import InputError

_SAMPLE_LENGTH = 300


class RecurrentLanguageModeling(NextTokenTask):
    """The model is called as `model(tokens, state)`, and returns logits (batch, time, vocabulary) and a new state.

    A state is tensors with the samples along their first dimension; None must mean zeros. A training sample is
    `(tokens, targets, stream, continues)`. Its state is looked up by `stream`, not by its place in the batch, so any
    split into microbatches and ranks gives the same update. Evaluation starts each sample from None.
    """

    def __init__(self, model: nn.Module, generation: Generation | None = None) -> None:
        super().__init__(model, generation or Generation(_SAMPLE_LENGTH))
        self._streams = 0
        self._carried: Any = None  # the state that each stream's next window starts from
        self._reached: list[tuple[torch.Tensor, Any]] = []  # the streams and new state of each pass of this step
        self._own: torch.Tensor | None = None  # the streams that this rank trained on last

    def setup(self, info: DataInfo, outputs: Any) -> None:
        super().setup(info, outputs)
        self._streams = info.extra.get("streams") or 0

    def check_model(self, example: Batch, forward: Callable[[Batch], Any]) -> None:
        require_causal(self.model, example[0][:1], forward)

    def train_step(self, step: Stepper, batch: Batch) -> None:
        self._reached = []
        step.optimize(batch)
        # Only now, and the first pass wins: a retry or a second gradient must start where the first one did.
        for streams, state in reversed(self._reached):
            self._keep(streams, state)
        self._own = batch[2] if self._reached else None

    def forward(self, batch: Batch) -> torch.Tensor:
        if not isinstance(batch, tuple | list) or batch[0].ndim != 2 or batch[0].is_floating_point():
            raise InputError("A language model needs token numbers and their successors, as data=text_corpus gives.")
        carries = self.training and len(batch) == 4
        outputs = self.model(batch[0], self._recall(batch[2], batch[3]) if carries else None)
        if not isinstance(outputs, tuple) or len(outputs) != 2 or outputs[0].shape[:-1] != batch[0].shape:
            raise InputError("The model must return logits (batch, time, vocabulary) and a state, as char_lstm does.")
        if carries:
            self._reached.append((batch[2], map_columns(torch.Tensor.detach, outputs[1])))
        return outputs[0]

    def export_spec(self) -> NoReturn:
        raise InputError(
            "A recurrent language model carries a state from call to call, so it has no one graph. Export its "
            "weights with --format safetensors, or call trainctl.load(RUN).model(tokens, state) in Python."
        )

    def stream(self, prompt: list[int], settings: Generation) -> Iterator[int]:
        return recurrent_continuation(self.model, prompt, settings, self.codec)

    def callbacks(self) -> dict[str, Callback]:
        return {"streams": _Streams(self), "samples": _Samples(self)}

    def get_extra_state(self) -> dict[str, Any]:
        return {"carried": self._carried}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        device = next(self.parameters()).device
        self._carried, self._own = map_columns(lambda part: part.to(device, copy=True), state["carried"]), None

    def _recall(self, streams: torch.Tensor, continues: torch.Tensor) -> Any:
        def rows(table: torch.Tensor) -> torch.Tensor:
            return table[streams] * continues.view(-1, *[1] * (table.ndim - 1))

        return map_columns(rows, self._carried)

    def _keep(self, streams: torch.Tensor, state: Any) -> None:
        if any(len(part) != len(streams) for part in columns(state)):
            raise InputError("The model's state must have the samples along its first dimension. nn.LSTM's has not.")
        if self._carried is None:
            self._carried = map_columns(
                lambda part: torch.zeros(self._streams, *part.shape[1:], device=part.device), state
            )
        for table, part in zip(columns(self._carried), columns(state), strict=True):
            # A step that was skipped as non-finite must not spoil the steps after it.
            table.index_copy_(0, streams.to(table.device), part.to(table).nan_to_num(0, 0, 0))


class _Streams(Callback):
    """Sees to it that each step has one window of every stream, and each checkpoint the state of all of them."""

    def __init__(self, task: RecurrentLanguageModeling) -> None:
        self._task = task

    def on_fit_start(self, state: State) -> None:
        streams, sizes = self._task._streams, {state.clock.batch_size, *(n for _, n in state.clock.batch_schedule)}
        if streams and sizes != {streams}:
            raise InputError(
                f"The text is cut into {streams} streams, and each step continues every one, so 'batch_size' must be "
                f"{streams} throughout. To save memory, set microbatch_size."
            )
        if not streams and len(state.example) == 4:
            raise InputError("The data's samples name their streams, so its info.extra needs 'streams', their number.")

    def on_save(self, state: State) -> None:
        task, own = self._task, self._task._own
        if state.ranks.size > 1 and own is not None:
            mine = own.cpu(), map_columns(lambda table: table[own].cpu(), task._carried)
            for streams, carried in reversed(state.ranks.gather(mine)):  # a rank with no samples has rank 0's first
                task._keep(streams, carried)


class _Samples(Callback):
    """Logs text drawn from the model at each evaluation."""

    def __init__(self, task: RecurrentLanguageModeling) -> None:
        self._task = task

    def on_eval_end(self, state: State, metrics: dict[str, float]) -> None:
        if self._task.codec.size:
            state.log_text("samples", completions(state, [state.example[0][0].tolist()])[0])
