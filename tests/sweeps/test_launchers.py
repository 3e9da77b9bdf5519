"""Sweeps through Hydra's own launcher plugins, as real processes."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.support import runs
from tests.support.commands import cli, refused
from tests.support.processes import Process
from tests.sweeps.sweep_support import TINY, starts, statuses, trouble
from trainctl.sweeps.launchers import untrusted_launcher

pytest.importorskip("submitit")
pytest.importorskip("hydra_plugins.hydra_joblib_launcher")

SWEEP = ["fit", "-m", *TINY, "output_dir=sweep"]

# Stand-ins for Slurm's commands: one job, run here, and run again for as long as it asks to be requeued.
SLURM = {
    "sbatch": """cp "$1" job.sh; export SLURM_JOB_ID=7
        (touch requeued; while rm requeued; do bash job.sh; done) >job.log 2>&1 &
        echo Submitted batch job 7""",
    "srun": 'while [[ $1 != *python* ]]; do shift; done; echo $$ >task.pid; exec "$@"',
    "scontrol": 'echo "$@" >>scontrol.log; touch requeued',
    "sacct": "true",
}


def mock_slurm(project, monkeypatch, **changed):
    (project / "bin").mkdir()
    for name, script in (SLURM | changed).items():
        (project / "bin" / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (project / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{project / 'bin'}{os.pathsep}{os.environ['PATH']}")


def waiting_trial(sweep, name="trial-000"):
    mark = Path(f"{name}.troubled")
    sweep.until(lambda: mark.exists() and mark.read_text())
    return psutil.Process(int(mark.read_text()))


def assert_ends_as_if_alone(name="trial-000"):
    cli("fit", *TINY, "output_dir=alone")
    runs.assert_close(runs.tensors("alone"), runs.tensors(f"sweep/{name}"))


@pytest.mark.slow
def test_joblib_survives_a_killed_trial_and_stops_on_a_signal():
    Path("recipes").mkdir()
    Path("recipes/mine.yaml").write_text(
        "defaults: [{override /hydra/launcher: joblib}]\n"
        "hydra: {launcher: {n_jobs: 1}, sweeper: {params: {+callback.trouble.action: 'kill,stop'}}}"
    )
    done = cli(*SWEEP, "+recipe=mine", *trouble(pid=os.getpid())[::2], status=143)
    assert "killed by SIGKILL" in done.err
    assert statuses() == ["failed", "stopped"]
    cli("resume", "sweep", "hydra/launcher=basic")
    assert ("trial-001", 4) in starts()
    assert_ends_as_if_alone()


@pytest.mark.slow
def test_the_preset_saves_and_requeues_under_the_local_executor_and_outlives_a_lost_job():
    sweep = Process(*SWEEP, *trouble("wait"), "seed=1,0", "hydra/launcher=slurm_local")
    lost, preempted = (
        next(each for each in waiting_trial(sweep, name).parents() if "submitit.core._submit" in each.cmdline())
        for name in ("trial-000", "trial-001")
    )
    lost.kill()
    sweep.until(lambda: "trial-000  seed=1  failed: Its job" in sweep.err)
    preempted.send_signal(signal.SIGUSR2)
    sweep.wait(1)
    assert statuses() == ["failed", "finished"] and starts()[2:] == [("trial-001", 4)]
    assert any("Requeued job" in path.read_text() for path in Path("sweep/logs").glob("launch-*/.submitit/*/*.out"))
    assert_ends_as_if_alone("trial-001")


@pytest.mark.slow
def test_the_preset_asks_slurm_for_its_warning_and_outlasts_a_preemption(project, monkeypatch):
    mock_slurm(project, monkeypatch)
    sweep = Process(*SWEEP, *trouble("wait"), "hydra/launcher=slurm", "hydra.launcher.partition=long")
    waiting_trial(sweep)
    task = psutil.Process(int(Path("task.pid").read_text()))
    for each in (task, *task.children(recursive=True)):  # as Slurm does
        each.send_signal(signal.SIGTERM)
    sweep.until(lambda: runs.summary("sweep/trial-000")["status"] == "stopped")
    task.send_signal(signal.SIGUSR2)
    sweep.wait()
    script = Path("job.sh").read_text()
    assert all(f"#SBATCH --{each}\n" in script for each in ("signal=USR2@180", "partition=long", "job-name=quickstart"))
    assert "gpus" not in script
    assert Path("scontrol.log").read_text() == "requeue 7\n"
    assert starts() == [("trial-000", 0), ("trial-000", 4)]
    assert_ends_as_if_alone()


@pytest.mark.slow
def test_a_second_submission_opens_no_stored_pickle_and_finds_the_project(project, monkeypatch):
    mock_slurm(project, monkeypatch, sbatch=f"[[ -e refusing ]] && exit 1; {SLURM['sbatch']}")
    Path("refusing").touch()
    cli(*SWEEP, "hydra/launcher=slurm", status=1)
    (kept,) = Path("sweep/logs").glob("**/.submitit")
    (kept / "7").mkdir()
    (kept / "7/7_0_result.pkl").write_bytes(b"cos\nmkdir\n(Vunpickled\ntR.")
    (project.parent / "other").mkdir()
    monkeypatch.chdir(project.parent / "other")
    cli("resume", project / "sweep", "--trust")
    assert statuses(project / "sweep") == ["finished"] and not Path("unpickled").exists()


def test_a_refused_submission_is_reported_and_stored_commands_need_trust(project, monkeypatch):
    mock_slurm(project, monkeypatch, sbatch='cp "$1" job.sh; echo "sbatch: error: invalid partition" >&2; exit 1')
    launcher = ["hydra/launcher=slurm", "hydra.launcher.setup=['module load cuda']"]
    done = cli(*SWEEP, "accelerator=auto", "devices=4", "seed=0,1", *launcher, status=1)
    assert "invalid partition" in done.err and "trainctl resume sweep --trust" in done.err
    assert statuses() == ["pending"] * 2
    assert "#SBATCH --gpus-per-node=4\n" in Path("job.sh").read_text()
    assert "hydra.launcher.setup" in refused("resume", "sweep")
    assert json.loads(Path("sweep/sweep.json").read_text())["launcher"]["name"] == "slurm"


def test_only_plain_launcher_settings_pass_without_trust(project):
    def needs(**settings):
        return untrusted_launcher({"name": "slurm", "settings": settings}, project / "sweep")

    assert not needs(partition="a,b", gres="gpu:a100:2", timeout_min=60)
    assert needs(comment="a\ntouch x") and needs(_target_="a.b") and needs(additional_parameters={"wrap": "x"})
    assert untrusted_launcher({"name": "slurm"}, project)
