"""`trainctl export`: files that run without trainctl and agree with `predict`."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.inference.samples import QUIET, fit, photo, photos, predicted, reviews, snapshot, table
from tests.support import runs, toys
from tests.support.commands import cli, job, refused
from tests.support.processes import spawn
from trainctl.runner.restore import load

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")

MODELS = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 3), nn.Linear(6, 3)

class Branching(Net):
    def forward(self, x):
        return self.first(x) if x.sum() > 50 else self.second(x)

class Looping(Net):
    def forward(self, x, **unused):
        return torch.stack([self.first(x[index]) for index in range(len(x))])

class Noisy(Net):
    def forward(self, x):
        return self.first(x) + torch.randn_like(self.first(x))

class Tied(Net):
    def __init__(self):
        super().__init__()
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.first(x) + self.second(x)

def bert(num_classes, vocab_size):
    from transformers import BertConfig, BertForSequenceClassification as Bert
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    return Bert(BertConfig(vocab_size=vocab_size, num_labels=num_classes, **sizes))
"""
NO_TRAINCTL = "import sys; sys.modules['trainctl'] = sys.modules['toys'] = None\n"


def exported(run, form, *arguments):
    path = Path(cli("export", run, "--format", form, *(arguments or ("--output", "out/"))).out.strip())
    return path, json.loads(Path(f"{path}.json").read_text())


def fit_own(name):
    Path("nets.py").write_text(MODELS)
    cli("fit", *job(model=None), f"model._target_=nets.{name}", *QUIET, "output_dir=run")


def python(code):
    done = subprocess.run([sys.executable, "-c", NO_TRAINCTL + code], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def documented(first_line):
    """The example in the manual that starts so."""
    manual = (Path(__file__).parents[2] / "docs" / "guides" / "export.md").read_text()
    return next(
        block for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if block.startswith(first_line)
    )


def test_the_description_has_what_a_user_of_the_file_needs(photo_run):
    shutil.copytree(photo_run, "run")
    result = cli("export", "run", "--format", "torchscript")
    assert result.out == "run/export/model.pt\n" and len(result.err.splitlines()) == 1
    assert sorted(path.name for path in Path("run/export").iterdir()) == ["model.pt", "model.pt.json"]
    about, embedded = json.loads(Path("run/export/model.pt.json").read_text()), {"trainctl.json": ""}
    torch.jit.load("run/export/model.pt", _extra_files=embedded)
    assert json.loads(embedded["trainctl.json"]) == about
    assert (about["classes"], about["activation"]) == (["blue", "green", "red"], "softmax")
    assert about["inputs"] == [{"name": "image", "dtype": "float32", "shape": ["batch", 3, 16, 16]}]
    assert about["outputs"] == [{"name": "logits", "dtype": "float32", "shape": ["batch", 3]}]
    assert {"size", "mean", "std", "crop_ratio", "interpolation", "channels"} <= about["preprocessing"].keys()


def test_a_checkpoint_is_never_written_in(photo_run):
    shutil.copytree(photo_run, "run")
    inside = Path("run", runs.summary("run")["best_checkpoint"])
    shutil.copytree(inside, "copy")
    before = snapshot(inside), snapshot("copy")
    assert cli("export", inside, "--format=safetensors").out == f"run/export/{inside.name}.safetensors\n"
    assert cli("export", "copy", "--format=safetensors").out == f"export/{inside.name}.safetensors\n"
    assert "checkpoint" in refused("export", "copy", "--output", "copy/model.safetensors")
    assert (snapshot(inside), snapshot("copy")) == before


def test_the_description_never_replaces_a_file_of_the_run(photo_run):
    before = snapshot(shutil.copytree(photo_run, "run"))
    assert "summary.json belongs to a run" in refused("export", "run", "--format=safetensors", "--output=run/summary")
    assert snapshot("run") == before


def test_safetensors_loads_into_the_users_own_class_with_tied_weights():
    fit_own("Tied")
    path, about = exported("run", "safetensors")
    runs.assert_close(load_file(path), runs.tensors("run", which="best"))
    assert sys.modules["nets"].Tied().load_state_dict(load_file(path)).missing_keys == []
    assert about["model"]["_target_"] == "nets.Tied"


def test_torchscript_keeps_both_sides_of_a_branch():
    fit_own("Branching")
    script, trained = torch.jit.load(exported("run", "torchscript")[0]), load("run")
    for inputs in (torch.zeros(3, 6), torch.full((3, 6), 9.0)):
        runs.assert_close(script(inputs), trained(inputs))


@pytest.mark.parametrize(("name", "words"), [("Looping", "batch of 1"), ("Noisy", "differs from the model")])
def test_a_file_that_fails_its_check_is_not_left_behind(name, words):
    fit_own(name)
    Path("earlier.pt").write_text("earlier")
    before = snapshot("run")
    for arguments in (["--format=torchscript"], ["--output=earlier.pt"]):
        result = cli("export", "run", *arguments, status=1)
        assert words in result.err and result.out == ""
    assert snapshot("run") == before and Path("earlier.pt").read_text() == "earlier"
    assert not list(Path().glob(".partial*")) and not Path("earlier.pt.json").exists()


def test_regression_is_exported_in_the_units_of_the_table(number_run):
    path, about = exported(number_run, "torchscript")
    vocabulary = about["preprocessing"]["tokenizer"]["vocabulary"]
    ids = torch.tensor([[vocabulary.index(word) for word in ("warm", "funny")]])
    (row,) = predicted(number_run, "warm funny")
    wanted = [float(row[f"prediction_{name}"]) for name in about["targets"]]
    assert torch.jit.load(path)(ids, torch.ones_like(ids))[0].tolist() == pytest.approx(wanted, rel=1e-5)
    assert load(number_run)(ids)[0].tolist() == pytest.approx(wanted, rel=1e-5)


def test_a_model_of_tokens_gets_whole_numbers():
    cli("fit", *job("sequences", "Tagger"), "task._target_=toys.Tokens", *QUIET, "output_dir=run")
    path, about = exported("run", "torchscript")
    tokens = toys.sequences(3).tensors[0]
    runs.assert_close(torch.jit.load(path)(tokens), load("run")(tokens))
    assert about["inputs"][0]["dtype"] == "int64"


def test_a_gan_exports_its_generator_and_predicts_nothing():
    short = ("max_duration=1ba", "batch_size=4", "debug.limit_val_batches=1", "accelerator=cpu", "output_dir=run")
    cli("fit", "+recipe=gan_fashion_mnist", "data=fashion_sample", *short, *QUIET)
    path, about = exported("run", "torchscript")
    noise = torch.randn(3, about["inputs"][0]["shape"][1])
    runs.assert_close(torch.jit.load(path)(noise), load("run").model.generator(noise), 1e-5)
    assert "GAN predicts nothing" in refused("predict", "run", photo("a.png", "red"))


def test_a_recurrent_model_exports_only_its_weights():
    Path("corpus.txt").write_text("to be or not to be\n" * 400)
    cli(
        "fit",
        "+recipe=char_lstm",
        "data.train=corpus.txt",
        "batch_size=2",
        "max_duration=1ba",
        *QUIET,
        "output_dir=run",
    )
    assert "safetensors" in refused("export", "run", "--format=pt2")
    runs.assert_close(load_file(exported("run", "safetensors")[0]), runs.tensors("run", which="best"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "--format"),
        ("--format=tflite", "onnx"),
        ("--format=pt2 -o m.onnx", "named as"),
        ("--format=hf", "SmallCNN"),
    ],
)
def test_mistakes_are_named(photo_run, arguments, words):
    assert words in refused("export", photo_run, *arguments.split())


def test_a_missing_extra_gives_the_install_command(photo_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "[deploy]" in refused("export", photo_run, "--output=out/m.onnx")
    assert not Path("out").exists()


@pytest.mark.slow
def test_onnxruntime_with_the_manuals_preprocessing_agrees_with_predict(photo_run):
    shutil.copytree(photo_run, "run")
    result = spawn("export", "run", "--format", "onnx")
    assert result.out == "run/export/model.onnx\n" and re.fullmatch("Checked in onnxruntime .*\n", result.err)
    assert b"/trainctl/models/" not in Path("run/export/model.onnx").read_bytes()
    photos("new", 2, seed=90), photo("new/tall.png", "red", size=(21, 47))
    rows = predicted("run", "new")
    code = f"sys.modules['torch'] = None\npaths = {[row['input'] for row in rows]}\n{documented('import json')}"
    lines = [line.split() for line in python(code).splitlines()]
    assert [line[:2] for line in lines] == [[row["input"], row["prediction"]] for row in rows]
    assert [float(line[2]) for line in lines] == pytest.approx([float(row["confidence"]) for row in rows], abs=1e-3)


@pytest.mark.slow
def test_an_image_and_a_text_of_any_length_run_without_trainctl(pair_run):
    paths = {form: exported(pair_run, form) for form in ("onnx", "pt2", "torchscript")}
    about, trained, cases = paths["onnx"][1], load(pair_run), []
    assert [each["shape"] for each in about["inputs"]] == [["batch", 3, 16, 16], *[["batch", "sequence"]] * 2]
    assert (about["activation"], about["threshold"]) == ("sigmoid", 0.5)
    for count, length in ((1, 1), (7, 40)):
        ids = torch.randint(8, (count, length))
        inputs = {"pixel_values": torch.randn(count, 3, 16, 16), "input_ids": ids, "attention_mask": (ids > 0).long()}
        cases.append((inputs, trained(**inputs)))
    torch.save(cases, "cases.pt")
    checked = python(
        "import onnxruntime, torch\n"
        "session = onnxruntime.InferenceSession('out/model.onnx')\n"
        "onnx = lambda **named: torch.tensor(session.run(None, {k: v.numpy() for k, v in named.items()})[0])\n"
        "modules = torch.export.load('out/model.pt2').module(), torch.jit.load('out/model.pt')\n"
        "for inputs, wanted in torch.load('cases.pt'):\n"
        "    for got in (onnx(**inputs), *(module(*inputs.values()) for module in modules)):\n"
        "        print(torch.allclose(got, wanted, atol=1e-3))\n"
    )
    assert checked.split() == ["True"] * 6


@pytest.mark.slow
@pytest.mark.parametrize("form", ["pt2", "onnx"])
def test_a_model_that_cannot_be_captured_is_refused_in_a_few_lines(form):
    fit_own("Branching")
    result = spawn("export", "run", "--format", form, status=1)
    assert "cannot be exported" in result.err and "nets.py" in result.err and len(result.err.splitlines()) <= 6
    assert result.out == "" and not Path("run/export").exists()


@pytest.mark.slow
def test_a_hugging_face_model_opens_with_from_pretrained():
    transformers = pytest.importorskip("transformers")
    Path("nets.py").write_text(MODELS)
    table("train.csv", [("text", "label"), *reviews(16)])
    fit("data=text_table", "data.train=train.csv", "model._target_=nets.bert", "max_duration=1ep")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        cli("export", "run", "--format=hf").out.strip()
    )
    ids = torch.from_numpy(np.array([[2, 3, 4]]))
    runs.assert_close(model(ids).logits, load("run")(ids), 1e-6)
    assert model.config.id2label == {0: "bad", 1: "good"}
    assert exported("run", "pt2")[1]["inputs"][0]["shape"] == ["batch", "sequence"]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_a_hugging_face_pipeline_reads_the_outputs_as_predict_does(task):
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    Path("nets.py").write_text(MODELS)
    labels = {"multilabel": {"good": "a|b", "bad": "c"}, "regression": {"good": 900, "bad": 100}}[task]
    table("train.csv", [("text", "label"), *((text, labels[label]) for text, label in reviews(16))])
    fit("data=text_table", "data.train=train.csv", "model._target_=nets.bert", "max_duration=1ep", f"task={task}")
    done, (row,) = cli("export", "run", "--format=hf", "--output=out"), load("run").predict("warm film", top_k=3)
    about = json.loads(Path("out/trainctl.json").read_text())
    words = {word: at for at, word in enumerate(about["preprocessing"]["tokenizer"]["vocabulary"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    got = transformers.pipeline("text-classification", "out", tokenizer=tokenizer, device="cpu")("warm film", top_k=3)
    if task == "regression":
        value = got[0]["score"] * about["target_std"][0] + about["target_mean"][0]
        assert value == pytest.approx(row["prediction"], rel=1e-5) and "target_std" in done.err
    else:
        assert [each["score"] for each in got] == pytest.approx(row["confidence"], abs=1e-5)
