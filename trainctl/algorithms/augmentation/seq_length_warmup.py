"""Sequence-length warm-up (arXiv 2108.06084)."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from trainctl.algorithms.batches import input_tensors, require_independent_batches, try_batch
from trainctl.algorithms.timing import in_steps, positive, require_countable, share_of_run
from trainctl.core.batch import Batch, columns, map_columns
from trainctl.core.clock import Clock
from trainctl.core.draws import Draws
from trainctl.core.duration import Duration
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import PositiveInt
from trainctl.core.state import State
from trainctl.utils.errors import InputError


class SeqLengthWarmup(Algorithm):
    """Trains on short sequences first, and lengthens them by `step_size` tokens at a time over `duration`."""

    rank = 100
    varies_shapes = True

    def __init__(
        self,
        duration: Duration | str = "0.3dur",
        min_seq_length: PositiveInt = 8,
        max_seq_length: PositiveInt | None = None,
        step_size: PositiveInt = 8,
        truncate: bool = True,
        preserve_end_of_sequence: bool = False,
    ) -> None:
        if preserve_end_of_sequence and not truncate:
            raise InputError("seq_length_warmup: 'preserve_end_of_sequence' needs truncate=true.")
        self.duration = positive(duration, "algorithm.seq_length_warmup.duration")
        self.min_seq_length, self.max_seq_length, self.step_size = min_seq_length, max_seq_length, step_size
        self.truncate, self.preserve_end_of_sequence = truncate, preserve_end_of_sequence

    def start(self, state: State) -> None:
        name, example, self._clock = "seq_length_warmup", state.example, state.clock
        require_independent_batches(state, name)
        require_countable(state, name, duration=self.duration)
        ids, mask = _tokens(example)
        self._full = self.max_seq_length or ids.shape[1]
        if self.min_seq_length >= self._full:
            raise InputError(
                f"{name} has nothing to do: sequences have {self._full} tokens, it starts at {self.min_seq_length}. "
                f"Lower 'algorithm.{name}.min_seq_length' or, if lengths vary, set 'algorithm.{name}.max_seq_length'."
            )
        if self.truncate and "tok" in (self.duration.unit, state.clock.max_duration.unit):
            raise InputError(
                f"The clock counts tokens as they are loaded, even those that {name} cuts off. Give 'max_duration' and "
                f"the warm-up in other units than tok, or set algorithm.{name}.truncate=false."
            )
        if not self.truncate and not all(_per_token(column, ids, mask) for column in columns(example)):
            raise InputError(f"algorithm.{name}.truncate=false splits sequences, so it needs a label for each token.")
        shortest = self.shorten(example, self.min_seq_length)
        try_batch(state, shortest, f"{name} needs a model that takes sequences of {self.min_seq_length} tokens too")

    def cost(self, progress: float) -> float:
        end = share_of_run(self._clock, self.duration)
        done = progress / end if self.truncate and progress < end else 1.0
        return done + (1 - done) * self.min_seq_length / self._full

    def length(self, clock: Clock) -> int | None:
        """The most tokens that a sequence may have in this step."""
        steps = in_steps(clock, self.duration)
        if not math.isfinite(steps):  # it follows from the pace, and there is none before the first step
            return self.min_seq_length
        steps, growths = max(1, int(steps + 1e-9)), max(1, (self._full - self.min_seq_length) // self.step_size)
        if clock.step >= steps:
            return self.max_seq_length
        grown = clock.step // (steps // growths) if steps >= growths else clock.step * growths // steps
        return min(self._full, self.min_seq_length + self.step_size * grown)

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        length = self.length(state.clock)
        return batch if length is None else self.shorten(batch, length)

    def shorten(self, batch: Batch, length: int) -> Batch:
        ids, mask = _tokens(batch)
        if (width := ids.shape[1]) <= length:
            return batch
        places = self._places(torch.ones_like(ids) if mask is None else mask, length) if self.truncate else None

        def cut(column: Any) -> Any:
            if not _per_token(column, ids, mask):
                return column
            if places is None:
                return column[:, : width - width % length].reshape(-1, length).contiguous()
            return column.gather(1, places)

        return map_columns(cut, batch)

    def _places(self, mask: torch.Tensor, length: int) -> torch.Tensor:
        """The positions that each row keeps. They begin after any padding on the left."""
        real, positions = (mask != 0).long(), torch.arange(mask.shape[1], device=mask.device)
        places = real.argmax(1, keepdim=True).clamp(max=len(positions) - length) + positions[:length]
        if self.preserve_end_of_sequence:
            places[:, -1] = torch.maximum(places[:, -1], (real * positions).amax(1))
        return places


def _tokens(batch: Batch) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The token ids, and their attention mask if there is one."""
    inputs = batch[0] if isinstance(batch, tuple | list) else batch
    named = inputs if isinstance(inputs, Mapping) else {}
    for ids in (named.get("input_ids"), *input_tensors(batch)):
        if isinstance(ids, torch.Tensor) and ids.ndim == 2 and not ids.is_floating_point():
            mask = named.get("attention_mask")
            return ids, mask if getattr(mask, "shape", None) == ids.shape else None
    raise InputError("seq_length_warmup needs token ids, as whole numbers of shape (batch, length), and finds none.")


def _per_token(column: Any, ids: torch.Tensor, mask: torch.Tensor | None) -> bool:
    """Other floats than the mask may be labels that happen to be as many as the tokens."""
    shaped = isinstance(column, torch.Tensor) and column.shape == ids.shape
    return shaped and (column is mask or not column.is_floating_point())
