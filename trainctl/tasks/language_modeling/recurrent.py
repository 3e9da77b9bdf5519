"""Next-token prediction by a recurrent model, with truncated back-propagation through time."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from trainctl.core.batch import Batch, columns, map_columns
from trainctl.core.hooks import Callback
from trainctl.core.info import DataInfo
from trainctl.core.state import State
from trainctl.core.task import Loss, Stepper, Task
from trainctl.runtime.precision import at_least_float32
from trainctl.tasks.language_modeling.causality import require_causal
from trainctl.tasks.language_modeling.completions import completions
from trainctl.tasks.language_modeling.generation import Codec, Generation, prompts_in, recurrent_continuation
from trainctl.utils.errors import InputError

_IGNORED = -100
_SAMPLE_LENGTH = 300


class RecurrentLanguageModeling(Task):
    """The model is called as `model(tokens, state)`, and returns logits (batch, time, vocabulary) and a new state.

    A state is tensors with the samples along their first dimension; None must mean zeros. A training sample is
    `(tokens, targets, stream, continues)`. Its state is looked up by `stream`, not by its place in the batch, so any
    split into microbatches and ranks gives the same update. Evaluation starts each sample from None.
    """

    loss_decomposes = True

    def __init__(self, model: nn.Module, generation: Generation | None = None) -> None:
        super().__init__(model)
        self.generation, self._streams = generation or Generation(_SAMPLE_LENGTH), 0
        self._carried: Any = None  # the state that each stream's next window starts from
        self._reached: list[tuple[torch.Tensor, Any]] = []  # the streams and new state of each pass of this step
        self._own: torch.Tensor | None = None  # the streams that this rank trained on last

    def setup(self, info: DataInfo, outputs: Any) -> None:
        self._streams, self.codec = info.extra.get("streams") or 0, Codec(info.preprocessing)
        if outputs is not None and outputs.shape[-1] < (needed := info.extra.get("vocab_size", 0)):
            raise InputError(f"The model has {outputs.shape[-1]} outputs, but the data has {needed} tokens.")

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

    def loss(self, outputs: torch.Tensor, batch: Batch) -> Loss:
        total = F.cross_entropy(at_least_float32(outputs).flatten(0, 1), batch[1].flatten(), reduction="sum")
        return Loss(total, (batch[1] != _IGNORED).sum())

    def derived(self, means: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": torch.tensor(means["loss"], dtype=torch.float64).exp().item()} if "loss" in means else {}

    def count_tokens(self, batch: Batch) -> int:
        return batch[0].numel()

    def answer(self, inputs: Any, top_k: int = 1) -> list[dict[str, Any]]:
        """What follows each prompt, from an empty state."""
        return [{"prediction": self.generate(prompt + self.codec.separator)} for prompt in prompts_in(inputs)]

    def generate(self, prompt: list[int]) -> Any:
        return self.codec.after(prompt, list(self.stream(prompt, self.generation)))

    def stream(self, prompt: list[int], how: Generation) -> Iterator[int]:
        return recurrent_continuation(self.model, prompt, how, self.codec)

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
