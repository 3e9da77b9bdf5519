"""A command whose standard output says that it is a terminal."""

import io
import os
from contextlib import redirect_stdout
from unittest import mock

from trainctl.cli import main


class _Screen(io.StringIO):
    def isatty(self):
        return True


def in_terminal(columns, *arguments):
    with redirect_stdout(_Screen()) as screen, mock.patch.dict(os.environ, COLUMNS=str(columns)):
        assert main(list(arguments)) == 0
    return screen.getvalue()
