"""What the tasks on dialogues and on preferences share."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import nn

from trainctl.core.batch import Batch
from trainctl.core.generative import Generation
from trainctl.core.info import DataInfo
from trainctl.data.chat.packing import PackedBatch
from trainctl.distributed.shards import is_sharded
from trainctl.models.frozen_linear import fuse_adapters
from trainctl.tasks.chat.exact_match import final_answer
from trainctl.tasks.chat.scoring import Scorer
from trainctl.tasks.language_modeling.causal import LanguageModeling
from trainctl.tasks.language_modeling.causality import require_causal
from trainctl.tasks.language_modeling.generation import is_hugging_face
from trainctl.utils.errors import InputError

_REPLY_TOKENS = 256
_CAUSALITY_TOKENS = 32


class ChatTask(LanguageModeling):
    """A task on `PackedBatch`es. A subclass gives the loss.

    Args:
        model: A causal language model.
        prompts: What to ask at each evaluation. None takes the first training prompt, and `[]` logs nothing.
        generation: The sampling settings, for those replies, for `exact_match_after` and for `predict`.
        exact_match_after: Have each evaluation generate the replies, and report how many have the reference's answer
            after this text. An empty text compares whole replies.
    """

    takes_preferences: ClassVar[bool]

    def __init__(
        self,
        model: nn.Module,
        prompts: list[str] | None = None,
        generation: Generation | None = None,
        exact_match_after: str | None = None,
    ) -> None:
        super().__init__(model, prompts, generation or Generation(_REPLY_TOKENS))
        self.exact_match_after = exact_match_after
        self.scorer = Scorer()
        fuse_adapters(model)

    def setup(self, info: DataInfo, outputs: Any) -> None:
        """Check the data against the task and the model."""
        if info.extra.get("holds_preferences") is not self.takes_preferences:
            wanted = "preferences" if self.takes_preferences else "dialogues"
            raise InputError(f"The task {type(self).__name__} needs data={wanted}.")
        super().setup(info, None)
        if not self._max_positions():
            self.context_length = info.preprocessing["sequence_length"] + self.generation.max_new_tokens
        if outputs is None:
            return
        longest = info.extra["longest_sequence"]
        limit = self._max_positions() or longest
        if longest - 1 > limit:
            raise InputError(
                f"A row has {longest:,} tokens, and the model {limit:,} positions. Lower data.sequence_length."
            )
        if self.exact_match_after is not None and any(map(is_sharded, self.parameters())):
            raise InputError("'task.exact_match_after' does not work with strategy=fsdp. Give it to `trainctl eval`.")

    def check_model(self, example: Batch, forward: Callable[[Batch], Any]) -> None:
        tokens = example.input_ids[None, :_CAUSALITY_TOKENS]
        require_causal(self.model, tokens, forward)
        self.scorer.choose_shortcuts(self.model, forward, self.codec.size, tokens.device)

    def networks(self) -> list[nn.Module]:
        model: Any = self.model
        return [model.base_model if is_hugging_face(model) and self.scorer.separates_head else model]

    def forward(self, batch: Batch) -> torch.Tensor:
        """Run the model.

        Args:
            batch: A `PackedBatch`, or plain tokens as `LanguageModeling` takes them.

        Returns:
            The log-probability of each target, of shape (targets,). For plain tokens, their logits.
        """
        return self.scorer(self.model, batch) if isinstance(batch, PackedBatch) else super().forward(batch)

    def count_tokens(self, batch: Batch) -> int:
        """Count the tokens of every sequence, also those that several share."""
        return sum(batch.lengths)

    def measure(self, outputs: Any, batch: Batch, metrics: Mapping[str, Any]) -> None:
        """With `exact_match_after`, generate each sample's last reply and compare its answer."""
        marker = self.exact_match_after
        if marker is None:
            return
        prompts, references = zip(*batch.prompts_and_replies(), strict=True)
        expected = [final_answer(self.codec.decode(tokens), marker) for tokens in references]
        if None in expected:
            ending = self.codec.decode(references[expected.index(None)])[-60:]
            raise InputError(
                f"'task.exact_match_after': a reference has no {marker!r}, or is cut before it. It ends: {ending!r}"
            )
        given = [final_answer(text, marker) for text in self.generate_all(list(prompts))]
        matches = sum(1 for answer, reference in zip(given, expected, strict=True) if answer == reference)
        self.log("exact_match", matches, len(expected))

    def answer(self, inputs: Any, top_k: int = 1) -> list[dict[str, Any]]:
        """Write the next turn of each prompt, or the last reply of each sample of a `PackedBatch`."""
        if not isinstance(inputs, PackedBatch):
            return super().answer(inputs, top_k)
        prompts = [prompt for prompt, _ in inputs.prompts_and_replies()]
        return [{"prediction": text} for text in self.generate_all(prompts)]

    def prompts_and_references(self, batch: Batch) -> list[tuple[list[int], list[int]]]:
        return list(batch.prompts_and_replies())

    def sample_prompt(self, example: Batch) -> list[int]:
        return self.prompts_and_references(example)[0][0]
