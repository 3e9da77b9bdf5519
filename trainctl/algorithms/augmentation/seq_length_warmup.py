"""Sequence-length warm-up (arXiv 2108.06084)."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from trainctl.algorithms.batches import input_tensors, require_independent_batches, try_batch
from trainctl.algorithms.timing import fraction_of_run, in_steps, positive, require_countable
from trainctl.core.batch import Batch, columns, map_columns
from trainctl.core.clock import Clock
from trainctl.core.draws import Draws
from trainctl.core.duration import Duration
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import PositiveInt
from trainctl.core.state import State
from trainctl.utils.errors import InputError


class SeqLengthWarmup(Algorithm):
    """Sequence-length warm-up: training starts on short sequences and lengthens them in equal stages.

    This gives a language model a cheaper and steadier start. Ids, the attention mask and per-token labels are cut
    alike, and left padding is cut first. Memory use peaks only when the warm-up ends, which `microbatch_size=auto`
    allows for. Paper: arXiv 2108.06084.

    Set `max_seq_length` if lengths vary. A run that is measured in `tok` needs `truncate=false`.

    Args:
        duration: The time until the full length is reached.
        min_seq_length: Tokens at the start.
        max_seq_length: The full length, to which longer sequences stay cut. None grows to the length of the first two
            samples and then stops cutting.
        step_size: Tokens added per stage.
        truncate: Cut off the rest of a sequence. False folds it into several rows and drops only the remainder, which
            needs a label for each token.
        preserve_end_of_sequence: Keep each row's last real token, such as `[SEP]`, as its last.
    """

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
        self.min_seq_length = min_seq_length
        self.max_seq_length = max_seq_length
        self.step_size = step_size
        self.truncate = truncate
        self.preserve_end_of_sequence = preserve_end_of_sequence

    def start(self, state: State) -> None:
        name = "seq_length_warmup"
        example = state.example
        self._clock = state.clock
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
        if not self.truncate and not all(_is_per_token(column, ids, mask) for column in columns(example)):
            raise InputError(f"algorithm.{name}.truncate=false splits sequences, so it needs a label for each token.")
        shortest = self.shorten(example, self.min_seq_length)
        try_batch(state, shortest, f"{name} needs a model that takes sequences of {self.min_seq_length} tokens too")

    def cost(self, progress: float) -> float:
        end = fraction_of_run(self._clock, self.duration)
        done = progress / end if self.truncate and progress < end else 1.0
        return done + (1 - done) * self.min_seq_length / self._full

    def length(self, clock: Clock) -> int | None:
        """Return the most tokens that a sequence may have in this step, or None for no limit."""
        steps = in_steps(clock, self.duration)
        if not math.isfinite(steps):  # it depends on the run's speed, which is unknown before the first step
            return self.min_seq_length
        steps = max(1, int(steps + 1e-9))
        stages = max(1, (self._full - self.min_seq_length) // self.step_size)
        if clock.step >= steps:
            return self.max_seq_length
        stage = clock.step // (steps // stages) if steps >= stages else clock.step * stages // steps
        return min(self._full, self.min_seq_length + self.step_size * stage)

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        length = self.length(state.clock)
        return batch if length is None else self.shorten(batch, length)

    def shorten(self, batch: Batch, length: int) -> Batch:
        """Truncate or fold the ids, the attention mask and per-token labels to `length` tokens."""
        ids, mask = _tokens(batch)
        width = ids.shape[1]
        if width <= length:
            return batch
        kept = None
        if self.truncate:
            kept = self._kept_positions(torch.ones_like(ids) if mask is None else mask, length)

        def cut(column: Any) -> Any:
            if not _is_per_token(column, ids, mask):
                return column
            if kept is None:
                return column[:, : width - width % length].reshape(-1, length).contiguous()
            return column.gather(1, kept)

        return map_columns(cut, batch)

    def _kept_positions(self, mask: torch.Tensor, length: int) -> torch.Tensor:
        """Return the (batch, length) positions that each row keeps. They begin after any padding on the left."""
        real = (mask != 0).long()
        positions = torch.arange(mask.shape[1], device=mask.device)
        kept = real.argmax(1, keepdim=True).clamp(max=len(positions) - length) + positions[:length]
        if self.preserve_end_of_sequence:
            kept[:, -1] = torch.maximum(kept[:, -1], (real * positions).amax(1))
        return kept


def _tokens(batch: Batch) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the token ids, and their attention mask if there is one."""
    inputs = batch[0] if isinstance(batch, tuple | list) else batch
    named = inputs if isinstance(inputs, Mapping) else {}
    for ids in (named.get("input_ids"), *input_tensors(batch)):
        if isinstance(ids, torch.Tensor) and ids.ndim == 2 and not ids.is_floating_point():
            mask = named.get("attention_mask")
            return ids, mask if getattr(mask, "shape", None) == ids.shape else None
    raise InputError("seq_length_warmup needs token ids, as whole numbers of shape (batch, length), and finds none.")


def _is_per_token(column: Any, ids: torch.Tensor, mask: torch.Tensor | None) -> bool:
    """Return whether `column` has a value for each token.

    Floats other than the mask do not count, since they may be labels that happen to be as many as the tokens.
    """
    shaped = isinstance(column, torch.Tensor) and column.shape == ids.shape
    return shaped and (column is mask or not column.is_floating_point())
