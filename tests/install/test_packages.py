"""trainctl as a stranger gets it: built, and installed into an environment that has no extra."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support import runs, tutorial

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SHORT = ["max_duration=2ba", "debug.limit_val_batches=1"]
NEEDS = [
    ("data", ["check", "data=image_folder", "data.root=photos"]),
    ("finetune", ["fit", "model=timm", "model.name=resnet18", *SHORT]),
    ("finetune", ["fit", "+recipe=bert_text_classification", "data.train=table.csv"]),
    ("finetune", ["fit", "+recipe=gpt2_text", "data.train=table.csv"]),
    ("data", ["check", "data=hf_dataset", "data.path=."]),
    ("data", ["check", "data=text_table", "data.train=table.parquet", "model=small_text"]),
    ("experiments", ["fit", "-m", "seed=0,1", "hydra/launcher=joblib"]),
    ("experiments", ["fit", "+logger=[mlflow]"]),
    ("deploy", ["export", "run", "--format", "onnx"]),
    ("experiments", ["find-lr", "--steps", "20", "batch_size=8"]),
    ("data", ["fit", "checkpoint.dir=s3://bucket/run"]),
    ("deploy", ["serve", "run"]),
    ("experiments", ["fit", "-m", "seed=0,1", "hydra/launcher=slurm"]),
    ("experiments", ["tune", "seed=0,1"]),
    ("vision", ["fit", "+recipe=segmentation", "data.root=photos"]),
    ("vision", ["fit", "+recipe=detection", "data.root=photos"]),
]
# One process runs many commands, since importing torch is most of each one's time.
EACH = """
import contextlib, importlib.util, io, json, sys
from trainctl.cli import main
assert not any(map(importlib.util.find_spec, ["gradio", "s3fs", "submitit", "transformers"]))
results = []
for arguments in json.loads(sys.argv[1]):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as err:
        results.append((main(arguments), err.getvalue()))
print(json.dumps(results))
"""


def sh(*command, cwd=None, **env):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=clean | env, capture_output=True, text=True, check=False, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def link(requirements, folder):
    """Make `folder` hold these packages and all that they need, as links to ours: torch is too large to install."""
    waiting, seen = [(Requirement(each), "") for each in requirements], set()
    while waiting:
        wanted, asker = waiting.pop()
        if wanted.marker and not wanted.marker.evaluate({"extra": asker}):
            continue
        package = metadata.distribution(wanted.name)
        for extra in {"", *wanted.extras}:
            if (package.name, extra) not in seen:
                seen.add((package.name, extra))
                waiting += [(Requirement(each), extra) for each in package.requires or ()]
        listed = {line.split(",")[0].split("/")[0] for line in package.read_text("RECORD").splitlines()}
        for top in listed - {"..", "__pycache__"}:
            if not (folder / top).is_symlink():
                (folder / top).symlink_to(package.locate_file(top))


def environment(folder, *more):
    venv.create(folder, symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": folder})
    link([*PROJECT["dependencies"], "pip", *more], Path(packages))
    return folder / "bin"


def offline(command):
    """pip still checks that the links satisfy what the package declares."""
    return [*command, "--quiet", "--no-index", "--no-build-isolation", "--no-compile"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The unpacked sdist. The rest is built from it, which shows that it is whole."""
    folder = tmp_path_factory.mktemp("sdist")
    sh(sys.executable, "-m", "hatchling", "build", "--target", "sdist", "--directory", folder, cwd=ROOT)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    return next(folder.glob("*/pyproject.toml")).parent


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    sh(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=source)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def programs(wheel, tmp_path_factory):
    """The `bin` folder of an environment that has the wheel."""
    folder = environment(tmp_path_factory.mktemp("env"))
    sh(*offline([folder / "python", "-m", "pip", "install", wheel]))
    return folder


def test_the_wheel_holds_every_file(wheel):
    def files(folder):
        found = (path for path in (ROOT / folder).rglob("*") if path.is_file() and "__pycache__" not in path.parts)
        return {path.relative_to(ROOT).as_posix() for path in found if not path.name.startswith(".")}

    held = set(zipfile.ZipFile(wheel).namelist())
    bundled = {f"trainctl/_bundled/{name}" for name in files("configs") | files("recipes")}
    assert {name for name in held if ".dist-info/" not in name} == files("trainctl") | bundled
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in held)


def test_the_wheel_runs_the_tutorial(programs):
    tutorial.follow(tutorial.steps(), programs)
    runs.assert_same_ending("runs/first", "runs/second")
    assert len(runs.summary("runs/second")["commands"]) == 2


def test_a_wheel_trains_and_names_each_missing_extra(wheel, programs):
    pip = [str(programs / "python"), "-m", "pip", "install"]
    sh(programs / "trainctl", "init", ".")
    Path("recipes/own.yaml").write_text("optimizer: sgd\nalgorithm: [mixup]\n")
    Path("table.csv").write_text("text,label\n" + "".join(f"word {n},{'ab'[n % 2]}\n" for n in range(40)))
    Path("table.parquet").write_bytes(b"PAR1")
    for path in (Path("photos", label, f"{number}.heic") for label in "ab" for number in range(5)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"\0\0\0\x18ftypheic" + str(path).encode())

    working = [
        ["fit", *SHORT, "output_dir=run"],
        ["fit", "+recipe=own", *SHORT, "output_dir=own"],
        ["fit", "+recipe=my_recipe", *SHORT, "output_dir=starter"],
        ["fit", "data=text_table", "data.train=table.csv", "model=small_text", *SHORT],
        ["check", "+recipe=my_recipe"],
        ["compare", "run", "own", "--html"],
        ["export", "run", "--format", "safetensors"],
    ]
    commands = working + [arguments for _, arguments in NEEDS]
    with socket.socket() as closed:  # no S3 client is installed, and if one were it would get no further than this
        closed.bind(("127.0.0.1", 0))
        s3 = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        s3 |= {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
        results = json.loads(sh(programs / "python", "-I", "-c", EACH, json.dumps(commands), **s3))
    for status, err in results[: len(working)]:
        assert status == 0, err
    assert all(runs.summary(run)["status"] == "finished" for run in ("run", "own", "starter"))
    for (extra, arguments), (status, err) in zip(NEEDS, results[len(working) :], strict=True):
        assert shlex.join([*pip, f"{wheel}[{extra}]"]) in err, (arguments, err)
        assert status == 2 or arguments[0] == "find-lr", arguments  # a rate is suggested without its picture
    assert {extra for extra, _ in NEEDS} == set(PROJECT["optional-dependencies"]) - {"all", "bench", "dev"}


def test_a_git_url_installs_what_the_wheel_does_and_pip_takes_the_printed_command(source, wheel, tmp_path):
    clone = shutil.copytree(source, tmp_path / "clone")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "--message", "All"]):
        sh("git", *arguments, cwd=clone)
    programs = environment(tmp_path / "env", "hatchling")
    sh(*offline([programs / "python", "-m", "pip", "install", f"git+{clone.as_uri()}"]))
    # The wheel runs all of the tutorial. These are the same files, so its first command is enough.
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": programs.parent}))
    with zipfile.ZipFile(wheel) as archive:
        for name in (name for name in archive.namelist() if name.startswith("trainctl/")):
            assert (packages / name).read_bytes() == archive.read(name), name
    tutorial.follow(tutorial.steps()[:1], programs)

    printed = sh(programs / "python", "-I", "-c", "from trainctl.utils.extras import *; print(install_command('data'))")
    commit = sh("git", "rev-parse", "HEAD", cwd=clone).strip()
    assert shlex.split(printed)[-1] == f"trainctl[data] @ git+file://localhost{clone}@{commit}"
    with pytest.raises(AssertionError, match=r"No matching distribution found for (datasets|pyarrow|pillow-heif|s3fs)"):
        sh(*offline(shlex.split(printed)), PIP_FIND_LINKS="")  # with no index, pip gets as far as asking for it
