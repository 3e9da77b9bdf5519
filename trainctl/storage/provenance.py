"""The versions, Git commit and host that a run was made with."""

import platform
import socket
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from trainctl import __version__


def provenance(project: Path | str | None) -> dict[str, Any]:
    """Return the library versions, the Git state of `project`, and the host name."""
    project = Path(project or Path.cwd())
    versions = {"trainctl": __version__, "python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in ("torch", "torchvision", "numpy")}
    commit = _git(project, "rev-parse", "HEAD")
    # `git status` runs the commands that a repository's settings name, and an untrusted config can name the folder.
    trusted = bool(commit) and any(Path(entry).absolute() == project for entry in sys.path)
    dirty = bool(_git(project, "status", "--porcelain", "--untracked-files=no")) if trusted else None
    return {"versions": versions, "git_commit": commit, "git_dirty": dirty, "host": socket.gethostname()}


def _git(folder: Path, *arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", *arguments]  # a kill must not leave the user's index locked
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, errors="replace", timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.strip()
