"""Output files that appear whole or not at all, and never in place of something that the user needs."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainctl.core.errors import InputError, RunError
from trainctl.storage.checkpoint import MANIFEST
from trainctl.storage.files import cause, sync
from trainctl.storage.run import CONFIG, is_run

_RUN_FILES = (CONFIG, "summary.json", "metrics.csv", "train.log")


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields a path to write, in a hidden folder. If the block succeeds, all in that folder moves beside `target`."""
    target = target.resolve()
    _refuse_run_file(target)
    made = [folder for folder in target.parents if not folder.exists()]
    try:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent)
        except OSError as error:
            raise InputError(f"Cannot write in {target.parent}: {cause(error)}. Choose another --output.") from None
        with scratch as folder:
            yield Path(folder, target.name)
            with writing(target):
                # The target goes last, so that whoever finds it finds its companions too.
                for path in sorted(Path(folder).iterdir(), key=lambda path: path.name == target.name):
                    sync(path)
                    path.replace(target.with_name(path.name))
    except BaseException:
        for parent in made:
            with suppress(OSError):
                parent.rmdir()
        raise


@contextmanager
def writing(target: object) -> Iterator[None]:
    """A full disk is reported in a line."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RunError(f"Could not write {target}: {cause(error)}.") from None


def _refuse_run_file(target: Path) -> None:
    if (target.parent / MANIFEST).exists() and (target.parent / "progress.json").exists():
        raise InputError(f"{target.parent} is a checkpoint, which must stay as it is. Choose another --output.")
    if target.name in _RUN_FILES and is_run(target.parent):
        raise InputError(f"{target} belongs to a run. Choose another --output.")
