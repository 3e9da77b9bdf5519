"""Commands that are printed for the user to paste."""

import os
import shlex
import shutil
import sys
from pathlib import Path


def command(*arguments: object) -> str:
    """`trainctl ARGUMENTS`, spelled for a shell that may not have this environment activated."""
    script, found = Path(sys.executable).with_name("trainctl"), shutil.which("trainctl")
    if found and (not script.exists() or script.samefile(found)):
        program = ["trainctl"]
    else:
        program = [str(script)] if os.access(script, os.X_OK) else [sys.executable, "-m", "trainctl"]
    return shlex.join([*program, *map(str, arguments)])
