"""Visitors' files: the only ones that the page reads or serves, and only for a while."""

import time
from contextlib import suppress
from pathlib import Path

_KEPT_SECONDS = 1800
_MOST_FILES = 200
_ROOM = 25  # in files of the largest size


class Uploads:
    def __init__(self, folder: Path, max_mb: float) -> None:
        self.folder, self.max_bytes = folder, int(max_mb * 1e6)
        folder.mkdir(exist_ok=True)

    def holds(self, path: object) -> bool:
        """Judged by the name alone, so that the answer tells nothing about other files."""
        return (
            isinstance(path, str)
            and "\0" not in path
            and ".." not in Path(path).parts
            and Path(path).parent.parent == self.folder
        )

    def tidy(self) -> None:
        """Delete what is old, and the oldest of what is too much."""
        found = []
        for path in self.folder.glob("*/*"):
            with suppress(OSError):
                found.append((path.stat().st_mtime, path.stat().st_size, path))
        total, now = 0, time.time()
        for count, (written, size, path) in enumerate(sorted(found, reverse=True), start=1):
            total += size
            if now - written > _KEPT_SECONDS or count > _MOST_FILES or total > _ROOM * self.max_bytes:
                with suppress(OSError):
                    path.unlink()
                    path.parent.rmdir()
        # An upload that was broken off leaves a file here or beside this folder, and one that failed an empty folder.
        for path in (*self.folder.glob("*"), *self.folder.parent.glob("tmp*")):
            with suppress(OSError):
                if now - path.stat().st_mtime > 60:
                    path.rmdir() if path.is_dir() else path.unlink()

    def keep_tidy(self) -> None:
        while True:
            time.sleep(30)
            self.tidy()
