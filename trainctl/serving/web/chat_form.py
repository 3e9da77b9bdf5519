"""The form of a model that chats. The browser's half, `chat.js`, holds the history, so the server keeps none."""

import asyncio
from contextlib import aclosing
from typing import Any

import gradio as gr

from trainctl.serving.messages import Setup
from trainctl.serving.web import controls
from trainctl.serving.web.client import ModelClient
from trainctl.serving.web.parser import RequestParser
from trainctl.serving.web.text_stream import stream_text
from trainctl.serving.web.tracker import RequestTracker, Updates

_TRANSCRIPT = '<div id="chat" role="log" aria-label="Chat" tabindex="0"></div>'
_AT_SETTING = "The reply ends at the limit of new tokens."
_AT_CONTEXT = "The reply ends at the limit of the model's context."


def chat_form(setup: Setup, client: ModelClient, parser: RequestParser, tracker: RequestTracker) -> None:
    """Add the form of a task that streams a reply to each message of a chat."""
    controls.slot(_TRANSCRIPT + controls.NOTE)
    message_box = controls.text_box("Message", "message")
    with gr.Row():
        send = gr.Button("Send", variant="primary", scale=2, min_width=72, elem_id="send")
        stop = gr.Button("Stop", min_width=72)
        new_chat = gr.Button("New chat", min_width=116)
    with gr.Accordion("System prompt and settings", open=False):
        system_box = controls.text_box("System prompt (optional)", "system")
        with gr.Row():
            settings = controls.generation_settings(setup.form.generation, setup.options.max_new_tokens)

    async def reply(message: Any, history: Any, system: Any, *values: Any) -> Updates:
        generation = parser.generation(**dict(zip(settings, values, strict=True)))
        wanted = generation["max_new_tokens"]
        prompt = await asyncio.to_thread(parser.chat, message, history, system, wanted)
        generation["max_new_tokens"] = prompt.max_new_tokens
        async with aclosing(stream_text(client, parser.codec, prompt.tokens, generation)) as stream:
            async for text, num_tokens, note in stream:
                if num_tokens == prompt.max_new_tokens:
                    note += f" {_AT_SETTING if num_tokens == wanted else _AT_CONTEXT}"
                yield None if text is None else {"reply": text, "left_out": prompt.left_out}, note

    components = [message_box, gr.JSON(visible="hidden"), system_box, *settings.values()]
    submit = "(message, history, ...rest) => chatPage.request(rest.slice(0, -1))"
    inbox = tracker.add_submission([send.click], reply, components, submit, "chatPage.fail")
    inbox.change(None, inbox, js="(update) => chatPage.receive(update)", trigger_mode="multiple")
    stop.click(None, js="() => chatPage.stop()")
    new_chat.click(None, js="() => chatPage.clear()")
