"""Shell completion: `trainctl -sc install=SHELL` prints a set-up that calls `trainctl -sc query=SHELL` at each Tab."""

import os

from trainctl.cli.completion.shells import SHELLS, replies
from trainctl.utils.errors import InputError


def run(arguments: list[str]) -> int:
    """Print a shell's set-up, its removal or the replies to a query, and return the exit status."""
    action, _, name = (arguments[0] if len(arguments) == 1 else "").partition("=")
    if action not in ("install", "uninstall", "query") or name not in SHELLS:
        usage = "".join(f"\n  {name + ':':<6}{shell.usage}" for name, shell in SHELLS.items())
        raise InputError(f"To set up completion, put your shell's line in its start-up file:{usage}")
    if action == "query":
        for reply in replies(name, os.environ.get("COMP_LINE", ""), os.environ.get("COMP_WORD")):
            print(reply)
    else:
        print(getattr(SHELLS[name], action))
    return 0
