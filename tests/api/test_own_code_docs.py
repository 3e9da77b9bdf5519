"""The examples in the pages on one's own code do what the pages say."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from tests.support import runs
from tests.support.commands import cli

DOCS = Path(__file__).parents[2] / "docs" / "guides"


def code(page, start=""):
    return "\n".join(re.findall(rf"```python\n({start}.*?)```", (DOCS / page).read_text(), re.DOTALL))


def test_the_python_example_runs():
    exec(code("python.md"), {})
    assert runs.summary("run")["best"]["value"] > 0.9 and Path("saved/manifest.json").exists()


def test_the_example_parts_train_together():
    pages = ("extending.md", "custom-data.md")
    Path("parts.py").write_text("\n".join(code(page, "# parts.py") for page in pages))
    text = "".join((DOCS / page).read_text() for page in pages)
    chosen = re.findall(r"trainctl fit (?:\+recipe=my_recipe )?(\S+_target_=parts\.\w+)", text)
    assert len(chosen) == 4
    cli("fit", *chosen, "max_duration=1ep", "output_dir=run")
    assert {"train/accuracy", "val/accuracy", "weight_norm"} <= runs.rows("run")[-1].keys()
    assert "weight_norm" in Path("run/lines.txt").read_text()


def test_the_example_preprocessor_trains_and_predicts():
    Path("series.py").write_text(code("custom-data.md", "# series.py"))
    rng = np.random.default_rng(0)
    for label, mean in (("low", -1), ("high", 1)):
        Path("readings", label).mkdir(parents=True)
        for number in range(20):
            np.savetxt(f"readings/{label}/{number}.dat", rng.normal(mean, size=40))
    command = next(line for line in (DOCS / "custom-data.md").read_text().splitlines() if "series.Series" in line)
    cli(*shlex.split(command)[1:], "optimizer.lr=0.1", "data.val_fraction=0", "output_dir=run")
    assert "readings/low/0.dat,low," in cli("predict", "run", "readings/low/0.dat").out


@pytest.mark.parametrize("word", ["my_model.MyModel", "my_dataset.Shapes"])
def test_the_starters_parts_work_by_target(word):
    cli("init", ".")
    command = next(line for line in (DOCS / "extending.md").read_text().splitlines() if word in line)
    cli(*shlex.split(command)[1:], "max_duration=1ba", "output_dir=run")
    assert runs.summary("run")["status"] == "finished"
