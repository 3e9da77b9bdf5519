"""The objectives whose losses pre-training adds up."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainctl.core.schema import NonNegative, Range
from trainctl.tasks.image_text_pretraining.alignment import transport_distance
from trainctl.tasks.image_text_pretraining.pairs import PairBatch
from trainctl.utils.errors import InputError, abridge

_MASK_TOKENS = ("[MASK]", "<mask>", "<unk>")  # the last is for a word vocabulary, which has no mask token


class Objective(nn.Module):
    """One named pre-training loss. A subclass needs `forward`; its parameters are trained and saved with the run.

    Args:
        weight: The factor of this objective's mean in the total loss. With 0, the objective is not run.
    """

    off_when: ClassVar[dict[str, Any]] = {"weight": 0}
    """With these arguments it does nothing, so a run that lacks it may be resumed with it."""

    def __init__(self, weight: NonNegative = 1.0) -> None:
        super().__init__()
        self.weight = weight

    def build(self, model: Any, special_tokens: Mapping[str, int]) -> None:
        """Create the objective's head, if it has one.

        Args:
            model: The model being trained. `model.architecture` has its sizes, such as `hidden_size`.
            special_tokens: The id of each of the tokenizer's special tokens.
        """

    def count(self, pairs: PairBatch) -> Tensor:
        """Count the terms that each sample's loss sums. This is called before the forward pass.

        Args:
            pairs: The batch.

        Returns:
            The counts, of shape (batch,). By default each is 1.
        """
        return torch.ones_like(pairs.seeds)

    def forward(self, model: Any, pairs: PairBatch) -> Mapping[str, Tensor]:
        """Run the model and compute the loss.

        Args:
            model: The model being trained.
            pairs: The batch.

        Returns:
            Tensors of shape (batch,). `loss` is the sum of each sample's terms. Other entries, such as `accuracy`,
            are only logged.
        """
        raise NotImplementedError


class ImageTextMatching(Objective):
    """Image-text matching: half of the images get a wrong text, and the model predicts which.

    Args:
        weight: The factor of this objective's mean in the total loss. With 0, the objective is not run.
        alignment: The weight of the transport distance between words and patches, which training lowers for true
            pairs and raises for false ones.
    """

    def __init__(self, weight: NonNegative = 1.0, alignment: NonNegative = 0.1) -> None:
        super().__init__(weight)
        self.alignment = alignment

    def build(self, model: Any, special_tokens: Mapping[str, int]) -> None:
        self._special_ids = list(special_tokens.values())
        self.fc = new_linear(model.architecture["hidden_size"], 2)
        _load_pretrained_head(self, model, "itm_score.")

    def count(self, pairs: PairBatch) -> Tensor:
        """Count the samples that have an image, a text and a wrong text. Others can be neither true nor false."""
        return pairs.has_wrong & (pairs.inputs.get("missing", 0) == 0)

    def forward(self, model: Any, pairs: PairBatch) -> Mapping[str, Tensor]:
        is_match = pairs.uniform("match", 1)[:, 0] < 0.5
        inputs = dict(pairs.inputs)
        length = max(inputs["input_ids"].shape[1], pairs.wrong_text["input_ids"].shape[1])
        for name, wrong in pairs.wrong_text.items():
            inputs[name] = torch.where(is_match[:, None], _pad_to(inputs[name], length), _pad_to(wrong, length))
        states, mask = model.encode(**inputs, first_only=not self.alignment)
        logits = self.fc(model.pooler(states))
        loss = F.cross_entropy(logits.float(), is_match.long(), reduction="none")
        if self.alignment:
            is_word = _word_mask(inputs, self._special_ids)
            patches = slice(length + 1, None)  # after the text and the image's class token
            distance = transport_distance(states[:, :length], states[:, patches], is_word, mask[:, patches])
            loss = loss + self.alignment * torch.where(is_match, distance, -distance)
        counted = self.count(pairs)
        return {"loss": loss * counted, "accuracy": (logits.argmax(1) == is_match) & counted}


class _MaskedText(NamedTuple):
    """The token ids after masking, and a mask of the tokens to predict. Both have the shape (batch, length)."""

    ids: Tensor
    chosen: Tensor


class MaskedLanguage(Objective):
    """Masked language modelling: the model predicts some of the text's tokens from the rest and from the image.

    As in BERT, 80% of the chosen tokens are replaced by the mask token, and 10% by a random token.

    Args:
        weight: The factor of this objective's mean in the total loss. With 0, the objective is not run.
        probability: The probability that a token is chosen. Special tokens never are.
    """

    def __init__(
        self, weight: NonNegative = 1.0, probability: Annotated[float, Range(0, 1, above=True)] = 0.15
    ) -> None:
        super().__init__(weight)
        self.probability = probability

    def build(self, model: Any, special_tokens: Mapping[str, int]) -> None:
        mask_token = next((name for name in _MASK_TOKENS if name in special_tokens), None)
        if mask_token is None:
            raise InputError(
                f"'data.tokenizer' has no token to mask with. Its special ones: {abridge(special_tokens)}."
            )
        self._special_ids = list(special_tokens.values())
        self._mask_id = special_tokens[mask_token]
        width = model.architecture["hidden_size"]
        embeddings = model.backbone.embeddings.text_embeddings.word_embeddings
        self.transform = nn.ModuleDict({"dense": new_linear(width, width), "LayerNorm": nn.LayerNorm(width, eps=1e-12)})
        self.decoder = new_linear(width, embeddings.num_embeddings)
        self.decoder.weight.data.copy_(embeddings.weight.data)  # a good initialization, but not tied
        _load_pretrained_head(self, model, "mlm_score.")

    def count(self, pairs: PairBatch) -> Tensor:
        return self.masked(pairs).chosen.sum(1)

    def masked(self, pairs: PairBatch) -> _MaskedText:
        """Choose the tokens to predict, and mask or replace them. The same batch always gives the same result."""
        ids = pairs.inputs["input_ids"]
        length = ids.shape[1]
        vocab_size = self.decoder.out_features
        chosen = (pairs.uniform("mask/choice", length) < self.probability) & _word_mask(pairs.inputs, self._special_ids)
        action = pairs.uniform("mask/how", length)
        random_ids = (pairs.uniform("mask/word", length) * vocab_size).long().clamp(max=vocab_size - 1)
        replacements = torch.where(action < 0.8, self._mask_id, random_ids)
        return _MaskedText(torch.where(chosen & (action < 0.9), replacements, ids), chosen)

    def forward(self, model: Any, pairs: PairBatch) -> Mapping[str, Tensor]:
        ids, chosen = self.masked(pairs)
        targets = pairs.inputs["input_ids"]
        states = model.encode(**pairs.inputs | {"input_ids": ids}).states[:, : ids.shape[1]]
        logits = self.decoder(self.transform["LayerNorm"](F.gelu(self.transform["dense"](states))))
        losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none").view_as(targets)
        return {"loss": (losses * chosen).sum(1), "accuracy": ((logits.argmax(2) == targets) & chosen).sum(1)}


def _pad_to(tokens: Tensor, length: int) -> Tensor:
    return F.pad(tokens, (0, length - tokens.shape[1]))


def _word_mask(inputs: Mapping[str, Tensor], special_ids: list[int]) -> Tensor:
    """Return a mask of the tokens that are neither padding nor special, of shape (batch, length)."""
    is_word = inputs["attention_mask"] != 0
    for token in special_ids:
        is_word = is_word & (inputs["input_ids"] != token)
    return is_word


def new_linear(inputs: int, outputs: int) -> nn.Linear:
    """Return a linear layer with the starting weights of ViLT's heads."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=0.02)
    nn.init.zeros_(layer.bias)
    return layer


def _load_pretrained_head(head: nn.Module, model: Any, prefix: str) -> None:
    """Load the pretrained weights whose keys start with `prefix`, if the model has any."""
    pretrained = model.pretrained_heads
    state = {key.removeprefix(prefix): value for key, value in pretrained.items() if key.startswith(prefix)}
    head.load_state_dict(state, strict=False)
