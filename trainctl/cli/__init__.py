"""The `trainctl` command. Nothing here imports torch until a job starts."""

from trainctl.cli.main import main

__all__ = ["main"]
