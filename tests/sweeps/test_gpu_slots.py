"""Which GPUs a sweep's trials get. The driver's answers are mocked."""

from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.support.commands import job
from trainctl.cli.jobs import checked_config
from trainctl.storage.sweep import LOGS, SweepRecord, Trial
from trainctl.sweeps import launcher_jobs
from trainctl.sweeps.slots import prepare_slots
from trainctl.sweeps.trial import TrialProcess

VISIBLE = "CUDA_VISIBLE_DEVICES"


@pytest.fixture(autouse=True)
def gpus(monkeypatch):
    """The user shows GPUs 4, 5 and 6, of which 4 is busy."""
    monkeypatch.setenv(VISIBLE, "4,5,6")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("trainctl.distributed.topology.free_gpus", lambda: [1, 2])
    Path("sweep", LOGS).mkdir(parents=True)


def config(devices):
    return checked_config([*job(), "accelerator=cuda", f"devices={devices}", "output_dir=sweep/trial-000"])


@pytest.mark.parametrize("launcher", ["slurm_local", "joblib"])
@pytest.mark.parametrize(
    ("devices", "expected"), [(1, ["4", "5", "6", "4"]), ("auto", ["5", "6", "5", "6"]), ("[2]", ["4,5,6"] * 4)]
)
def test_a_launcher_on_this_machine_shares_out_the_users_gpus(launcher, devices, expected, monkeypatch):
    pytest.importorskip("submitit" if launcher == "slurm_local" else "hydra_plugins.hydra_joblib_launcher")
    trials = [Trial(f"trial-00{number}", [], config(devices)) for number in range(4)]
    SweepRecord("grid", str(Path.cwd()), launcher={"name": launcher, "settings": {}}, trials=trials).save(Path("sweep"))
    make_launcher = launcher_jobs.make_launcher

    def without_submitting(*arguments):
        plugin = make_launcher(*arguments)
        plugin.launch = lambda *given, **named: []
        return plugin

    monkeypatch.setattr(launcher_jobs, "make_launcher", without_submitting)
    monkeypatch.setattr(launcher_jobs, "redirect_output", lambda path: None)
    monkeypatch.setattr(launcher_jobs, "_patch_submitit", lambda *arguments: None)
    launched = launcher_jobs.LauncherJob(Path("sweep").absolute(), launcher_jobs.Permit(Path("permit")), False, ())
    assert launcher_jobs.launch(launched, [trial.name for trial in trials]) == 0
    assert [launched.slots[trial.name].env[VISIBLE] for trial in trials] == expected


def test_a_trial_with_devices_auto_takes_its_slots_gpu_although_another_trial_uses_it():
    slots = prepare_slots([config("auto")], 3)
    assert [slot.env[VISIBLE] for slot in slots] == ["5", "6", "5"]
    with mock.patch("trainctl.runtime.processes.start") as start:
        TrialProcess(config("auto"), slots[2])
    assert start.call_args.args[1]["devices"] == 1
