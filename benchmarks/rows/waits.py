"""Whether anything between two log points makes the host wait for the GPU: loading, algorithms or the step."""

from collections.abc import Iterator

from benchmarks.harness import Bench, Skipped
from benchmarks.sides import on_cifar
from benchmarks.sides.listener import Listener
from benchmarks.sides.with_trainctl import fit
from benchmarks.table import Line

FIRST, LAST = 5, 15  # the steps after which it listens, and stops. The first log point is at 20
JOBS = {
    "defaults": [],
    "MixUp, label smoothing, EMA and clipping": ["+algorithm=[mixup,label_smoothing,ema]", "grad_clip.threshold=1"],
    "fp16, in microbatches": ["precision=amp_fp16", "microbatch_size=32"],
}


def measure(bench: Bench) -> Iterator[Line]:
    if not bench.cuda:
        raise Skipped("It needs --device cuda")
    work = on_cifar.small_cnn(bench, validates=False)
    for name, overrides in JOBS.items():
        listener = Listener(FIRST, LAST)
        fit(bench, [*work.overrides, *overrides, f"max_duration={LAST + 1}ba", "eval_interval=null"], listener)
        figures = f"In {LAST - FIRST} steps: {listener.summary()}"
        yield Line(name, figures=figures)
