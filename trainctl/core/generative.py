"""The interface of tasks that write text, token by token."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch

from trainctl.core.batch import Batch
from trainctl.core.outputs import OutputSpec
from trainctl.core.schema import Fraction, NonNegative, PositiveInt
from trainctl.core.task import IGNORE_INDEX, Task
from trainctl.utils.errors import InputError

_PROMPT_TOKENS = 16  # taken from the start of plain text


@dataclass(frozen=True)
class Generation:
    """The settings of sampling.

    Attributes:
        max_new_tokens: The most tokens to write.
        temperature: 0 always takes the likeliest token. None is 0 for responses, and 0.8 for plain text, where 0 tends
            to loop.
        top_p: Sample only among the likeliest tokens that together have this probability.
        seed: For a generator of the text's own, so that writing disturbs no training.
    """

    max_new_tokens: PositiveInt = 48
    temperature: NonNegative | None = None
    top_p: Fraction = 0.95
    seed: int = 0

    def temperature_for(self, responds: bool) -> float:
        """Return the temperature, or its default for a model that answers prompts or continues plain text."""
        if self.temperature is not None:
            return self.temperature
        return 0 if responds else 0.8


class Codec(Protocol):
    """Converts between text and tokens."""

    size: int
    """The number of tokens, or 0 if the data does not say what they mean."""
    end: int | None
    """The token that ends a text."""
    responds: bool
    """Whether the model was trained on prompts with responses, and not on plain text."""
    separator: list[int]
    """The tokens between a prompt and its response."""

    def encode(self, text: str) -> list[int]:
        """Return the tokens of a text."""

    def decode(self, tokens: list[int]) -> str:
        """Return the text of some tokens."""

    def after(self, prompt: list[int], new: list[int]) -> Any:
        """Return the text that `new` adds to `prompt`, or `new` itself where tokens have no text."""


class GenerativeTask(Task):
    """A task whose prediction is text. A subclass sets `codec` and `generation`, and implements `stream`.

    A batch starts with `(tokens, targets)`, both of shape (batch, time). The tokens may come as `input_ids` with an
    `attention_mask`, padded on the right.
    """

    codec: Codec
    """Converts between text and tokens."""
    generation: Generation
    """The settings of sampling, as under `task.generation`."""
    context_length: int | None = None
    """The most tokens that the model can read at once, if it has such a limit."""
    predict_options: ClassVar[tuple[str, ...]] = ("generation",)

    def stream(self, prompt: list[int], settings: Generation) -> Iterator[int]:
        """Yield the tokens that follow `prompt`, each after one forward pass, up to the end of the text."""
        raise NotImplementedError

    def generate(self, prompt: list[int]) -> Any:
        """Return the text that follows `prompt`."""
        return self.codec.after(prompt, list(self.stream(prompt, self.generation)))

    def generate_all(self, prompts: list[list[int]]) -> list[Any]:
        """Return the text that follows each prompt. Override it to generate in batches."""
        return [self.generate(prompt) for prompt in prompts]

    def answer(self, inputs: Any, top_k: int = 1) -> list[dict[str, Any]]:
        """Continue each prompt. An answer does not depend on its neighbours."""
        prompts = [prompt + self.codec.separator for prompt in _prompts_in(inputs)]
        return [{"prediction": text} for text in self.generate_all(prompts)]

    def output_spec(self) -> OutputSpec:
        return OutputSpec("text")

    def prompts_and_references(self, batch: Batch) -> list[tuple[list[int], list[int]]]:
        """Split each sample into a prompt and what should follow: its response, or else the rest of its text."""
        samples = zip(tokens_in(batch).tolist(), batch[1].tolist(), strict=True)
        return [self._prompt_and_reference(tokens, targets) for tokens, targets in samples]

    def labels(self, batch: Batch) -> list[Any]:
        """Return the text that should follow each prompt."""
        return [self.codec.after(prompt, reference) for prompt, reference in self.prompts_and_references(batch)]

    def _prompt_and_reference(self, tokens: list[int], targets: list[int]) -> tuple[list[int], list[int]]:
        scored = [position for position, target in enumerate(targets) if target != IGNORE_INDEX] or [0]
        if self.codec.responds:
            return tokens[: scored[0] + 1], [target for target in targets if target != IGNORE_INDEX]
        tokens = tokens[: scored[-1] + 1]
        cut = max(1, min(_PROMPT_TOKENS, len(tokens) // 2))
        return tokens[:cut], tokens[cut : cut + self.generation.max_new_tokens]


def tokens_in(batch: Batch) -> torch.Tensor:
    """Return a batch's input tokens, of shape (batch, time)."""
    inputs = batch[0] if isinstance(batch, tuple | list) else None
    tokens = inputs.get("input_ids") if isinstance(inputs, Mapping) else inputs
    if not isinstance(tokens, torch.Tensor) or tokens.ndim != 2 or tokens.is_floating_point():
        raise InputError("A language model needs token numbers and their successors, as data=text_corpus gives.")
    return tokens


def _prompts_in(inputs: Any) -> list[list[int]]:
    """Return a batch's rows of tokens, without their padding."""
    tokens = tokens_in((inputs,)).tolist()
    if not isinstance(inputs, Mapping) or "attention_mask" not in inputs:
        return tokens
    lengths = inputs["attention_mask"].sum(1).tolist()
    return [row[:length] for row, length in zip(tokens, lengths, strict=True)]
