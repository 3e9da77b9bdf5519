"""A secret from the environment reaches the part that needs it, and no byte of the run's folder."""

from pathlib import Path

import pytest

from tests.loggers.wandb_support import WANDB, recorded
from tests.support import runs
from tests.support.commands import callback, job
from tests.support.processes import spawn
from trainctl.config.interpolation import resolve, reveal
from trainctl.utils import secrets
from trainctl.utils.errors import InputError

CORE = "c0rrect-h0rse"
SECRET = f"{CORE}/b'attery\\ +"
TYPED = "typed-on-the-command-line"
LEAKY = """
import os
from urllib.parse import quote

import trainctl
from PIL import Image


class Leaky(trainctl.Callback):
    def __init__(self, token):
        assert token == os.environ["DB_PASSWORD"]
        self.token = token

    def on_step_end(self, state):
        state.log_text("note", f"using {self.token}")
        state.log_images("picture", [Image.new("L", (2, 2))], [self.token])
        if state.clock.step == 5:
            raise ConnectionError(f"https://me:{quote(self.token)}@db refused {self.token!r} and {self.token}")
"""


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr(secrets, "_references", {})
    monkeypatch.setenv("DB_PASSWORD", SECRET)


@pytest.mark.parametrize(
    "text",
    [
        "${ oc.env:'DB_PASSWORD' }",
        "${oc.env:DB_PASSWORD,${name}}",
        "${oc.env:${name}}",
        "${oc.env:NO,${oc.env:${name}}}",
    ],
)
def test_however_it_is_spelled_it_is_stored_as_a_reference(text):
    held = resolve({"name": "DB_PASSWORD", "key": text})["key"]
    assert (held, reveal(held)) == ("${oc.env:DB_PASSWORD}", SECRET)


def test_the_names_that_mark_a_secret(monkeypatch):
    marked = ["PGPASSWORD", "GITHUB_PAT", "MYSQL_PWD", "apiToken", "AWS_SECRET_ACCESS_KEY", "HTTP_AUTHORIZATION"]
    plain = ["TOKENIZER", "MAX_TOKENS", "PWD", "DATA_PATH", "AUTHOR", "BYPASS", "KEYPOINTS"]
    for name in marked + plain:
        monkeypatch.setenv(name, "value")
    resolved = resolve({"values": [f"${{oc.env:{name}}}" for name in marked + plain]})["values"]
    assert [name for name, value in zip(marked + plain, resolved, strict=True) if value == "value"] == plain


def test_another_resolver_cannot_take_it():
    with pytest.raises(InputError, match="a secret is read only when"):
        resolve({"key": "${oc.decode:${oc.env:DB_PASSWORD}}"})


@pytest.mark.slow
@pytest.mark.parametrize("how", [["-m", "seed=0"], ["devices=2"]], ids=["sweep", "ranks"])
def test_no_byte_of_the_folder_holds_it(how, monkeypatch):
    key = "1234abcd" * 5
    monkeypatch.setenv("WANDB_API_KEY", key)
    Path("leaky.py").write_text(LEAKY)
    reference = "${oc.env:DB_PASSWORD}"
    leaks = [*callback("leaky", "leaky.Leaky", token=reference), f"logger.wandb.config.password={reference}"]
    leaks.append(f"logger.wandb.config.api_key={TYPED}")
    result = spawn("fit", *how, *job(), WANDB, *leaks, "output_dir=out", status=1)
    run = "out/trial-000" if "-m" in how else "out"
    assert f"https://me:{reference}@db" in runs.summary(run)["error"]
    assert runs.checkpoints(run) and recorded(run)[0].config["password"] == reference
    files = {path: path.read_bytes() for folder in ("out", "../wandb-home") for path in _files(folder)}
    assert [path for path, data in files.items() if any(text.encode() in data for text in (CORE, key, TYPED))] == []
    assert CORE not in result.out + result.err


def _files(folder):
    return (path for path in Path(folder).rglob("*") if path.is_file())
