"""What a user sees in headless Chromium, who is quicker than the model or stays longer than the run."""

import base64
import re
import signal
from pathlib import Path

import pytest

from tests.inference.samples import photo, reviews, table
from tests.serving import jobs
from tests.serving.jobs import COMMON, ENDLESS, SERVE
from tests.serving.page_client import address, printed
from tests.support import runs
from tests.support.processes import Process

expect = pytest.importorskip("playwright.sync_api", reason="needs Playwright, from the dev extra").expect
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("guard")]

MOST_TOKENS = 1_000_000
DROP = """(target, [name, type, content]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([Uint8Array.from(atob(content), (each) => each.charCodeAt(0))], name, { type }));
    for (const kind of ["dragenter", "dragover", "drop"])
        target.dispatchEvent(new DragEvent(kind, { dataTransfer, bubbles: true, cancelable: true }));
}"""
RECORD_NOTES = """(note) => {
    window.notes = [];
    new MutationObserver(() => notes.push(note.textContent)).observe(note, { childList: true });
}"""


def training(tab, job, *overrides):
    """An endless run, with its page open in `tab`."""
    pausable = "callback.serve._target_=page_toys.PausableServe"
    run = Process("fit", *job, *ENDLESS, *SERVE, pausable, *overrides, "output_dir=run")
    tab.goto(address(run))
    expect(tab.locator("#run .phase")).to_have_text(re.compile("training|evaluating"))
    return run


def writing(tab):
    run = training(tab, jobs.characters(), f"callback.serve.max_new_tokens={MOST_TOKENS}")
    tab.locator("#text textarea").fill("the cat")
    tab.get_by_label("number input for New tokens").fill(str(MOST_TOKENS))
    return run


def until_waiting(run, *requests):
    run.until(lambda: sorted(Path("requests").read_text().split()) == sorted(requests))


def upload(tab, file):
    tab.locator("#image input[type=file]").set_input_files(file)
    expect(tab.locator("#image img")).to_have_attribute("src", re.compile(f"{file}$"))


def drop(tab, file, media_type):
    tab.locator("#image img").evaluate(DROP, [file, media_type, base64.b64encode(Path(file).read_bytes()).decode()])


def test_a_second_photo_gets_its_own_output_and_never_that_of_the_first(tab):
    run = training(tab, jobs.images())
    photo("red.png", "red")
    jobs.flat("flat.png")  # the model fails on this one, which tells its output from the other's
    Path("paused").touch()
    upload(tab, "flat.png")
    until_waiting(run, "submitted")
    tab.locator("#note").evaluate(RECORD_NOTES)
    drop(tab, "red.png", "image/png")
    expect(tab.locator("#image img")).to_have_attribute("src", re.compile("red.png$"))
    until_waiting(run, "submitted", "cancelled", "submitted")
    Path("paused").unlink()
    expect(tab.locator("#note")).to_contain_text("Weights of step")
    expect(tab.locator("#answer h2")).to_have_text(re.compile("red|green|blue"))

    # An output that was on its way when the photo changed is not shown either.
    tab.route("**/withdraw", lambda route: route.fulfill())
    Path("paused").touch()
    drop(tab, "flat.png", "image/png")
    until_waiting(run, "submitted")
    expect(tab.locator("#answer h2")).to_have_count(0)
    drop(tab, "red.png", "image/png")
    expect(tab.locator("#image img")).to_have_attribute("src", re.compile("red.png$"))
    until_waiting(run, "submitted", "submitted")
    Path("paused").unlink()
    expect(tab.locator("#note")).to_contain_text("Weights of step")
    expect(tab.locator("#answer h2")).to_have_count(1)
    assert not [note for note in tab.evaluate("notes") if "failed" in note]


def test_enter_submits_a_text_and_an_edit_takes_its_label_away(tab):
    table("all.csv", [("text", "label"), *reviews(32)])
    run = training(tab, ["data=text_table", "data.train=all.csv", "model=small_text", *COMMON])
    text, label = tab.locator("#text textarea"), tab.locator("#answer h2")
    text.fill("the film is great")
    text.press("Enter")
    expect(label).to_have_text(re.compile("good|bad"))
    expect(text).to_have_value("the film is great")
    text.press("Shift+Enter")
    expect(text).to_have_value("the film is great\n")
    expect(label).to_have_count(0)
    expect(tab.locator("#note")).to_be_empty()

    Path("paused").touch()
    text.press("Enter")
    until_waiting(run, "submitted")
    text.press("x")
    until_waiting(run, "submitted", "cancelled")
    expect(tab.locator("#note")).to_be_empty()


def test_a_model_of_pairs_has_two_boxes_and_an_edit_of_either_takes_the_label_away(tab):
    table("all.csv", [("a", "b", "label"), *((text, "it is good", label) for text, label in reviews(32))])
    training(tab, ["data=text_table", "data.train=all.csv", "data.text_column=[a,b]", "model=small_text", *COMMON])
    second, label = tab.locator("#second-text textarea"), tab.locator("#answer h2")
    tab.locator("#text textarea").fill("the film is great")
    second.fill("it is good")
    second.press("Enter")
    expect(label).to_have_text(re.compile("good|bad"))
    second.press("x")
    expect(label).to_have_count(0)


def test_a_file_that_cannot_be_uploaded_gets_a_reason_and_the_picture_stays(tab):
    training(tab, jobs.images(), "callback.serve.max_upload_mb=0.1")
    photo("red.png", "red")
    upload(tab, "red.png")
    expect(tab.locator("#answer h2")).to_have_count(1)
    Path("<b>notes.txt").write_text("no image")
    Path("huge.png").write_bytes(bytes(100_001))
    for file, media_type, reason in (
        ("<b>notes.txt", "text/plain", "<b>notes.txt is not an image."),
        ("huge.png", "image/png", "huge.png is larger than the limit of 0.1 MB."),
    ):
        drop(tab, file, media_type)
        expect(tab.get_by_text(reason)).to_be_visible()
        expect(tab.locator("#image img")).to_have_attribute("src", re.compile("red.png$"))
        expect(tab.locator("#answer h2")).to_have_count(1)
    photo("blue.png", "blue")
    drop(tab, "blue.png", "image/png")
    expect(tab.locator("#image img")).to_have_attribute("src", re.compile("blue.png$"))
    expect(tab.locator("#refusal")).to_be_empty()


@pytest.mark.parametrize(
    ("signum", "reason", "phase"),
    [(signal.SIGTERM, "Training was stopped", "stopped"), (signal.SIGKILL, "did not answer", "disconnected")],
    ids=["stopped", "killed"],
)
def test_generated_text_stays_when_the_run_ends(tab, signum, reason, phase):
    run, output = writing(tab), tab.locator("#answer textarea")
    tab.get_by_role("button", name="Generate").click()
    expect(output).not_to_have_value("")
    begun = output.input_value()
    run.send(signum)
    expect(tab.locator("#note")).to_contain_text(reason)
    expect(tab.locator("#run .phase")).to_have_text(phase)
    assert output.input_value().startswith(begun)


def test_stop_ends_generation_before_its_first_token_and_after(tab):
    run, output, note = writing(tab), tab.locator("#answer textarea"), tab.locator("#note")
    Path("paused").touch()
    tab.get_by_role("button", name="Generate").click()
    until_waiting(run, "submitted")
    tab.get_by_role("button", name="Stop").click()
    until_waiting(run, "submitted", "cancelled")
    Path("paused").unlink()
    run.until(Path("idle").exists)
    expect(note).to_have_text("Stopped.")
    expect(output).to_have_value("")

    tab.locator("#text textarea").press("Enter")
    expect(output).not_to_have_value("")
    tab.get_by_role("button", name="Stop").click()
    run.until(Path("idle").exists)
    expect(note).to_contain_text(re.compile(r"Stopped\. [\d,]+ tokens?\."))
    expect(output).not_to_have_value("")


def test_the_status_follows_a_run_that_ends_behind_another_tab_and_is_resumed(tab):
    run, phase = training(tab, jobs.images(), f"callback.serve.port={jobs.free_port()}"), tab.locator("#run .phase")
    # Headless Chromium hides no tab, so the page's timers are stopped as a hidden tab's would be.
    tab.evaluate("() => { window.setTimeout = window.setInterval = window.requestAnimationFrame = () => 0; }")
    run.send(signal.SIGTERM)
    run.wait(143)
    expect(phase).to_have_text("stopped")
    expect(tab.locator("#run .step b")).to_have_text(f"{runs.summary('run')['step']:,}")
    expect(tab.locator("#closed")).to_contain_text("Training was stopped")

    Process("resume", "run", "--trust")
    expect(phase).to_have_text("training")
    expect(tab.locator("#closed")).to_be_empty()
    photo("red.png", "red")
    upload(tab, "red.png")
    expect(tab.locator("#answer h2")).to_have_count(1)


def test_the_status_of_serve_follows_a_run_in_another_process(tab):
    run = Process("fit", *jobs.images(), *ENDLESS, "checkpoint.interval=20ba", "output_dir=run")
    run.until(lambda: Path("run/summary.json").exists() and runs.summary("run")["best_checkpoint"])
    tab.goto(printed(Process("serve", "run", "--port", 0))[0])
    phase, step = tab.locator("#run .phase"), tab.locator("#run .step b")
    expect(phase).to_have_text("training")
    expect(step).not_to_have_text(step.inner_text())
    run.send(signal.SIGTERM)
    expect(phase).to_have_text("stopped")
    run.wait(143)
    resumed = Process("resume", "run", "--trust")
    expect(phase).to_have_text("training")
    resumed.send(signal.SIGKILL)
    expect(phase).to_have_text("killed")


def test_the_address_comes_before_the_first_step_and_a_browser_can_open_it_at_once(tab, guard):
    guard.write_text(guard.read_text() + jobs.SLOW_PAGE.format(signal_file=str(Path("page-may-start").absolute())))
    short = Process("fit", *jobs.images(), *SERVE, "output_dir=short").wait()
    assert "The page is at http://127.0.0.1:" in short.err
    assert re.search(r"trainctl serve short$", short.out, re.MULTILINE)

    url = address(Process("fit", *jobs.images(), *ENDLESS, *SERVE, "output_dir=long"))
    with tab.expect_request(url):
        tab.evaluate("(url) => { location.href = url; }", url)
    Path("page-may-start").touch()
    expect(tab.locator("#run .step")).to_be_visible()


@pytest.mark.parametrize("job", [jobs.images, jobs.characters])
def test_the_page_fits_a_phone(tab, job):
    tab.set_viewport_size({"width": 320, "height": 640})
    overrides, long_name = job(), "long_name_" * 6
    if job is jobs.images:
        Path("photos/red").rename(f"photos/{long_name}")
    training(tab, overrides, f"name={long_name}")
    if job is jobs.images:
        photo("red.png", "red")
        upload(tab, "red.png")
    else:
        tab.locator("#text textarea").fill("the cat")
        tab.get_by_role("button", name="Generate").click()
    expect(tab.locator("#note")).to_contain_text("Weights of step")
    expect(tab.locator("#run .chart")).to_be_visible()
    edges = """(selector) => [...document.querySelectorAll(selector)]
        .map((each) => each.getBoundingClientRect()).filter((box) => box.width)
        .map((box) => ({ left: box.left, right: box.right, height: box.height }))"""
    for box in tab.evaluate(edges, "h1, h2, button, input, textarea, dt, dd, #image, #answer, #run, #run text"):
        assert 0 <= box["left"] < box["right"] <= 320
    assert tab.evaluate("document.documentElement.scrollWidth") <= 320
    assert min(box["height"] for box in tab.evaluate(edges, "#run text")) >= 11
