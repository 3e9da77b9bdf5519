"""Next-token prediction by a causal model."""

import math
from collections.abc import Callable, Iterator, Mapping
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
from trainctl.tasks.language_modeling.documents import agrees, attention_span, document_mask, each_document_alone
from trainctl.tasks.language_modeling.generation import continuation, continuations, is_hugging_face, stop_tokens
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

_DEFAULT_PROMPT_TOKENS = 16

_ANY_PROMPT = "qzq"


class LanguageModeling(NextTokenTask):
    """Next-token prediction by a causal model.

    A batch is `(tokens, targets)`, where a target of -100 is ignored. The tokens may come as `input_ids` with an
    `attention_mask`. Padding is on the right, where a causal model never attends to it. With `position_ids` that
    restart at 0, a row holds several documents, and none attends to another.

    Args:
        model: Maps tokens of shape (batch, time) to logits of shape (batch, time, vocabulary). It must be causal.
        prompts: Texts to continue at each evaluation. None uses the start of the training data, and `[]` logs nothing.
        generation: The sampling settings, for those texts and for `predict`.
    """

    compiles_with_loss = True
    context_length: int

    def __init__(
        self, model: nn.Module, prompts: list[str] | None = None, generation: Generation | None = None
    ) -> None:
        super().__init__(model, generation or Generation())
        self.prompts = prompts
        self._masks_documents = False  # whether the model keeps documents apart by a mask, which `check_model` tests

    def setup(self, info: DataInfo, outputs: Any) -> None:
        super().setup(info, outputs)
        self.context_length = self._max_positions() or (info.input_shape or [1024])[0]
        if "start_ids" in info.preprocessing.get("tokenizer", {}):  # a run in format 1 stops where it did
            self.codec.stops |= set(stop_tokens(info.architecture))

    def check_model(self, example: Batch, forward: Callable[[Batch], Any]) -> None:
        require_causal(self.model, tokens_in(example)[:1], forward)
        if _position_ids(example) is not None:
            self._choose_document_mask(tokens_in(example), forward)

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
        position_ids = _position_ids(batch)
        if position_ids is None:
            return self._logits(tokens)
        if self._masks_documents and tokens.shape[1] <= attention_span(self.model):
            return self._logits(tokens, position_ids=position_ids, attention_mask=document_mask(position_ids))
        return each_document_alone(self._logits, tokens, position_ids)

    def stream(self, prompt: list[int], settings: Generation) -> Iterator[int]:
        return continuation(self.model, prompt, settings, self.codec, self.context_length)

    def generate_all(self, prompts: list[list[int]]) -> list[Any]:
        kind = type(self)
        if kind.stream is not LanguageModeling.stream or kind.generate is not LanguageModeling.generate:
            return super().generate_all(prompts)
        new_tokens = continuations(self.model, prompts, self.generation, self.codec, self.context_length)
        return [self.codec.after(prompt, new) for prompt, new in zip(prompts, new_tokens, strict=True)]

    def sample_prompt(self, example: Batch) -> list[int]:
        """Return the first training sample's tokens up to its response, or its first few tokens if it is plain text."""
        first_target = int((example[1][0] != IGNORE_INDEX).int().argmax())
        length = first_target + 1 if first_target else _DEFAULT_PROMPT_TOKENS
        return tokens_in(example)[0, :length].tolist()

    def callbacks(self) -> dict[str, Callback]:
        return {"samples": _SampleLogger(self)}

    def _logits(self, tokens: torch.Tensor, **options: torch.Tensor) -> torch.Tensor:
        if is_hugging_face(self.model):
            mask = {"attention_mask": without_padding(tokens)} if self.training else {}
            outputs = self.model(input_ids=tokens, use_cache=False, **(mask | options))
        else:
            outputs = self.model(tokens)
        logits = getattr(outputs, "logits", outputs)
        if not isinstance(logits, torch.Tensor) or logits.shape[:-1] != tokens.shape:
            raise InputError("The model must return logits (batch, time, vocabulary), as model=hf_causal_lm does.")
        return logits

    def _choose_document_mask(self, example: torch.Tensor, forward: Callable[[Batch], Any]) -> None:
        """Use a mask if two short documents then give what each gives alone. Recurrent layers, for one, ignore it."""
        if not is_hugging_face(self.model) or example.is_meta or example.shape[1] < 4:
            return
        length = min(4, example.shape[1] // 2)
        positions = torch.arange(2 * length, device=example.device)[None]
        tokens = positions % max(2, self.codec.size)
        two_documents = ({"input_ids": tokens, "position_ids": positions % length}, None)
        alone = forward(two_documents)
        as_one = forward((tokens, None))
        self._masks_documents = True
        try:
            self._masks_documents = agrees(forward(two_documents), alone, as_one)
        except (TypeError, ValueError, RuntimeError, IndexError):  # it takes no such mask
            self._masks_documents = False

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
            prompts = [task.sample_prompt(state.example)]
        samples = list(zip(map(codec.decode, prompts), completions(state, prompts), strict=True))
        state.log_text("samples", BETWEEN_TEXTS.join(prompt + completion for prompt, completion in samples))
        if state.ranks.rank == 0 and state.settings.display != "none":
            prompt, completion = samples[0]
            if codec.responds:  # leave out what a template writes around every prompt
                before, _, after = codec.decode(codec.encode(_ANY_PROMPT)).partition(_ANY_PROMPT)
                prompt = prompt.removeprefix(before).removesuffix(after)
            shown = prompt if len(prompt) <= 60 else "..." + prompt[-57:]
            log.info(f"  {'sample' if task.prompts else 'training sample'}: {shown!r} -> {completion[:200]!r}")


def _position_ids(batch: Batch) -> torch.Tensor | None:
    return batch[0].get("position_ids") if isinstance(batch[0], Mapping) else None
