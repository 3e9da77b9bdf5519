"""The files through which a run hands its logs to W&B's process, so that it never waits for W&B and loses nothing.

Each start of the run appends to a file of its own, an *attempt*: a line that describes the job, a line for each row,
and a line with the ending. A row's `index` rises over all attempts. It becomes W&B's `_step`, which may not go back as
a resumed run's step does, and so W&B's last `_step` says which rows it still lacks.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainctl.storage.files import write_atomically

Line = dict[str, Any]


class Spool:
    def __init__(self, run: Path) -> None:
        self.run = run
        self.wandb = run / "wandb"  # what `wandb sync` takes
        self.folder = self.wandb / "trainctl"
        self.media = self.folder / "media"

    def attempts(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9]" * 6 + ".jsonl"))

    def after(self, attempt: Path | None) -> Path:
        return self.folder / f"{int(attempt.stem) + 1 if attempt else 0:06}.jsonl"

    def jobs(self) -> list[Line]:
        firsts = (next(Tail(attempt).lines(), {}) for attempt in self.attempts())
        return [first["job"] for first in firsts if "job" in first]

    def rows(self, before: Path) -> Iterator[Line]:
        """Those of the earlier attempts."""
        for attempt in self.attempts():
            if attempt < before:
                yield from (line for line in Tail(attempt).lines() if "index" in line)

    def receipt(self) -> Line:
        """What W&B's process has done, up to `attempt`, for the `target` run, whose page is `url`.

        All rows below the index `recorded` are on the server or in the offline `records`. If it is `unsure`, a try was
        cut short and later ones may be there too. If the spool is `partial`, the server may have rows from before it.
        """
        with suppress(OSError, ValueError):
            if isinstance(receipt := json.loads((self.folder / "receipt.json").read_bytes()), dict):
                return receipt
        return {}

    def write_receipt(self, receipt: Line) -> None:
        write_atomically(self.folder / "receipt.json", json.dumps(receipt))

    def unsynced(self) -> list[Path]:
        """The offline records that `wandb sync` would upload."""
        records = sorted(self.wandb.glob("offline-run-*/*.wandb"))
        return [record for record in records if not record.with_suffix(".wandb.synced").exists()]


class Tail:
    """Reads a file that may still be growing, or whose last line a kill has cut."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def lines(self) -> Iterator[Line]:
        """The whole lines that have come since the last call."""
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for text in file:
                if not text.endswith(b"\n"):
                    return
                self._offset += len(text)
                try:
                    line = json.loads(text)
                except ValueError:  # a power cut can leave zeros
                    continue
                if isinstance(line, dict):
                    yield line
