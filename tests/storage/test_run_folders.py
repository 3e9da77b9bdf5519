import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from trainctl.storage.provenance import provenance
from trainctl.storage.run import RunFolder
from trainctl.utils.errors import InputError

_AT_ONCE = """
import multiprocessing, pathlib, time
from trainctl.storage.run import new_folder
time.strftime = lambda form: "same-second"
context = multiprocessing.get_context("fork")
barrier = context.Barrier(8)
def start():
    barrier.wait()
    (new_folder(pathlib.Path("runs")) / multiprocessing.current_process().name).touch()
for number in range(8):
    context.Process(target=start).start()
"""


def test_eight_processes_in_the_same_second_get_eight_folders():
    subprocess.run([sys.executable, "-c", _AT_ONCE], check=True)
    assert [len(list(folder.iterdir())) for folder in Path("runs").iterdir()] == [1] * 8


@pytest.mark.parametrize("name", ["thesis.tex", "summary.json", "config.yaml", "checkpoints"])
def test_a_folder_that_holds_other_things_is_left_alone(project, name):
    (folder := project / "mine").mkdir()
    (folder / name).write_text('{"status": "draft"}')
    with pytest.raises(InputError, match=f"holds other things .{name}"):
        RunFolder(folder)
    assert [path.name for path in folder.iterdir()] == [name]


def test_a_folder_is_open_once_at_a_time(project):
    with closing(RunFolder(project / "run")), pytest.raises(InputError, match="in use by a live run"):
        RunFolder(project / "run")
    RunFolder(project / "run").close()


def test_git_runs_no_command_of_a_repository_that_is_not_the_project(project):
    (folder := project / "sent").mkdir()
    (folder / "file").touch()
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "A"]):
        subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)
    subprocess.run(["git", "config", "core.fsmonitor", "touch marker; false"], cwd=folder, check=True)
    assert provenance(folder)["git_commit"] and not (folder / "marker").exists()
    sys.path.insert(0, str(folder))
    assert provenance(folder)["git_dirty"] is False
