"""Who may open the page, and what a stored config may ask for. Nothing here listens."""

import sys
from pathlib import Path

import pytest
import yaml

from tests.serving.jobs import SERVE
from tests.support.commands import cli, job, refused
from trainctl.config.trust import untrusted


@pytest.mark.parametrize(("key", "flags"), [("host=0.0.0.0", ["--host", "0.0.0.0"]), ("share=true", ["--share"])])
def test_other_machines_need_a_password_or_an_opt_out(key, flags, monkeypatch):
    check = ["check", *job(), *SERVE, f"callback.serve.{key}"]
    for empty in (False, True):
        if empty:
            monkeypatch.setenv("TRAINCTL_PASSWORD", "")
        assert "TRAINCTL_PASSWORD, or add callback.serve.require_password=false" in refused("fit", *check[1:])
        assert "TRAINCTL_PASSWORD, or add --no-password" in refused("serve", "nowhere", *flags)
    assert not Path("runs").exists()
    cli(*check, "callback.serve.require_password=false")
    assert "PASSWORD" not in refused("serve", "nowhere", *flags, "--no-password")
    monkeypatch.setenv("TRAINCTL_PASSWORD", "sesame")
    cli(*check)


def test_a_password_cannot_be_put_in_the_config():
    err = refused("fit", *job(), *SERVE, "+callback.serve.password=sesame")
    assert "sesame" not in err
    assert not Path("runs").exists()


@pytest.mark.parametrize("flags", [("--port", "70000"), ("--max-queue", "0"), ("--max-upload-mb", "nan")])
def test_a_bad_flag_is_named(flags):
    assert flags[0] in refused("serve", "nowhere", *flags)


def test_a_missing_gradio_is_named_before_anything_starts(monkeypatch):
    monkeypatch.setitem(sys.modules, "gradio", None)
    assert "'deploy' extra" in refused("fit", *job(), *SERVE)
    assert "'deploy' extra" in refused("serve", "nowhere")


def needs(**node):
    return untrusted({"callback": {"page": {"_target_": "trainctl.serving.Serve", **node}}}, None)


def test_a_page_on_loopback_needs_no_trust():
    assert needs(host="127.0.0.1", port=8000, share=False, require_password=True) == needs() == []
    assert needs(_target_="toys.Sabotage", host="database", share=True) == []


@pytest.mark.parametrize(
    "node",
    [{"host": "0.0.0.0"}, {"host": ""}, {"host": None}, {"share": True}, {"share": "yes"}, {"require_password": 0}],
)
def test_any_wider_page_needs_trust_under_any_name(node):
    Path("mine.py").write_text("from trainctl.serving import Serve as Page\n")
    for target in ("trainctl.serving.Serve", "mine.Page"):
        (need,) = needs(_target_=target, **node)
        assert need.startswith(f"callback.page.{next(iter(node))}:")


def test_resume_refuses_a_folder_that_would_open_a_link():
    cli("fit", *job(), "output_dir=run")
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    # Its job has no page, so even a broken check could open nothing.
    config["callback"] = {"serve": {"_target_": "trainctl.serving.Serve", "share": True, "require_password": False}}
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    err = refused("resume", "run", "max_duration=3ep")
    assert "callback.serve.share: opens a public link" in err
    assert "--trust" in err
