"""Which data has a page. This needs no model and no torch, so a closing line can offer `serve` by it."""

from pathlib import Path

from trainctl.storage.locate import read_config
from trainctl.storage.run import store_of
from trainctl.utils.errors import TrainctlError

PAGE_INPUTS = ("image", "text", "image_text")
"""The types of preprocessing that a labelling page can feed."""


def has_page(run: Path) -> bool:
    """Whether the run's data says how images or text become the model's input."""
    try:
        info = store_of(run, read_config(run)).newest_info()
    except (TrainctlError, OSError):  # a store that cannot be read now must not fail a finished run
        return False
    if info is None:
        return False
    preprocessing = info.preprocessing
    has_tokens = "definition" in preprocessing.get("tokenizer", {}) or bool(preprocessing.get("vocabulary"))
    return has_tokens or preprocessing.get("type") in PAGE_INPUTS
