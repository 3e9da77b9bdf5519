"""`trainctl init`, and the commands that it prints."""

import shlex
from pathlib import Path

import pytest

from tests.support import runs
from tests.support.commands import cli, refused


@pytest.mark.slow
def test_the_printed_commands_and_those_of_the_readme_work(monkeypatch):
    printed = [shlex.split(line) for line in cli("init", "../my demo").out.splitlines()]
    assert printed[0][0] == "cd"
    monkeypatch.chdir(printed[0][1])
    readme = [shlex.split(line) for line in Path("README.md").read_text().splitlines() if line.startswith("trainctl ")]
    assert readme[:2] == printed[1:]
    outputs = [cli(*command[1:]).out for command in readme]
    assert runs.summary("runs/first")["best"]["value"] > 0.9
    assert runs.summary("runs/first")["classes"] == ["circle", "square", "cross"]
    assert "cross" in outputs[1] and "my_callback.GoodEnough" in outputs[3]


def test_no_file_is_overwritten():
    Path("README.md").write_text("mine")
    Path("my_model.py").symlink_to("elsewhere.py")
    result = cli("init", ".")
    assert Path("README.md").read_text() == "mine" and not Path("elsewhere.py").exists()
    assert "kept  README.md" in result.err and "wrote my_dataset.py" in result.err and "cd " not in result.out


def test_a_file_in_the_way_is_refused_before_anything_is_written():
    Path("demo").mkdir()
    Path("demo/recipes").touch()
    assert "recipes is a file" in refused("init", "demo")
    assert [path.name for path in Path("demo").iterdir()] == ["recipes"]
