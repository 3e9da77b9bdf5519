"""Any collate function and any loss give a hand-written loop's update, however the step is split."""

import subprocess
import sys

import pytest
import torch

from tests.support import batch_forms, runs
from tests.support.batch_forms import Case, by_hand, by_trainctl, drawn_cases


def assert_as_by_hand(case, result):
    weights, score = by_hand(case)
    torch.testing.assert_close(result[0], weights, atol=1e-5, rtol=0, msg=lambda text: f"{case}: {text}")
    assert result[1] == pytest.approx(score, abs=1e-5), case


@pytest.mark.parametrize("case", drawn_cases(), ids=lambda case: f"{case.form}, {case.loss}")
def test_microbatches(case):
    assert_as_by_hand(case, by_trainctl(case))


@pytest.mark.parametrize("size", range(1, 8))
@pytest.mark.parametrize(("form", "loss"), [("flat with counts", "contrastive"), ("ragged", "cross-entropy")])
def test_every_size_of_microbatch(form, loss, size):
    case = Case(form, loss, 5, 20, 7, size, None)
    assert_as_by_hand(case, by_trainctl(case))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("loss", ["cross-entropy", "contrastive"])
@pytest.mark.parametrize("form", ["stacked", "ragged", "flat"])
def test_auto_finds_a_size_that_fits(form, loss, workers, monkeypatch):
    case, forward = Case(form, loss, 3, 27, 9, "auto", None), batch_forms.Task.forward

    def frugal(task, batch):
        if len(task.read(batch)[0]) > 3:
            raise torch.OutOfMemoryError("out of memory")
        return forward(task, batch)

    with monkeypatch.context() as patched:
        patched.setattr(batch_forms.Task, "forward", frugal)
        result = by_trainctl(case, loader={"shuffle": False, "num_workers": workers})
    assert_as_by_hand(case, result)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "ranks", "stride"),
    [
        ("ddp", 2, 1),
        ("ddp", 3, 5),
        ("fsdp", 2, 5),
    ],
)
def test_ranks(strategy, ranks, stride):
    launcher = ["torch.distributed.run", "--rdzv-backend=c10d", "--local-addr=127.0.0.1", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, "-m", *launcher, f"--nproc-per-node={ranks}", batch_forms.__file__]
    done = subprocess.run([*command, strategy, str(stride)], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
    for case, result in zip(drawn_cases()[::stride], torch.load("results.pt"), strict=True):
        assert_as_by_hand(case, result)


def test_the_split_does_not_show_in_a_resume():
    case = Case("flat", "contrastive", 1, 20, 7, 3, None)
    by_trainctl(case, output_dir="whole", max_duration="2ep")
    by_trainctl(case, output_dir="parts", max_duration="2ba")
    by_trainctl(case, output_dir="parts", max_duration="2ep")
    runs.assert_close(runs.tensors("parts"), runs.tensors("whole"))
