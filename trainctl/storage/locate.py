"""From what the user typed as RUN to a checkpoint."""

from pathlib import Path
from typing import Any

import yaml

from trainctl.core.errors import InputError, abridge
from trainctl.core.messages import log
from trainctl.core.schema import absolute
from trainctl.storage.checkpoint import MANIFEST, Checkpoint, Damaged
from trainctl.storage.files import cause
from trainctl.storage.run import CONFIG, is_run, read_summary, store_of
from trainctl.storage.store import Store, checkpoint_name, is_checkpoint_name, open_store


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load((folder / CONFIG).read_bytes())
    except FileNotFoundError:
        raise InputError(f"The run in {folder} never started. Repeat its `trainctl fit` command.") from None
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {folder / CONFIG}: {cause(error)}.") from None
    if not isinstance(config, dict):
        raise InputError(f"{folder / CONFIG} is not a config. Each checkpoint holds a copy to restore it from.")
    return config


def find(run: str | Path) -> Store | Checkpoint:
    """The checkpoint that `run` names, or the checkpoints of the run or checkpoint folder that it names."""
    if "://" in str(run):
        parent, _, name = str(run).rstrip("/").rpartition("/")
        return open_store(parent).open(name) if is_checkpoint_name(name) else open_store(run)
    path = absolute(run)
    if not path.is_dir():
        raise InputError(f"{run} is not a folder. Give a run's folder, or one of its checkpoints.")
    if is_run(path):
        read_summary(path)
        return store_of(path, read_config(path))
    if (path / MANIFEST).exists() or is_checkpoint_name(path.name):
        return Checkpoint.open(path)
    if (store := open_store(path)).names():
        return store
    inside = sorted(str(Path(run, found.parent.name)) for found in path.glob("*/summary.json"))
    hint = f" The newest runs inside it: {abridge(reversed(inside), 3)}." if inside else ""
    raise InputError(f"{run} is neither a run nor a checkpoint.{hint}")


def origin_of(run: str | Path) -> Path | None:
    """The local folder that came with `run`: the whole run, if `run` is one of its checkpoints."""
    if "://" in str(run):
        return None
    path = absolute(run)
    return next((folder for folder in (path, *path.parents[:2]) if is_run(folder)), path)


def best_checkpoint(run: str | Path) -> Checkpoint:
    """The run's best checkpoint, else its last; or the checkpoint that `run` itself is."""
    found = find(run)
    if isinstance(found, Checkpoint):
        return found
    last = found.newest()
    if last is None:
        raise InputError(f"{run} has no sound checkpoint.")
    for _, step in last.progress["ranking"]["scores"]:
        try:
            return last if step == last.step else found.open(checkpoint_name(step))
        except Damaged as damage:
            log.warning(f"{damage} The next best is used.")
    return last
