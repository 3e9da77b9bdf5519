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
    """Next-token prediction by a recurrent model whose state carries over between steps.

    A training sample is `(tokens, targets, stream, continues)`. Its state is looked up by `stream`, not by its index in
    the batch, so any split into microbatches and ranks gives the same update. Evaluation starts each sample from None.

    Args:
        model: Called as `model(tokens, state)`. It returns logits of shape (batch, time, vocabulary) and a new state.
            A state is tensors with the samples along their first dimension, and None must mean zeros.
        generation: The sampling settings, for the text logged at each evaluation and for `predict`.
    """

    def __init__(self, model: nn.Module, generation: Generation | None = None) -> None:
        super().__init__(model, generation or Generation(_SAMPLE_LENGTH))
        self._num_streams = 0
        self._carried: Any = None  # the state that each stream's next window starts from
        self._new_states: list[tuple[torch.Tensor, Any]] = []  # (streams, state) of each forward pass in this step
        self._local_streams: torch.Tensor | None = None  # the streams that this rank trained on last

    def setup(self, info: DataInfo, outputs: Any) -> None:
        super().setup(info, outputs)
        self._num_streams = info.extra.get("streams") or 0

    def check_model(self, example: Batch, forward: Callable[[Batch], Any]) -> None:
        require_causal(self.model, example[0][:1], forward)

    def train_step(self, step: Stepper, batch: Batch) -> None:
        """Make one update, then store the state that each stream reached."""
        self._new_states = []
        step.optimize(batch)
        # States are stored after the update, since a retry or a second gradient must start where the first one did.
        # In reverse order, the first forward pass's state is the one that stays.
        for streams, state in reversed(self._new_states):
            self._store_state(streams, state)
        self._local_streams = batch[2] if self._new_states else None

    def forward(self, batch: Batch) -> torch.Tensor:
        """Compute the logits of each next token, in training from each stream's carried state.

        Args:
            batch: `(tokens, targets)`, both of shape (batch, time). In training `stream` and `continues` may follow,
                both of shape (batch,).

        Returns:
            Logits of shape (batch, time, vocabulary).
        """
        if not isinstance(batch, tuple | list) or batch[0].ndim != 2 or batch[0].is_floating_point():
            raise InputError("A language model needs token numbers and their successors, as data=text_corpus gives.")
        carries = self.training and len(batch) == 4
        outputs = self.model(batch[0], self._initial_state(batch[2], batch[3]) if carries else None)
        if not isinstance(outputs, tuple) or len(outputs) != 2 or outputs[0].shape[:-1] != batch[0].shape:
            raise InputError("The model must return logits (batch, time, vocabulary) and a state, as char_lstm does.")
        if carries:
            self._new_states.append((batch[2], map_columns(torch.Tensor.detach, outputs[1])))
        return outputs[0]

    def export_spec(self) -> NoReturn:
        raise InputError(
            "A recurrent language model carries a state from call to call, so it has no one graph. Export its "
            "weights with --format safetensors, or call trainctl.load(RUN).model(tokens, state) in Python."
        )

    def stream(self, prompt: list[int], settings: Generation) -> Iterator[int]:
        return recurrent_continuation(self.model, prompt, settings, self.codec)

    def callbacks(self) -> dict[str, Callback]:
        return {"streams": _StreamSync(self), "samples": _SampleLogger(self)}

    def get_extra_state(self) -> dict[str, Any]:
        return {"carried": self._carried}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        device = next(self.parameters()).device
        self._carried = map_columns(lambda part: part.to(device, copy=True), state["carried"])
        self._local_streams = None

    def _initial_state(self, streams: torch.Tensor, continues: torch.Tensor) -> Any:
        """Return the carried state of each of `streams`, zeroed where `continues` is false."""

        def rows(table: torch.Tensor) -> torch.Tensor:
            return table[streams] * continues.view(-1, *[1] * (table.ndim - 1))

        return map_columns(rows, self._carried)

    def _store_state(self, streams: torch.Tensor, state: Any) -> None:
        """Write the rows of `state` into the carried state of `streams`."""
        if any(len(part) != len(streams) for part in columns(state)):
            raise InputError("The model's state must have the samples along its first dimension. nn.LSTM's has not.")
        if self._carried is None:
            self._carried = map_columns(
                lambda part: torch.zeros(self._num_streams, *part.shape[1:], device=part.device), state
            )
        for table, part in zip(columns(self._carried), columns(state), strict=True):
            # A step that was skipped as non-finite must not spoil the steps after it.
            table.index_copy_(0, streams.to(table.device), part.to(table).nan_to_num(0, 0, 0))


class _StreamSync(Callback):
    """A callback that checks that each step has one window of every stream, and all-gathers their states for a save."""

    def __init__(self, task: RecurrentLanguageModeling) -> None:
        self._task = task

    def on_fit_start(self, state: State) -> None:
        streams = self._task._num_streams
        batch_sizes = {state.clock.batch_size, *(size for _, size in state.clock.batch_schedule)}
        if streams and batch_sizes != {streams}:
            raise InputError(
                f"The text is cut into {streams} streams, and each step continues every one, so 'batch_size' must be "
                f"{streams} throughout. To save memory, set microbatch_size."
            )
        if not streams and len(state.example) == 4:
            raise InputError("The data's samples name their streams, so its info.extra needs 'streams', their number.")

    def on_save(self, state: State) -> None:
        task = self._task
        local_streams = task._local_streams
        if state.ranks.size > 1 and local_streams is not None:
            local_state = map_columns(lambda table: table[local_streams].cpu(), task._carried)
            per_rank = state.ranks.gather((local_streams.cpu(), local_state))
            # A rank without samples holds a copy of rank 0's first, so rank 0's states are stored last.
            for streams, carried in reversed(per_rank):
                task._store_state(streams, carried)


class _SampleLogger(Callback):
    """A callback that logs generated text at each evaluation."""

    def __init__(self, task: RecurrentLanguageModeling) -> None:
        self._task = task

    def on_eval_end(self, state: State, metrics: dict[str, float]) -> None:
        if self._task.codec.size:
            state.log_text("samples", completions(state, [state.example[0][0].tolist()])[0])
