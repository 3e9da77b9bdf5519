"""The log-probabilities that a causal model gives to the targets of a packed batch.

The plain way pads the sequences and takes all their logits. Two shortcuts are each tried on the model at the start,
and used only if they give the same: running it on the packed row, and applying its head only where there is a target.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from trainctl.core.batch import Batch, to_device
from trainctl.data.chat.packing import ChatSample, PackedBatch, TokenSequence, pack
from trainctl.runtime.hugging_face import without_padding
from trainctl.tasks.chat.attention import packed_inputs, use_own_attention, use_packed_attention
from trainctl.tasks.chat.head import log_probs, target_log_probs
from trainctl.tasks.language_modeling.documents import agrees, attention_span
from trainctl.tasks.language_modeling.generation import is_hugging_face

_PROBE_LENGTHS = (9, 6, 12)


class Scorer:
    """Computes the log-probabilities of targets.

    Attributes:
        packs: Whether the model runs on the packed row.
        separates_head: Whether its logits are just its head's outputs, so that the two can be run apart.
    """

    def __init__(self) -> None:
        self.packs = False
        self.separates_head = False

    def __call__(self, model: Any, batch: PackedBatch) -> torch.Tensor:
        """Return the log-probability of each of the batch's targets, of shape (targets,)."""
        if self.packs and max(batch.lengths) <= attention_span(model):
            inputs = packed_inputs(batch)
            predictors = batch.predictors
        else:
            tokens = batch.input_ids[batch.unpack]
            inputs = {"input_ids": tokens, "attention_mask": without_padding(tokens)}
            predictors = batch.repack[batch.predictors]
        if self.separates_head:
            hidden = model.base_model(**inputs, use_cache=False)[0].flatten(0, 1).index_select(0, predictors)
            return target_log_probs(model.get_output_embeddings(), hidden, batch.targets, model.config.vocab_size)
        outputs = model(**inputs, use_cache=False) if is_hugging_face(model) else model(inputs["input_ids"])
        logits = getattr(outputs, "logits", outputs)
        return log_probs(logits.flatten(0, 1).index_select(0, predictors), batch.targets)

    def choose_shortcuts(
        self, model: Any, forward: Callable[[Batch], Any], vocab_size: int, device: torch.device
    ) -> None:
        """Try each shortcut. `forward` runs the task, and so this scorer, on a batch."""
        self.packs = False
        self.separates_head = False
        if not is_hugging_face(model):
            return
        batch = to_device(_probe(vocab_size, context=0), device)
        self.separates_head = _logits_are_the_heads(model, lambda: forward((batch.input_ids[None], None)))
        plain = forward(batch)
        in_other_context = forward(to_device(_probe(vocab_size, context=1), device))
        if not use_packed_attention(model):
            return
        self.packs = True
        try:
            self.packs = agrees(forward(batch), plain, in_other_context)
        except (TypeError, ValueError, RuntimeError, IndexError):
            self.packs = False
        if not self.packs:
            use_own_attention(model)


def _probe(vocab_size: int, context: int) -> PackedBatch:
    """Make a few short sequences that begin alike. `context` chooses that beginning, which is not trained."""
    rng = np.random.default_rng(0)
    samples = []
    for length in _PROBE_LENGTHS:
        ids = rng.integers(vocab_size, size=length)
        ids[:2] = (np.arange(2) + 2 * context) % vocab_size
        samples.append(ChatSample([TokenSequence(ids, np.arange(length) > 2)], key=0))
    return pack(samples)


def _logits_are_the_heads(model: Any, logits_of_a_pass: Callable[[], torch.Tensor]) -> bool:
    """Return whether nothing lies between the model's body, its head and its logits, such as a scale or a cap."""
    head = model.get_output_embeddings()
    if head is None or model.base_model is model or not hasattr(model.config, "vocab_size"):
        return False
    seen: dict[str, torch.Tensor] = {}
    hooks = [
        model.base_model.register_forward_hook(lambda _, __, outputs: seen.update(hidden=outputs[0].clone())),
        head.register_forward_hook(lambda _, inputs, outputs: seen.update(read=inputs[0], logits=outputs.clone())),
    ]
    try:
        logits = logits_of_a_pass()
    finally:
        for hook in hooks:
            hook.remove()
    if len(seen) < 3:
        return False
    return torch.equal(seen["hidden"], seen["read"]) and torch.equal(seen["logits"].float(), logits.float())
