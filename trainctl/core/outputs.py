"""How a task describes its outputs to `predict`, `export`, `serve` and `eval`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import nn

from trainctl.core.batch import Batch

PairOutputs = Callable[[list[torch.Tensor], list[torch.Tensor]], tuple[list[torch.Tensor], list[torch.Tensor]]]


@dataclass(frozen=True)
class OutputSpec:
    """What a task's outputs mean. It is plain data, since the page's process cannot import a user's classes.

    Attributes:
        kind: How a row of `Task.predict` is shown. `classes` has a `prediction` with its `confidence`, and `labels` a
            list of each. `mask` has a `mask`, a palette image of class indices at the photo's size. `boxes` has a
            `prediction` that lists objects, each a dict of `label`, `confidence` and `box`, which is [x1, y1, x2, y2]
            in the photo's pixels. `values` is any other row, and `text` is written token by token.
        names: A name for each output, such as the classes.
        activation: What turns the outputs into confidences.
        threshold: For `labels` and `boxes`, the confidence above which one applies.
        problem_type: Hugging Face's name for the task, which its `pipeline` needs.
        weights_note: What a file of weights alone does not do, to tell whoever exports one.
        ids: For `boxes`, the id of each of `names` in COCO's format of results.
    """

    kind: Literal["classes", "labels", "values", "text", "mask", "boxes"] = "values"
    names: list[str] | None = None
    activation: Literal["softmax", "sigmoid"] | None = None
    threshold: float | None = None
    problem_type: str | None = None
    weights_note: str | None = None
    ids: list[Any] | None = None

    @property
    def is_drawn(self) -> bool:
        """Whether a row is shown by drawing it on the input image."""
        return self.kind in ("mask", "boxes")


class Origin(NamedTuple):
    """What a row that is drawn was predicted from.

    Attributes:
        image: The image's path, or its file's contents.
        image_id: Its id in the file of annotations that lists it, if one does.
        category_ids: That file's id for each class, by name.
    """

    image: str | bytes
    image_id: int | str | None = None
    category_ids: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class ExportSpec:
    """A module to export in place of the task's `forward`. It takes one float tensor.

    Attributes:
        module: What to export.
        input_name: The name of its input in the file.
        input_shape: The input's shape, without the batch axis.
        output_name: The name of its output in the file. The outputs in a dict keep their own names.
        examples: Makes that many random inputs, always the same, if the input is the data's as it is preprocessed. The
            file is then described with the data's classes and preprocessing. None says that it is no such sample.
        pair_outputs: For outputs whose order may differ between runtimes. It takes the module's and the file's, and
            returns those of each that are to be compared.
    """

    module: nn.Module
    input_name: str
    input_shape: list[int]
    output_name: str
    examples: Callable[[int], torch.Tensor] | None = None
    pair_outputs: PairOutputs | None = None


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
