"""Commands that are recorded, or printed for the user to paste."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from trainctl.utils.secrets import redact, without_secrets


def command_line() -> str:
    """The command that started this process, without its secrets."""
    program, *arguments = sys.argv or [""]
    ours = Path(program).name == "trainctl" or program.endswith("trainctl/__main__.py")
    return redact(shlex.join([*(["trainctl"] if ours else ["python", program]), *without_secrets(arguments)]))


def command(*arguments: object) -> str:
    """`trainctl ARGUMENTS`, spelled for a shell that may not have this environment activated."""
    script, found = Path(sys.executable).with_name("trainctl"), shutil.which("trainctl")
    if found and (not script.exists() or script.samefile(found)):
        program = ["trainctl"]
    else:
        program = [str(script)] if os.access(script, os.X_OK) else [sys.executable, "-m", "trainctl"]
    return shlex.join([*program, *map(str, arguments)])
