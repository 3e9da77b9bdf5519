"""A run knows its data and its code."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.data.making import class_folders, picture, table
from tests.support import runs
from tests.support.commands import cli, job, refused, sabotage

TEXT = ["data=text_table", "model=small_text", "batch_size=8", "max_duration=4ba", "accelerator=cpu"]
STOP = sabotage("SIGTERM", 2)


def reviews(name, count, start=0):
    return table(name, [("text", "label"), *((f"word{i % 9} film {i}", "ab"[i % 2]) for i in range(start, count))])


@pytest.mark.parametrize(("split", "named"), [("train", "training"), ("val", "validation"), ("test", "test")])
def test_a_resume_names_the_split_that_has_changed(split, named):
    files = {"train": reviews("train.csv", 40), "val": reviews("val.csv", 60, 40), "test": reviews("test.csv", 80, 60)}
    cli("fit", *TEXT, *(f"data.{key}={path}" for key, path in files.items()), *STOP, "output_dir=run", status=143)
    original = Path(files[split]).read_text()
    Path(files[split]).write_text(original.replace("film", "movie", 1))
    assert f"the {named} split has other samples" in refused("resume", "run")
    Path("moved.csv").write_text(original)
    assert "finished" in cli("resume", "run", f"data.{split}=moved.csv").out


def test_one_other_photo_under_the_same_name_but_not_a_copy_of_them_all():
    class_folders("photos", 20)
    cli("fit", "data=image_folder", "data.root=photos", "max_duration=4ba", *STOP, "output_dir=run", status=143)
    shutil.copytree("photos", "copy")
    picture("photos/green/s3_13.png", seed=77)
    assert "split has other samples" in refused("resume", "run")
    assert "finished" in cli("resume", "run", "data.root=copy").out


def test_another_tokenizer_at_the_same_place_but_not_the_same_at_another():
    transformers = pytest.importorskip("transformers")

    def save(folder, *words):
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
        transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(folder)

    save("first", "film", "word")
    save("second", "film", "word")
    data = [f"data.train={reviews('train.csv', 40)}", f"data.tokenizer={Path('first').absolute()}"]
    cli("fit", *TEXT, *data, *STOP, "output_dir=run", status=143)
    save("first", "word", "film")
    assert "another tokenizer" in refused("resume", "run")
    assert "finished" in cli("resume", "run", f"data.tokenizer={Path('second').absolute()}").out


OWN = """
import numpy as np, torch

class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.inputs = torch.from_numpy(np.load("inputs.npy"))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index] + 0.1 * torch.randn(6), index % 3
"""


def test_a_dataset_of_ones_own_is_sampled_and_rounding_is_no_change():
    Path("own.py").write_text(OWN)
    np.save("inputs.npy", inputs := np.random.default_rng(0).normal(size=(100, 6)).astype("f"))
    command = ["data=torch_dataset", "data.train._target_=own.Rows", "model._target_=toys.mlp", "max_duration=4ba"]
    cli("fit", *command, *STOP, "output_dir=run", status=143)
    np.save("inputs.npy", inputs[::-1])
    assert "the training split has other samples" in refused("resume", "run")
    np.save("inputs.npy", inputs * np.float32(1 + 1e-6))
    assert "finished" in cli("resume", "run").out


@pytest.mark.parametrize("command", [["fit"], ["fit", "-m", "seed=0,1"]], ids=["a run", "a sweep"])
def test_what_is_finished_is_not_passed_off_as_trained_on_new_data(command):
    command = [*command, *TEXT, f"data.train={reviews('train.csv', 40)}", "output_dir=out"]
    cli(*command)
    cli(*command)
    reviews("train.csv", 80)
    assert "the training split had 36 samples and now has 72" in refused(*command)


def test_the_run_keeps_its_command_and_code_and_a_resume_lists_edits():
    original = Path("toys.py").read_text()
    Path("unused.py").write_text("")
    cli("fit", *job(), *STOP, "output_dir=run", status=143)
    Path("toys.py").write_text(original + "# edited\n")
    assert "  changed toys.py\n" in cli("resume", "run").err
    assert [path.name for path in Path("run/code").iterdir()] == ["toys.py"]
    assert Path("run/code/toys.py").read_text() == original
    assert Path("run/code-step-000002/toys.py").read_text().endswith("# edited\n")
    first, second = runs.summary("run")["commands"]
    assert first.startswith("trainctl fit data=torch_dataset") and second == "trainctl resume run"
    Path("toys.py").write_text(original)
    assert "results are from before toys.py changed" in cli("resume", "run").err


def test_a_published_test_split_picks_no_checkpoint():
    worsening = ["max_duration=6ba", "eval_interval=2ba", "monitor.metric=val/loss", "monitor.mode=max"]
    assert "final" in cli("fit", *worsening, "output_dir=run").out
    summary, losses = runs.summary("run"), runs.column("run", "val/loss")
    assert max(losses, key=losses.get) != 6 and summary["best_checkpoint"] == summary["last_checkpoint"]
    assert (summary["best"]["step"], summary["best"]["value"]) == (6, pytest.approx(losses[6]))
    assert json.loads(cli("eval", "run", "--json").out)["val/loss"] == pytest.approx(losses[6])
    cli("fit", *worsening, "data.val_fraction=0.1", "output_dir=held")
    assert runs.summary("held")["best"]["step"] != 6


@pytest.mark.slow
def test_a_search_holds_out_training_samples():
    pytest.importorskip("optuna")
    command = ["tune", "optimizer.lr=0.001,0.01", "sweep.trials=1", "max_duration=1ba", "output_dir=search"]
    cli(*command)
    assert len(Path("search/trial-000/holdout.csv").read_text().splitlines()) == 401
    assert "search" in cli(*command).err
