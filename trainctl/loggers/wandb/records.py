"""The files in a run's `wandb/` folder.

`wandb` writes one *record* (a `.wandb` file) for each `wandb.init`, and `wandb sync` uploads those that are not marked
as synced. `trainctl.json` says which W&B run the folder logs to.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainctl.storage.files import write_atomically

_IDENTITY = "wandb/trainctl.json"


def read_identity(folder: Path) -> dict[str, Any]:
    """Return the W&B run's `id`, `project`, `entity` and `url`, and the `folder` that last logged to it, if known."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / _IDENTITY).read_bytes()))
    # Earlier releases kept the same facts in wandb/trainctl/.
    identity: dict[str, Any] = {}
    with suppress(OSError, ValueError, TypeError, KeyError), max(folder.glob("wandb/trainctl/*.jsonl")).open() as file:
        job = json.loads(file.readline())["job"]
        identity |= {"id": job["id"], "folder": job["folder"]}
        receipt = json.loads((folder / "wandb/trainctl/receipt.json").read_bytes())
        identity = receipt["target"] | {"url": receipt.get("url")} | identity
    return identity


def write_identity(folder: Path, identity: dict[str, Any]) -> None:
    """Store what `read_identity` returns."""
    (folder / "wandb").mkdir(exist_ok=True)
    if not (folder / _IDENTITY).exists():  # earlier releases did not mark the online records that they had uploaded
        for record in folder.glob("wandb/run-*/*.wandb"):
            mark_synced(record)
    write_atomically(folder / _IDENTITY, json.dumps(identity))


def unsynced(folder: Path) -> list[Path]:
    """Return the records that the server may lack: offline ones, and online ones that were cut short."""
    pattern = "wandb/*run-*/*.wandb" if (folder / _IDENTITY).exists() else "wandb/offline-run-*/*.wandb"
    return [record for record in sorted(folder.glob(pattern)) if not record.with_suffix(".wandb.synced").exists()]


def mark_synced(record: Path) -> None:
    record.with_suffix(".wandb.synced").touch()
