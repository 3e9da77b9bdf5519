"""Following docs/tutorial.md as its reader does: each command as it is written, in a shell."""

import os
import re
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tests.support import manual

PAGE = "docs/tutorial.md"
_CLASS_OF_A_PREDICTION = re.compile(r"^#,[^,]+,#$")


@dataclass
class Step:
    command: str
    shown: list[str]
    """The lines of output on the page."""


def steps():
    found = []
    for line in "".join(manual.blocks(PAGE, "console")).splitlines():
        if line.startswith("$ "):
            found.append(Step(line.removeprefix("$ "), []))
        else:
            found[-1].shown.append(line)
    return found


def follow(steps, programs):
    """Run steps in the working directory, with the environment whose `bin` folder is `programs` activated."""
    manual.write_files(PAGE, Path.cwd())
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "COLUMNS")}
    environment["PATH"] = f"{programs}{os.pathsep}{environment['PATH']}"
    for step in steps:
        printed = _run(step.command, environment)
        assert missing_lines(step.shown, printed) == [], f"$ {step.command}\n{printed}"


def missing_lines(shown, printed):
    """The lines of the page that were not printed. Figures may differ, and `...` stands for any text."""
    printed_lines = [_without_figures(line) for line in printed.splitlines()]
    patterns = {line: re.escape(_without_figures(line)).replace(r"\.\.\.", ".*") for line in shown if line != "..."}
    return [
        line
        for line, pattern in patterns.items()
        if line and not any(re.fullmatch(pattern, printed_line) for printed_line in printed_lines)
    ]


def _without_figures(line):
    line = re.sub(r"(\d+m )?\d+m?s\b", "#", line)  # a time, whose units depend on the machine's load
    line = re.sub(r"\d+(\.\d+)?(e[-+]\d+)?", "#", " ".join(line.split()))
    return _CLASS_OF_A_PREDICTION.sub("#,#,#", line)


def _run(command, environment):
    """Return all that a command prints. If its comment says so, press Ctrl-C once it has trained for an epoch."""
    presses_ctrl_c = "# press Ctrl-C" in command
    with tempfile.NamedTemporaryFile() as file:
        output = Path(file.name)
        shell = subprocess.Popen(
            ["bash", "-c", command], env=environment, stdout=file, stderr=subprocess.STDOUT, process_group=0
        )
        try:
            if presses_ctrl_c:
                while b"val/accuracy 0." not in output.read_bytes() and shell.poll() is None:
                    time.sleep(0.01)
                os.killpg(shell.pid, signal.SIGINT)
            status = shell.wait(900)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
        printed = output.read_text(encoding="utf-8")
    assert status == (128 + signal.SIGINT if presses_ctrl_c else 0), f"$ {command}\n{printed}"
    return printed
