"""Detection of a text file's encoding."""

from itertools import islice
from pathlib import Path

from trainctl.utils.messages import log

_SAMPLE_LINES = 2000


def encoding_of(path: Path) -> str:
    """Detect a file's encoding with chardet, and warn if it is not a Unicode one.

    Only lines that are not plain ASCII are sampled, since only those tell encodings apart.
    """
    with path.open("rb") as file:
        sample = b"".join(islice((line for line in file if not line.isascii() or b"\0" in line), _SAMPLE_LINES))
    if not sample:
        return "utf-8"
    import chardet

    name = chardet.detect(sample, max_bytes=len(sample) + 1, prefer_superset=True)["encoding"] or "utf-8"
    if not name.lower().startswith("utf"):
        example = next((word for word in sample.decode(name, "replace").split() if not word.isascii()), "")
        log.warning(
            f"{path} is not UTF-8, so it is read as {name}: {example[:30]!r}. If that is wrong, set data.encoding."
        )
    return name
