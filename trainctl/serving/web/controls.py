"""The components that several of the page's forms have."""

from typing import Any

import gradio as gr

from trainctl.core.preprocessor import CellField
from trainctl.serving.options import MAX_CHARACTERS
from trainctl.serving.web.parser import MAX_TEMPERATURE

NOTE = '<p id="note" role="status"></p>'
_CELL_WIDTH = 160  # pixels


def generation_settings(defaults: dict[str, Any], max_new_tokens: int) -> dict[str, Any]:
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


def text_box(label: str, elem_id: str = "text") -> gr.Textbox:
    """Add a text box in which Enter submits and Shift+Enter starts a new line.

    Gradio does that only for `lines=1`, so the CSS makes the box taller.
    """
    return gr.Textbox(label=label, lines=1, max_lines=12, max_length=MAX_CHARACTERS, elem_id=elem_id)


def cell_box(cell: CellField) -> gr.Textbox | gr.Dropdown:
    """Add the box for one cell of a row. A number is typed as text, so that it may be written as in the table."""
    if cell.choices is None:
        return gr.Textbox(label=cell.label, placeholder=cell.example, lines=1, max_lines=1, min_width=_CELL_WIDTH)
    return gr.Dropdown(list(cell.choices), value=None, label=cell.label, allow_custom_value=True, min_width=_CELL_WIDTH)


def slot(markup: str) -> None:
    """Add an element that the page's scripts fill."""
    gr.HTML(markup, padding=False, elem_classes="slot")
