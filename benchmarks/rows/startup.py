"""From typing the command to the end of the first step, for the quickstart; and `trainctl --help`."""

import compileall
import sysconfig
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import CHECKOUT, Bench
from benchmarks.table import Line, compare

TRAINCTL = Path(sysconfig.get_path("scripts"), "trainctl")


def measure(bench: Bench) -> Iterator[Line]:
    def seconds(expected: str, *arguments: object) -> float:
        with bench.folder() as folder:
            took, printed = bench.command(arguments, folder)
        if expected not in printed:
            raise RuntimeError(f"{arguments} did not print '{expected}'.")
        return took

    # pip has compiled the peers' modules. A checkout's would be compiled at each start under PYTHONDONTWRITEBYTECODE.
    compileall.compile_dir(CHECKOUT / "trainctl", quiet=1)
    sides = {"help": partial(seconds, "usage", TRAINCTL, "--help"), "python": partial(seconds, "", "-c", "pass")}
    short = {name: [1e3 * each for each in found] for name, found in bench.alternate(sides, 21).items()}

    probe = "+callback.probe._target_=benchmarks.scripts.probes.ExitAfterFirstStep"
    script = [CHECKOUT / "benchmarks/scripts/lightning_quickstart.py", CHECKOUT / "trainctl/data/fashion_sample"]
    sides = {
        "tutorial Lightning": partial(seconds, "stepped", *script, bench.device, "tutorial"),
        "trainctl": partial(seconds, "stepped", TRAINCTL, "fit", f"accelerator={bench.device}", probe),
        "tuned Lightning": partial(seconds, "stepped", *script, bench.device, "tuned"),
    }
    if not bench.quick:  # so that no side pays for a cold disk cache, or for compiling its modules
        sides["tutorial Lightning"](), sides["trainctl"]()
    times = bench.alternate(sides, 5)
    for peer in ("tutorial Lightning", "tuned Lightning"):
        yield compare(f"trainctl / {peer}", times["trainctl"], times[peer], "s")
    yield compare("`trainctl --help` / `python -c pass`", short["help"], short["python"], "ms")
