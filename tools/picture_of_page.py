"""Make docs/images/page.png: the page of the quickstart while it trains, asked about one of its validation images.

It needs the dev extra, and Chromium on the PATH.
"""

import io
import lzma
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parents[1]
JOB = ["+recipe=quickstart", "+callback=[serve]", "callback.serve.port=0", "max_duration=40ep", "log_interval=5ba"]
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SAMPLE, PROGRESS = 4, 0.2  # the run is long, so that a fast machine does not end it before the page is up


def sample() -> dict:
    pixels = lzma.decompress((ROOT / "trainctl/data/fashion_sample/t10k-images-idx3-ubyte.xz").read_bytes())
    image, file = Image.frombytes("L", (28, 28), pixels[16 + 784 * SAMPLE :][:784]), io.BytesIO()
    image.resize((280, 280), Image.Resampling.NEAREST).save(file, "PNG")
    return {"name": "sample.png", "mimeType": "image/png", "buffer": file.getvalue()}


def screenshot(url: str) -> bytes:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        page = browser.new_page(viewport={"width": 1000, "height": 700})
        page.set_default_timeout(600_000)
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: route.abort())
        page.goto(url)
        done = "parseFloat(document.querySelector('#run .bar i')?.style.width)"
        page.wait_for_function(f"() => {done} > {100 * PROGRESS}", polling=500)
        page.locator("#image input[type=file]").set_input_files(sample())
        page.get_by_text("Weights of step").wait_for()
        page.wait_for_timeout(1000)  # for the bars to grow
        bottom = page.locator("#run").evaluate("run => run.getBoundingClientRect().bottom")
        return page.screenshot(full_page=True, clip={"x": 0, "y": 0, "width": 1000, "height": bottom + 24})


def main() -> None:
    command = [sys.executable, "-m", "trainctl", "fit", *JOB]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as run,
    ):
        try:
            url = next(found[1] for line in run.stderr if (found := re.match(r"The page is at (\S+)", line)))
            picture = Image.open(io.BytesIO(screenshot(url))).convert("RGB")
        finally:
            run.terminate()
            run.communicate()
    picture.save(ROOT / "docs/images/page.png", optimize=True)


if __name__ == "__main__":
    main()
