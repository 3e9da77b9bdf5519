"""Commands and URLs for viewing what the loggers wrote."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from trainctl.loggers.mlflow.journal import Journal
from trainctl.loggers.wandb import records
from trainctl.utils.commands import display_path


def tensorboard_command(folder: Path) -> str:
    return _tool_command("tensorboard", "tensorboard.main", "--logdir", display_path(folder))


def wandb_sync_command(run: Path) -> str:
    return _sync_command(records.unsynced(run), run / "wandb")


def wandb_pointer(run: Path) -> str | None:
    """Return the command that uploads what W&B lacks, or else the run's URL."""
    return wandb_sync_command(run) if records.unsynced(run) else records.read_identity(run).get("url")


def mlflow_pointer(run: Path) -> str | None:
    """Return the command that uploads what MLflow lacks, or else where the run is in MLflow."""
    return Journal(run).read_identity().get("pointer")


def wandb_sweep_command(sweep: Path) -> str | None:
    """Return the command that uploads the trials, if W&B lacks any of them."""
    unsynced = [record for trial in sweep.glob("trial-*") for record in records.unsynced(trial)]
    return _sync_command(unsynced, sweep) + "/trial-*/wandb" if unsynced else None


def _sync_command(unsynced: list[Path], path: Path) -> str:
    all_offline = all(record.parent.name.startswith("offline-") for record in unsynced)
    options = [] if all_offline else ["--no-skip-online"]
    return _tool_command("wandb", "wandb", "sync", *options, display_path(path))


def _tool_command(name: str, module: str, *arguments: str) -> str:
    """Return a command that runs this environment's copy of a program, even if the environment is not activated."""
    script = Path(sys.executable).with_name(name)
    on_path = shutil.which(name)
    if not os.access(script, os.X_OK):
        program = [sys.executable, "-m", module]
    else:
        program = [name if on_path and script.samefile(on_path) else str(script)]
    return shlex.join([*program, *arguments])
