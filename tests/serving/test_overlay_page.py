"""The page draws masks and boxes on the upload, in headless Chromium."""

import base64
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.serving.page_client import printed
from tests.support import runs
from tests.support.processes import Process
from tests.vision import making
from tests.vision.conftest import mask_run  # noqa: F401
from trainctl.core.outputs import OutputSpec
from trainctl.serving.web import views

for library in making.LIBRARIES:
    pytest.importorskip(library, reason="needs the vision extra")

MARKUP = '"><b>'


def picture_in(source):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))), int)


def test_boxes_are_drawn_to_the_scale_of_the_page_and_names_stay_text():
    row = {"prediction": [{"label": MARKUP, "confidence": 0.9, "box": [400, 400, 800, 700]}]}
    photo = views.Photo(Image.new("RGB", (640, 480), "white"), (1280, 960))
    html, note = views.prediction(row, OutputSpec("boxes", [MARKUP], threshold=0.5), photo)
    assert note == f"Above 50%: 1 {MARKUP}."
    assert "<b>" not in html
    line = picture_in(html.split('src="')[1].rstrip('">'))[300]
    assert np.flatnonzero(line[:, 1] < 128).tolist() == [200, 201, 399, 400]


@pytest.mark.slow
@pytest.mark.usefixtures("guard")
def test_a_browser_uploads_an_image_and_sees_its_mask(tab, mask_run):  # noqa: F811
    from playwright.sync_api import expect

    shutil.copytree(mask_run, "run")
    (url,) = printed(Process("serve", "run", "--port", 0))
    tab.goto(url)
    expect(tab.locator("#run")).to_contain_text(f"step {runs.summary('run')['best']['step']}")
    photo, ((_, (left, top, right, bottom)),) = making.scene(0)
    tab.locator("#image input[type=file]").set_input_files(making.save(photo.resize((480, 360)), Path("photo.png")))
    expect(tab.locator("#note")).to_contain_text("Found: ground")
    picture = picture_in(tab.locator("#answer img").get_attribute("src"))
    assert picture.shape == (360, 480, 3)
    red, green, _ = np.median(picture[5 * top : 5 * bottom, 5 * left : 5 * right], axis=(0, 1))
    assert red > green + 40  # blue, tinted with the colour of class 1
    tab.locator("#image").get_by_label("Remove Image").or_(tab.locator("#image").get_by_label("Clear")).click()
    expect(tab.locator("#answer img")).to_have_count(0)
