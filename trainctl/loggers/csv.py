"""`metrics.csv`: one header, and one row per logged step."""

import csv
import io
import uuid
from pathlib import Path
from typing import Any

from trainctl.core.hooks import Logger
from trainctl.storage.files import append, retrying, sync, write_atomically
from trainctl.utils.messages import log


class CSVLogger(Logger):
    """A logger that writes `metrics.csv`. A resume removes the rows after its checkpoint.

    The file has one row per logged step, with empty cells for what that step did not measure.
    """

    def start(self, folder: Path, config: dict[str, Any], step: int) -> None:
        self._path = folder / "metrics.csv"
        self._columns = ["step", "epoch", "train/loss", "lr"]
        self._last_step = 0
        text = self._content()
        if text.strip() and not text.replace('"', "").startswith("step,"):
            # Saved from a spreadsheet, say. What it holds may be the only copy.
            backup = self._path.rename(folder / f"metrics-{uuid.uuid4().hex[:6]}.csv")
            log.warning(f"{self._path} no longer starts with 'step,', so it is kept as {backup.name} and restarted.")
        self._rewrite([row for row in self._read() if int(row["step"]) <= step])

    def log(self, metrics: dict[str, float], step: int) -> None:
        row = {"step": str(step)} | {name: repr(_number(value)) for name, value in metrics.items()}
        if step != self._last_step and row.keys() <= set(self._columns):
            retrying(lambda: append(self._path, self._text([row]).encode()), self._path)
            self._last_step = step
            return
        rows = self._read()
        if rows and rows[-1]["step"] == row["step"]:
            row = rows.pop() | row
        self._rewrite([*rows, row])

    def flush(self) -> None:
        retrying(lambda: sync(self._path), self._path)

    def _content(self) -> str:
        """Return the file's text, without the zeros that a power cut can leave at its end."""
        text = self._path.read_text(encoding="utf-8-sig", errors="replace") if self._path.exists() else ""
        return text.replace("\0", "")

    def _read(self) -> list[dict[str, str]]:
        """Return the rows without their empty cells. A row cut by a kill counts only if its step is complete."""
        return [
            {name: cell for name, cell in row.items() if name and cell}
            for row in csv.DictReader(io.StringIO(self._content()))
            if (row.get("step") or "").isdecimal() and row.get("epoch", "") is not None
        ]

    def _rewrite(self, rows: list[dict[str, str]]) -> None:
        self._columns = list(dict.fromkeys([*self._columns, *(name for row in rows for name in row)]))
        self._last_step = int(rows[-1]["step"]) if rows else 0
        header = {name: name for name in self._columns}
        retrying(lambda: write_atomically(self._path, self._text([header, *rows])), self._path)

    def _text(self, rows: list[dict[str, str]]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue()


def _number(value: float) -> float:
    return value if type(value) is int else float(value)
