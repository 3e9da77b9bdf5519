"""The tests in `tests/gpu`, a line for each as it ends."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from importlib import import_module

from benchmarks.gpu_report.part import header, row
from benchmarks.harness import CHECKOUT, Bench

_MARK = "REPORT "


def lines(bench: Bench) -> Iterator[str]:
    for needed in ("pytest", "hydra", "trainctl.engine.loop"):
        import_module(needed)
    options = ["-p", __name__, "-p", "no:cacheprovider", "--tb=short", "-q", f"--basetemp={bench.scratch / 'tests'}"]
    pytest = subprocess.Popen(
        [sys.executable, "-m", "pytest", "tests/gpu", *options],
        cwd=CHECKOUT,
        env=os.environ | {"TRAINCTL_TEST_DEVICE": bench.device},
        stdout=subprocess.PIPE,
        text=True,
    )
    yield header("Test", "Result", "Seconds")
    others = []
    for line in pytest.stdout:
        if line.startswith(_MARK):
            yield line.removeprefix(_MARK).rstrip()
        elif line.strip(".sFE \n"):
            others.append(line.rstrip())
    if pytest.wait():
        yield "\npytest **failed**:\n\n```\n" + "\n".join(others[-300:]) + "\n```"


def pytest_runtest_logreport(report) -> None:
    """A hook of pytest, which loads this module as a plugin."""
    if report.when != "call" and report.passed:
        return
    if report.skipped:
        result = "skipped: " + report.longrepr[2].removeprefix("Skipped: ")
    elif report.failed:
        result = "**failed**: " + next(iter(re.findall(r"(?m)^E +(.*)", report.longreprtext)), "")[:300]
    else:
        result = "passed"
    name = report.nodeid.rpartition("::test_")[2].replace("_", " ")
    print(f"\n{_MARK}{row(name, result, f'{report.duration:.1f}')}", flush=True)
