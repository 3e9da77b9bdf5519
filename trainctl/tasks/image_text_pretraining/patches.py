"""The objectives that hide patches of the image."""

from collections.abc import Mapping
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainctl.core.modes import evaluation_mode
from trainctl.core.schema import NonNegative, Range
from trainctl.data.image_text.missing import NO_IMAGE
from trainctl.models.vilt.backbone import HiddenPatches, real_patches
from trainctl.tasks.image_text_pretraining.objectives import Objective, new_linear
from trainctl.tasks.image_text_pretraining.pairs import PairBatch

_LEVELS = 256
_REPLACED = 0.8  # of the chosen patches; the others stay in view
_ROW_STRIDE = 1 << 12  # more patches than any row has, so that padding does not change a patch's random numbers


class _MaskedPatches(Objective):
    """An objective that predicts something of chosen patches from their final states. The text is not masked.

    Args:
        weight: The factor of this objective's mean in the total loss. With 0, the objective is not run.
        probability: The probability that a patch is chosen. Padding and missing images never are.
    """

    def __init__(
        self, weight: NonNegative = 1.0, probability: Annotated[float, Range(0, 1, above=True)] = 0.15
    ) -> None:
        super().__init__(weight)
        self.probability = probability

    def output_size(self, architecture: Mapping[str, Any]) -> int:
        """Return the number of values that the head gives for a patch."""
        raise NotImplementedError

    def build(self, model: Any, special_tokens: Mapping[str, int]) -> None:
        width = model.architecture["hidden_size"]
        self._patch_size: int = model.architecture["patch_size"]
        self.mask_token = nn.Parameter(nn.init.trunc_normal_(torch.empty(width), std=0.02))
        self.head = nn.Sequential(
            new_linear(width, width),
            nn.GELU(),
            nn.LayerNorm(width, eps=1e-12),
            new_linear(width, self.output_size(model.architecture)),
        )

    def chosen(self, pairs: PairBatch) -> Tensor:
        """Return a mask of the patches to predict, of shape (batch, patches)."""
        inputs = pairs.inputs
        is_real = real_patches(inputs["pixel_values"], inputs.get("pixel_mask"), self._patch_size).flatten(1)
        if "missing" in inputs:
            is_real = is_real & (inputs["missing"] != NO_IMAGE)[:, None]
        return is_real & (self._uniform(pairs, "patch/choice") < self.probability)

    def replaced(self, pairs: PairBatch) -> Tensor:
        """Return a mask of the chosen patches that the model does not see, of shape (batch, patches)."""
        return self.chosen(pairs) & (self._uniform(pairs, "patch/how") < _REPLACED)

    def predictions(self, model: Any, pairs: PairBatch) -> Tensor:
        """Run the model with patches hidden, and return the head's outputs, of shape (batch, patches, outputs)."""
        hidden = HiddenPatches(self.replaced(pairs), self.mask_token)
        states = model.encode(**pairs.inputs, hidden=hidden).states
        return self.head(states[:, -hidden.mask.shape[1] :]).float()

    def _uniform(self, pairs: PairBatch, name: str) -> Tensor:
        pixels = pairs.inputs["pixel_values"]
        rows, columns = (torch.arange(size // self._patch_size, device=pixels.device) for size in pixels.shape[2:])
        return pairs.uniform_at(name, (rows[:, None] * _ROW_STRIDE + columns).flatten())


class MaskedPatchColor(_MaskedPatches):
    """Masked patch prediction: the model tells a patch's mean in each colour channel, as one of 256 classes."""

    def output_size(self, architecture: Mapping[str, Any]) -> int:
        return architecture["num_channels"] * _LEVELS

    def count(self, pairs: PairBatch) -> Tensor:
        return self.chosen(pairs).sum(1) * pairs.inputs["pixel_values"].shape[1]

    def targets(self, pairs: PairBatch) -> Tensor:
        """Return each patch's mean level, rounded down, of shape (batch, patches, channels)."""
        # Sums of whole levels are exact, where a mean could fall just below a whole number.
        sums = F.avg_pool2d(pairs.levels(), self._patch_size, divisor_override=1).long()
        return (sums // self._patch_size**2).flatten(2).transpose(1, 2)

    def forward(self, model: Any, pairs: PairBatch) -> Mapping[str, Tensor]:
        logits = self.predictions(model, pairs).unflatten(2, (-1, _LEVELS))
        targets = self.targets(pairs)
        chosen = self.chosen(pairs)[..., None]
        losses = F.cross_entropy(logits.flatten(0, 2), targets.flatten(), reduction="none").view_as(targets)
        return {"loss": (losses * chosen).sum((1, 2)), "accuracy": ((logits.argmax(3) == targets) & chosen).sum((1, 2))}


class MaskedPatchState(_MaskedPatches):
    """Masked patch distillation: the model tells the final state that a patch has when nothing is hidden.

    That target comes from a second pass, without dropout and without gradients. The loss is the mean squared error.
    """

    def output_size(self, architecture: Mapping[str, Any]) -> int:
        return architecture["hidden_size"]

    def count(self, pairs: PairBatch) -> Tensor:
        return self.chosen(pairs).sum(1)

    def forward(self, model: Any, pairs: PairBatch) -> Mapping[str, Tensor]:
        predicted = self.predictions(model, pairs)
        with torch.no_grad(), evaluation_mode(model):
            targets = model.encode(**pairs.inputs).states[:, -predicted.shape[1] :].float()
        return {"loss": ((predicted - targets).square().mean(2) * self.chosen(pairs)).sum(1)}
