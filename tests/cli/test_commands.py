import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import trainctl
from tests.support import runs
from tests.support.commands import cli, job
from trainctl.cli.main import COMMANDS


def test_help_and_version_import_no_torch():
    script = (
        "import sys; from trainctl.cli import main\n"
        f"for arguments in [['--version'], ['--help'], ['list'], *([name, '--help'] for name in {list(COMMANDS)})]:\n"
        "    assert main(arguments) == 0, arguments\n"
        "assert main(['fit', 'max_duration=3']) == 2\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"trainctl {trainctl.__version__}\n")
    assert all(f"usage: trainctl {name}" in done.stdout for name in COMMANDS)


def test_the_quickstart():
    result = cli("fit")
    (run,) = Path("runs/quickstart").iterdir()
    summary = runs.summary(run)
    assert summary["best"]["value"] >= 0.85
    assert (summary["format"], summary["status"], summary["classes"][1]) == (2, "finished", "Trouser")
    for name in ("config.yaml", "summary.json", "metrics.csv", "train.log", "tensorboard", "checkpoints"):
        assert (run / name).exists()
    assert (run / "metrics.csv").read_text().startswith("step,epoch,train/loss,lr,val/loss,val/accuracy\n")
    assert f"val/accuracy {summary['best']['value']:.4f}" in result.out
    assert f"trainctl eval {run}" in result.out
    assert "\x1b" not in result.out + result.err


def test_the_stored_config_repeats_the_run(project):
    cli("fit", *job("Noisy"), "+model.dropout=0.2", "name=1e3", "output_dir=first")
    (project / "recipes").mkdir()
    (project / "recipes/again.yaml").write_text(Path("first/config.yaml").read_text())
    cli("fit", "+recipe=again", "output_dir=second")
    runs.assert_same_ending("first", "second")
    assert yaml.safe_load(Path("second/config.yaml").read_text())["name"] == "1e3"


@pytest.mark.slow
def test_the_cifar_recipe_trains_on_class_folders(project):
    import numpy as np
    from PIL import Image

    for split in ("train", "test"):
        for shade, name in enumerate(("cat", "dog")):
            (folder := project / "照片 = 1" / split / name).mkdir(parents=True)
            for index in range(2):
                Image.fromarray(np.full((32, 32, 3), 200 * shade + index, np.uint8)).save(folder / f"{index}.png")
    overrides = ["+recipe=cifar10_resnet50", "data.root=照片 = 1", "max_duration=2ba", "checkpoint.weights_only=true"]
    assert "DecoupledSGDW" in cli("fit", *overrides, "eval_interval=null", "output_dir=run").err
    assert runs.summary("run")["classes"] == ["cat", "dog"]
    assert runs.tensors("run")["conv1.weight"].shape == (64, 3, 3, 3)


def test_list_shows_the_users_own_too(project):
    (project / "recipes").mkdir()
    (project / "recipes/mine.yaml").write_text("# My best so far.\nseed: 1\n")
    assert "(yours) My best so far." in cli("list", "recipes").out
    assert all(word in cli("list").out for word in ("cifar10_resnet50", "resnet56", "adamw", "mixup", "tensorboard"))
    assert "efficientnet_b0" in cli("list", "model").out


def test_hydras_flags(capfd):
    shown = yaml.safe_load(cli("fit", "optimizer=sgd", "--cfg", "job", "name=s${seed}").out)
    assert (shown["optimizer"]["momentum"], shown["name"]) == (0.9, "s${seed}")
    assert cli("fit", "name=s${seed}", "--cfg", "job", "--resolve", "-p", "name").out == "s0\n"
    assert "launcher:" in cli("fit", "--cfg", "hydra").out
    assert "optimizer/sgd" in cli("fit", "optimizer=sgd", "--info", "defaults").out
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_its_cursor_back():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "trainctl", "fit", *job(), "max_duration=2sec", "eval_interval=1sec"]
    process = subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    )
    os.close(theirs)
    screen = b""
    try:
        while chunk := os.read(ours, 65536):
            screen += chunk
    except OSError:  # how Linux ends a terminal
        pass
    os.close(ours)
    assert process.wait() == 0
    assert all(part in screen.decode() for part in ("━", "samples/s", "left", "val/accuracy", "trainctl eval"))
    assert screen.rfind(b"\x1b[?25h") > screen.rfind(b"\x1b[?25l") > 0
