"""The base class of the causal and the recurrent language-modelling tasks."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from trainctl.core.batch import Batch
from trainctl.core.generative import Generation, GenerativeTask
from trainctl.core.info import DataInfo
from trainctl.core.task import IGNORE_INDEX, Loss
from trainctl.data.text.codec import TextCodec
from trainctl.runtime.precision import at_least_float32
from trainctl.utils.errors import InputError

_LARGEST_EXPONENT = 700  # `math.exp` overflows a little above this


class NextTokenTask(GenerativeTask):
    """Next-token prediction, with cross-entropy and perplexity.

    A subclass's `forward` returns logits of shape (batch, time, vocabulary).

    Args:
        model: The language model.
        generation: The sampling settings, for logged samples and for `predict`.
    """

    codec: TextCodec
    loss_decomposes = True

    def __init__(self, model: nn.Module, generation: Generation) -> None:
        super().__init__(model)
        self.generation = generation

    def setup(self, info: DataInfo, outputs: Any) -> None:
        """Check the logits against the data's vocabulary, and build the codec."""
        vocab_size = info.extra.get("vocab_size", 0)
        if outputs is not None and outputs.shape[-1] < vocab_size:
            raise InputError(f"The model has {outputs.shape[-1]} outputs, but the data has {vocab_size} tokens.")
        self.codec = TextCodec(info.preprocessing)

    def loss(self, outputs: torch.Tensor, batch: Batch) -> Loss:
        """Compute the cross-entropy.

        Args:
            outputs: Logits of shape (batch, time, vocabulary).
            batch: Its targets have shape (batch, time). A target of -100 is ignored.

        Returns:
            The summed loss, and the number of targets that are not ignored.
        """
        targets = batch[1]
        if getattr(targets, "shape", None) != outputs.shape[:-1]:
            raise InputError("A language model needs a target for each token, as data=text_corpus gives.")
        total = F.cross_entropy(at_least_float32(outputs).flatten(0, 1), targets.flatten(), reduction="sum")
        return Loss(total, (targets != IGNORE_INDEX).sum())

    def derived(self, means: Mapping[str, float]) -> dict[str, float]:
        """Compute the perplexity from the mean loss."""
        if "loss" not in means:
            return {}
        return {"perplexity": math.exp(min(means["loss"], _LARGEST_EXPONENT))}

    def count_tokens(self, batch: Batch) -> int:
        """Count the input tokens, without those that an `attention_mask` marks as padding."""
        inputs = batch[0]
        return int(inputs["attention_mask"].sum()) if isinstance(inputs, Mapping) else inputs.numel()
