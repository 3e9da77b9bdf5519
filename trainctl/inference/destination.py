"""Output files that are written atomically, and never replace a file of a run, a checkpoint or a sweep."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from trainctl.storage.checkpoint import MANIFEST
from trainctl.storage.files import cause, sync
from trainctl.storage.run import CONFIG, HOLDOUT, SUMMARY, SWEEP, is_run
from trainctl.utils.errors import InputError, RunError

_RUN_FILES = (CONFIG, SUMMARY, HOLDOUT, "metrics.csv", "train.log")
_SWEEP_FILES = (SWEEP, "study.db")  # the others are rewritten from these


@contextmanager
def opened(output: Path | None) -> Iterator[TextIO]:
    """Open `output` as a text file that appears only when complete, or yield standard output for None."""
    if output is None:
        yield sys.stdout
    elif output.exists() and not output.is_file():  # a pipe or a device, which must not be replaced
        with _open_text(output, output) as file:
            yield file
    else:
        with staged(output) as temporary, _open_text(temporary, output) as file:
            yield file


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a temporary path to write in place of `target`, in a hidden folder beside it.

    If the block succeeds, every file in that folder moves to `target`'s folder. Otherwise nothing is left behind.
    """
    target = target.resolve()
    refuse_run_file(target)
    new_folders = [folder for folder in target.parents if not folder.exists()]
    try:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent)
        except OSError as error:
            raise InputError(f"Cannot write in {target.parent}: {cause(error)}. Choose another location.") from None
        with scratch as folder:
            yield Path(folder, target.name)
            for path in Path(folder).iterdir():
                refuse_run_file(target.with_name(path.name))
            with writing(target):
                # The target goes last, so that whoever finds it finds its companions too.
                for path in sorted(Path(folder).iterdir(), key=lambda path: path.name == target.name):
                    sync(path)
                    path.replace(target.with_name(path.name))
    except BaseException:
        for parent in new_folders:
            with suppress(OSError):
                parent.rmdir()
        raise


@contextmanager
def writing(target: object) -> Iterator[None]:
    """Turn an `OSError` from writing `target`, such as a full disk, into a one-line `RunError`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RunError(f"Could not write {target}: {cause(error)}.") from None


@contextmanager
def _open_text(path: Path, name: Path) -> Iterator[TextIO]:
    """Open `path` for writing. Errors call it `name`."""
    with writing(name):
        file = path.open("w", encoding="utf-8", errors="backslashreplace", newline="")
    try:
        yield file
        with writing(name):
            file.flush()
    finally:
        with suppress(OSError):
            file.close()


def refuse_run_file(target: Path) -> None:
    """Raise `InputError` if `target` is inside a checkpoint, or is one of a run's or a sweep's own files."""
    if (target.parent / MANIFEST).exists() and (target.parent / "progress.json").exists():
        raise InputError(f"{target.parent} is a checkpoint, which must stay as it is. Choose another location.")
    if target.name in _RUN_FILES and is_run(target.parent):
        raise InputError(f"{target} belongs to a run. Choose another name.")
    if target.name in _SWEEP_FILES and (target.parent / SWEEP).exists():
        raise InputError(f"{target} belongs to a sweep. Choose another name.")
