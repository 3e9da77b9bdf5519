"""The way of a question from the form to the model, and of its answer back. The browser's half is `question.js`."""

import json
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

import gradio as gr

from trainctl.utils.errors import TrainctlError

Updates = AsyncGenerator[tuple[Any, str], None]
"""The answer so far, or None, with the line below it."""

_MOST_WITHDRAWN = 1024


class Exchange:
    """Updates go to a hidden component with their question's ticket, and the browser decides whether to show them.

    Gradio alone would write any answer to the answer's box, whatever the form holds by then.
    """

    def __init__(self) -> None:
        self._withdrawn: deque[str] = deque(maxlen=_MOST_WITHDRAWN)

    def withdraw(self, ticket: str) -> None:
        """End a question, whether it is being answered, is in the queue, or has yet to arrive."""
        self._withdrawn.append(ticket)

    def wire(
        self, triggers: list[Any], ask: Callable[..., Updates], inputs: list[Any], settings: list[Any], answer: Any
    ) -> None:
        """`ask` gets the values of `inputs` and `settings`. A change of `inputs` takes the answer away."""
        ticket, inbox = gr.Textbox(visible="hidden"), gr.JSON(visible="hidden")
        blank = json.dumps({} if isinstance(answer, gr.Label) else "")

        async def respond(*values: Any) -> AsyncIterator[Any]:
            async for update in self._updates(values[-1], ask(*values[:-1]), answer):
                yield update

        # Gradio runs the listeners of an event one after the other, so the one that clears comes first.
        gr.on(triggers, None, outputs=answer, js=f"() => ({blank})")
        count = len(inputs)
        asking = gr.on(
            triggers,
            respond,
            [*inputs, *settings, ticket],
            inbox,
            js=f"(...all) => question.ask(all.slice(0, {count}), all.slice({count}, {count + len(settings)}))",
            api_name="ask",
            # Gradio would open an upload itself, with none of the bounds and in another way than training did.
            preprocess=False,
            trigger_mode="multiple",
            show_progress="hidden",
        )
        asking.failure(None, js="() => question.fail()")
        receive = f"(update, ...all) => question.receive(update, all.slice(0, {count}), {blank})"
        inbox.change(None, [inbox, *inputs], answer, js=receive, trigger_mode="multiple")
        edit = f"(...all) => question.edit(all.slice(0, {count}), {blank})"
        gr.on([each.change for each in inputs], None, inputs, answer, js=edit, trigger_mode="multiple")

    async def _updates(self, ticket: Any, updates: Updates, answer: Any) -> AsyncIterator[Any]:
        """Each holds the whole state, since the browser may skip some. So a fault keeps what was written before it."""
        state = {"ticket": ticket, "answer": None, "note": "", "fault": False, "last": False}
        try:
            async with aclosing(updates):
                while ticket not in self._withdrawn and (update := await anext(updates, None)):
                    state = state | {"answer": _for_browser(answer, update[0]), "note": update[1]}
                    yield gr.skip() if ticket in self._withdrawn else state
        except TrainctlError as error:
            state = state | {"note": str(error), "fault": True}
        # The update of a withdrawn question could hide that of its successor from the browser.
        yield gr.skip() if ticket in self._withdrawn else state | {"last": True}


def _for_browser(box: Any, value: Any) -> Any:
    if isinstance(box, gr.Label) and value is not None:
        return box.postprocess(value).model_dump()
    return value
