"""Hydra's flags that show something and train nothing: `--cfg` and `--info`."""

import argparse
import sys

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
    library = Library()
    try:
        composed = compose(options.overrides, library, resolve=options.resolve)
        check_settings(resolve(composed.config) if not options.resolve else dict(composed.config))
        for note in composed.notes:
            print(note, file=sys.stderr)
        choices = hydra_choices(library, [overrides.parse(text) for text in options.overrides])
        if options.info:
            library.hydra.show_info(options.info, PRIMARY, choices)
            return 0
        if options.cfg != "job":
            own = [text for text in options.overrides if text.lstrip("+").startswith("hydra.")]
            library.hydra.show_cfg(PRIMARY, choices + own, "hydra", options.package if options.cfg == "hydra" else None)
    except HydraException as error:
        raise InputError(str(error)) from None
    if options.cfg != "hydra":
        part = composed.config
        for name in options.package.split(".") if options.package else ():
            if not isinstance(part, dict) or name not in part:
                raise InputError(
                    f"Unknown key '{options.package}'. {suggest(name, part if isinstance(part, dict) else ())}"
                )
            part = part[name]
        print(to_yaml(part).removesuffix("...\n"), end="")
    return 0
