"""`kill -9` in every phase, after which the run must end as an unbroken one does."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.chaos import chaos
from tests.durability.jobs import IN_SAVE, NOISY, litter
from tests.support import runs
from tests.support.commands import callback, cli, job, refused, sabotage
from tests.support.processes import Process, spawn

KILLED = -signal.SIGKILL


@pytest.mark.parametrize(
    ("step", "hook"),
    [(1, "on_step_end"), (5, "on_gradients"), (6, "on_val_batch"), (6, "on_step_start"), (9, "on_test_batch")],
    ids=["before any save", "mid-epoch", "in evaluation", "at an epoch's edge", "in the test split"],
)
def test_a_killed_run_ends_as_an_unbroken_one(unbroken, step, hook):
    spawn("fit", *NOISY, *sabotage("SIGKILL", step, hook=hook), "loader.num_workers=2", "output_dir=run", status=KILLED)
    assert runs.summary("run")["status"] == "running"
    cli("resume", "run", "loader.num_workers=0")
    runs.assert_same_ending("run", unbroken)


def test_the_same_command_goes_on_after_a_kill_between_the_test_split_and_the_summary(unbroken):
    command = ["fit", *NOISY, *sabotage("SIGKILL", 9, hook="on_fit_end"), "output_dir=run"]
    spawn(*command, status=KILLED)
    assert "test/loss" in runs.rows("run")[-1]
    assert "step-000009" in cli(*command).err
    runs.assert_same_ending("run", unbroken)


def kill_in_save(unbroken, step, operation):
    folder = f"run{operation}"
    env = {"MEDDLE": f"SIGKILL,{step},{operation}"}
    if spawn("fit", *NOISY, *IN_SAVE, f"output_dir={folder}", env=env, status=None).status == 0:
        return False
    assert "It is skipped" not in cli("resume", folder).err
    runs.assert_same_ending(folder, unbroken)
    assert not litter(folder)
    assert runs.checkpoints(folder)[-2:] == ["step-000008", "step-000009"] and len(runs.checkpoints(folder)) <= 3
    return True


def test_a_kill_in_the_middle_of_a_save(unbroken):
    assert kill_in_save(unbroken, 6, 8)


@pytest.mark.slow
def test_kills_all_through_the_last_save_its_summary_and_its_clean_up(unbroken):
    operation = 2
    while kill_in_save(unbroken, 9, operation):
        operation += 3
    assert operation > 25


def test_fused_adamw_on_channels_last_weights_resumes_exactly():
    cnn = [*job("pictures", None), "checkpoint.interval=2ba", "task.train_metrics=true", "log_interval=3ba"]
    cli("fit", *cnn, "output_dir=whole")
    cli("fit", *cnn, *sabotage("SIGTERM", 4), "output_dir=run", status=143)
    cli("resume", "run")
    runs.assert_same_ending("run", "whole")


@pytest.mark.slow
@pytest.mark.parametrize(
    "extra",
    [
        ["optimizer=sgd", "precision=amp_fp16", "microbatch_size=6"],
        ["optimizer._target_=torch.optim.NAdam", "+algorithm=[mixup]", "batch_schedule={4ba:8}"],
    ],
    ids=["fp16", "mixup and a growing batch"],
)
def test_other_state_resumes_exactly(extra):
    kind = [*job("pictures", "convnet"), "+model.batchnorm=true", *extra]
    cli("fit", *kind, "output_dir=whole")
    cli("fit", *kind, *sabotage("SIGTERM", 2), "output_dir=run", status=143)
    cli("resume", "run")
    runs.assert_same_ending("run", "whole")


@pytest.mark.slow
def test_sparse_momentum_resumes_exactly(project):
    (project / "sparse.py").write_text(
        "import toys\ndef tagger():\n    model = toys.Tagger()\n    model.embed.sparse = True\n    return model\n"
    )
    kind = [*job("sequences", None), "model._target_=sparse.tagger", "optimizer=sgd", "optimizer.weight_decay=0"]
    cli("fit", *kind, "output_dir=whole")
    cli("fit", *kind, *sabotage("SIGTERM", 2), "output_dir=run", status=143)
    cli("resume", "run")
    runs.assert_same_ending("run", "whole")


def test_resuming_replays_no_data():
    cli(
        "fit",
        *NOISY,
        "data.train.trace=seen",
        "max_duration=1ep",
        *sabotage("SIGTERM", 2),
        "output_dir=run",
        status=143,
    )
    before = Path("seen").read_text().split()
    Path("seen").write_text("")
    cli("resume", "run")
    after = Path("seen").read_text().split()
    assert len(after[:-8]) <= 30  # start-up looks at a few samples, for their shape and to see that they are the same
    assert sorted(map(int, before[-32:] + after[-8:])) == list(range(40))


def test_a_live_run_keeps_others_out_and_its_orphaned_workers_do_not(unbroken):
    command = ["fit", *NOISY, *sabotage("hang", 4), "output_dir=run"]
    live = Process(*command, "loader.num_workers=2")
    live.until(Path("sabotaged").exists)
    assert f"in use by a live run (process {live.pid})" in refused(*command)
    assert "in use by a live run" in refused("resume", "run")
    assert runs.summary("run")["status"] == "running"

    workers = psutil.Process(live.pid).children()
    assert workers
    for worker in workers:
        worker.suspend()
    try:
        live.send(signal.SIGKILL)
        live.wait(KILLED)
        cli(*command)
    finally:
        for worker in workers:
            os.kill(worker.pid, signal.SIGKILL)
    runs.assert_same_ending("run", unbroken)


def test_wall_clock_time_counts_training_across_restarts():
    timed = [*job(val=0), *callback("slow", "meddling.Slow"), "max_duration=1hr", "log_interval=100ba"]
    cli("fit", *timed, *sabotage("SIGTERM", 10), "output_dir=run", status=143)
    spent = runs.summary("run")["seconds"]
    assert spent >= 0.5
    cli("resume", "run", f"max_duration={spent + 0.04:.3f}sec")
    assert runs.summary("run")["step"] == 11


@pytest.mark.slow
def test_a_little_chaos():
    landings, failures = chaos(kills=3, seed=1)
    assert (landings.total(), failures) == (3, [])
