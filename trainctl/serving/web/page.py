"""The Gradio page: one form, which follows from the task, above the run's status."""

import asyncio
import secrets
from contextlib import aclosing
from html import escape
from pathlib import Path
from typing import Annotated, Any

import gradio as gr
from fastapi import Body, FastAPI

from trainctl.core.preprocessor import InputField
from trainctl.serving.messages import Setup
from trainctl.serving.options import MAX_ACTIVE_REQUESTS, MAX_CHARACTERS
from trainctl.serving.web import views
from trainctl.serving.web.client import ModelClient
from trainctl.serving.web.parser import MAX_TEMPERATURE, SECOND_TEXT, RequestParser
from trainctl.serving.web.tracker import RequestTracker, Updates
from trainctl.serving.web.uploads import Uploads
from trainctl.utils.text import plural

_SCRIPTS = ("tracker.js", "status.js", "files.js")
_NOTE = '<p id="note" role="status"></p>'
_MIN_COLUMN_WIDTH = 280  # pixels, which the narrowest phones must hold

# Files that come with Gradio. Those of other weights lack most letters.
_FONTS = {
    "font": [gr.themes.LocalFont("IBM Plex Sans", weights=(400, 700)), "system-ui", "sans-serif"],
    "font_mono": [gr.themes.LocalFont("IBM Plex Mono", weights=(400, 700)), "monospace"],
}


def mount(app: FastAPI, setup: Setup, client: ModelClient, uploads: Uploads) -> None:
    """Add the page and its `/status` and `/withdraw` routes to `app`."""
    parser = RequestParser(setup, uploads)
    tracker = RequestTracker()
    server_id = secrets.token_hex(8)  # by which an open page notices that another process has its address

    @app.get("/status")
    async def status() -> dict[str, Any]:
        run, closed = client.status()
        return {"server": server_id, "phase": run.phase, "step": run.step, "closed": closed, "html": views.status(run)}

    @app.post("/withdraw")
    async def withdraw(ticket: Annotated[str, Body(embed=True, max_length=64)]) -> None:
        tracker.cancel(ticket)

    with gr.Blocks(title="trainctl", analytics_enabled=False) as blocks:
        gr.HTML(views.heading(setup.name, setup.form.model), padding=False)
        add_form = _generation_form if setup.form.outputs.kind == "text" else _prediction_form
        add_form(setup, client, parser, tracker)
        gr.HTML(f'<div id="run" data-server="{server_id}"></div><p id="closed" role="status"></p>', padding=False)
    blocks.queue(max_size=setup.options.max_queue, default_concurrency_limit=MAX_ACTIVE_REQUESTS, api_open=False)
    blocks.state_session_capacity = 256
    folder = Path(__file__).parent
    gr.mount_gradio_app(
        app,
        blocks,
        "",
        footer_links=[],
        show_error=False,
        max_file_size=uploads.max_bytes,
        ssr_mode=False,
        enable_monitoring=False,
        pwa=False,
        mcp_server=False,
        theme=gr.themes.Default(primary_hue="indigo", neutral_hue="slate", **_FONTS),
        css=(folder / "page.css").read_text(),
        head="".join(f"<script>{(folder / name).read_text()}</script>" for name in _SCRIPTS),
    )
    blocks.run_history = False


def _prediction_form(setup: Setup, client: ModelClient, parser: RequestParser, tracker: RequestTracker) -> None:
    """Add the form of a task that gives one prediction row for an input."""
    outputs = setup.form.outputs
    inputs: dict[str, Any] = {}
    with gr.Row():
        with gr.Column(min_width=_MIN_COLUMN_WIDTH):
            for field in setup.form.fields:
                inputs |= _components(field, setup.options.max_upload_mb)
            button = gr.Button("Predict", variant="primary")
        with gr.Column(min_width=_MIN_COLUMN_WIDTH):
            if outputs.kind == "values":
                output = gr.Textbox(label="Prediction", lines=4, interactive=False, elem_id="answer")
            else:
                output = gr.Label(label="Prediction", show_heading=outputs.kind == "classes", elem_id="answer")
            _slot(_NOTE)

    async def predict(*values: Any) -> Updates:
        sample = await asyncio.to_thread(parser.sample, **dict(zip(inputs, values, strict=True)))
        async with aclosing(client.request(sample, {})) as stream:
            async for responses in stream:
                row = responses[0].value if responses else None
                if isinstance(row, dict):
                    prediction, note = views.prediction(row, outputs)
                    yield prediction, f"{note} {views.weights(responses[0].step)}".strip()
                else:
                    yield None, views.WAITING

    # Enter in a text box submits the form. If it has no text box, an upload does.
    shortcuts = [component.submit for component in inputs.values() if isinstance(component, gr.Textbox)]
    if not shortcuts:
        shortcuts = [component.upload for component in inputs.values()]
    tracker.add_events([button.click, *shortcuts], predict, list(inputs.values()), [], output)


def _generation_form(setup: Setup, client: ModelClient, parser: RequestParser, tracker: RequestTracker) -> None:
    """Add the form of a task that streams text for a prompt."""
    with gr.Row():
        with gr.Column(min_width=_MIN_COLUMN_WIDTH):
            prompt = _text_box("Prompt")
            with gr.Row():
                settings = _generation_settings(setup.form.generation, setup.options.max_new_tokens)
            with gr.Row():
                button = gr.Button("Generate", variant="primary", scale=2, min_width=120)
                stop = gr.Button("Stop", min_width=80)
        with gr.Column(min_width=_MIN_COLUMN_WIDTH):
            output = gr.Textbox(label="Response", lines=14, max_lines=14, interactive=False, elem_id="answer")
            _slot(_NOTE)

    async def generate(text: Any, *values: Any) -> Updates:
        generation = parser.generation(**dict(zip(settings, values, strict=True)))
        prompt_tokens = await asyncio.to_thread(parser.prompt, text)
        new_tokens: list[int] = []
        steps: list[int] = []
        async with aclosing(client.request(prompt_tokens, generation)) as stream:
            async for responses in stream:
                new_tokens += [response.value for response in responses if isinstance(response.value, int)]
                steps += [response.step for response in responses]
                if not steps:
                    yield None, views.WAITING
                    continue
                completion = parser.codec.after(prompt_tokens, new_tokens)
                if not responses or responses[-1].value is not None:
                    completion = completion.rstrip("\ufffd")  # the rest of this character's bytes are still to come
                yield completion, f"{plural(len(new_tokens), 'token')}. {views.weights(steps[0], steps[-1])}"

    tracker.add_events([button.click, prompt.submit], generate, [prompt], list(settings.values()), output)
    stop.click(None, js="() => requestTracker.stop()")


def _generation_settings(defaults: dict[str, Any], max_new_tokens: int) -> dict[str, Any]:
    """Add the components for the generation settings, and return them by the names of `Generation`'s fields."""
    min_length = 1 if max_new_tokens > 1 else 0  # a slider's minimum must be below its maximum
    length = min(defaults["max_new_tokens"], max_new_tokens)
    temperature = min(defaults["temperature"], MAX_TEMPERATURE)
    return {
        "max_new_tokens": gr.Slider(min_length, max_new_tokens, length, step=1, label="New tokens", min_width=200),
        "temperature": gr.Slider(0, MAX_TEMPERATURE, temperature, step=0.05, label="Temperature", min_width=200),
        "top_p": gr.Slider(0, 1, defaults["top_p"], step=0.01, label="Top p", min_width=200),
        "seed": gr.Number(defaults["seed"], label="Seed", precision=0, min_width=200),
    }


def _components(field: InputField, max_upload_mb: float) -> dict[str, Any]:
    """Add the components for an input field, and return them by the names that `RequestParser.sample` takes."""
    label = field.name.replace("_", " ").capitalize() + (" (optional)" if field.optional else "")
    if field.kind == "text":
        boxes = {field.name: _text_box(label)}
        if field.pair:
            boxes[SECOND_TEXT] = _text_box("Second text", "second-text")
        return boxes
    component: Any
    if field.kind == "image":
        component = gr.Image(label=label, sources=["upload", "clipboard"], buttons=[], height=280, elem_id="image")
        suffixes = ""
    else:
        component = gr.File(label=label, elem_id="file")
        suffixes = f' data-suffixes="{escape(" ".join(field.suffixes).lower())}"'
    _slot(f'<p id="refusal" class="fault" role="alert" data-max-mb="{max_upload_mb:g}"{suffixes}></p>')
    return {field.name: component}


def _text_box(label: str, elem_id: str = "text") -> gr.Textbox:
    """Add a text box in which Enter submits and Shift+Enter starts a new line.

    Gradio does that only for `lines=1`, so the CSS makes the box taller.
    """
    return gr.Textbox(label=label, lines=1, max_lines=12, max_length=MAX_CHARACTERS, elem_id=elem_id)


def _slot(markup: str) -> None:
    """Add an element that the page's scripts fill."""
    gr.HTML(markup, padding=False, elem_classes="slot")
