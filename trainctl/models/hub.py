"""Helpers for downloading pretrained models: lazy imports, quiet logging and readable errors."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from trainctl.distributed.deferred import is_deferring
from trainctl.utils.errors import InputError, describe
from trainctl.utils.extras import require

_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"


def transformers() -> Any:
    """Import and return `transformers`, which needs the `finetune` extra."""
    return require("transformers", "finetune")


@contextmanager
def quietly() -> Iterator[None]:
    """Silence `transformers` in the block. Otherwise every rank prints its progress bars and its report on the head."""
    logging = transformers().utils.logging
    level = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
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
    """Silence `transformers` in the block, and report a failure to load `name` as an `InputError`."""
    advice = "It must be a model on the Hugging Face hub, or a folder written by save_pretrained."
    with as_input_error(f"'model.name': cannot load '{name}'.", advice), quietly():
        yield


@contextmanager
def loading_in_this_thread() -> Iterator[None]:
    """While tensors are deferred, keep `transformers` from converting weights on threads, which would hold them all."""
    if not is_deferring() or _NO_THREADS in os.environ:
        yield
        return
    os.environ[_NO_THREADS] = "1"
    try:
        yield
    finally:
        del os.environ[_NO_THREADS]


def fetching(name: str, advice: str) -> AbstractContextManager[None]:
    """Report a failed download of the weights of `name` as an `InputError` that ends with `advice`."""
    advice = f"{advice} To train from random weights, set model.pretrained=false."
    return as_input_error(f"'model.pretrained': could not get the weights of {name}.", advice)


@contextmanager
def as_input_error(failure: str, advice: str) -> Iterator[None]:
    """Turn an exception in the block into an `InputError` of `failure`, the cause and `advice`.

    It catches nearly everything: hubs fail with the exceptions of whichever HTTP client they use, and a truncated
    file with those of its reader.
    """
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = describe(error).strip().splitlines()[0][:300]
        raise InputError(f"{failure} {cause}\n{advice}") from None
