"""The text that a language model writes for a request, as it grows."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, NamedTuple

from trainctl.core.generative import Codec
from trainctl.serving.web import views
from trainctl.serving.web.client import ModelClient
from trainctl.utils.text import plural


class Progress(NamedTuple):
    """The text so far, which is None before the model's first response, with its number of tokens and a note on it."""

    text: str | None
    num_tokens: int
    note: str


async def stream_text(
    client: ModelClient, codec: Codec, prompt: list[int], generation: dict[str, Any]
) -> AsyncGenerator[Progress, None]:
    """Have the model continue `prompt`, and yield at least once a second. Closing this cancels the request."""
    tokens: list[int] = []
    steps: list[int] = []
    async with aclosing(client.request(prompt, generation)) as stream:
        async for responses in stream:
            tokens += [response.value for response in responses if isinstance(response.value, int)]
            steps += [response.step for response in responses]
            if not steps:
                yield Progress(None, 0, views.WAITING)
                continue
            text = codec.after(prompt, tokens)
            if not responses or responses[-1].value is not None:
                text = text.rstrip("\ufffd")  # the rest of this character's bytes are still to come
            yield Progress(text, len(tokens), f"{plural(len(tokens), 'token')}. {views.weights(steps[0], steps[-1])}")
