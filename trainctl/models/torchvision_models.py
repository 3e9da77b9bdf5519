"""torchvision's classification models, by name."""

from typing import Any, Literal

import torchvision
from torch import nn

from trainctl.core.errors import InputError, suggest
from trainctl.core.schema import PositiveInt


def torchvision_model(
    name: str,
    num_classes: PositiveInt,
    in_channels: PositiveInt = 3,
    stem: Literal["imagenet", "cifar"] = "imagenet",
    options: dict[str, Any] | None = None,
) -> nn.Module:
    """`options` go to torchvision's builder. A ResNet's `cifar` stem keeps a 32-pixel image at its full size."""
    _check(name, stem)
    defaults = {"aux_logits": False, "init_weights": True} if name in ("googlenet", "inception_v3") else {}
    try:
        model = torchvision.models.get_model(name, num_classes=num_classes, **{**defaults, **(options or {})})
    except TypeError as error:
        raise InputError(f"'model.options' do not fit {name}: {error}") from None
    if stem == "cifar":
        model.conv1 = nn.Conv2d(in_channels, model.conv1.out_channels, 3, padding=1, bias=False)
        nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
        model.maxpool = nn.Identity()
    elif in_channels != 3:
        _set_channels(next(module for module in model.modules() if isinstance(module, nn.Conv2d)), in_channels)
    return model


def _check(name: str, stem: str = "imagenet", **_: Any) -> None:
    names = torchvision.models.list_models(torchvision.models)
    if name not in names:
        raise InputError(f"'model.name': torchvision has no classifier '{name}'. {suggest(name, names)}")
    if stem == "cifar" and not name.startswith(("resnet", "resnext", "wide_resnet")):
        raise InputError(f"'model.stem' can be cifar only for a ResNet, not for {name}.")


torchvision_model.check_config = _check  # type: ignore[attr-defined]


def _set_channels(first: nn.Conv2d, channels: int) -> None:
    """The filters are spread over the new channels, so that a grey image gives what it would as RGB."""
    weight = first.weight.detach()
    spread = (
        weight.sum(1, keepdim=True) if channels == 1 else weight[:, [c % 3 for c in range(channels)]] * 3 / channels
    )
    first.weight, first.in_channels = nn.Parameter(spread), channels
