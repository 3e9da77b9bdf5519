"""The shape of the HTTP request that submits the page's form."""

from dataclasses import dataclass
from typing import Any

from gradio.data_classes import PredictBody
from pydantic import ValidationError

MAX_TICKET_CHARACTERS = 64


@dataclass(frozen=True)
class Submission:
    """What Gradio's queue expects. Gradio itself answers another shape with no reason, or with the whole request.

    Attributes:
        fn_index: The number of the form's event.
        num_values: How many values the form sends, with its ticket.
    """

    fn_index: int
    num_values: int

    def fault(self, body: Any) -> str | None:
        """Return what is wrong with the shape of a parsed request, if anything. `RequestParser` checks its values."""
        try:
            request = PredictBody.model_validate(body)
        except ValidationError:
            return "The request must be an object with a list 'data', a number 'fn_index' and a string 'session_hash'."
        if request.fn_index != self.fn_index:
            return f"'fn_index' must be {self.fn_index}."
        if len(request.data) != self.num_values:
            return f"'data' must have {self.num_values} values, not {len(request.data):,}."
        ticket = request.data[-1]
        if not isinstance(ticket, str) or len(ticket) > MAX_TICKET_CHARACTERS:
            return f"'data' must end with a ticket: a string of at most {MAX_TICKET_CHARACTERS} characters."
        return None
