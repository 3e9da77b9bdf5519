"""Converting data in an earlier format as it is read. Stored files are never rewritten."""

from typing import Any


def migrate_data(data: dict[str, Any], stored_format: int) -> dict[str, Any]:
    """Convert a checkpoint's `data.json`."""
    if stored_format == 1:
        # The data sets that are held in memory state a `stored_size`. Unless some of their training images were held
        # out, which left a `test` split, they validated on their published test split.
        val_is_test = "stored_size" in data.get("preprocessing", {}) and "test" not in data.get("sizes", {})
        data = {"split_by": "position", "val_is_test": val_is_test} | data
    return data
