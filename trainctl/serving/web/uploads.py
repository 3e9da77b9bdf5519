"""The storage of uploaded files."""

import time
from contextlib import suppress
from pathlib import Path

_MAX_AGE_SECONDS = 1800
_MAX_FILES = 200
_CAPACITY = 25  # in files of the largest size


class Uploads:
    """The folder of uploaded files. They are the only files that the page reads or serves, and they expire."""

    def __init__(self, folder: Path, max_mb: float) -> None:
        self.folder = folder
        self.max_bytes = int(max_mb * 1e6)
        folder.mkdir(exist_ok=True)

    def contains(self, path: object) -> bool:
        """Return whether a path is that of an upload.

        Only the name is checked, so that the result reveals nothing about other files.
        """
        return (
            isinstance(path, str)
            and "\0" not in path
            and ".." not in Path(path).parts
            and Path(path).parent.parent == self.folder
        )

    def clean_up(self) -> None:
        """Delete expired uploads, and the oldest ones beyond the limits on their number and total size."""
        files = []
        for path in self.folder.glob("*/*"):
            with suppress(OSError):
                files.append((path.stat().st_mtime, path.stat().st_size, path))
        now = time.time()
        total_bytes = 0
        for count, (modified, size, path) in enumerate(sorted(files, reverse=True), start=1):
            total_bytes += size
            if now - modified > _MAX_AGE_SECONDS or count > _MAX_FILES or total_bytes > _CAPACITY * self.max_bytes:
                with suppress(OSError):
                    path.unlink()
                    path.parent.rmdir()
        # An interrupted upload leaves a file in or beside this folder, and a failed one leaves an empty folder.
        for path in (*self.folder.glob("*"), *self.folder.parent.glob("tmp*")):
            with suppress(OSError):
                if now - path.stat().st_mtime <= 60:
                    continue
                if path.is_dir():
                    path.rmdir()
                else:
                    path.unlink()

    def clean_up_forever(self) -> None:
        """Call `clean_up` twice a minute."""
        while True:
            time.sleep(30)
            self.clean_up()
