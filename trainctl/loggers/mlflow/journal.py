"""The files in a run's `mlflow/` folder.

`journal.jsonl` has a *record* on each line: a start of the run, a row of metrics, an artifact or an ending. Training
only appends to it, and another process uploads it. `identity.json` says which MLflow run that goes to.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from trainctl.storage.files import append, retrying, sync, write_atomically


class Record(NamedTuple):
    """One line of the journal."""

    fields: dict[str, Any]  # its `kind`, its `time` in milliseconds, and what that kind has
    digest: str  # identifies the line, wherever the journal is copied to
    end: int  # the offset of the next line


class Journal:
    """The journal of the run in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "mlflow" / "journal.jsonl"
        self._identity = folder / "mlflow" / "identity.json"

    def prepare(self) -> None:
        """Create the journal, or end a line that a kill has cut short, so that it cannot spoil the next."""
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("a+b") as file:
            if file.tell():
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":
                    file.write(b"\n")

    def add(self, kind: str, retries: int = 5, **fields: Any) -> None:
        line = json.dumps({"kind": kind, "time": time.time_ns() // 1_000_000, **fields}, default=str) + "\n"
        retrying(lambda: append(self.path, line.encode()), self.path, retries)

    def flush(self) -> None:
        retrying(lambda: sync(self.path), self.path)

    def records(self, offset: int = 0) -> Iterator[Record]:
        """Yield the complete records from `offset` on. Damaged lines are passed over."""
        with self.path.open("rb") as file:
            file.seek(offset)
            for line in file:
                if not line.endswith(b"\n"):  # it is still being written
                    return
                offset += len(line)
                try:
                    fields = json.loads(line)
                except ValueError:
                    continue
                if isinstance(fields, dict) and "kind" in fields:
                    yield Record(fields, hashlib.sha256(line).hexdigest()[:16], offset)

    def read_identity(self) -> dict[str, str]:
        """Return what is known of the MLflow run.

        That is its `id` and `experiment`, the `folder` that last logged to it, the `store` with its secrets redacted,
        and a `pointer`: where to see the run, or the command that completes its upload.
        """
        with suppress(OSError, ValueError, AttributeError):
            return {key: str(value) for key, value in json.loads(self._identity.read_bytes()).items()}
        return {}

    def update_identity(self, **fields: str) -> None:
        write_atomically(self._identity, json.dumps(self.read_identity() | fields))
