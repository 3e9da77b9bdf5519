"""The parts of the server process, without Gradio: access checks, uploads, the parser and views."""

import asyncio
import io
import json
import math
import os
import time
from pathlib import Path
from xml.etree import ElementTree

import httpx
import pytest
import torch
from PIL import Image

import trainctl
from tests.inference.conftest import number_run, pair_run, text_run  # noqa: F401
from tests.inference.samples import photo
from tests.serving.page_client import file_at
from trainctl.core.info import DataInfo
from trainctl.core.outputs import OutputSpec
from trainctl.data.image import decode
from trainctl.serving.messages import Form, Request, Setup, Status
from trainctl.serving.model_side.handler import ModelHandler
from trainctl.serving.model_side.history import MetricHistory
from trainctl.serving.options import ServerOptions
from trainctl.serving.web import views
from trainctl.serving.web.access import AccessMiddleware
from trainctl.serving.web.parser import RequestParser
from trainctl.serving.web.uploads import Uploads
from trainctl.utils.errors import InputError, RunError

JOIN = "/gradio_api/queue/join"


@pytest.fixture
def uploads(project, monkeypatch):
    monkeypatch.setattr(decode, "MAX_PIXELS", decode.MAX_PIXELS)  # `RequestParser` lowers it for its process
    return Uploads(project / "uploads", max_mb=0.01)


@pytest.fixture
def call(uploads):
    """A request's status, where 299 means that it passed the middleware."""

    async def behind(scope, receive, send):
        await send({"type": "http.response.start", "status": 299})
        await send({"type": "http.response.body"})

    async def request(method, path, password="", options=None, **more):
        middleware = AccessMiddleware(behind, options or ServerOptions(), password, uploads, lambda body: None)
        transport = httpx.ASGITransport(middleware)
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:7860") as client:
            return (await client.request(method, path, **more)).status_code

    return lambda *arguments, **named: asyncio.run(request(*arguments, **named))


def test_only_the_pages_own_routes_and_uploads_pass(call, uploads, project):
    own = f"/gradio_api/file={uploads.folder}"
    assert {call("GET", path) for path in ("/", "/config", "/assets/index-a.js", f"{own}/abc/cat.png")} == {299}
    others = [f"/gradio_api/file={project}/toys.py", "/gradio_api/file=toys.py", f"{own}/%2e%2e/toys.py"]
    others += [f"/gradio_api/{route}=http://127.0.0.1:1/a.png" for route in ("file", "proxy")]
    others += ["/assets/%2e%2e/index.html", "/monitoring", "/gradio_api/vibe-code", "/?deep%5Flink=a"]
    assert {call("GET", path) for path in others} == {404}
    assert {call("POST", f"/gradio_api/{route}", json={}) for route in ("run/ask", "process_recording")} == {404}


def test_a_request_may_name_no_file_but_an_upload(call, uploads, project):
    assert call("POST", JOIN, json={"data": [file_at(uploads.folder / "abc" / "cat.png")]}) == 299
    for path in ("http://127.0.0.1:1/a.png", project / "toys.py", f"{uploads.folder}/../toys.py", ""):
        assert call("POST", JOIN, json={"data": [[{"nested": file_at(path)}]]}) == 400
    assert call("POST", JOIN, content="[" * 100_000) == 400


def test_bodies_are_bounded(call):
    async def chunks():
        yield b"{}"

    assert call("POST", JOIN, json={"data": ["a" * 300_000]}) == 413
    assert call("POST", JOIN, content=chunks()) == 411
    assert [call("POST", "/gradio_api/upload", files={"files": bytes(size)}) for size in (9000, 20_000)] == [299, 413]


def test_other_sites_cannot_use_a_page_on_loopback(call):
    assert {call("GET", "/", headers={"host": host}) for host in ("localhost:8000", "[::1]:7860")} == {299}
    other = {"host": "localhost.example:7860"}
    assert call("GET", "/", headers=other) == 403
    assert call("GET", "/", headers=other, options=ServerOptions(require_password=False)) == 299
    assert call("POST", JOIN, json={}, headers={"sec-fetch-site": "cross-site"}) == 403


def test_a_password_covers_every_route(call):
    assert call("GET", "/status", "sé:same", auth=("me", "sé:same"), headers={"host": "trainer"}) == 299
    assert {call("GET", path, "sesame") for path in ("/", "/status", "/assets/a.js", "/nothing")} == {401}
    assert call("POST", JOIN, "sesame", json={}, auth=("sesame", "wrong")) == 401
    assert call("GET", "/", "sesame", headers={"authorization": "Basic *"}) == 401


def test_old_uploads_and_the_oldest_of_too_many_are_deleted(uploads):
    def stored(name, age, size):
        (path := uploads.folder / name / "photo").parent.mkdir()
        path.write_bytes(bytes(size))
        os.utime(path, (time.time() - age,) * 2)

    stored("old", 3600, 1)
    uploads.clean_up()
    assert not list(uploads.folder.iterdir())
    for age in range(30):
        stored(str(age), age, uploads.max_bytes)
    uploads.clean_up()
    assert sorted(int(path.name) for path in uploads.folder.iterdir()) == list(range(25))


class Page:
    """The way from the form's values to what is shown."""

    def __init__(self, run, uploads):
        self.trained = trainctl.load(run)
        self.handler = ModelHandler(self.trained.task, self.trained.info, self.trained.device)
        self.parser = RequestParser(Setup(ServerOptions(), "", "run", self.handler.form, self.trained.info), uploads)

    @torch.no_grad()
    def __call__(self, **raw):
        (row,) = self.handler.respond(Request(0, self.parser.sample(**raw)))
        return views.prediction(row, self.handler.form.outputs)


def test_a_text_gets_its_label(text_run, uploads):  # noqa: F811
    page = Page(text_run, uploads)
    (row,) = page.trained.predict("the film is great", top_k=2)
    assert page(text="the film is great") == ({"good": row["confidence"], "bad": row["confidence_2"]}, "")
    for text, message in ((" ", "needs a text"), ("a" * 20_001, "limit is 20,000"), ({}, "must be a string")):
        with pytest.raises(InputError, match=message):
            page(text=text)


def test_a_regression_names_its_numbers(number_run, uploads):  # noqa: F811
    page = Page(number_run, uploads)
    price, frost = page.trained.predict("great")[0]["prediction"]
    assert page(text="great")[0] == f"price: {price:.6g}\nfrost: {frost:.6g}"


def test_either_half_of_a_pair_will_do(pair_run, uploads):  # noqa: F811
    page, image = Page(pair_run, uploads), file_at(photo(uploads.folder / "a" / "red.png", "red"))
    for raw in ({"image": image}, {"text": "great"}, {"image": image, "text": "great"}):
        (row,) = page.trained.predict({"image": image["path"] if "image" in raw else None, "text": raw.get("text")})
        confidences, note = page(**raw)
        assert len(confidences) == 5
        assert note == f"Above 50%: {', '.join(row['prediction']) or 'none'}."
    with pytest.raises(InputError, match="neither an image nor a text"):
        page(text="")


def test_a_bad_image_is_explained_without_its_path(pair_run, uploads):  # noqa: F811
    page, file = Page(pair_run, uploads), Path(photo(uploads.folder / "a" / "red.png", "red"))
    Image.new("1", (8000, 8000)).save(huge := io.BytesIO(), "PNG")
    cases = {b"": "damaged", file.read_bytes()[:200]: "truncated", huge.getvalue(): "50,000,000 pixels"}
    for content, message in cases.items():
        file.write_bytes(content)
        with pytest.raises(InputError, match=message) as caught:
            page(image=file_at(file))
        assert "uploads" not in str(caught.value)
    file.unlink()
    with pytest.raises(InputError, match="Upload it again"):
        page(image=file_at(file))
    with pytest.raises(InputError, match="uploaded files only"):
        page(image=file_at(Path(photo("mine.png", "red")).absolute()))


def test_prompts_and_generation_are_bounded(uploads):
    info = DataInfo(preprocessing={"type": "characters", "vocabulary": "ab"})
    parser = RequestParser(
        Setup(ServerOptions(max_new_tokens=9), "", "run", Form(OutputSpec("text"), (), ""), info), uploads
    )
    assert parser.prompt("ba\ud800") == [1, 0, 2]
    with pytest.raises(InputError, match="1,025 tokens"):
        parser.prompt("a" * 1025)
    assert parser.generation(max_new_tokens=9)["max_new_tokens"] == 9
    bad = [("max_new_tokens", 10), ("max_new_tokens", 0), ("temperature", math.nan), ("top_p", "a"), ("seed", 2**70)]
    for name, value in bad:
        with pytest.raises(InputError, match=name):
            parser.generation(**{"max_new_tokens": 1, name: value})


def test_a_model_that_gives_nan_says_so():
    with pytest.raises(RunError, match="no finite confidence"):
        views.prediction({"prediction": "cat", "confidence": math.nan}, OutputSpec("classes"))


@pytest.mark.parametrize("losses", [[2.0], [0.0, 0.0], [-3.0, 1e30], [1.0, math.nan, math.inf, 1e-9]])
def test_any_curve_is_drawn_within_its_frame_and_names_stay_text(losses):
    history, name = MetricHistory(), 'val/<b a="1">'
    for step, loss in enumerate(losses):
        history.add(step, {"train/loss": loss, name: 0.5})
    status = views.status(Status("training", 3, 9, 0.3, history.latest, history.curves()))
    tree = ElementTree.fromstring(f"<p>{views.heading(name, name)}{status}</p>")
    assert tree.find(".//h1").text == name
    assert [each.text for each in tree.iter("dt")] == ["train/loss", name]
    points = [json.loads(f"[{point}]") for point in tree.find(".//polyline").get("points").split()]
    assert len(points) == sum(map(math.isfinite, losses))
    assert all(0 <= x <= 100 and 0 <= y <= 100 for x, y in points)


def test_a_long_curve_keeps_its_shape_in_a_few_hundred_points():
    history = MetricHistory()
    for step in range(20_000):
        history.add(step, {"train/loss": 3 * step})
    points = history.curves()["train/loss"]
    assert 200 <= len(points) <= 400
    assert all(y == pytest.approx(3 * x) for x, y in points)
    assert points[0][0] < 100 and points[-1][0] > 19_900
