"""The command that installs an extra, for each way in which trainctl can have been installed."""

import json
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
PACKAGES = ["optuna>=4", "other"]


@pytest.fixture
def installed(tmp_path, monkeypatch):
    def install(origin, installer="pip"):
        (info := tmp_path / "trainctl-1.dist-info").mkdir()
        needs = ["torch", "optuna>=4; extra == 'tune'", 'other; extra == "tune"', "onnx; extra == 'onnx'"]
        (info / "METADATA").write_text("Name: trainctl\n" + "".join(f"Requires-Dist: {each}\n" for each in needs))
        (info / "INSTALLER").write_text(f"{installer}\n")
        if origin:
            (info / "direct_url.json").write_text(json.dumps(origin))
        monkeypatch.setattr(metadata, "distribution", lambda _: metadata.Distribution.at(info))
        return shlex.split(install_command("tune"))

    return install


@pytest.mark.parametrize(
    ("origin", "arguments"),
    [
        ({"url": "https://host/t.git", **GIT}, ["trainctl[tune] @ git+https://host/t.git@abc123"]),
        ({"url": "ssh://git@host/t", **GIT}, ["trainctl[tune] @ git+ssh://git@host/t@abc123"]),
        (
            {"url": "https://host/all", "subdirectory": "t", **GIT},
            ["trainctl[tune] @ git+https://host/all@abc123#subdirectory=t"],
        ),
        ({"url": "https://host/t.whl", "archive_info": {}}, ["trainctl[tune] @ https://host/t.whl"]),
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
    assert command == ["pip", "install", *["-e"] * editable, f"{clone}[tune]"]


def test_an_environment_that_is_not_activated(installed, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin")
    assert installed(None) == [sys.executable, "-m", "pip", "install", *PACKAGES]


def test_an_environment_of_uv(installed):
    assert installed(None, "uv") == ["uv", "pip", "install", "--python", sys.executable, *PACKAGES]


def test_a_clone_that_is_not_installed(monkeypatch):
    monkeypatch.setattr(metadata, "distribution", lambda _: metadata.Distribution.from_name("not-installed"))
    assert shlex.split(install_command("hf")) == ["pip", "install", "-e", f"{ROOT}[hf]"]


def test_a_broken_extra_is_not_called_missing(project, monkeypatch):
    (project / "halfway.py").write_text("import absent_dependency")
    monkeypatch.syspath_prepend(project)
    with pytest.raises(ModuleNotFoundError, match="absent_dependency"):
        require("halfway", "hf")
    with pytest.raises(InputError, match=r"This needs absent, from the 'hf' extra:\n  pip install "):
        require("absent.part", "hf")


def test_the_extras_agree_with_the_manual_and_with_all():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    manual = (ROOT / "docs/installation.md").read_text()
    assert all(f"| `{extra}` |" in manual for extra in extras)
    assert extras["all"] == [f"trainctl[{','.join(sorted(set(extras) - {'all', 'bench', 'dev'}))}]"]
