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
from trainctl.serving.options import MAX_ACTIVE_REQUESTS
from trainctl.serving.web import controls, views
from trainctl.serving.web.chat_form import chat_form
from trainctl.serving.web.client import ModelClient
from trainctl.serving.web.parser import SECOND_TEXT, RequestParser
from trainctl.serving.web.submission import MAX_TICKET_CHARACTERS, Submission
from trainctl.serving.web.text_stream import stream_text
from trainctl.serving.web.tracker import RequestTracker, Updates
from trainctl.serving.web.uploads import Uploads

_SCRIPTS = ("tracker.js", "status.js", "files.js", "chat.js")
_MIN_COLUMN_WIDTH = 280  # pixels, which the narrowest phones must hold

# Files that come with Gradio. Those of other weights lack most letters.
_FONTS = {
    "font": [gr.themes.LocalFont("IBM Plex Sans", weights=(400, 700)), "system-ui", "sans-serif"],
    "font_mono": [gr.themes.LocalFont("IBM Plex Mono", weights=(400, 700)), "monospace"],
}


def mount(app: FastAPI, setup: Setup, client: ModelClient, uploads: Uploads) -> Submission:
    """Add the page and its `/status` and `/withdraw` routes to `app`, and return the shape of the form's requests."""
    parser = RequestParser(setup, uploads)
    tracker = RequestTracker()
    server_id = secrets.token_hex(8)  # by which an open page notices that another process has its address

    @app.get("/status")
    async def status() -> dict[str, Any]:
        run, closed = client.status()
        return {"server": server_id, "phase": run.phase, "step": run.step, "closed": closed, "html": views.status(run)}

    @app.post("/withdraw")
    async def withdraw(ticket: Annotated[str, Body(embed=True, max_length=MAX_TICKET_CHARACTERS)]) -> None:
        tracker.cancel(ticket)

    with gr.Blocks(title="trainctl", analytics_enabled=False) as blocks:
        gr.HTML(views.heading(setup.name, setup.form.model), padding=False)
        if setup.form.outputs.kind != "text":
            _prediction_form(setup, client, parser, tracker)
        elif parser.codec.chats:
            chat_form(setup, client, parser, tracker)
        else:
            _generation_form(setup, client, parser, tracker)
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
    return tracker.submission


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
            if outputs.is_drawn:
                output = gr.HTML(padding=False, elem_id="answer")
            elif outputs.kind == "values":
                output = gr.Textbox(label="Prediction", lines=4, interactive=False, elem_id="answer")
            else:
                output = gr.Label(label="Prediction", show_heading=outputs.kind == "classes", elem_id="answer")
            controls.slot(controls.NOTE)

    async def predict(*values: Any) -> Updates:
        by_field = dict(zip(inputs, values, strict=True))
        sample = await asyncio.to_thread(parser.sample, **by_field)
        photo = await asyncio.to_thread(parser.photo, **by_field) if outputs.is_drawn else None
        async with aclosing(client.request(sample, {})) as stream:
            async for responses in stream:
                row = responses[0].value if responses else None
                if isinstance(row, dict):
                    prediction, note = await asyncio.to_thread(views.prediction, row, outputs, photo)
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
            prompt = controls.text_box("Prompt")
            with gr.Row():
                settings = controls.generation_settings(setup.form.generation, setup.options.max_new_tokens)
            with gr.Row():
                button = gr.Button("Generate", variant="primary", scale=2, min_width=120)
                stop = gr.Button("Stop", min_width=80)
        with gr.Column(min_width=_MIN_COLUMN_WIDTH):
            output = gr.Textbox(label="Response", lines=14, max_lines=14, interactive=False, elem_id="answer")
            controls.slot(controls.NOTE)

    async def generate(text: Any, *values: Any) -> Updates:
        generation = parser.generation(**dict(zip(settings, values, strict=True)))
        prompt_tokens = await asyncio.to_thread(parser.prompt, text)
        async with aclosing(stream_text(client, parser.codec, prompt_tokens, generation)) as stream:
            async for progress in stream:
                yield progress.text, progress.note

    tracker.add_events([button.click, prompt.submit], generate, [prompt], list(settings.values()), output)
    stop.click(None, js="() => requestTracker.stop()")


def _components(field: InputField, max_upload_mb: float) -> dict[str, Any]:
    """Add the components for an input field, and return them by the names that `RequestParser.sample` takes."""
    label = field.name.replace("_", " ").capitalize() + (" (optional)" if field.optional else "")
    if field.kind == "text":
        boxes = {field.name: controls.text_box(label)}
        if field.pair:
            boxes[SECOND_TEXT] = controls.text_box("Second text", "second-text")
        return boxes
    component: Any
    if field.kind == "image":
        component = gr.Image(label=label, sources=["upload", "clipboard"], buttons=[], height=280, elem_id="image")
        suffixes = ""
    else:
        component = gr.File(label=label, elem_id="file")
        suffixes = f' data-suffixes="{escape(" ".join(field.suffixes).lower())}"'
    controls.slot(f'<p id="refusal" class="fault" role="alert" data-max-mb="{max_upload_mb:g}"{suffixes}></p>')
    return {field.name: component}
