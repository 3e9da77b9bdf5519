"""The losses that pre-training mixes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainctl.core.schema import NonNegative
from trainctl.core.settings import LocalBatch
from trainctl.tasks.image_text_pretraining.alignment import transport_distance
from trainctl.tasks.image_text_pretraining.pairs import PairBatch
from trainctl.utils.errors import InputError, abridge

_MASKS = ("[MASK]", "<mask>", "<unk>")  # the last for a vocabulary of the training words, which has no other


class Objective(nn.Module):
    """One named loss. A subclass needs `forward`; its parameters are trained and saved with the run."""

    def __init__(self, weight: NonNegative = 1.0) -> None:
        super().__init__()
        self.weight = weight

    def build(self, model: Any, special_tokens: Mapping[str, int]) -> None:
        """Make a head. `model.architecture` has the sizes."""

    def count(self, pairs: PairBatch) -> Tensor:
        """For each sample, how many terms its loss sums. It is asked before the model runs."""
        return torch.ones_like(pairs.seeds)

    def forward(self, model: Any, pairs: PairBatch) -> Mapping[str, Tensor]:
        """For each sample, the sum of its terms as `loss`. Other entries, such as `accuracy`, are only logged."""
        raise NotImplementedError


class ImageTextMatching(Objective):
    """Half of the images get a wrong text, and the model says which.

    `alignment` weighs the distance between words and patches, which true pairs lower and false ones raise.
    """

    def __init__(self, weight: NonNegative = 1.0, alignment: NonNegative = 0.1) -> None:
        super().__init__(weight)
        self.alignment = alignment

    def build(self, model: Any, special_tokens: Mapping[str, int]) -> None:
        self._special = list(special_tokens.values())
        self.fc = _linear(model.architecture["hidden_size"], 2)
        _take_pretrained(self, model, "itm_score.")

    def count(self, pairs: PairBatch) -> Tensor:
        """A pair that lacks a half can be neither true nor false."""
        return pairs.has_wrong & (pairs.inputs.get("missing", 0) == 0)

    def forward(self, model: Any, pairs: PairBatch) -> Mapping[str, Tensor]:
        true, inputs = pairs.uniform("match", 1)[:, 0] < 0.5, dict(pairs.inputs)
        length = max(inputs["input_ids"].shape[1], pairs.wrong_text["input_ids"].shape[1])
        for name, wrong in pairs.wrong_text.items():
            own, other = (F.pad(each, (0, length - each.shape[1])) for each in (inputs[name], wrong))
            inputs[name] = torch.where(true[:, None], own, other)
        states, mask = model.encode(**inputs, first_only=not self.alignment)
        logits = self.fc(model.pooler(states))
        loss = F.cross_entropy(logits.float(), true.long(), reduction="none")
        if self.alignment:
            words, patches = _words(inputs, self._special), slice(length + 1, None)
            distance = transport_distance(states[:, :length], states[:, patches], words, mask[:, patches])
            loss = loss + self.alignment * torch.where(true, distance, -distance)
        counted = self.count(pairs)
        return {"loss": loss * counted, "accuracy": (logits.argmax(1) == true) & counted}


class _Masked(NamedTuple):
    ids: Tensor
    chosen: Tensor


class MaskedLanguage(Objective):
    """Recover some tokens, with the image in view. As in BERT, 80% of them are hidden and 10% are swapped."""

    def __init__(self, weight: NonNegative = 1.0, probability: LocalBatch = 0.15) -> None:
        super().__init__(weight)
        self.probability = probability

    def build(self, model: Any, special_tokens: Mapping[str, int]) -> None:
        if (mask := next((name for name in _MASKS if name in special_tokens), None)) is None:
            raise InputError(
                f"'data.tokenizer' has no token to mask with. Its special ones: {abridge(special_tokens)}."
            )
        self._special, self._mask = list(special_tokens.values()), special_tokens[mask]
        width, words = model.architecture["hidden_size"], model.backbone.embeddings.text_embeddings.word_embeddings
        self.transform = nn.ModuleDict({"dense": _linear(width, width), "LayerNorm": nn.LayerNorm(width, eps=1e-12)})
        self.decoder = _linear(width, words.num_embeddings)
        self.decoder.weight.data.copy_(words.weight.data)  # a good start, but not tied
        _take_pretrained(self, model, "mlm_score.")

    def count(self, pairs: PairBatch) -> Tensor:
        return self.masked(pairs).chosen.sum(1)

    def masked(self, pairs: PairBatch) -> _Masked:
        ids = pairs.inputs["input_ids"]
        choice, how, word = (pairs.uniform(f"mask/{name}", ids.shape[1]) for name in ("choice", "how", "word"))
        chosen = (choice < self.probability) & _words(pairs.inputs, self._special)
        swapped = (word * self.decoder.out_features).long().clamp(max=self.decoder.out_features - 1)
        return _Masked(torch.where(chosen & (how < 0.9), torch.where(how < 0.8, self._mask, swapped), ids), chosen)

    def forward(self, model: Any, pairs: PairBatch) -> Mapping[str, Tensor]:
        (ids, chosen), truth = self.masked(pairs), pairs.inputs["input_ids"]
        states = model.encode(**pairs.inputs | {"input_ids": ids}).states[:, : ids.shape[1]]
        logits = self.decoder(self.transform["LayerNorm"](F.gelu(self.transform["dense"](states))))
        losses = F.cross_entropy(logits.flatten(0, 1).float(), truth.flatten(), reduction="none").view_as(truth)
        return {"loss": (losses * chosen).sum(1), "accuracy": ((logits.argmax(2) == truth) & chosen).sum(1)}


def _words(inputs: Mapping[str, Tensor], special: list[int]) -> Tensor:
    words = inputs["attention_mask"] != 0
    for token in special:
        words = words & (inputs["input_ids"] != token)
    return words


def _linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=0.02)
    nn.init.zeros_(layer.bias)
    return layer


def _take_pretrained(head: nn.Module, model: Any, prefix: str) -> None:
    own = {key.removeprefix(prefix): value for key, value in model.pretrained_heads.items() if key.startswith(prefix)}
    head.load_state_dict(own, strict=False)
