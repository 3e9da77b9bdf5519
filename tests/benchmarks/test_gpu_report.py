"""`make gpu-report`, tried on the CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.gpu_report import __main__ as report
from benchmarks.harness import CHECKOUT

pytestmark = pytest.mark.slow

EXTRAS = ("transformers", "timm", "peft", "lightning", "hypothesis", "xdist", "gradio", "optuna")


def written(*arguments, without=(), status=0):
    """The report, on a machine that lacks some libraries."""
    Path("sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({without!r}))\n")
    environment = os.environ | {"PYTHONPATH": str(Path.cwd()), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "benchmarks.gpu_report", *arguments, "--output", Path("report.md").absolute()]
    done = subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return Path("report.md").read_text()


def test_every_part_runs():
    text = written("--device", "cpu")
    assert [line[3:] for line in text.splitlines() if line.startswith("## ")] == [part.title for part in report.PARTS]
    assert text.count("| passed |") >= 15 and "failed" not in text
    assert "tuned Lightning" in text and "| reduce-overhead | " in text and torch.__version__ in text


def test_what_lacks_an_extra_is_skipped_by_name():
    text = written("waits", "resnet50", "--device", "cpu", without=EXTRAS)
    assert "skipped: needs transformers" in text and "`char_lstm` | it ran" in text
    assert "tuned loop" in text and "No module named 'lightning'" in text


def test_with_torch_alone_the_machine_is_still_described():
    text = written("--device", "cpu", without=(*EXTRAS, "hydra", "omegaconf", "pytest", "psutil", "yaml"))
    assert torch.__version__ in text and text.count("Skipped: ") == len(report.PARTS) - 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_so_and_ends():
    text = written(status=2)
    assert "none that torch can use" in text and "## Tests" not in text


def test_a_part_that_overruns_is_ended_and_the_next_one_runs(monkeypatch):
    monkeypatch.setattr(report, "PARTS", [report.Part("checks", "Slow", 0.1), report.Part("machine", "Next", 60)])
    monkeypatch.setattr(sys, "argv", ["report", "--device", "cpu"])
    lines = []
    assert report.report(report.parse(), lines.append) == 1
    assert "It was ended after" in "".join(lines) and torch.__version__ in "".join(lines)
