"""torchvision's classification models, by name."""

import sys
from contextlib import redirect_stdout
from typing import Any, Literal

import torch
import torchvision
from torch import nn

from trainctl.core.schema import PositiveInt
from trainctl.models.hub import fetching
from trainctl.models.published_preprocessing import torchvision_preprocessing
from trainctl.utils.errors import InputError, abridge, suggest
from trainctl.utils.messages import log


def torchvision_model(
    name: str,
    num_classes: PositiveInt,
    in_channels: PositiveInt = 3,
    stem: Literal["imagenet", "cifar"] = "imagenet",
    pretrained: bool | str = False,
    options: dict[str, Any] | None = None,
    restored: bool = False,
) -> nn.Module:
    """Build a torchvision classifier.

    Args:
        name: The architecture, such as `resnet50`.
        num_classes: The number of outputs.
        in_channels: The images' channels. The first filters are adapted to them.
        stem: `cifar` gives a ResNet a 3x3 convolution with no stride or pooling, which keeps a 32-pixel image at its
            full size.
        pretrained: True downloads the default ImageNet weights and takes their preprocessing. A string names other
            weights, such as `IMAGENET1K_V1`.
        options: Further arguments for torchvision's builder.
        restored: The model is about to be given a checkpoint's weights, so none are downloaded.

    Returns:
        A model that maps (batch, in_channels, height, width) images to (batch, num_classes) logits.
    """
    _check_config(name, stem, pretrained, options)
    weights = published_weights(name, pretrained)
    arguments = {**_defaults(name, weights), **(options or {})}
    try:
        model = torchvision.models.get_model(name, num_classes=num_classes, **arguments)
    except TypeError as error:
        raise InputError(f"'model.options' do not fit {name}: {error}") from None
    if weights and not restored:
        new = load_fitting(model, name, weights)
        if len(new) > 1:
            log.warning(
                f"With 'model.options', {abridge(new, 4)} do not fit the pretrained weights and start at random."
            )
    if weights:
        model.preprocessing = torchvision_preprocessing(weights, in_channels)
    if stem == "cifar":
        model.conv1 = nn.Conv2d(in_channels, model.conv1.out_channels, 3, padding=1, bias=False)
        nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
        model.maxpool = nn.Identity()
    elif in_channels != 3:
        if arguments.get("transform_input"):
            raise InputError(f"Pretrained {name} takes RGB images, but the data has {in_channels} channels.")
        _set_channels(next(module for module in model.modules() if isinstance(module, nn.Conv2d)), in_channels)
    return model


def _defaults(name: str, weights: Any) -> dict[str, Any]:
    """Return the arguments that torchvision's builders change by themselves when they are given weights."""
    if name in ("googlenet", "inception_v3"):
        return {"aux_logits": False, "init_weights": True, "transform_input": weights is not None}
    return {"image_size": weights.meta["min_size"][0]} if weights and name.startswith("vit_") else {}


def published_weights(name: str, pretrained: bool | str) -> Any:
    """Return the member of the model's weights enum that `pretrained` asks for, or None."""
    if pretrained is False:
        return None
    published = torchvision.models.get_model_weights(name).__members__
    wanted = "DEFAULT" if pretrained is True else pretrained.upper()
    if wanted not in published:
        raise InputError(f"'model.pretrained': {name} has no weights '{pretrained}'. {suggest(wanted, published)}")
    return published[wanted]


def load_fitting(model: nn.Module, name: str, weights: Any) -> list[str]:
    """Download the weights, copy those that fit into `model`, and return the names of the layers that got none.

    They are read through a second model: only the builder can read its own older files, and it insists on its own
    classes.
    """
    advice = f"Check the network, or put {weights.url} in {torch.hub.get_dir()}/checkpoints."
    with fetching(name, advice), redirect_stdout(sys.stderr):  # torch.hub prints, and stdout is for results
        source = torchvision.models.get_model(name, weights=weights).state_dict()
    state = model.state_dict()
    fitting = {key: value for key, value in source.items() if key in state and value.shape == state[key].shape}
    new = sorted({key.rpartition(".")[0] or key for key in state if key not in fitting})
    state.update(fitting)  # in place, since MNASNet reads its version from the dict's metadata
    model.load_state_dict(state)
    return new


def _check_config(
    name: str, stem: str = "imagenet", pretrained: bool | str = False, options: dict[str, Any] | None = None, **_: Any
) -> None:
    names = torchvision.models.list_models(torchvision.models)
    if name not in names:
        raise InputError(f"'model.name': torchvision has no classifier '{name}'. {suggest(name, names)}")
    if stem == "cifar" and not name.startswith(("resnet", "resnext", "wide_resnet")):
        raise InputError(f"'model.stem' can be cifar only for a ResNet, not for {name}.")
    if {"weights", "pretrained"} & set(options or {}):
        raise InputError("'model.options' cannot choose weights. Set model.pretrained to true, or to their name.")
    if published_weights(name, pretrained) and stem == "cifar":
        raise InputError("'model.pretrained' weights are for the imagenet stem. Set model.stem=imagenet.")


torchvision_model.check_config = _check_config  # type: ignore[attr-defined]


def _set_channels(first: nn.Conv2d, channels: int) -> None:
    """Spread the first filters over `channels` inputs, so that a grey image gives what it would as RGB."""
    weight = first.weight.detach()
    if channels == 1:
        spread = weight.sum(1, keepdim=True)
    else:
        spread = weight[:, [channel % 3 for channel in range(channels)]] * 3 / channels
    first.weight = nn.Parameter(spread)
    first.in_channels = channels
