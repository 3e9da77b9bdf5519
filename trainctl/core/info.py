"""What is known about a run's data. It travels in every checkpoint."""

from dataclasses import dataclass, field
from typing import Any, Literal

SplitBy = Literal["content", "position"]
"""Only runs that began in format 1 choose by position."""


@dataclass
class DataInfo:
    """Plain JSON values only."""

    classes: list[str] | None = None  # names, by index
    num_classes: int | None = None  # outputs that the model needs
    in_channels: int | None = None
    input_shape: list[int] | None = None  # of one sample, as the model gets it
    preprocessing: dict[str, Any] = field(default_factory=dict)  # from a raw input to the model's; "type" says how
    sizes: dict[str, int | None] = field(default_factory=dict)  # samples by split
    fingerprint: str | None = None  # a data module's own mark of its training samples, which a resume compares
    extra: dict[str, Any] = field(default_factory=dict)  # anything else; offered to the model and the task by name
    architecture: dict[str, Any] | None = None  # a model's attribute of that name, to rebuild it without its source
    # By split: a digest of its contents, a signature of a few samples, or None if it reads differently each time.
    fingerprints: dict[str, str | list[float] | None] = field(default_factory=dict)  # empty only in format 1
    split_by: SplitBy = "content"  # how a hold-out is chosen
    holds_out: bool = False  # whether `val` was held out of the training data
    val_is_test: bool = False  # whether `val` is a published test split, which must not pick a checkpoint
    copies: dict[str, int] = field(default_factory=dict)  # by split, the samples whose input is in training too
    batch_spec: dict[str, Any] | None = None  # the batches' shapes and types, unless the preprocessing tells them
    # What `predict` was found to work on: inputs without targets, only whole batches of a split, or nothing.
    predicts_from: Literal["inputs", "splits", "nothing"] = "inputs"

    def offers(self) -> dict[str, Any]:
        """Arguments that a model or a task is given where it takes them and they are unset."""
        known = {"num_classes": self.num_classes, "in_channels": self.in_channels, "input_shape": self.input_shape}
        return {name: value for name, value in {**known, **self.extra}.items() if value is not None}
