"""Where the host waits for the GPU between two log points, in each recipe at a tiny size."""

from collections.abc import Iterator
from contextlib import chdir
from functools import partial

from benchmarks.gpu_report.part import header, outcome, row
from benchmarks.harness import Bench
from benchmarks.sides.listener import Listener
from benchmarks.sides.with_trainctl import fit
from tests.support.tiny_recipes import RECIPES, tiny

FIRST, LAST = 2, 5
JOBS = [*((recipe,) for recipe in RECIPES), ("cifar10_94", "precision=amp_fp16"), ("quickstart", "microbatch_size=3")]


def lines(bench: Bench) -> Iterator[str]:
    yield header("Job", f"Waits in {LAST - FIRST} steps")
    for job in JOBS[: bench.size(len(JOBS), quick=3)]:
        yield row(f"`{' '.join(job)}`", outcome(partial(_waits, bench, *job)))


def _waits(bench: Bench, recipe: str, *overrides: str) -> str:
    listener = Listener(FIRST, LAST)
    quiet = ["eval_interval=null", "log_interval=100ba", "checkpoint.interval=100ba", "logger=[csv]"]
    with bench.folder() as folder, chdir(folder):
        job = [*tiny(recipe), *overrides, *quiet, f"max_duration={LAST + 1}ba", "cudnn_benchmark=false"]
        fit(bench, job, listener, project=folder)
    return listener.summary() if bench.cuda else "it ran; a CPU has nothing to wait for"
