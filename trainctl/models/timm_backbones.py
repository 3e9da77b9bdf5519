"""A timm model as the backbone of another: checking its name, and reporting a failure to build it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from trainctl.models.hub import as_input_error, fetching
from trainctl.models.timm_models import OFFLINE_ADVICE, check_timm_name
from trainctl.utils.extras import require


def check_backbone(name: str, pretrained: bool) -> None:
    """Raise `InputError` unless timm has this model and, if they are wanted, weights for it."""
    require("timm", "vision")
    check_timm_name(name, pretrained, "model.backbone")


@contextmanager
def fetching_backbone(name: str, downloads: bool) -> Iterator[None]:
    """Report a failure to download or to build the backbone as an `InputError`.

    It also silences timm's warning that the weights of the classifier, which a backbone lacks, are not used.
    """
    failing = as_input_error(f"Cannot build the model on {name}.", "Check 'model.backbone' and 'model.options'.")
    logger = logging.getLogger("timm.models._builder")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with fetching(name, OFFLINE_ADVICE) if downloads else failing:
            yield
    finally:
        logger.setLevel(level)
