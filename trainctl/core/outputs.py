"""How a task describes its outputs to `predict`, `export`, `serve` and `eval`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from torch import nn

from trainctl.core.batch import Batch


@dataclass(frozen=True)
class OutputSpec:
    """What a task's outputs mean. It is plain data, since the page's process cannot import a user's classes.

    Attributes:
        kind: How a row of `Task.predict` is shown. `classes` has a `prediction` with its `confidence`, and `labels` a
            list of each. `values` is any other row, and `text` is written token by token.
        names: A name for each output, such as the classes.
        activation: What turns the outputs into confidences.
        threshold: For `labels`, the confidence above which a label applies.
        problem_type: Hugging Face's name for the task, which its `pipeline` needs.
        weights_note: What a file of weights alone does not do, to tell whoever exports one.
    """

    kind: Literal["classes", "labels", "values", "text"] = "values"
    names: list[str] | None = None
    activation: Literal["softmax", "sigmoid"] | None = None
    threshold: float | None = None
    problem_type: str | None = None
    weights_note: str | None = None


@dataclass(frozen=True)
class ExportSpec:
    """A module to export in place of the task's `forward`. It takes one float tensor that is no sample of the data.

    Attributes:
        module: What to export.
        input_name: The name of its input in the file.
        input_shape: The input's shape, without the batch axis.
        output_name: The name of its output in the file.
    """

    module: nn.Module
    input_name: str
    input_shape: list[int]
    output_name: str


class EvalReport(Protocol):
    """What `trainctl eval` shows of one split beside its metrics."""

    def update(self, outputs: Any, batch: Batch) -> None:
        """Count one batch, given the task's outputs on it."""

    def counts(self) -> Any:
        """Return what has been counted, as a picklable value on the CPU."""

    def merged(self, counts: Iterable[Any]) -> "FinishedReport":
        """Return the report on the `counts` of all ranks."""


class FinishedReport(Protocol):
    """An evaluation report that is ready to print and to save."""

    def lines(self, width: int) -> Iterable[str]:
        """Return the text for a terminal of that many columns."""

    def rows(self) -> Iterable[dict[str, Any]]:
        """Return the rows for `eval --output`."""
