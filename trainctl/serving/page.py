"""The Gradio page: one form, which follows from the task, above the run's status."""

import asyncio
import html
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI

from trainctl.core.errors import TrainctlError
from trainctl.serving import views
from trainctl.serving.line import Line
from trainctl.serving.messages import Setup
from trainctl.serving.options import AT_ONCE, MAX_CHARACTERS
from trainctl.serving.questions import MAX_TEMPERATURE, Questions
from trainctl.serving.uploads import Uploads

Updates = AsyncIterator[tuple[Any, Any]]

# Files that come with Gradio. Those of other weights lack most letters.
_FONTS = {
    "font": [gr.themes.LocalFont("IBM Plex Sans", weights=(400, 700)), "system-ui", "sans-serif"],
    "font_mono": [gr.themes.LocalFont("IBM Plex Mono", weights=(400, 700)), "monospace"],
}


def mount(app: FastAPI, setup: Setup, line: Line, uploads: Uploads) -> None:
    @app.get("/status")
    async def status() -> dict[str, Any]:
        now, closed = line.status()
        return {"phase": now.phase, "step": now.step, "closed": closed, "html": views.status(now)}

    questions = Questions(setup, uploads)
    with gr.Blocks(title="trainctl", analytics_enabled=False) as blocks:
        gr.HTML(views.heading(setup.name, setup.form.model), padding=False)
        (_writer if setup.form.kind == "text" else _labeller)(setup, line, questions)
        gr.HTML('<div id="run"></div><p id="closed" role="status"></p>', padding=False)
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
        head=f"<script>{(here / 'page.js').read_text()}</script>",
    )
    blocks.run_history = False


def _labeller(setup: Setup, line: Line, questions: Questions) -> None:
    form, inputs = setup.form, {}
    either = " (optional)" if form.optional else ""
    with gr.Row():
        with gr.Column():
            if "image" in form.fields:
                inputs["image"] = gr.Image(
                    label=f"Image{either}", sources=["upload", "clipboard"], buttons=[], height=280, elem_id="image"
                )
            if "text" in form.fields:
                lines = 2 if inputs else 8
                inputs["text"] = gr.Textbox(
                    label=f"Text{either}", lines=lines, max_length=MAX_CHARACTERS, elem_id="text"
                )
            button = gr.Button("Predict", variant="primary")
        with gr.Column():
            if form.kind == "values":
                answer = gr.Textbox(label="Prediction", lines=4, interactive=False, elem_id="answer")
            else:
                answer = gr.Label(label="Prediction", show_heading=form.kind == "classes", elem_id="answer")
            note = gr.HTML(padding=False, elem_id="note")

    async def ask(*values: Any) -> Updates:
        sample = await asyncio.to_thread(questions.sample, **dict(zip(inputs, values, strict=True)))
        async with aclosing(line.ask(sample, {})) as batches:
            async for replies in batches:
                if replies and isinstance(row := replies[0].value, dict):
                    shown, remark = views.prediction(row, form, setup.info)
                    yield shown, views.note(f"{remark} {views.weights(replies[0].step)}")
                else:
                    yield None, views.note(views.WAITING)

    triggers = [button.click, *([inputs["image"].upload] if form.fields == ("image",) else [])]
    _wire(triggers, ask, list(inputs.values()), [answer, note])
    if "image" in inputs:
        nothing = "''" if form.kind == "values" else "{}"
        inputs["image"].clear(None, outputs=[answer, note], js=f"() => [{nothing}, '']")


def _writer(setup: Setup, line: Line, questions: Questions) -> None:
    usual, most = setup.form.generation, setup.options.max_new_tokens
    with gr.Row():
        with gr.Column():
            prompt = gr.Textbox(label="Prompt", lines=4, max_length=MAX_CHARACTERS, elem_id="text")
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
                button, stop = gr.Button("Generate", variant="primary", scale=2), gr.Button("Stop")
        with gr.Column():
            answer = gr.Textbox(label="Reply", lines=14, max_lines=14, interactive=False, elem_id="answer")
            note = gr.HTML(padding=False, elem_id="note")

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
                count = f"{len(new):,} token{'s' * (len(new) != 1)}."
                yield written, views.note(f"{count} {views.weights(steps[0], steps[-1])}" if steps else views.WAITING)

    stop.click(None, cancels=[_wire([button.click], ask, [prompt, *settings.values()], [answer, note])])


def _wire(triggers: list[Any], ask: Callable[..., Updates], inputs: list[Any], outputs: list[Any]) -> Any:
    async def guarded(*values: Any) -> Updates:
        try:
            async with aclosing(ask(*values)) as updates:  # type: ignore[type-var]
                async for update in updates:
                    yield update
        except TrainctlError as error:
            # Shown in place of the answer, so that an earlier one does not stand beside this input.
            yield None, f'<p class="fault" role="alert">{html.escape(str(error))}</p>'

    # Gradio would open an upload itself, with none of the bounds and in another way than training did.
    progress: dict[str, Any] = {"show_progress": "minimal", "show_progress_on": outputs[0]}
    return gr.on(triggers, guarded, inputs, outputs, api_name="ask", preprocess=False, **progress)
