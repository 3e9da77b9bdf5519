"""Whether anything between two log points makes the host wait for the GPU: loading, algorithms or the step."""

import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.harness import Bench, Skipped
from benchmarks.sides import on_cifar
from benchmarks.sides.with_trainctl import Probe, fit
from benchmarks.table import Line, verdict

FIRST, LAST = 5, 15  # the steps after which it listens, and stops. The first log point is at 20
JOBS = {
    "defaults": [],
    "MixUp, label smoothing, EMA and clipping": ["+algorithm=[mixup,label_smoothing,ema]", "grad_clip.threshold=1"],
    "fp16, in microbatches": ["precision=amp_fp16", "microbatch_size=32"],
}


class Listener(Probe):
    def __init__(self) -> None:
        self.places: Counter[str] = Counter()
        self._catching = warnings.catch_warnings(record=True)

    def on_step_end(self, state) -> None:
        if state.clock.step == FIRST:
            self._caught = self._catching.__enter__()
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
        elif state.clock.step == LAST:
            heard = self._heard()
            torch.ones((), device=state.device).item()  # a wait of our own shows that the check can hear one
            torch.cuda.set_sync_debug_mode("default")
            self._catching.__exit__(None, None, None)
            if len(self._heard()) == len(heard):
                raise RuntimeError("torch did not report a wait that was made on purpose.")
            self.places.update(heard)

    def _heard(self) -> list[str]:
        waits = (each for each in self._caught if "called a synchronizing" in str(each.message))
        return [f"{Path(each.filename).name}:{each.lineno}" for each in waits]


def measure(bench: Bench) -> Iterator[Line]:
    if not bench.cuda:
        raise Skipped("It needs --device cuda")
    work = on_cifar.small_cnn(bench, validates=False)
    for name, overrides in JOBS.items():
        listener = Listener()
        fit(bench, [*work.overrides, *overrides, f"max_duration={LAST + 1}ba", "eval_interval=null"], listener)
        where = "".join(f", {count} at {place}" for place, count in listener.places.most_common(3))
        figures = f"{listener.places.total()} in {LAST - FIRST} steps{where}"
        yield Line(name, figures=figures, target="none", result=verdict(not listener.places))
