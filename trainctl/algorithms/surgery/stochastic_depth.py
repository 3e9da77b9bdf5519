"""Stochastic depth (arXiv 1603.09382)."""

from typing import Annotated, Literal

import torch
from torch import nn

from trainctl.algorithms.timing import in_steps, require_countable
from trainctl.core.batch import Batch
from trainctl.core.draws import Draws
from trainctl.core.duration import Duration
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import Range
from trainctl.core.state import State
from trainctl.utils.errors import InputError

# Keyed by a block's `forward`: the children that form its residual branch, followed by its final activation.
_LAYOUTS = {
    "torchvision.models.resnet.BasicBlock.forward": "conv1 bn1 relu conv2 bn2 relu",
    "torchvision.models.resnet.Bottleneck.forward": "conv1 bn1 relu conv2 bn2 relu conv3 bn3 relu",
    "timm.models.resnet.BasicBlock.forward": "conv1 bn1 drop_block act1 aa conv2 bn2 se act2",
    "timm.models.resnet.Bottleneck.forward": "conv1 bn1 act1 conv2 bn2 drop_block act2 aa conv3 bn3 se act3",
}


class StochasticBlock(nn.Module):
    """A residual block whose branch may be left out. It takes over the block's layers under the same names."""

    downsample: nn.Module | None
    survival: torch.Tensor
    """The probability that the branch runs. It is saved, since a warm-up changes it and evaluation scales by it."""

    def __init__(self, block: nn.Module, layout: str, per_sample: bool) -> None:
        super().__init__()
        self.downsample = None
        for name, child in block.named_children():
            setattr(self, name, child)
        *self.branch, self.activation = (name for name in layout.split() if getattr(block, name) is not None)
        self.per_sample = per_sample
        self.skip = False
        self.training = block.training
        self.register_buffer("survival", torch.ones((), device=next(block.parameters()).device))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Map (batch, channels, height, width) features to the shape that the original block gives."""
        shortcut = features if self.downsample is None else self.downsample(features)
        if self.training and self.skip:
            return getattr(self, self.activation)(shortcut.clone())  # the activation may work in place
        for name in self.branch:
            features = getattr(self, name)(features)
        if not self.training:
            features = features * self.survival
        elif self.per_sample:
            features = features * (torch.rand((features.shape[0], 1, 1, 1), device=features.device) < self.survival)
        return getattr(self, self.activation)(features + shortcut)


class StochasticDepth(Algorithm):
    """Stochastic depth: residual branches are dropped at random in training.

    Use it to regularise a deep ResNet. It supports the `BasicBlock` and `Bottleneck` of torchvision and timm, and so
    `resnet20` and `resnet56`. Evaluation scales each branch by its survival probability, which is saved as
    `BLOCK.survival`. Paper: arXiv 1603.09382.

    The method `block` cannot be combined with `compile`.

    Args:
        stochastic_method: `block` skips a branch for the whole step, which saves its work but rules out `compile`.
            `sample` zeroes it per sample.
        drop_rate: The last block's probability of being dropped.
        drop_distribution: With `linear`, block i of n has `drop_rate * i / n`. With `uniform`, all have `drop_rate`.
        drop_warmup: The rates rise from 0 over this time.
    """

    rank = 30

    def __init__(
        self,
        stochastic_method: Literal["block", "sample"] = "block",
        drop_rate: Annotated[float, Range(0, 0.99)] = 0.2,
        drop_distribution: Literal["linear", "uniform"] = "linear",
        drop_warmup: Duration | str = "0dur",
    ) -> None:
        self.stochastic_method = stochastic_method
        self.drop_rate = drop_rate
        self.drop_distribution = drop_distribution
        self.drop_warmup = Duration.parse(drop_warmup)
        self.partial_gradients = stochastic_method == "block"

    def modify_model(self, model: nn.Module) -> None:
        for name, block in list(model.named_modules()):
            forward = type(block).forward
            layout = _LAYOUTS.get(f"{forward.__module__}.{getattr(forward, '__qualname__', '')}")
            if name and layout:
                if getattr(block, "drop_path", None) is not None:
                    raise InputError(
                        "stochastic_depth: the model has its own, from 'drop_path_rate'. Keep one of them."
                    )
                model.set_submodule(name, StochasticBlock(block, layout, self.stochastic_method == "sample"))
        self._find_blocks(model)
        self._set_rates(1.0)

    def start(self, state: State) -> None:
        require_countable(state, "stochastic_depth", drop_warmup=self.drop_warmup)
        if state.settings.compile and self.stochastic_method == "block":
            raise InputError(
                "stochastic_depth skips different blocks in each step, and 'compile' would recompile for each set. "
                "Set algorithm.stochastic_depth.stochastic_method=sample, or compile=false."
            )
        self._find_blocks(state.model)

    def before_step(self, state: State) -> None:
        warmup = in_steps(state.clock, self.drop_warmup)
        self._set_rates(min(1.0, state.clock.step / warmup) if warmup else 1.0)

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        """Choose the blocks to skip once per step, so that all microbatches and ranks train the same network."""
        if self.stochastic_method == "block":
            for block, rate in zip(self._blocks, self._rates, strict=True):
                block.skip = draws.shared.random() < rate
        return batch

    def after_step(self, state: State) -> None:
        for block in self._blocks:
            block.skip = False

    def _find_blocks(self, model: nn.Module) -> None:
        self._blocks = [block for block in model.modules() if isinstance(block, StochasticBlock)]
        self._rates: list[float] = []
        if not self._blocks:
            raise InputError(
                f"stochastic_depth finds no residual block in {type(model).__name__}. It knows BasicBlock and "
                "Bottleneck of torchvision's and timm's ResNets, as in model=resnet20 or model=resnet50."
            )

    def _set_rates(self, scale: float) -> None:
        """Set each block's drop rate to `scale` times its full rate."""
        count = len(self._blocks)
        linear = self.drop_distribution == "linear"
        rates = [scale * self.drop_rate * (number / count if linear else 1) for number in range(1, count + 1)]
        if rates != self._rates:
            self._rates = rates
            for block, rate in zip(self._blocks, rates, strict=True):
                block.survival.fill_(1 - rate)
