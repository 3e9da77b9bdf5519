"""A tiny job to sweep, trouble for chosen trials, and readers of what a sweep leaves."""

import csv
import shlex
from pathlib import Path

from tests.support.commands import SGD, job

TINY = [*job(), *SGD, "logger=[csv]"]

_TROUBLE = '''
import os, signal, time
from pathlib import Path

import torch
import trainctl


class Trouble(trainctl.Callback):
    """After step 4 of a trial's first try, does `action`. Every start is logged."""

    def __init__(self, action="none", pid=0):
        self.action, self.pid = action, pid

    def on_fit_start(self, state):
        with open("starts", "a") as file:
            print(state.folder.name, state.clock.step, torch.get_num_threads(), file=file)

    def on_step_end(self, state):
        mark = Path(f"{state.folder.name}.troubled")
        if state.clock.step != 4 or state.ranks.rank or mark.exists():
            return
        mark.write_text(str(os.getpid()))
        if self.action == "raise":
            raise ZeroDivisionError("trouble")
        if self.action == "memory":
            torch.empty(2**60, dtype=torch.uint8)
        if self.action == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.action == "warn":
            trainctl.utils.messages.log.warning("Something is odd.")
        if self.action == "hang":
            time.sleep(600)
        if self.action == "meet":  # which only trials that run at once can
            self.wait(lambda: len(list(Path().glob("*.troubled"))) > 1)
        if self.action == "stop":
            os.kill(self.pid, signal.SIGTERM)
        if self.action in ("stop", "wait"):
            self.wait(trainctl.runtime.signals.received)

    def wait(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)
'''


def trouble(actions="none", **arguments):
    Path("trouble.py").write_text(_TROUBLE)
    given = {"_target_": "trouble.Trouble", "action": actions, **arguments}
    return [f"+callback.trouble.{key}={value}" for key, value in given.items()]


def starts():
    """Each start of a trial with `trouble`, as (its name, the step that it began at)."""
    return [(line.split()[0], int(line.split()[1])) for line in Path("starts").read_text().splitlines()]


def results(sweep="sweep"):
    with Path(sweep, "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def statuses(sweep="sweep"):
    return [row["status"] for row in sorted(results(sweep), key=lambda row: row["run"])]


def printed_command(text, label):
    """The arguments after `trainctl` on the line that starts with `label`."""
    line = next(line for line in text.splitlines() if line.startswith(label))
    return shlex.split(line.partition("trainctl ")[2])
