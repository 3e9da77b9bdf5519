"""Next-token prediction by a causal model."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from trainctl.core.batch import Batch
from trainctl.core.completions import BETWEEN_TEXTS, completions
from trainctl.core.generative import Generation, tokens_in
from trainctl.core.hooks import Callback
from trainctl.core.info import DataInfo
from trainctl.core.state import State
from trainctl.core.task import IGNORE_INDEX
from trainctl.runtime.hugging_face import without_padding
from trainctl.tasks.language_modeling.base import NextTokenTask
from trainctl.tasks.language_modeling.causality import require_causal
from trainctl.tasks.language_modeling.generation import continuation, is_hugging_face
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

_DEFAULT_PROMPT_TOKENS = 16


class LanguageModeling(NextTokenTask):
    """Next-token prediction by a causal model.

    A batch is `(tokens, targets)`, where a target of -100 is ignored. The tokens may come as `input_ids` with an
    `attention_mask`. Padding is on the right, where a causal model never attends to it.

    Args:
        model: Maps tokens of shape (batch, time) to logits of shape (batch, time, vocabulary). It must be causal.
        prompts: Texts to continue at each evaluation. None uses the start of the training data, and `[]` logs nothing.
        generation: The sampling settings, for those texts and for `predict`.
    """

    compiles_with_loss = True

    def __init__(
        self, model: nn.Module, prompts: list[str] | None = None, generation: Generation | None = None
    ) -> None:
        super().__init__(model, generation or Generation())
        self.prompts = prompts

    def setup(self, info: DataInfo, outputs: Any) -> None:
        super().setup(info, outputs)
        self._context_length = self._max_positions() or (info.input_shape or [1024])[0]

    def check_model(self, example: Batch, forward: Callable[[Batch], Any]) -> None:
        require_causal(self.model, tokens_in(example)[:1], forward)

    def forward(self, batch: Batch) -> torch.Tensor:
        """Compute the logits of each next token.

        Args:
            batch: `(tokens, targets)`, with integer tokens of shape (batch, time).

        Returns:
            Logits of shape (batch, time, vocabulary).
        """
        tokens = tokens_in(batch)
        limit = self._max_positions() or math.inf
        if tokens.shape[1] > limit:
            raise InputError(
                f"A sample has {tokens.shape[1]} tokens, and the model {limit} positions. Lower data.sequence_length."
            )
        if is_hugging_face(self.model):
            mask = {"attention_mask": without_padding(tokens)} if self.training else {}
            outputs = self.model(input_ids=tokens, use_cache=False, **mask)
        else:
            outputs = self.model(tokens)
        logits = getattr(outputs, "logits", outputs)
        if not isinstance(logits, torch.Tensor) or logits.shape[:-1] != tokens.shape:
            raise InputError("The model must return logits (batch, time, vocabulary), as model=hf_causal_lm does.")
        return logits

    def stream(self, prompt: list[int], settings: Generation) -> Iterator[int]:
        return continuation(self.model, prompt, settings, self.codec, self._context_length)

    def callbacks(self) -> dict[str, Callback]:
        return {"samples": _SampleLogger(self)}

    def _max_positions(self) -> int | None:
        return getattr(getattr(self.model, "config", None), "max_position_embeddings", None)


class _SampleLogger(Callback):
    """A callback that logs the completions of a few prompts at each evaluation, and prints the first."""

    def __init__(self, task: LanguageModeling) -> None:
        self._task = task

    def on_eval_end(self, state: State, metrics: dict[str, float]) -> None:
        task = self._task
        codec = task.codec
        if not codec.size or task.prompts == []:
            return
        if task.prompts:
            prompts = [codec.encode(text) + codec.separator for text in task.prompts]
        else:
            prompts = [_first_prompt(state.example)]
        samples = list(zip(map(codec.decode, prompts), completions(state, prompts), strict=True))
        state.log_text("samples", BETWEEN_TEXTS.join(prompt + completion for prompt, completion in samples))
        if state.ranks.rank == 0 and state.settings.display != "none":
            prompt, completion = samples[0]
            log.info(f"  {prompt[-60:]!r} -> {completion[:200]!r}")


def _first_prompt(example: Batch) -> list[int]:
    """Return the first training sample's tokens up to its response, or its first few tokens if it is plain text."""
    first_target = int((example[1][0] != IGNORE_INDEX).int().argmax())
    length = first_target + 1 if first_target else _DEFAULT_PROMPT_TOKENS
    return tokens_in(example)[0, :length].tolist()
