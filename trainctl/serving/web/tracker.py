"""The matching of outputs to the requests that they belong to. The browser's half is `tracker.js`."""

import json
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

import gradio as gr

from trainctl.serving.web.submission import Submission
from trainctl.utils.errors import TrainctlError

Updates = AsyncGenerator[tuple[Any, str], None]
"""A stream of the output so far, or None, with the note to show below it."""

_MAX_CANCELLED = 1024


class RequestTracker:
    """The Gradio events that submit, cancel and show a form's requests.

    The browser gives each request a random id, its ticket. Updates go to a hidden component with that ticket, and the
    browser decides whether to show them. Gradio alone would show any output, whatever the form holds by then.

    Attributes:
        submission: The shape of the form's requests, once its events have been added.
    """

    submission: Submission

    def __init__(self) -> None:
        self._cancelled: deque[str] = deque(maxlen=_MAX_CANCELLED)

    def cancel(self, ticket: str) -> None:
        """Cancel a request, whether it is running, is in the queue, or has yet to arrive."""
        self._cancelled.append(ticket)

    def add_events(
        self, triggers: list[Any], handle: Callable[..., Updates], inputs: list[Any], settings: list[Any], output: Any
    ) -> None:
        """Connect a form's components to the function that handles its requests.

        Args:
            triggers: The events that submit a request.
            handle: Takes the values of `inputs` and `settings`, and yields the updates.
            inputs: The components whose change clears the output and cancels the request.
            settings: The components whose change does neither.
            output: The component that shows the output.
        """
        blank = json.dumps({} if isinstance(output, gr.Label) else "")
        input_values = f"all.slice(0, {len(inputs)})"
        setting_values = f"all.slice({len(inputs)}, {len(inputs) + len(settings)})"
        submit = f"(...all) => requestTracker.submit({input_values}, {setting_values})"

        # Gradio runs the listeners of an event one after the other, so the one that clears comes first.
        gr.on(triggers, None, outputs=output, js=f"() => ({blank})")
        inbox = self.add_submission(triggers, handle, [*inputs, *settings], submit, "requestTracker.fail", output)
        receive = f"(update, ...all) => requestTracker.receive(update, {input_values}, {blank})"
        inbox.change(None, [inbox, *inputs], output, js=receive, trigger_mode="multiple")
        edit = f"(...all) => requestTracker.edit({input_values}, {blank})"
        gr.on([component.change for component in inputs], None, inputs, output, js=edit, trigger_mode="multiple")

    def add_submission(
        self,
        triggers: list[Any],
        handle: Callable[..., Updates],
        components: list[Any],
        submit: str,
        fail: str,
        output: Any = None,
    ) -> gr.JSON:
        """Add the event that sends a request, and return the hidden component that gets its updates.

        Args:
            triggers: The events that submit a request.
            handle: Takes the values that were sent, and yields the updates.
            components: A component for each value.
            submit: A JavaScript function from the components' values to those to send, followed by a ticket.
            fail: The name of the JavaScript function to call if the server does not take the request.
            output: The component that shows the output, if one does.
        """
        ticket = gr.Textbox(visible="hidden")
        inbox = gr.JSON(visible="hidden")

        async def respond(*values: Any) -> AsyncIterator[Any]:
            async for update in self._browser_updates(values[-1], handle(*values[:-1]), output):
                yield update

        event = gr.on(
            triggers,
            respond,
            [*components, ticket],
            inbox,
            js=submit,
            api_name="ask",
            # Gradio would open an upload itself, with none of the limits and in another way than training did.
            preprocess=False,
            trigger_mode="multiple",
            show_progress="hidden",
        )
        event.failure(None, js=f"() => {fail}()")
        self.submission = Submission(event["id"], len(components) + 1)
        return inbox

    async def _browser_updates(self, ticket: Any, updates: Updates, output: Any) -> AsyncIterator[Any]:
        """Yield a request's updates in the form that `tracker.js` takes.

        Each holds the whole state, since the browser may skip some. So an error keeps the output that came before it.
        """
        state = {"ticket": ticket, "answer": None, "note": "", "fault": False, "last": False}
        try:
            async with aclosing(updates):
                while ticket not in self._cancelled:
                    update = await anext(updates, None)
                    if update is None:
                        break
                    value, note = update
                    state = state | {"answer": _postprocess(output, value), "note": note}
                    yield gr.skip() if ticket in self._cancelled else state
        except TrainctlError as error:
            state = state | {"note": str(error), "fault": True}
        # The update of a cancelled request could hide that of the next request from the browser.
        yield gr.skip() if ticket in self._cancelled else state | {"last": True}


def _postprocess(component: Any, value: Any) -> Any:
    """Convert a value to the JSON that the component takes in the browser."""
    if isinstance(component, gr.Label) and value is not None:
        return component.postprocess(value).model_dump()
    return value
