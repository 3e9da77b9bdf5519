"""Reaching `transformers` and the Hugging Face hub without their noise."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trainctl.models.pretrained import explained
from trainctl.utils.extras import require


def transformers() -> Any:
    return require("transformers", "hf")


@contextmanager
def quietly() -> Iterator[None]:
    """Every rank would print the library's bars and its report on the new head."""
    logging = transformers().utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    advice = "It must be a model on the Hugging Face hub, or a folder written by save_pretrained."
    with explained(f"'model.name': cannot load '{name}'.", advice), quietly():
        yield
