"""The command that installs an extra, for each way in which trainctl can have been installed."""

import json
import re
import shlex
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from trainctl.utils.errors import InputError
from trainctl.utils.extras import install_command, require

ROOT = Path(__file__).parents[2]
GIT = {"vcs_info": {"vcs": "git", "commit_id": "abc123", "requested_revision": "main"}}
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
PACKAGES = ["optuna>=4", "other"]


@pytest.fixture
def installed(tmp_path, monkeypatch):
    def install(origin, installer="pip"):
        (info := tmp_path / "trainctl-1.dist-info").mkdir()
        needs = ["optuna>=4; extra == 'experiments'", 'other; extra == "experiments"']
        needs += ["torch", "onnx; extra == 'deploy'"]
        (info / "METADATA").write_text("Name: trainctl\n" + "".join(f"Requires-Dist: {each}\n" for each in needs))
        (info / "INSTALLER").write_text(f"{installer}\n")
        if origin:
            (info / "direct_url.json").write_text(json.dumps(origin))
        monkeypatch.setattr(metadata, "distribution", lambda _: metadata.Distribution.at(info))
        return shlex.split(install_command("experiments"))

    return install


@pytest.mark.parametrize(
    ("origin", "arguments"),
    [
        ({"url": "https://host/t.git", **GIT}, ["trainctl[experiments] @ git+https://host/t.git@abc123"]),
        ({"url": "ssh://git@host/t", **GIT}, ["trainctl[experiments] @ git+ssh://git@host/t@abc123"]),
        (
            {"url": "https://host/all", "subdirectory": "t", **GIT},
            ["trainctl[experiments] @ git+https://host/all@abc123#subdirectory=t"],
        ),
        ({"url": "https://host/t.whl", "archive_info": {}}, ["trainctl[experiments] @ https://host/t.whl"]),
        ({"url": "https://me:secret@host/t.git", **GIT}, PACKAGES),
        ({"url": "https://secret@host/t.git", **GIT}, PACKAGES),
        ({"url": "https://host/t.whl?signature=secret", "archive_info": {}}, PACKAGES),
        ({"url": "file:///gone/t.whl", "archive_info": {}}, PACKAGES),
        (None, PACKAGES),  # from a private index, or --find-links
    ],
)
def test_from_a_url(installed, origin, arguments):
    assert installed(origin) == ["pip", "install", *arguments]


@pytest.mark.parametrize("editable", [True, False])
def test_from_a_folder_with_an_awkward_name(installed, project, editable):
    (clone := project / "it's a 克隆").mkdir()
    command = installed({"url": clone.as_uri(), "dir_info": {"editable": editable}})
    assert command == ["pip", "install", *["-e"] * editable, f"{clone}[experiments]"]


def test_an_environment_that_is_not_activated(installed, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin")
    assert installed(None) == [sys.executable, "-m", "pip", "install", *PACKAGES]


def test_an_environment_of_uv(installed):
    assert installed(None, "uv") == ["uv", "pip", "install", "--python", sys.executable, *PACKAGES]


def test_a_clone_that_is_not_installed(monkeypatch):
    monkeypatch.setattr(metadata, "distribution", lambda _: metadata.Distribution.from_name("not-installed"))
    assert shlex.split(install_command("finetune")) == ["pip", "install", "-e", f"{ROOT}[finetune]"]


def test_a_broken_extra_is_not_called_missing(project, monkeypatch):
    (project / "halfway.py").write_text("import absent_dependency")
    monkeypatch.syspath_prepend(project)
    with pytest.raises(ModuleNotFoundError, match="absent_dependency"):
        require("halfway", "finetune")
    with pytest.raises(InputError, match=r"This needs absent, from the 'finetune' extra:\n  pip install "):
        require("absent.part", "finetune")


def test_the_extras_agree_with_the_manual_and_with_all():
    manual = (ROOT / "docs/installation.md").read_text()
    assert re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE) == list(EXTRAS)
    assert EXTRAS["all"] == [f"trainctl[{','.join(sorted(set(EXTRAS) - {'all', 'bench', 'dev'}))}]"]


def test_every_extra_that_is_named_exists():
    in_calls = r"""(?:require(?:_installed)?\([^()]*, |install_command\()['"](\w+)['"]\)"""
    in_text = r"(?:[Nn]eeds|with) the `?(\w+)`? (?:extra\b|\[extra)"
    patterns = ("trainctl/**/*.py", "configs/**/*.yaml", "recipes/*.yaml", "docs/**/*.md")
    named = {
        (call or text, str(path.relative_to(ROOT)))
        for pattern in patterns
        for path in ROOT.glob(pattern)
        for call, text in re.findall(f"{in_calls}|{in_text}", path.read_text(encoding="utf-8"))
    }
    assert {(extra, path) for extra, path in named if extra not in EXTRAS} == set()
    assert {extra for extra, _ in named} >= set(EXTRAS) - {"all", "bench", "dev"}
