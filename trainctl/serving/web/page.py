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
from trainctl.serving.options import AT_ONCE, MAX_CHARACTERS
from trainctl.serving.web import views
from trainctl.serving.web.client import ModelClient
from trainctl.serving.web.exchange import Exchange, Updates
from trainctl.serving.web.parser import MAX_TEMPERATURE, SECOND_TEXT, RequestParser
from trainctl.serving.web.uploads import Uploads

_SCRIPTS = ("question.js", "status.js", "files.js")
_NOTE = '<p id="note" role="status"></p>'
_COLUMN = 280  # pixels; the least width of a column, which the narrowest phones must hold

# Files that come with Gradio. Those of other weights lack most letters.
_FONTS = {
    "font": [gr.themes.LocalFont("IBM Plex Sans", weights=(400, 700)), "system-ui", "sans-serif"],
    "font_mono": [gr.themes.LocalFont("IBM Plex Mono", weights=(400, 700)), "monospace"],
}


def mount(app: FastAPI, setup: Setup, line: ModelClient, uploads: Uploads) -> None:
    questions, exchange = RequestParser(setup, uploads), Exchange()
    server = secrets.token_hex(8)  # by which an open page notices that another process has its address

    @app.get("/status")
    async def status() -> dict[str, Any]:
        now, closed = line.status()
        return {"server": server, "phase": now.phase, "step": now.step, "closed": closed, "html": views.status(now)}

    @app.post("/withdraw")
    async def withdraw(ticket: Annotated[str, Body(embed=True, max_length=64)]) -> None:
        exchange.withdraw(ticket)

    with gr.Blocks(title="trainctl", analytics_enabled=False) as blocks:
        gr.HTML(views.heading(setup.name, setup.form.model), padding=False)
        add_form = _generation_form if setup.form.outputs.kind == "text" else _prediction_form
        add_form(setup, line, questions, exchange)
        gr.HTML(f'<div id="run" data-server="{server}"></div><p id="closed" role="status"></p>', padding=False)
    blocks.queue(max_size=setup.options.max_queue, default_concurrency_limit=AT_ONCE, api_open=False)
    blocks.state_session_capacity = 256
    here = Path(__file__).parent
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
        css=(here / "page.css").read_text(),
        head="".join(f"<script>{(here / name).read_text()}</script>" for name in _SCRIPTS),
    )
    blocks.run_history = False


def _prediction_form(setup: Setup, line: ModelClient, questions: RequestParser, exchange: Exchange) -> None:
    outputs = setup.form.outputs
    inputs: dict[str, Any] = {}
    with gr.Row():
        with gr.Column(min_width=_COLUMN):
            for field in setup.form.fields:
                inputs |= _components(field, setup.options.max_upload_mb)
            button = gr.Button("Predict", variant="primary")
        with gr.Column(min_width=_COLUMN):
            if outputs.kind == "values":
                answer = gr.Textbox(label="Prediction", lines=4, interactive=False, elem_id="answer")
            else:
                answer = gr.Label(label="Prediction", show_heading=outputs.kind == "classes", elem_id="answer")
            _slot(_NOTE)

    async def ask(*values: Any) -> Updates:
        sample = await asyncio.to_thread(questions.sample, **dict(zip(inputs, values, strict=True)))
        async with aclosing(line.ask(sample, {})) as batches:
            async for replies in batches:
                if replies and isinstance(row := replies[0].value, dict):
                    shown, remark = views.prediction(row, outputs)
                    yield shown, f"{remark} {views.weights(replies[0].step)}".strip()
                else:
                    yield None, views.WAITING

    # Enter in a text box asks. Without one, an upload does.
    shortcuts = [box.submit for box in inputs.values() if isinstance(box, gr.Textbox)]
    shortcuts = shortcuts or [box.upload for box in inputs.values()]
    exchange.wire([button.click, *shortcuts], ask, list(inputs.values()), [], answer)


def _generation_form(setup: Setup, line: ModelClient, questions: RequestParser, exchange: Exchange) -> None:
    usual, most = setup.form.generation, setup.options.max_new_tokens
    with gr.Row():
        with gr.Column(min_width=_COLUMN):
            prompt = _text_box("Prompt")
            with gr.Row():
                length, temperature = min(usual["max_new_tokens"], most), min(usual["temperature"], MAX_TEMPERATURE)
                settings = {
                    "max_new_tokens": gr.Slider(int(most > 1), most, length, step=1, label="New tokens", min_width=200),
                    "temperature": gr.Slider(
                        0, MAX_TEMPERATURE, temperature, step=0.05, label="Temperature", min_width=200
                    ),
                    "top_p": gr.Slider(0, 1, usual["top_p"], step=0.01, label="Top p", min_width=200),
                    "seed": gr.Number(usual["seed"], label="Seed", precision=0, min_width=200),
                }
            with gr.Row():
                button = gr.Button("Generate", variant="primary", scale=2, min_width=120)
                stop = gr.Button("Stop", min_width=80)
        with gr.Column(min_width=_COLUMN):
            answer = gr.Textbox(label="Response", lines=14, max_lines=14, interactive=False, elem_id="answer")
            _slot(_NOTE)

    async def ask(text: Any, *values: Any) -> Updates:
        how = questions.generation(**dict(zip(settings, values, strict=True)))
        start, new, steps = await asyncio.to_thread(questions.prompt, text), list[int](), list[int]()
        async with aclosing(line.ask(start, how)) as batches:
            async for replies in batches:
                new += [reply.value for reply in replies if isinstance(reply.value, int)]
                steps += [reply.step for reply in replies]
                written = questions.codec.after(start, new)
                if not replies or replies[-1].value is not None:
                    written = written.rstrip("\ufffd")  # the rest of this character's bytes are still to come
                count = "1 token." if len(new) == 1 else f"{len(new):,} tokens."
                yield (written, f"{count} {views.weights(steps[0], steps[-1])}") if steps else (None, views.WAITING)

    exchange.wire([button.click, prompt.submit], ask, [prompt], list(settings.values()), answer)
    stop.click(None, js="() => question.stop()")


def _components(field: InputField, max_upload_mb: float) -> dict[str, Any]:
    """Add what a field is entered in, and return it by the name that `RequestParser.sample` takes."""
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


def _text_box(label: str, name: str = "text") -> gr.Textbox:
    """Enter submits and Shift+Enter breaks the line, which Gradio does only for `lines=1`. The CSS makes it taller."""
    return gr.Textbox(label=label, lines=1, max_lines=12, max_length=MAX_CHARACTERS, elem_id=name)


def _slot(markup: str) -> None:
    """A place that the page's scripts fill."""
    gr.HTML(markup, padding=False, elem_classes="slot")
