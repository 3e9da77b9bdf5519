"""Starting from weights in the forms that people have them in."""

import argparse
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import save_file, save_model
from torch import nn

from tests.support import runs, toys
from tests.support.commands import cli, job, refused, sabotage
from trainctl import InputError
from trainctl.models import CifarResNet
from trainctl.models.starting_weights import LoadWeights

STILL = ["optimizer=sgd", "optimizer.lr=0"]


def resnet(classes=3, **arguments):
    return CifarResNet(classes, **{"depth": 8, "width": 4} | arguments)


def under(prefix, model):
    return {prefix + name: value for name, value in model.state_dict().items()}


def saved(content, name="w.pt", **arguments):
    torch.save(content, name, **arguments)
    return name


def safe(model, name="w.safetensors"):
    Path(name).parent.mkdir(exist_ok=True)
    save_file(model.state_dict(), name)
    return name


def shards(model):
    Path("hub").mkdir()
    places = {name: f"part{number % 2}.safetensors" for number, name in enumerate(model.state_dict())}
    for part in set(places.values()):
        save_file({name: value for name, value in model.state_dict().items() if places[name] == part}, f"hub/{part}")
    Path("hub/model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return "hub"


def adam_state(model):
    optimizer = torch.optim.Adam(model.parameters(), 0)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    return optimizer.state_dict()


FORMS = {
    "safetensors": safe,
    "safetensors by another name": lambda model: safe(model, "权重 (1).bin"),
    "hub folder": lambda model: Path(safe(model, "hub/model.safetensors")).parent,
    "shards": shards,
    "state dict": lambda model: saved(model.state_dict()),
    "old format": lambda model: saved(model.state_dict(), _use_new_zipfile_serialization=False),
    "ddp": lambda model: saved(under("module.", model)),
    "compiled": lambda model: saved(under("module._orig_mod.", model)),
    "lightning": lambda model: saved(
        {"epoch": 1, "state_dict": under("net.", model), "optimizer_states": [adam_state(model)]}
    ),
    "composer": lambda model: saved(
        {"state": {"model": under("module.", model), "optimizers": {"Adam": adam_state(model)}}, "rng": []}
    ),
    "tutorial": lambda model: saved(
        {"model_state_dict": model.state_dict(), "loss": torch.ones(()), "optimizer": adam_state(model)}
    ),
    "own key": lambda model: saved(
        {"resnet": model.state_dict(), "loss": torch.ones(()), "optimizer": adam_state(model)}
    ),
    "two models": lambda model: saved({"generator": model.state_dict(), "critic": toys.mlp().state_dict()}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_weights(form):
    source, model = resnet(), resnet()
    source(torch.randn(4, 3, 8, 8))
    LoadWeights(FORMS[form](source))(model)
    runs.assert_close(model.state_dict(), source.state_dict())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_that_lightning_itself_wrote():
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, rate=0.1):
            super().__init__()
            self.save_hyperparameters()
            self.model = toys.mlp()

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    module, model = Module(), toys.mlp()
    trainer = lightning.Trainer(max_steps=2, accelerator="cpu", logger=False, enable_progress_bar=False)
    trainer.fit(module, torch.utils.data.DataLoader(toys.points(), 8))
    trainer.save_checkpoint("last.ckpt")
    LoadWeights("last.ckpt")(model)
    runs.assert_close(model.state_dict(), module.model.state_dict())


def test_a_run_gives_its_best_weights_and_is_not_needed_for_a_resume():
    cli("fit", *job(), "seed=1", "monitor.metric=val/loss", "monitor.mode=max", "output_dir=first")
    best = {name: value.clone() for name, value in runs.tensors("first", which="best").items()}
    assert not best["0.weight"].equal(runs.tensors("first")["0.weight"])
    cli("fit", *job(), *STILL, "load_weights=first", *sabotage("SIGTERM", 2), "output_dir=second", status=143)
    assert yaml.safe_load(Path("second/config.yaml").read_text())["load_weights"] == str(Path("first").absolute())
    shutil.rmtree("first")
    cli("resume", "second")
    runs.assert_close(runs.tensors("second"), best)


def test_a_head_of_another_size_starts_anew_with_a_notice():
    source = toys.mlp(outputs=10)
    path = saved({**source.state_dict(), "extra.weight": torch.ones(1)})
    err = cli("fit", *job(), *STILL, f"load_weights={path}", "output_dir=run").err
    torch.manual_seed(0)
    runs.assert_close(runs.tensors("run"), under("0.", source[0]) | under("4.", toys.mlp()[4]))
    assert "Loaded 2 of the model's 4 tensors" in err and "new (2): 4\n" in err and "unused (1): extra\n" in err
    assert "newly initialised: 4.weight is [10, 8] in the file and [3, 8] in the model" in err
    assert "Warning" not in err


def test_skip_and_rename_from_the_shell():
    source = toys.mlp()
    path = saved(under("teacher.", toys.mlp()) | under("student.", source))
    assert "several ways: 'teacher.*' as '*', 'student.*' as '*'" in refused("fit", *job(), f"load_weights={path}")
    choice = [f"load_weights.path={path}", "load_weights.rename.student=''", "load_weights.skip=head"]
    cli("fit", *job(), *STILL, *choice, "output_dir=run")
    assert {name for name, value in source.state_dict().items() if value.equal(runs.tensors("run")[name])} == {
        "0.weight",
        "0.bias",
    }


def test_surgery_comes_first_and_its_layers_are_reported_as_new():
    source = CifarResNet(3, depth=8)
    arguments = [*job("pictures", None), "model=resnet20", "model.depth=8", "+algorithm=[blurpool,squeeze_excite]"]
    arguments += ["algorithm.squeeze_excite.min_channels=16", "max_duration=1ba", f"load_weights={safe(source)}"]
    err = cli("fit", *arguments, *STILL, "output_dir=run").err
    assert "new (" in err and "unused" not in err
    assert all(runs.tensors("run")[name].equal(value) for name, value in source.named_parameters())


def test_a_part_loads_into_a_whole():
    source = resnet()
    model = nn.ModuleDict({"image": resnet(), "text": nn.Embedding(50_000, 8), "head": nn.Linear(2, 2)})
    LoadWeights(safe(source))(model)
    runs.assert_close(model["image"].state_dict(), source.state_dict())


def test_half_precision_and_tied_weights(capsys):
    def tied():
        model = toys.Tagger()
        model.head.weight = model.embed.weight
        return model

    source, model = tied().half(), tied()
    save_model(source, "w.safetensors")
    LoadWeights("w.safetensors")(model)
    runs.assert_close(model.state_dict(), source.float().state_dict())
    assert "new" not in capsys.readouterr().err.replace(str(Path.cwd()), "")


def test_lazy_layers_take_the_files_shapes_unless_their_outputs_differ():
    source, model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 10)), nn.Sequential(nn.LazyLinear(8), nn.LazyLinear(3))
    LoadWeights(safe(source))(model)
    assert model(torch.zeros(1, 6)).shape == (1, 3) and model[0].weight.equal(source[0].weight)


def test_other_shapes_outside_the_head_are_a_warning(capsys):
    LoadWeights(safe(resnet(in_channels=1)))(resnet())
    assert "Warning: 'load_weights': outside the head, 1 of" in capsys.readouterr().err


def written(content, name="w.pt"):
    Path(name).write_bytes(content)
    return name


def cut(name):
    return written(Path(name).read_bytes()[:-100], name)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: safe(resnet(width=8)), "almost nothing .* Is it the same model"),
        (lambda: safe(toys.mlp()), "almost nothing .* Its names are like 0."),
        (lambda: saved({"fc.bias": torch.zeros(3)}), "almost nothing"),
        (lambda: saved(resnet().state_dict() | {"fc.bias": torch.full((3,), torch.nan)}), "fc.bias .* is not finite"),
        (lambda: safe(resnet()) + "s", "does not exist. Did you mean"),
        (lambda: Path(safe(resnet(), "folder/a.pt")).parent, "Name one of its files: a.pt"),
        (lambda: "https://example.invalid/w.pt", "Download the file"),
        (lambda: written(b""), "is empty"),
        (lambda: written(b"<!DOCTYPE html>"), "neither safetensors nor"),
        (lambda: written(b"version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda: written(b"[]", "model.safetensors.index.json"), "not an index"),
        (lambda: cut(safe(resnet())), "cut short"),
        (lambda: cut(saved(resnet().state_dict())), "cut short"),
        (lambda: saved([torch.ones(1)]), "no state dict"),
        (lambda: saved(resnet()), "Python objects"),
        (lambda: saved({"model": resnet().state_dict(), "args": argparse.Namespace()}), "argparse.Namespace"),
    ],
)
def test_what_cannot_be_loaded_is_named(make, words):
    with pytest.raises(InputError, match=words):
        LoadWeights(make())(resnet())


def test_a_pickled_object_is_never_built():
    class Marks:
        def __reduce__(self):
            return Path.touch, (Path("built"),)

    for zipped in (True, False):
        path = saved({"state_dict": toys.mlp().state_dict(), "hook": Marks()}, _use_new_zipfile_serialization=zipped)
        assert "Python objects" in refused("fit", *job(), f"load_weights={path}")
    assert not Path("built").exists()


@pytest.mark.parametrize("command", ["fit", "check"])
def test_a_missing_file_shows_before_any_data_is_read(command):
    assert "gone.pt does not exist" in refused(command, *job(), "data.train.size=-1", "load_weights=gone.pt")
    assert not list(Path().glob("runs/*/*"))
