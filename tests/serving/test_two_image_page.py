"""The page of a model that takes two images and a sentence, in headless Chromium."""

import pytest

import trainctl
from tests.serving.page_client import printed
from tests.support.commands import cli
from tests.support.processes import Process
from tests.support.tiny_recipes import tiny

IMAGES = ["nlvr2/dev/dev-0-0-img0.png", "nlvr2/dev/dev-1-1-img1.png"]


@pytest.mark.slow
@pytest.mark.usefixtures("guard")
def test_it_needs_both_images_and_answers_as_predict_does(tab):
    from playwright.sync_api import expect

    cli("fit", *tiny("vilt_nlvr2"), "max_duration=1ba", "accelerator=cpu", "output_dir=run")
    (row,) = trainctl.load("run").predict({"left_image": IMAGES[0], "right_image": IMAGES[1], "text": "red pie"})
    (url,) = printed(Process("serve", "run", "--port", 0))
    tab.goto(url)
    expect(tab.locator("#run")).to_contain_text("step 1")
    uploads = tab.locator("#image")
    tab.locator("#text textarea").fill("red pie")
    uploads.nth(0).locator("input[type=file]").set_input_files(IMAGES[0])
    expect(uploads.nth(0).locator("img")).to_be_visible()
    tab.get_by_role("button", name="Predict").click()
    expect(tab.locator("#note")).to_contain_text("needs a left and a right image")
    uploads.nth(1).locator("input[type=file]").set_input_files(IMAGES[1])
    expect(uploads.nth(1).locator("img")).to_be_visible()
    tab.get_by_role("button", name="Predict").click()
    expect(tab.locator("#answer h2")).to_have_text(row["prediction"])
    expect(tab.locator("#answer")).to_contain_text(f"{row['confidence']:.0%}")
