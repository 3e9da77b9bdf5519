"""`trainctl.load`, and what a checkpoint needs around it: nothing."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from tests.inference.samples import fit, labels, photo, photos, predicted, scores, table
from tests.support import runs, toys
from tests.support.commands import cli, job, refused
from tests.support.processes import spawn
from trainctl.runner.restore import load
from trainctl.storage.checkpoint import Checkpoint, seal
from trainctl.tasks import Classification
from trainctl.utils.errors import InputError


def copy_with(run, **changes):
    """The run's best checkpoint in a folder of its own, as if it had been trained with another config."""
    copy = Path(shutil.copytree(Path(run, runs.summary(run)["best_checkpoint"]), "copy"))
    checkpoint = Checkpoint.open(copy)
    (copy / "config.yaml").write_text(yaml.safe_dump(checkpoint.config | changes))
    seal(copy, checkpoint.run_id)
    return copy


def test_it_has_the_best_averaged_weights_in_evaluation_mode():
    cli(
        "fit",
        *job(),
        "model.dropout=0.5",
        "+algorithm=[ema]",
        "monitor.metric=val/loss",
        "monitor.mode=max",
        "output_dir=run",
    )
    assert runs.summary("run")["best"]["step"] != runs.summary("run")["step"]
    trained, by_hand, inputs = load("run"), toys.mlp().eval(), toys.points(5).tensors[0]
    by_hand.load_state_dict(runs.tensors("run", which="best"))
    runs.assert_close(trained.model.state_dict(), by_hand.state_dict())
    runs.assert_close(trained(inputs), by_hand(inputs))
    wanted = [str(index) for index in by_hand(inputs).argmax(1).tolist()]
    for form in (inputs, inputs.double().numpy(), list(inputs), inputs.tolist()):
        assert [row["prediction"] for row in trained.predict(form, batch_size=2)] == wanted
    assert trained.predict(inputs[0], top_k=2)[0].keys() == {"prediction", "confidence", "prediction_2", "confidence_2"}
    assert trained.classes == ["0", "1", "2"] and trained.predict([]) == []


def test_images_in_every_form_get_the_same_answer(photo_run):
    trained, path = load(photo_run), photo("new/a.png", "green", size=(16, 16))
    with Image.open(path) as image:
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
        forms = [path, Path("new"), image, Path(path).read_bytes(), {"image": path}, [path], pixels]
        rows = [row for form in forms for row in trained.predict(form)]
    assert [row["prediction"] for row in rows] == ["green"] * len(forms)
    assert [row["confidence"] for row in rows] == pytest.approx(
        [float(predicted(photo_run, path)[0]["confidence"])] * 7
    )
    for wrong, words in ((3, "a path"), ("b.png", "no file"), (np.zeros((16, 16, 3)), "PIL")):
        with pytest.raises(InputError, match=words):
            trained.predict(wrong)


def test_a_str_is_text_and_a_path_is_a_file(text_run, pair_run):
    trained = load(text_run)
    table("dull.csv", [("review",), ("warm",), ("funny",)])
    assert [row["input"] for row in trained.predict(["dull.csv", Path("dull.csv")])] == ["dull.csv", "warm", "funny"]
    (row,) = load(pair_run).predict({"image": photo("a.png", "red"), "text": "dull slow"})
    assert set(row["prediction"]) == {"red", "bad"}


def test_opening_a_run_leaves_the_callers_random_numbers_alone(photo_run):
    def draws(between):
        torch.manual_seed(5), np.random.seed(5), random.seed(5)
        between()
        return torch.rand(1).item(), np.random.rand(), random.random()

    assert draws(lambda: load(photo_run)) == draws(lambda: None)


def test_a_copied_checkpoint_is_enough_after_surgery_and_fine_tuning(tmp_path, monkeypatch):
    photos("photos", 8)
    data = ("data=image_folder", "data.root=photos", "data.image_size=16", "model=resnet20", "max_duration=1ep")
    surgery = ("+algorithm=[blurpool,squeeze_excite]", "algorithm.squeeze_excite.min_channels=16")
    fit(*data, *surgery, "output_dir=first")
    fit(*data, *surgery, "load_weights=first")
    new = photo(tmp_path / "new.png", "red")
    wanted = predicted("run", new)
    assert scores("run")["val/loss"] == runs.column("run", "val/loss")[runs.summary("run")["step"]]
    shutil.move(copy_with("run", accelerator="cuda", devices=8, strategy="fsdp"), tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    shutil.rmtree("project")
    assert predicted("moved", new) == wanted
    assert "blurpool" in cli("export", "moved", "--format", "safetensors").err


def test_eval_falls_back_to_the_device_that_is_here(photo_run):
    copy = copy_with(photo_run, accelerator="mps" if torch.cuda.is_available() else "cuda", devices=[2, 3])
    assert scores(copy) == pytest.approx(scores(photo_run), abs=1e-3)


def test_only_the_parts_that_are_built_need_their_code_and_trust(photo_run):
    stranger = {"_target_": "elsewhere.Part"}
    copy = copy_with(photo_run, data=stranger, optimizer=stranger, callback={"own": stranger})
    assert labels(copy, photo("a.png", "red")) == ["red"]
    assert "--trust" in refused("eval", copy)
    photos("other", 1)
    assert scores(copy, "data=image_folder", "data.root=other")["val/accuracy"] == 1


@pytest.mark.parametrize("command", ["eval", "predict x.npy", "export --format=pt2"])
def test_a_models_code_in_another_folder_needs_trust(command, tmp_path, monkeypatch):
    cli("fit", *job(), f"output_dir={tmp_path / 'run'}")
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.zeros(6))
    name, *rest = command.split()
    assert "toys.mlp" in refused(name, "run", *rest)
    assert name == "export" or cli(name, "run", *rest, "--trust").out


def test_load_imports_nothing_that_came_with_a_run_unless_trusted(photo_run, tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/their_code.py").write_text("open('marker', 'w').close()\nfrom trainctl.models import SmallCNN")
    model = yaml.safe_load((photo_run / "config.yaml").read_text())["model"] | {"_target_": "their_code.SmallCNN"}
    copy = copy_with(photo_run, model=model, project_dir=str(tmp_path / "theirs"))
    with pytest.raises(InputError, match=r"(?s)their_code\.SmallCNN.*trust=True"):
        load(copy)
    assert load(copy, model=load(photo_run).model).classes and not Path("marker").exists()
    assert load(copy, trust=True).predict(photo("a.png", "red"))[0]["prediction"] == "red"
    assert Path("marker").exists()


def test_a_run_from_python_takes_its_model_from_the_caller():
    cli("fit", *job(), "task.loss._target_=torch.nn.CrossEntropyLoss", "output_dir=run")
    inputs, unnamed = toys.points(4).tensors[0], {"python": "__main__.Net"}
    wanted = load("run").predict(inputs)
    copy = copy_with(
        "run", model=unnamed, data=unnamed, task={"_target_": "trainctl.tasks.Classification", "loss": unnamed}
    )
    assert load(copy, model=toys.mlp()).predict(inputs) == wanted
    assert load(copy, model=Classification(toys.mlp())).predict(inputs) == wanted
    assert "model=" in refused("export", copy, "--format=pt2")
    with pytest.raises(InputError, match="does not fit"):
        load(copy, model=toys.mlp(hidden=9))


@pytest.mark.slow
def test_a_sharded_checkpoint_opens_on_one_device():
    spawn("fit", *job(), "devices=2", "strategy=fsdp", "output_dir=run")
    assert list(Path("run/checkpoints").glob("*/model-00001-rank-00001.safetensors"))
    runs.assert_close(load("run").model.state_dict(), runs.tensors("run", which="best"))
    step = runs.summary("run")["best"]["step"]
    assert scores("run") == pytest.approx(
        {name: runs.column("run", name)[step] for name in ("val/loss", "val/accuracy")}
    )
