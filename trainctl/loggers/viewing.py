"""How to look at what the loggers wrote: commands to paste, and addresses."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from trainctl.loggers.wandb_spool import Spool


def tensorboard_command(folder: Path) -> str:
    return _tool("tensorboard", "tensorboard.main", "--logdir", _shown(folder))


def wandb_sync_command(run: Path) -> str:
    return _tool("wandb", "wandb", "sync", _shown(Spool(run).wandb))


def wandb_pointer(run: Path) -> str | None:
    """The command that uploads what is offline, or else the run's address."""
    spool = Spool(run)
    return wandb_sync_command(run) if spool.unsynced() else spool.receipt().get("url")


def wandb_sweep_command(sweep: Path) -> str | None:
    """The command that uploads the trials, if any of them is offline."""
    if not any(Spool(trial).unsynced() for trial in sweep.glob("trial-*")):
        return None
    return _tool("wandb", "wandb", "sync", _shown(sweep)) + "/trial-*/wandb"


def _shown(path: Path) -> str:
    text = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return f"./{text}" if text.startswith("-") else text


def _tool(name: str, module: str, *arguments: str) -> str:
    """This environment's copy of a library's program, for a shell that may not have the environment activated."""
    script, found = Path(sys.executable).with_name(name), shutil.which(name)
    if not os.access(script, os.X_OK):
        program = [sys.executable, "-m", module]
    else:
        program = [name if found and script.samefile(found) else str(script)]
    return shlex.join([*program, *arguments])
