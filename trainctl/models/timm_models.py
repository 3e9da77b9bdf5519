"""timm's image models, by name."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from trainctl.core.schema import PositiveInt
from trainctl.models.hub import fetching
from trainctl.models.published_preprocessing import timm_preprocessing
from trainctl.utils.errors import InputError, suggest
from trainctl.utils.extras import require

_SOURCES = ("hf-hub:", "local-dir:")
OFFLINE_ADVICE = "Check the network, or copy the model into Hugging Face's cache (HF_HOME) and set HF_HUB_OFFLINE=1."


def timm_model(
    name: str,
    num_classes: PositiveInt,
    in_channels: PositiveInt = 3,
    pretrained: bool = False,
    options: dict[str, Any] | None = None,
    input_shape: Sequence[int] | None = None,
    restored: bool = False,
) -> nn.Module:
    """Build a timm image model.

    Args:
        name: An architecture, one with a tag such as `resnet50.a1_in1k`, `hf-hub:OWNER/NAME` or `local-dir:FOLDER`.
        num_classes: The number of outputs.
        in_channels: The images' channels.
        pretrained: Download the weights, and take their preprocessing.
        options: Further arguments for `timm.create_model`.
        input_shape: An image's (channels, height, width). It sizes a new model that takes only one size, such as a ViT.
        restored: The model is about to be given a checkpoint's weights, so none are downloaded.

    Returns:
        A model that maps (batch, in_channels, height, width) images to (batch, num_classes) logits.
    """
    _check_config(name, pretrained)
    timm = require("timm", "finetune")
    options = dict(options or {})
    published = None if name.startswith(_SOURCES) else timm.models.get_pretrained_cfg(name)
    if not pretrained and input_shape and published and published.fixed_input_size:
        options.setdefault("img_size", tuple(input_shape[-2:]))

    def create(download: bool) -> Any:
        try:
            return timm.create_model(name, download, num_classes=num_classes, in_chans=in_channels, **options)
        except (TypeError, AssertionError) as error:
            raise InputError(f"'model.options' ({options}) do not fit {name}: {error}") from None

    needs_weights = pretrained and not restored
    if needs_weights or name.startswith(_SOURCES):
        with fetching(name, "Check the folder." if name.startswith("local-dir:") else OFFLINE_ADVICE):
            model = create(needs_weights)
    else:
        model = create(False)
    if pretrained:
        model.preprocessing = timm_preprocessing(model, options.get("img_size"), in_channels)
    return model


def _check_config(name: str, pretrained: bool = False, **_: Any) -> None:
    check_timm_name(name, pretrained, "model.name")


def check_timm_name(name: str, pretrained: bool, key: str) -> None:
    """Raise an `InputError` for the config key `key` unless timm has this model and any weights that are wanted."""
    timm = require("timm", "finetune")
    if name.startswith(_SOURCES):
        return
    if "/" in name:
        raise InputError(f"'{key}': write hf-hub:{name} for a repository, or local-dir:{name} for a folder.")
    architecture, dot, _tag = name.partition(".")
    if not timm.is_model(architecture):
        suggestion = suggest(architecture, timm.list_models())
        hint = suggestion if suggestion.startswith("Did") else "timm.list_models() lists them."
        raise InputError(f"'{key}': timm has no model '{architecture}'. {hint}")
    tagged = timm.list_models(f"{architecture}.*", include_tags=True)
    if dot and name not in tagged:
        raise InputError(f"'{key}': timm has no weights '{name}'. {suggest(name, tagged)}")
    published = timm.models.get_pretrained_cfg(name)
    if pretrained and not (published and published.has_weights):
        raise InputError(f"'model.pretrained': timm publishes no weights for {name}.")


timm_model.check_config = _check_config  # type: ignore[attr-defined]
