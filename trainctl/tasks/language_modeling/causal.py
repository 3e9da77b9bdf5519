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

_OWN_PROMPT = 16  # tokens


class LanguageModeling(NextTokenTask):
    """The model maps tokens (batch, time) to logits (batch, time, vocabulary), and must not look ahead.

    A batch is `(tokens, targets)`, where a target of -100 does not count. The tokens may come as `input_ids` with an
    `attention_mask`. Padding is on the right, where a causal model never sees it.
    """

    compiles_with_loss = True

    def __init__(
        self, model: nn.Module, prompts: list[str] | None = None, generation: Generation | None = None
    ) -> None:
        super().__init__(model, generation or Generation())
        self.prompts = prompts

    def setup(self, info: DataInfo, outputs: Any) -> None:
        super().setup(info, outputs)
        self._context = self._positions() or (info.input_shape or [1024])[0]

    def check_model(self, example: Batch, forward: Callable[[Batch], Any]) -> None:
        require_causal(self.model, tokens_in(example)[:1], forward)

    def forward(self, batch: Batch) -> torch.Tensor:
        tokens = tokens_in(batch)
        if tokens.shape[1] > (limit := self._positions() or math.inf):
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
        return continuation(self.model, prompt, settings, self.codec, self._context)

    def callbacks(self) -> dict[str, Callback]:
        return {"samples": _Samples(self)}

    def _positions(self) -> int | None:
        return getattr(getattr(self.model, "config", None), "max_position_embeddings", None)


class _Samples(Callback):
    """What the model makes of a few prompts, shown and logged at each evaluation."""

    def __init__(self, task: LanguageModeling) -> None:
        self._task = task

    def on_eval_end(self, state: State, metrics: dict[str, float]) -> None:
        task, codec = self._task, self._task.codec
        if not codec.size or task.prompts == []:
            return
        prompts = [codec.encode(text) + codec.separator for text in task.prompts or ()] or [
            _first_prompt(state.example)
        ]
        shown = list(zip(map(codec.decode, prompts), completions(state, prompts), strict=True))
        state.log_text("samples", BETWEEN_TEXTS.join(map("".join, shown)))
        if state.ranks.rank == 0 and state.settings.display != "none":
            log.info(f"  {shown[0][0][-60:]!r} -> {shown[0][1][:200]!r}")


def _first_prompt(example: Batch) -> list[int]:
    """The first training sample up to its response, or else its start."""
    first_target = int((example[1][0] != IGNORE_INDEX).int().argmax())
    return tokens_in(example)[0, : first_target + 1 if first_target else _OWN_PROMPT].tolist()
