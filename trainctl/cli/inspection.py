"""Hydra's flags that show something and train nothing: `--cfg` and `--info`."""

import argparse
import sys
from typing import Any

from hydra.errors import HydraException

from trainctl.config import overrides
from trainctl.config.compose import compose, hydra_choices
from trainctl.config.interpolation import resolve
from trainctl.config.layers import Library
from trainctl.config.search import PRIMARY
from trainctl.config.validate import check_settings
from trainctl.storage.files import to_yaml
from trainctl.utils.errors import InputError, suggest


def show(options: argparse.Namespace) -> int:
    """Print what `--cfg` or `--info` asks for, and return the exit status."""
    library = Library()
    try:
        composed = compose(options.overrides, library, resolve=options.resolve)
        check_settings(dict(composed.config) if options.resolve else resolve(composed.config))
        for note in composed.notes:
            print(note, file=sys.stderr)
        choices = hydra_choices(library, [overrides.parse(text) for text in options.overrides])
        if options.info:
            library.hydra.show_info(options.info, PRIMARY, choices)
            return 0
        if options.cfg != "job":
            hydra_overrides = [text for text in options.overrides if text.lstrip("+").startswith("hydra.")]
            package = options.package if options.cfg == "hydra" else None
            library.hydra.show_cfg(PRIMARY, choices + hydra_overrides, "hydra", package)
    except HydraException as error:
        raise InputError(str(error)) from None
    if options.cfg != "hydra":
        shown = _select(composed.config, options.package) if options.package else composed.config
        print(to_yaml(shown).removesuffix("...\n"), end="")
    return 0


def _select(node: Any, key: str) -> Any:
    """Return the part of a config at a dotted key."""
    for name in key.split("."):
        children = node if isinstance(node, dict) else {}
        if name not in children:
            raise InputError(f"Unknown key '{key}'. {suggest(name, children)}")
        node = children[name]
    return node
