"""`make chaos`: kill a run with SIGKILL at seeded random moments, and compare each ending with an unbroken run's.

A trial aims at one phase. It waits until the run enters that phase for the Nth time, then for a random share of the
time that the phase takes. Where the kill really landed is read from marks that the run keeps in a shared file.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # before torch loads

import argparse
import mmap
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir
from pathlib import Path

import trainctl
from tests.durability.jobs import NOISY, litter
from tests.support import processes, runs
from tests.support.commands import callback
from trainctl.runtime.processes import preload

PHASES = ("start-up", "a step", "evaluation", "a save", "the test split or the summary")
START, STEP, EVALUATION, SAVE, END = range(len(PHASES))
NOW = len(PHASES)  # a file of marks counts the entries into each phase, and then holds the present one
JOB = [*NOISY, "max_duration=5ep", "eval_interval=4ba", *callback("marks", "chaos_marks.Marks"), "output_dir=run"]
SECONDS = {STEP: 0.004, EVALUATION: 0.01, SAVE: 0.02, END: 0.02}  # roughly what each takes in this job


class Marks(trainctl.Callback):
    def on_fit_start(self, state):
        self._marks = _marks()

    def _enter(self, phase):
        self._marks[NOW] = phase
        self._marks[phase] += 1

    def on_step_start(self, state):
        self._enter(STEP)

    def on_eval_start(self, state):
        self._enter(EVALUATION)

    def on_eval_batch(self, state, split, batch, outputs):
        if split == "test" and self._marks[NOW] != END:
            self._enter(END)

    def on_save(self, state):
        self._enter(SAVE)


def _marks():
    with Path("marks").open("r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def start(command, workers):
    Path("marks").unlink(missing_ok=True)
    Path("marks").write_bytes(bytes(NOW + 1))
    return processes.Process(*command, f"loader.num_workers={workers}"), _marks()


def kill(rng, command, workers, entries, start_up):
    """Where the kill landed, or None if the run had ended by then."""
    phase = rng.choices(range(len(PHASES)), weights=(3, 5, 4, 6, 2))[0]
    entry, delay = rng.randint(1, entries[phase]) if phase else 0, rng.random() * SECONDS.get(phase, start_up)
    process, marks = start(command, workers)
    while marks[phase] < entry and process.alive:
        time.sleep(0.0005)
    time.sleep(delay)
    if process.alive:
        process.send(signal.SIGKILL)
    result = process.wait(None)
    assert result.status in (0, -signal.SIGKILL), result.err
    if result.status == 0:
        return None
    writing = any(Path("run").glob("*/.partial-step*"))
    return PHASES[marks[NOW]] + (", with a checkpoint half written" if writing else "")


def trial(rng, entries, start_up):
    """The workers change in number at the resume, which is `trainctl resume` or the same command again."""
    first, second = rng.sample((0, 1, 2), 2)
    shutil.rmtree("run", ignore_errors=True)
    if (landing := kill(rng, ["fit", *JOB], first, entries, start_up)) is None:
        return None
    by_folder = rng.random() < 0.5 and Path("run/config.yaml").exists()
    start(["resume", "run"] if by_folder else ["fit", *JOB], second)[0].wait()
    runs.assert_same_ending("run", "unbroken")
    assert not litter("run"), litter("run")
    return landing


def chaos(kills, seed):
    """In the working directory, which has `toys`. Returns the landings that ended alike, and the failures."""
    Path("chaos_marks.py").write_text("from tests import chaos\nclass Marks(chaos.Marks): ...\n")
    for _ in range(2):  # the first also waits for the server that processes are forked from
        shutil.rmtree("run", ignore_errors=True)
        process, marks = start(["fit", *JOB], workers=0)
        began = time.monotonic()
        process.until(lambda marks=marks: marks[STEP])
        start_up = time.monotonic() - began
        process.wait()
    Path("run").rename("unbroken")
    entries, landings, failures, number = marks[:NOW], Counter(), [], 0
    while landings.total() + len(failures) < kills:
        number += 1
        try:
            if landing := trial(random.Random(f"{seed}/{number}"), entries, start_up):
                landings[landing] += 1
                print(f"{landings.total():>3} identical after a kill in {landing}", file=sys.stderr)
        except AssertionError as error:
            failures.append(f"trial {number}: {error!r}")
            if Path("run").exists():
                Path("run").rename(f"failed-{number}")
        finally:
            processes.end_all()
    return landings, failures


def main():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    preload(["trainctl.tasks.supervised.classification"])  # or each process would import torchmetrics anew
    folder = Path(tempfile.mkdtemp(prefix="trainctl-chaos-"))
    shutil.copy(Path(__file__).parent / "support" / "toys.py", folder)
    with chdir(folder):
        landings, failures = chaos(options.kills, options.seed)
    print(f"{options.kills} kills, {landings.total()} identical endings. The kills landed in:")
    for landing, count in sorted(landings.items()):
        print(f"{count:>5}  {landing}")
    if failures:
        print(*failures, f"The runs that differ are kept in {folder}", sep="\n")
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
