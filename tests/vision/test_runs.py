"""The engine's promises, for both recipes: any split of a step, exact resume, and folds."""

import json
import signal
from pathlib import Path

import pytest

from tests.support import runs
from tests.support.commands import SGD, cli, refused, sabotage
from tests.support.processes import spawn
from tests.vision.making import TINY_MODEL, paired, yolo

FEW_PROPOSALS = "+model.options={rpn_post_nms_top_n_train:24,rpn_post_nms_top_n_test:8,box_batch_size_per_image:26}"
JOBS = {
    "segmentation": lambda: ["+recipe=segmentation", f"data.root={paired()}", "task.dice=1"],
    "fcos": lambda: ["+recipe=detection", f"data.root={yolo()}", "model.channels=32", "model.name=fcos"],
    "retinanet": lambda: [*JOBS["fcos"](), "model.name=retinanet"],
    "faster_rcnn": lambda: [*JOBS["fcos"](), "model.name=faster_rcnn", FEW_PROPOSALS],
}


def job(name, *overrides):
    common = ["batch_size=5", "accelerator=cpu", "loader.num_workers=0", "log_interval=1ba", "eval_interval=null"]
    return ["fit", *JOBS[name](), *TINY_MODEL, *common, *overrides]


def assert_same_update(first, second):
    assert runs.column(second, "train/loss") == pytest.approx(runs.column(first, "train/loss"), rel=1e-4)
    assert runs.column(second, "val/loss") == pytest.approx(runs.column(first, "val/loss"), rel=1e-3)
    runs.assert_close(runs.tensors(first), runs.tensors(second), 2e-5)


ONE_STEP = [*SGD, "max_duration=1ba", "debug.limit_test_batches=0", "callback=[]", "logger=[csv]"]


@pytest.mark.parametrize("name", JOBS)
def test_microbatches_do_not_change_the_update(name):
    cli(*job(name, *ONE_STEP, "output_dir=whole"))
    cli(*job(name, *ONE_STEP, "output_dir=split", "microbatch_size=1"))
    assert_same_update("whole", "split")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["segmentation", "faster_rcnn"])
def test_ranks_do_not_change_the_update(name):
    cli(*job(name, *ONE_STEP, "output_dir=one"))
    spawn(*job(name, *ONE_STEP, "output_dir=two", "devices=2"))
    assert_same_update("one", "two")


@pytest.mark.slow
@pytest.mark.parametrize("run", ["mask_run", "box_run"])
def test_ranks_do_not_change_the_scores(run, request):
    arguments = ["eval", request.getfixturevalue(run), "--json", "eval_batch_size=1", "--output"]
    alone = json.loads(cli(*arguments, "one.csv").out)
    assert json.loads(spawn(*arguments, "two.csv", "devices=2").out) == pytest.approx(alone, rel=1e-6)
    assert Path("two.csv").read_text() == Path("one.csv").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["segmentation", "faster_rcnn"])
def test_a_killed_run_resumes_exactly(name):
    arguments = job(name, "max_duration=5ba", "eval_interval=2ba", "checkpoint.interval=1ba", *sabotage("SIGKILL", 4))
    spawn(*arguments, "output_dir=killed", status=-signal.SIGKILL)
    cli("resume", "killed")
    cli(*arguments, "output_dir=unbroken")
    runs.assert_same_ending("killed", "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "metric"), [("segmentation", "val/miou"), ("fcos", "val/map")])
def test_a_sweep_over_folds_holds_each_image_out_once(name, metric):
    result = spawn(*job(name, "max_duration=1ba", "data.fold=all", "data.folds=2", "output_dir=sweep"))
    held = [line for path in Path("sweep").glob("*/holdout.csv") for line in path.read_text().splitlines()[1:]]
    assert sorted(held) == [f"images/train/{number:03}.png" for number in range(12)]
    assert metric in result.out


@pytest.mark.parametrize(("name", "algorithm"), [("fcos", "progressive_resizing"), ("segmentation", "randaugment")])
def test_an_algorithm_that_would_leave_the_targets_behind_is_refused(name, algorithm):
    assert algorithm in refused(*job(name, *ONE_STEP, f"+algorithm=[{algorithm}]"))
