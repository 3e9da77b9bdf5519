"""timm's image models, by name."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from trainctl.core.schema import PositiveInt
from trainctl.models.pretrained import fetching
from trainctl.models.published_preprocessing import of_timm
from trainctl.utils.errors import InputError, suggest
from trainctl.utils.extras import require

_SOURCES = ("hf-hub:", "local-dir:")
_OFFLINE = "Check the network, or copy the model into Hugging Face's cache (HF_HOME) and set HF_HUB_OFFLINE=1."


def timm_model(
    name: str,
    num_classes: PositiveInt,
    in_channels: PositiveInt = 3,
    pretrained: bool = False,
    options: dict[str, Any] | None = None,
    input_shape: Sequence[int] | None = None,
    restored: bool = False,
) -> nn.Module:
    """`options` go to `timm.create_model`. A `restored` model is about to be given weights, so it downloads none."""
    _check(name, pretrained)
    timm, options = require("timm", "hf"), dict(options or {})
    published = None if name.startswith(_SOURCES) else timm.models.get_pretrained_cfg(name)
    if not pretrained and input_shape and published and published.fixed_input_size:
        options.setdefault("img_size", tuple(input_shape[-2:]))

    def create(download: bool) -> Any:
        try:
            return timm.create_model(name, download, num_classes=num_classes, in_chans=in_channels, **options)
        except (TypeError, AssertionError) as error:
            raise InputError(f"'model.options' ({options}) do not fit {name}: {error}") from None

    if (pretrained and not restored) or name.startswith(_SOURCES):
        with fetching(name, "Check the folder." if name.startswith("local-dir:") else _OFFLINE):
            model = create(pretrained and not restored)
    else:
        model = create(False)
    if pretrained:
        model.preprocessing = of_timm(model, options.get("img_size"), in_channels)
    return model


def _check(name: str, pretrained: bool = False, **_: Any) -> None:
    timm = require("timm", "hf")
    if name.startswith(_SOURCES):
        return
    if "/" in name:
        raise InputError(f"'model.name': write hf-hub:{name} for a repository, or local-dir:{name} for a folder.")
    architecture, dot, _tag = name.partition(".")
    if not timm.is_model(architecture):
        close = suggest(architecture, timm.list_models())
        hint = close if close.startswith("Did") else "timm.list_models() lists them."
        raise InputError(f"'model.name': timm has no model '{architecture}'. {hint}")
    tagged = timm.list_models(f"{architecture}.*", include_tags=True)
    if dot and name not in tagged:
        raise InputError(f"'model.name': timm has no weights '{name}'. {suggest(name, tagged)}")
    published = timm.models.get_pretrained_cfg(name)
    if pretrained and not (published and published.has_weights):
        raise InputError(f"'model.pretrained': timm publishes no weights for {name}.")


timm_model.check_config = _check  # type: ignore[attr-defined]
