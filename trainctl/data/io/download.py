"""Downloads of a data set's files."""

import hashlib
import os
import sys
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from trainctl.storage.files import cause
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

_TIMEOUT_SECONDS = 20


def download(url: str, md5: str, folder: Path, otherwise: str) -> None:
    """Download `url` into `folder`. The file appears there only once it is complete and verified.

    Args:
        url: The address. Its last part becomes the file's name.
        md5: The expected checksum, in hexadecimal.
        folder: The destination, which is created if needed.
        otherwise: What else `data.root` may point to, for the error message.
    """
    target = folder / url.rpartition("/")[2]
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    log.info(f"Downloading {url} to {folder}")
    try:
        if _fetch(url, partial) != md5:
            raise OSError("the downloaded file fails its checksum")
        partial.replace(target)
    except (OSError, HTTPException) as error:
        missing = "" if folder.exists() else f" ({folder} does not exist yet)"
        raise InputError(
            f"Could not download {url}: {cause(getattr(error, 'reason', error))}.\n"
            f"Fetch it another way and put it at {target}{missing}, or set data.root to {otherwise}."
        ) from None
    finally:
        if partial.exists():
            partial.unlink()


def _fetch(url: str, path: Path) -> str:
    """Write the contents of `url` to `path`, showing progress, and return their MD5 checksum."""
    digest = hashlib.md5(usedforsecurity=False)
    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    with urlopen(url, timeout=_TIMEOUT_SECONDS) as response, bar:
        size = int(response.headers.get("Content-Length") or 0)
        received = 0
        task = bar.add_task("", total=size or None)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            while chunk := response.read(1 << 18):
                file.write(chunk)
                digest.update(chunk)
                bar.advance(task, len(chunk))
                previous = received
                received += len(chunk)
                # Without a terminal, log a line at each quarter.
                if bar.disable and size and received * 4 // size > previous * 4 // size:
                    log.info(f"  {received / size:.0%} of {size / 1e6:.0f} MB")
    return digest.hexdigest()
