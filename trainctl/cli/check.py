"""The `trainctl check` command."""

import io
import sys
from pathlib import Path

from trainctl.cli.arguments import Parser


def run(arguments: list[str]) -> int:
    """Validate a job's config and scan its data, and return the exit status."""
    parser = Parser("check", "Validate a job's config and scan its data. It trains nothing and downloads no model.")
    parser.add_overrides()
    parser.add_argument(
        "--picture", type=Path, metavar="FILE", help="where to draw an augmented batch (default: trainctl-check.png)"
    )
    options = parser.parse(arguments)

    from trainctl.cli.jobs import checked_config

    config = checked_config(options.overrides)

    from trainctl.inference.protected import refuse_overwriting
    from trainctl.runner.check import check
    from trainctl.storage.files import reachable

    picture = reachable(options.picture) if options.picture else None
    if picture:
        refuse_overwriting(picture, [config])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a sample of the data may hold any character
    for line in check(config, picture):
        print(line)
    return 0
