import os
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

collect_ignore_glob = [] if find_spec("gradio") else ["test_*.py"]

_BROWSERS = ("chromium", "google-chrome", "google-chrome-stable", "chromium-browser")
_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]
# Python runs this first in every process that has it on its path. No name but a loopback one is looked up.
_GUARD = """
import os, socket, sys

def guard(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.connect"):
        host = arguments[1] if event == "socket.connect" else arguments
        if isinstance(host, tuple) and host[0] not in (None, "127.0.0.1", "::1", "localhost"):
            with open({record!r}, "a") as file:
                print(host[0], file=file)
            raise OSError("the tests reach no other host")

sys.addaudithook(guard)
"""


@pytest.fixture(autouse=True)
def page_toys(project, monkeypatch):
    shutil.copy(Path(__file__).with_name("page_toys.py"), project)
    monkeypatch.delenv("TRAINCTL_PASSWORD", raising=False)


@pytest.fixture
def guard(tmp_path, monkeypatch):
    """The page's process may reach no other host, and must not try. Code appended to the file runs in it."""
    file, record = tmp_path / "guard" / "sitecustomize.py", tmp_path / "outside.txt"
    file.parent.mkdir()
    file.write_text(_GUARD.format(record=str(record)))
    monkeypatch.setenv("PYTHONPATH", str(file.parent), prepend=os.pathsep)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    yield file
    assert not record.exists(), f"the page tried to reach {record.read_text()}"


@pytest.fixture
def tab():
    """A page of headless Chromium. It may ask for nothing from another host."""
    playwright = pytest.importorskip("playwright.sync_api", reason="needs Playwright, from the dev extra")
    if not (chromium := next(filter(None, map(shutil.which, _BROWSERS)), None)):
        pytest.skip("needs Chromium or Chrome on the PATH")
    outside, errors = [], []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=_FLAGS)
        page = browser.new_page(http_credentials={"username": "anyone", "password": "sesame"})  # if it is asked
        page.set_default_timeout(120_000)
        playwright.expect.set_options(timeout=120_000)
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda r: (outside.append(r.request.url), r.abort()))
        page.on("console", lambda line: "Content Security Policy" in line.text and outside.append(line.text))
        page.on("pageerror", errors.append)
        yield page
        browser.close()
    assert not outside
    assert not errors
