"""The description of a run's data, which every checkpoint stores."""

from dataclasses import dataclass, field
from typing import Any, Literal

SplitBy = Literal["content", "position"]
"""How held-out samples are chosen. Only runs that began in format 1 choose by position."""


@dataclass
class DataInfo:
    """The description of a run's data. It may hold only plain JSON values.

    Attributes:
        classes: The class names, by index.
        num_classes: The number of outputs that the model needs.
        in_channels: The number of channels in an input.
        input_shape: The shape of one sample, as the model gets it.
        preprocessing: How a raw input becomes the model's input. Its "type" names the preprocessor.
        sizes: The number of samples in each split, or None where it is unknown.
        fingerprint: A data module's own identifier of its training samples, which a resume compares.
        extra: Anything else. Each entry is offered to the model and the task as an argument of that name.
        architecture: The model's attribute of that name, for rebuilding the model without its source.
        fingerprints: For each split, a digest of its contents, a signature of a few samples, or None if it reads
            differently each time. It is empty only in format 1.
        split_by: How held-out samples are chosen.
        holds_out: Whether `val` was held out of the training data.
        val_is_test: Whether `val` is a published test split, which must not select a checkpoint.
        copies: For each split, the number of samples whose input is also in the training data.
        batch_spec: The shapes and dtypes of a batch, unless the preprocessing determines them.
        predicts_from: What `predict` was found to work on: inputs without targets, only whole batches of a split, or
            nothing.
    """

    classes: list[str] | None = None
    num_classes: int | None = None
    in_channels: int | None = None
    input_shape: list[int] | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)
    sizes: dict[str, int | None] = field(default_factory=dict)
    fingerprint: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    architecture: dict[str, Any] | None = None
    fingerprints: dict[str, str | list[float] | None] = field(default_factory=dict)
    split_by: SplitBy = "content"
    holds_out: bool = False
    val_is_test: bool = False
    copies: dict[str, int] = field(default_factory=dict)
    batch_spec: dict[str, Any] | None = None
    predicts_from: Literal["inputs", "splits", "nothing"] = "inputs"

    def offers(self) -> dict[str, Any]:
        """Return the arguments that a model or a task receives if it accepts them and the config leaves them unset."""
        known = {"num_classes": self.num_classes, "in_channels": self.in_channels, "input_shape": self.input_shape}
        return {name: value for name, value in {**known, **self.extra}.items() if value is not None}
