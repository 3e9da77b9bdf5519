"""What is known about a run's data. It travels in every checkpoint."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class DataInfo:
    """Plain JSON values only."""

    classes: list[str] | None = None  # names, by index
    num_classes: int | None = None  # outputs that the model needs
    in_channels: int | None = None
    input_shape: list[int] | None = None  # of one sample, as the model gets it
    preprocessing: dict[str, Any] = field(default_factory=dict)  # from a raw input to the model's; "type" says how
    sizes: dict[str, int | None] = field(default_factory=dict)  # samples by split
    fingerprint: str | None = None  # differs when the training samples do, so that a resume can tell
    extra: dict[str, Any] = field(default_factory=dict)  # anything else; offered to the model and the task by name
    architecture: dict[str, Any] | None = None  # a model's attribute of that name, to rebuild it without its source
    fingerprints: dict[str, str] = field(default_factory=dict)  # by split, of its contents; format 1 has none

    def offers(self) -> dict[str, Any]:
        """Arguments that a model or a task is given where it takes them and they are unset."""
        known = {"num_classes": self.num_classes, "in_channels": self.in_channels, "input_shape": self.input_shape}
        return {name: value for name, value in {**known, **self.extra}.items() if value is not None}
