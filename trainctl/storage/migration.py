"""Converts what an earlier format stored to the current format, as it is read. Stored files are never rewritten.

Each function takes plain values and the format that they were written in. It must be safe to apply twice, since a
run's config can be newer than the summary that states its format.
"""

from typing import Any


def migrate_config(config: dict[str, Any], stored_format: int) -> dict[str, Any]:
    """Convert the `config.yaml` of a run or a checkpoint. It may have been edited, so no key can be relied on."""
    return config


def migrate_data(data: dict[str, Any], stored_format: int) -> dict[str, Any]:
    """Convert a checkpoint's `data.json`."""
    if stored_format == 1:
        data = {"fingerprints": {}} | data
    return data
