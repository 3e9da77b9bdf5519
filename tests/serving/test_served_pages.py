"""The real page in a process of its own, with real clients: over HTTP, and in headless Chromium."""

import re
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

import trainctl
from tests.inference.conftest import pair_run  # noqa: F401
from tests.inference.samples import COLOURS, fit, photo, photos, predicted
from tests.serving import jobs
from tests.serving.jobs import ENDLESS, SERVE
from tests.serving.page_client import PageClient, address, file_at, printed, shown
from tests.support import runs
from tests.support.audio import PITCHES, audio_project, tone
from tests.support.commands import cli, sabotage
from tests.support.processes import Process

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("guard")]

MARKUP = "<img src=x onerror=document.title=1>${1+1}"
FAKE_TUNNEL = """
if "trainctl.serving.web.server" in " ".join(sys.orig_argv):
    import gradio.networking
    gradio.networking.setup_tunnel = lambda host, port, *rest: f"http://{host}-{port}.invalid"
"""


def pages_under(parent, recursive=True):
    """The pages' processes among the descendants of a process. Those that have ended have no command line."""
    pages = []
    for child in parent.children(recursive):
        with suppress(psutil.NoSuchProcess):  # which a zombie raises too
            if "trainctl.serving.web.server" in " ".join(child.cmdline()):
                pages.append(child)
    return pages


def page_of(process):
    """The page's process, and its scratch folder."""

    def found():
        with suppress(psutil.Error):
            return pages_under(psutil.Process(process.pid))

    process.until(found)
    (page,) = found()
    return page, Path(page.cwd())


def assert_gone(page, scratch):
    deadline = time.monotonic() + 120
    with suppress(psutil.NoSuchProcess):
        while page.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)
    assert not scratch.exists()


def test_a_browser_uploads_an_image_and_reads_its_class(tab):
    from playwright.sync_api import expect

    photos("photos", 10)
    Path("photos/blue").rename(f"photos/{MARKUP}")
    fit("data=image_folder", "data.root=photos", "data.image_size=16", "data.val_fraction=0.2", "name=colours")
    # Gradio's own variables must open nothing.
    env = {"GRADIO_SHARE": "true", "GRADIO_ANALYTICS_ENABLED": "True", "GRADIO_ALLOWED_PATHS": str(Path.cwd())}
    server = Process("serve", "run", "--port", 0, "--max-upload-mb", 0.1, env=env)
    (url,), (page, scratch) = printed(server), page_of(server)
    assert {each.laddr.ip for each in page.net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}

    tab.goto(url)
    expect(tab.locator("#run")).to_contain_text(f"step {runs.summary('run')['best']['step']}")
    Path("broken.png").write_bytes(b"no image")
    for file, box, text in (
        (photo("red.png", "red", 99), "#answer h2", "red"),
        ("broken.png", "#note", re.compile("Cannot read the image: it is damaged")),
        (photo("blue.png", "blue", 99), "#answer h2", MARKUP),
    ):
        tab.locator("#image input[type=file]").set_input_files(file)
        expect(tab.locator(box)).to_have_text(text)
        assert (tab.title(), tab.locator("#answer img").count()) == ("trainctl", 0)
        tab.locator("#image").get_by_label(re.compile("Remove|Clear")).click()

    client = PageClient(url)
    files = [photo(f"{number}.png", colour, number) for number, colour in enumerate([*COLOURS] * 3)]
    with ThreadPoolExecutor(len(files)) as pool:
        outputs = list(pool.map(lambda file: client.request(client.upload(file))[0], files))
    for output, row in zip(outputs, predicted("run", *files), strict=True):
        assert output["label"] == row["prediction"]
        assert output["confidences"][0]["confidence"] == pytest.approx(float(row["confidence"]), abs=1e-4)

    with socket.create_server(("127.0.0.1", 0)) as other:
        other.setblocking(False)
        named = [Path(each).absolute() for each in ("run/config.yaml", "red.png")]
        for name in (*named, "run/config.yaml", f"http://127.0.0.1:{other.getsockname()[1]}/a.png"):
            assert client.http.get(f"gradio_api/file={name}").status_code == 404
            assert client.join(file_at(name))[1].status_code == 400
        with pytest.raises(BlockingIOError):
            other.accept()
    assert client.http.post("gradio_api/upload", files={"files": bytes(101_000)}).status_code == 413

    assert list(scratch.glob("uploads/*/*"))
    server.send(signal.SIGINT, group=True)
    assert server.wait(130).out == f"{url}\n"
    assert_gone(page, scratch)
    expect(tab.locator("#closed")).not_to_be_empty()


def test_a_browser_gets_a_streamed_text_from_a_run_that_is_still_training(tab):
    from playwright.sync_api import expect

    overrides, most = [*jobs.characters(), *ENDLESS], 1_000_000
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        limits = [f"callback.serve.{key}" for key in (f"port={port}", f"max_new_tokens={most}", "max_queue=2")]
        limits += ["callback.serve.time_fraction=0.05", "callback.serve._target_=page_toys.PausableServe"]
        run = Process("fit", *overrides, *SERVE, *limits, "output_dir=served")
        url = address(run)
    assert f"Port {port} is taken" in run.err

    tab.goto(url)
    output, note, step = tab.locator("#answer textarea"), tab.locator("#note"), tab.locator("#run .step b")
    tab.locator("#text textarea").fill("the cat")
    tab.get_by_label("number input for New tokens").fill(str(most))
    tab.get_by_role("button", name="Generate").click()
    expect(note).to_contain_text(re.compile(r"Weights of steps [\d,]+ to"))
    begun = output.input_value()
    expect(output).to_have_value(re.compile(rf"^{re.escape(begun)}[\s\S]"))
    assert begun and set(begun) <= set(jobs.TEXT)
    expect(step).not_to_have_text(step.inner_text())
    expect(tab.locator('#run g[data-name="train/loss"] polyline')).to_have_count(1)
    assert not Path("idle").exists()
    tab.get_by_role("button", name="Stop").click()
    run.until(Path("idle").exists)

    client, endless, short = PageClient(url), ("the", most, 1, 1, 0), ("the", 7, 1, 1, 0)
    with ExitStack() as staying:  # four endless requests are as many as the model runs at once
        for _ in range(4):
            events = staying.enter_context(client.events(client.join(*endless)[0]))
            next(event for event in events if event["msg"] == "process_generating")
        queued = [client.join(*short) for _ in range(3)]
        assert [response.status_code for _, response in queued] == [200, 200, 503]
    assert [len(client.outcome(session)[0]) for session, _ in queued[:2]] == [7, 7]
    run.until(Path("idle").exists)
    assert "must be between 0 and 1,000,000" in client.request("the", most + 1, 1, 1, 0)[1]

    page, scratch = page_of(run)
    with client.events(client.join(*endless)[0]) as events:
        next(event for event in events if event["msg"] == "process_generating")
        run.send(signal.SIGINT, group=True)
        assert any("Training was stopped, and the page has closed." in str(event) for event in events)
    run.wait(130)
    assert_gone(page, scratch)

    Path("page_toys.py").write_text(Path("page_toys.py").read_text().replace("time.sleep(0.05)", "pass"))
    stop = sabotage("SIGTERM", runs.summary("served")["step"])
    cli("fit", *overrides, *stop, "output_dir=alone", status=143)
    runs.assert_close(runs.tensors("served"), runs.tensors("alone"))


def test_sharded_ranks_serve_a_page_that_does_not_outlive_a_killed_run():
    run = Process("fit", *jobs.images(), *ENDLESS, *SERVE, "devices=2", "strategy=fsdp", "output_dir=run")
    client = PageClient(address(run))
    assert "Cannot read the image" in client.request(client.upload(b"GIF89a"))[1]
    image = client.upload(photo("red.png", "red"))

    Path("hold").touch()
    run.until(Path("held").exists)
    with client.events(client.join(image)[0]) as events:
        assert any("Waiting for the model." in str(event) for event in events)
        Path("hold").unlink()
        output, note = shown(next(event for event in events if event["msg"] == "process_completed"))
    assert {each["label"] for each in output["confidences"]} == set(COLOURS)
    run.until(lambda: client.status()["step"] > int(re.search(r"step ([\d,]+)", note)[1].replace(",", "")))

    page, scratch = page_of(run)
    page.parent().kill()
    assert_gone(page, scratch)


def test_training_outlives_its_page():
    run = Process("fit", *jobs.images(), *ENDLESS, *SERVE, "output_dir=run")
    page, scratch = page_of(run)
    page.kill()
    run.until(lambda: "was killed by SIGKILL" in run.err and "Training goes on without the page." in run.err)
    run.send(signal.SIGTERM)
    run.wait(143)
    assert runs.checkpoints("run")
    assert not scratch.exists()


def test_a_shared_page_of_pairs_asks_for_its_password(pair_run, guard, tab):  # noqa: F811
    guard.write_text(guard.read_text() + FAKE_TUNNEL)
    shutil.copytree(pair_run, "run")
    server = Process("serve", "run", "--port", 0, "--share", env={"TRAINCTL_PASSWORD": "sesame"})
    url, link = printed(server, 2)
    assert link == f"https://127.0.0.1-{url.rpartition(':')[2].strip('/')}.invalid"
    assert PageClient(url).http.get("").status_code == PageClient(url).join(None, "great")[1].status_code == 401

    client = PageClient(url, "sesame")
    image = client.upload(photo("red.png", "red"))
    (row,) = trainctl.load("run").predict({"image": "red.png", "text": "the film is great"})
    tab.goto(url)
    tab.locator("#image input[type=file]").set_input_files("red.png")
    tab.locator("#image img").wait_for()
    tab.locator("#text textarea").fill("the film is great")
    tab.get_by_role("button", name="Predict").click()
    tab.locator("#note").get_by_text(f"Above 50%: {', '.join(row['prediction'])}.").wait_for()
    tab.locator("#run .step").wait_for()
    assert all(len(client.request(*halves)[0]["confidences"]) == 5 for halves in ((None, "great"), (image, "")))
    assert "neither an image nor a text" in client.request(None, "")[1]
    assert "sesame" not in client.http.get("").text + server.err

    page, scratch = page_of(server)
    page.kill()
    assert "The page's process was killed" in server.wait(1).err
    assert not scratch.exists()


def test_the_password_stays_out_of_the_run_and_a_short_run_does_not_wait_for_its_page(monkeypatch):
    monkeypatch.setenv("TRAINCTL_PASSWORD", "sesame")
    cli("fit", *jobs.images(), *SERVE, "output_dir=run")
    assert not [path for path in Path("run").rglob("*") if path.is_file() and b"sesame" in path.read_bytes()]
    assert not pages_under(psutil.Process(), recursive=False)


def test_a_browser_uploads_a_file_for_a_users_own_preprocessor(tab):
    from playwright.sync_api import expect

    cli("fit", *audio_project(), "output_dir=run")
    server = Process("serve", "run", "--port", 0)
    tab.goto(printed(server)[0])
    Path("notes.txt").write_text("no clip")
    Path("broken.wav").write_bytes(b"RIFF")
    for file, box, text in (
        ("notes.txt", "#refusal", "notes.txt does not end in .wav."),
        (tone("high.wav", PITCHES["high"], 99), "#answer h2", "high"),
        ("broken.wav", "#note", re.compile("This is not a PCM WAV file")),
        (tone("low.wav", PITCHES["low"], 99), "#answer h2", "low"),
    ):
        if (clear := tab.locator("#file").get_by_label("Clear")).count():
            clear.click()
        tab.locator("#file input[type=file]").set_input_files(file)
        expect(tab.locator(box)).to_have_text(text)
