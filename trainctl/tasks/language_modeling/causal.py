"""Next-token prediction by a causal model."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from trainctl.core.batch import Batch
from trainctl.core.hooks import Callback
from trainctl.core.info import DataInfo
from trainctl.core.state import State
from trainctl.core.task import Loss, Task
from trainctl.runtime.hugging_face import without_padding
from trainctl.runtime.precision import at_least_float32
from trainctl.tasks.language_modeling.causality import require_causal
from trainctl.tasks.language_modeling.completions import BETWEEN_TEXTS, completions
from trainctl.tasks.language_modeling.generation import (
    Codec,
    Generation,
    continuation,
    is_hugging_face,
    prompts_in,
    tokens_in,
)
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

_IGNORED = -100
_OWN_PROMPT = 16  # tokens


class LanguageModeling(Task):
    """The model maps tokens (batch, time) to logits (batch, time, vocabulary), and must not look ahead.

    A batch is `(tokens, targets)`, where a target of -100 does not count. The tokens may come as `input_ids` with an
    `attention_mask`. Padding is on the right, where a causal model never sees it.
    """

    loss_decomposes = True
    compiles_with_loss = True

    def __init__(
        self, model: nn.Module, prompts: list[str] | None = None, generation: Generation | None = None
    ) -> None:
        super().__init__(model)
        self.prompts, self.generation = prompts, generation or Generation()

    def setup(self, info: DataInfo, outputs: Any) -> None:
        if outputs is not None and outputs.shape[-1] < (needed := info.extra.get("vocab_size", 0)):
            raise InputError(f"The model has {outputs.shape[-1]} outputs, but the data has {needed} tokens.")
        self.codec = Codec(info.preprocessing)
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

    def loss(self, outputs: torch.Tensor, batch: Batch) -> Loss:
        if getattr(batch[1], "shape", None) != outputs.shape[:-1]:
            raise InputError("A language model needs a target for each token, as data=text_corpus gives.")
        total = F.cross_entropy(at_least_float32(outputs).flatten(0, 1), batch[1].flatten(), reduction="sum")
        return Loss(total, (batch[1] != _IGNORED).sum())

    def derived(self, means: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(means["loss"], 700))} if "loss" in means else {}

    def count_tokens(self, batch: Batch) -> int:
        return int(batch[0]["attention_mask"].sum()) if isinstance(batch[0], Mapping) else batch[0].numel()

    def answer(self, inputs: Any, top_k: int = 1) -> list[dict[str, Any]]:
        """What follows each prompt. They go one at a time, so that an answer does not depend on its neighbours."""
        return [{"prediction": self.generate(prompt + self.codec.separator)} for prompt in prompts_in(inputs)]

    def generate(self, prompt: list[int]) -> Any:
        return self.codec.after(prompt, list(self.stream(prompt, self.generation)))

    def stream(self, prompt: list[int], how: Generation) -> Iterator[int]:
        return continuation(self.model, prompt, how, self.codec, self._context)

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
    first_target = int((example[1][0] != _IGNORED).int().argmax())
    return tokens_in(example)[0, : first_target + 1 if first_target else _OWN_PROMPT].tolist()
