"""Commands that are recorded, or printed for the user to paste."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from trainctl.utils.secrets import redact, without_secrets


def command_line() -> str:
    """Return the command that started this process, without its secrets."""
    program, *arguments = sys.argv or [""]
    is_cli = Path(program).name == "trainctl" or program.endswith("trainctl/__main__.py")
    launcher = ["trainctl"] if is_cli else ["python", program]
    return redact(shlex.join([*launcher, *without_secrets(arguments)]))


def command(*arguments: object) -> str:
    """Return `trainctl ARGUMENTS`, spelled for a shell that may not have this environment activated."""
    script = Path(sys.executable).with_name("trainctl")
    on_path = shutil.which("trainctl")
    if on_path and (not script.exists() or script.samefile(on_path)):
        program = ["trainctl"]
    else:
        program = [str(script)] if os.access(script, os.X_OK) else [sys.executable, "-m", "trainctl"]
    return shlex.join([*program, *map(str, arguments)])


def display_path(path: Path) -> str:
    """Format a path for a command or a message: relative, if it lies in the working directory."""
    cwd = Path.cwd()
    text = str(path.relative_to(cwd) if path.is_relative_to(cwd) else path)
    return f"./{text}" if text.startswith(("-", "~")) else text
