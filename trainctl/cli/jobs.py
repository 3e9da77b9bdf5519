"""The steps that the training commands share."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainctl.config.compose import Composed, compose
from trainctl.config.groups import Config, flatten
from trainctl.config.imports import use_project
from trainctl.config.validate import validate
from trainctl.runtime.signals import heeded
from trainctl.utils.errors import InputError
from trainctl.utils.lazy import importing
from trainctl.utils.messages import log


def checked_config(overrides: list[str], composed: Composed | None = None) -> Config:
    """Return the validated config for a command line's overrides. Pass `composed` if they are already composed."""
    composed = composed or compose(overrides)
    if "run.dir" in flatten(composed.hydra):
        raise InputError("Unknown key 'hydra.run.dir'. Did you mean 'output_dir'?")
    if any(override.lstrip("+").startswith(("hydra/", "hydra.")) for override in overrides):
        raise InputError("Keys under 'hydra' choose and tune a sweep's launcher, so they need -m.")
    use_project(Path.cwd())
    with importing("torch", freeze=True):
        validate(composed.config, composed.invented)
    for note in composed.notes:
        log.info(note)
    return composed.config


def train_and_report(config: Config, branch_from: str | None = None) -> int:
    """Train, print the closing table, and return the exit status."""
    from trainctl.cli.closing import print_closing
    from trainctl.runner.launch import train

    if summary := train(config, branch_from):
        print_closing(Path(config["output_dir"]), summary)
    return 0


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Make a stop signal exit the process at once, inside the block.

    Until a run has its folder there is nothing to save, and an exception could leave an import half done.
    """
    handlers = {signum: signal.signal(signum, lambda signum, _: os._exit(128 + signum)) for signum in heeded()}
    try:
        yield
    finally:
        for signum, handler in handlers.items():
            signal.signal(signum, handler)
