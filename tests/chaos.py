"""`make chaos`: kill a run with SIGKILL at seeded random moments, and compare each ending with an unbroken run's.

A trial aims at one phase. It waits until the run enters that phase for the Nth time, then for a random share of the
time that the phase took in the unbroken run. Where the kill really landed is read from marks that the run keeps in a
shared file. No process of the run may outlive the kill.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # before torch loads
os.environ["HF_HUB_OFFLINE"] = "1"

import argparse
import mmap
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

import trainctl
from tests.durability.chaos_jobs import JOBS
from tests.durability.jobs import litter
from tests.support import processes, runs
from tests.support.commands import callback
from trainctl.runtime.processes import preload

PHASES = ("start-up", "a step", "evaluation", "a save", "the test split or the summary")
START, STEP, EVALUATION, SAVE, END = range(len(PHASES))
WRITE = "write"  # of a save's files, which may go on in the background of any phase
AIMS = {START: 3, STEP: 5, EVALUATION: 4, SAVE: 2, WRITE: 6, END: 2}  # and their weights
# A file of marks counts the entries into each phase. After those it holds the present phase, and a flag for the kill.
NOW, KILLED = len(PHASES), len(PHASES) + 1
POLL_SECONDS = 0.0005
SECONDS_TO_DIE = 60  # a server of ranks that is still importing torch must first finish that


class Marks(trainctl.Callback):
    def on_fit_start(self, state):
        self._marks = _marks()

    def _enter(self, state, phase):
        while self._marks[KILLED]:  # or an orphan could pass for ended by finishing the short job
            time.sleep(1)
        if state.ranks.rank == 0:
            self._marks[NOW] = phase
            self._marks[phase] += 1

    def on_step_start(self, state):
        self._enter(state, STEP)

    def on_eval_start(self, state):
        self._enter(state, EVALUATION)

    def on_eval_batch(self, state, split, batch, outputs):
        if split == "test" and self._marks[NOW] != END:
            self._enter(state, END)

    def on_save(self, state):
        self._enter(state, SAVE)


class Course(NamedTuple):
    """How the unbroken run went, by aim."""

    entries: dict
    seconds: dict
    """The mean of one entry."""


def _marks():
    with Path("marks").open("r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def _is_writing():
    return any(Path("run/checkpoints").glob(".partial-step*"))


def start(command, workers):
    Path("marks").unlink(missing_ok=True)
    Path("marks").write_bytes(bytes(KILLED + 1))
    return processes.Process(*command, f"loader.num_workers={workers}"), _marks()


def run_unbroken(job):
    """Train the job into `unbroken`, and return its course."""
    process, marks = start(["fit", *job], workers=0)
    spent, before = Counter(), time.monotonic()
    while process.alive:
        time.sleep(POLL_SECONDS)
        now = time.monotonic()
        spent[marks[NOW]] += now - before
        spent[WRITE] += (now - before) * _is_writing()
        before = now
    process.wait()
    Path("run").rename("unbroken")
    entries = dict(enumerate(marks[:NOW])) | {START: 1, WRITE: marks[SAVE]}
    return Course(entries, {aim: spent[aim] / count for aim, count in entries.items()})


def stop_at_a_moment(rng, process, marks, course):
    """Suspend the command and its ranks, since finding all their descendants takes longer than some phases."""
    aim = rng.choices(list(AIMS), list(AIMS.values()))[0]
    entry, delay = rng.randint(1, course.entries[aim]), rng.random() * course.seconds[aim]
    while aim != START and not marks[STEP] and process.alive:
        time.sleep(POLL_SECONDS)
    leaders = list(filter(_leads_session, _family(process)))
    while aim != START and marks[SAVE if aim == WRITE else aim] < entry and process.alive:
        time.sleep(POLL_SECONDS)
    while aim == WRITE and not _is_writing() and process.alive:
        time.sleep(POLL_SECONDS)
    time.sleep(delay)
    _send(leaders, signal.SIGSTOP)


def _family(process):
    """The command's process, and then all that descend from it."""
    with suppress(psutil.NoSuchProcess):
        command = psutil.Process(process.pid)
        return [command, *command.children(recursive=True)]
    return []


def _leads_session(member):
    """The command does, and each rank."""
    with suppress(ProcessLookupError):
        return os.getsid(member.pid) == member.pid
    return False


def _is_alive(member):
    with suppress(psutil.NoSuchProcess):
        return member.is_running() and member.status() != psutil.STATUS_ZOMBIE
    return False


def _send(members, signum):
    for member in members:
        with suppress(psutil.NoSuchProcess):
            member.send_signal(signum)


def assert_all_end(family):
    deadline = time.monotonic() + SECONDS_TO_DIE
    while (survivors := list(filter(_is_alive, family))) and time.monotonic() < deadline:
        time.sleep(0.02)
    _send(survivors, signal.SIGKILL)
    assert not survivors, f"{survivors} outlived the kill"


def kill(rng, process, marks, victim):
    """Kill a suspended run. Returns where the kill landed, or None if the run had ended by then."""
    family = _family(process)
    ranks = list(filter(_leads_session, family[1:]))
    if victim == "one rank" and ranks:
        targets = [rng.choice(ranks)]
    else:
        targets = family if victim == "every process" else family[:1]
    landing = PHASES[marks[NOW]] + (", with a checkpoint half written" if _is_writing() else "")
    marks[KILLED] = True
    _send(targets, signal.SIGKILL)
    _send(family, signal.SIGCONT)
    assert_all_end(family)
    result = process.wait(None)
    if result.status == 0:
        return None
    is_reported = victim == "one rank" and result.status == 1 and "was killed by SIGKILL" in result.err
    assert result.status == -signal.SIGKILL or is_reported, result.err
    return landing


def trial(rng, job, victims, course):
    """The workers change in number at the resume, which is `trainctl resume` or the same command again."""
    first, second = rng.sample((0, 1, 2), 2)
    victim = rng.choice(victims)
    shutil.rmtree("run", ignore_errors=True)
    process, marks = start(["fit", *job], first)
    stop_at_a_moment(rng, process, marks, course)
    if (landing := kill(rng, process, marks, victim)) is None:
        return None
    by_folder = rng.random() < 0.5 and Path("run/config.yaml").exists()
    start(["resume", "run"] if by_folder else ["fit", *job], second)[0].wait()
    runs.assert_same_ending("run", "unbroken")
    assert not litter("run"), litter("run")
    return f"{landing} ({victim})" if len(victims) > 1 else landing


def chaos(kills, seed, name="toy"):
    """In the working directory, which has `toys`. Returns the landings that ended alike, and the failures."""
    Path("chaos_marks.py").write_text("from tests import chaos\nclass Marks(chaos.Marks): ...\n")
    job = [*JOBS[name].make(), *callback("marks", "chaos_marks.Marks"), "output_dir=run"]
    processes.spawn("--version")  # waits for the server that processes are forked from, which is no part of start-up
    course = run_unbroken(job)
    landings, failures, number = Counter(), [], 0
    while landings.total() + len(failures) < kills:
        number += 1
        try:
            if landing := trial(random.Random(f"{seed}/{number}"), job, JOBS[name].victims, course):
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
    parser.add_argument("--job", choices=JOBS, default="toy")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    preload(JOBS[options.job].libraries)
    folder = Path(tempfile.mkdtemp(prefix="trainctl-chaos-"))
    shutil.copy(Path(__file__).parent / "support" / "toys.py", folder)
    os.environ["TRAINCTL_CACHE"] = str(folder / "cache")
    with chdir(folder):
        landings, failures = chaos(options.kills, options.seed, options.job)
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
