"""Finding the encoding of a user's text file."""

from itertools import islice
from pathlib import Path

from trainctl.utils.messages import log

_SAMPLE_LINES = 2000


def encoding_of(path: Path) -> str:
    """Ask chardet. It is shown the lines that are not plain ASCII, since only those tell encodings apart."""
    import chardet

    with path.open("rb") as file:
        sample = b"".join(islice((line for line in file if not line.isascii() or b"\0" in line), _SAMPLE_LINES))
    name = chardet.detect(sample, max_bytes=len(sample) + 1, prefer_superset=True)["encoding"] or "utf-8"
    if not name.lower().startswith("utf"):
        shown = next((word for word in sample.decode(name, "replace").split() if not word.isascii()), "")
        log.warning(
            f"{path} is not UTF-8, so it is read as {name}: {shown[:30]!r}. If that is wrong, set data.encoding."
        )
    return name
