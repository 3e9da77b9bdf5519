"""The narrow ResNets for 32-pixel images of He et al. (arXiv 1512.03385, section 4.2)."""

import torch
from torch import nn
from torchvision.models.resnet import BasicBlock

from trainctl.core.schema import PositiveInt
from trainctl.utils.errors import InputError


class CifarResNet(nn.Module):
    """A ResNet of three stages with `(depth - 2) / 6` blocks each.

    Where a stage widens, the shortcut is a 1x1 convolution.

    Args:
        num_classes: The number of outputs.
        in_channels: The images' channels.
        depth: The number of layers, which must be 6n + 2.
        width: Channels of the first stage.
    """

    def __init__(
        self, num_classes: PositiveInt, in_channels: PositiveInt = 3, depth: PositiveInt = 20, width: PositiveInt = 16
    ) -> None:
        super().__init__()
        blocks, rest = divmod(depth - 2, 6)
        if rest or blocks < 1:
            raise InputError(f"'model.depth' must be 6n + 2, such as 20, 32 or 56, not {depth}.")
        self.conv1 = nn.Conv2d(in_channels, width, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.layer1 = _stage(width, width, blocks)
        self.layer2 = _stage(width, 2 * width, blocks)
        self.layer3 = _stage(2 * width, 4 * width, blocks)
        self.fc = nn.Linear(4 * width, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Map (batch, in_channels, height, width) images to (batch, num_classes) logits."""
        features = self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(images)).relu_())))
        return self.fc(features.mean((2, 3)))


def _stage(inputs: int, outputs: int, blocks: int) -> nn.Sequential:
    # A stage that widens discards this block. Building it advances the RNG, which a seed's weights depend on.
    first = BasicBlock(inputs, outputs)
    if inputs != outputs:
        shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride=2, bias=False), nn.BatchNorm2d(outputs))
        first = BasicBlock(inputs, outputs, stride=2, downsample=shortcut)
    return nn.Sequential(first, *(BasicBlock(outputs, outputs) for _ in range(blocks - 1)))
