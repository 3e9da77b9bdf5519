"""What the model's process and the page's process say to each other."""

from dataclasses import dataclass, field
from typing import Any

from trainctl.core.info import DataInfo
from trainctl.core.outputs import OutputSpec
from trainctl.core.preprocessor import InputField
from trainctl.serving.options import Options

Point = tuple[float, float]


@dataclass
class Form:
    """What the page takes and shows."""

    outputs: OutputSpec
    fields: tuple[InputField, ...]
    model: str
    sends_raw: bool = False  # the preprocessor is a user's, so only the model's process can run it
    generation: dict[str, Any] = field(default_factory=dict)  # for "text": the settings to start from


@dataclass
class Setup:
    """The first message."""

    options: Options
    password: str
    name: str
    form: Form
    info: DataInfo


@dataclass
class Status:
    phase: str  # training, evaluating, checkpoint, or how the run ended
    step: int
    total_steps: int | None = None
    progress: float | None = None
    scores: dict[str, float] = field(default_factory=dict)
    curves: dict[str, list[Point]] = field(default_factory=dict)
    served: int | None = None  # the step of the weights that answer, if they are a checkpoint's


@dataclass
class Closing:
    """The last message."""

    reason: str


@dataclass
class Upload:
    """A visitor's file, for a user's preprocessor."""

    suffix: str
    contents: bytes


@dataclass
class Request:
    """Decoded, tokenized and checked by the page's process. `sample` is None once the visitor has left."""

    number: int
    sample: Any = None
    generation: dict[str, Any] = field(default_factory=dict)


@dataclass
class Response:
    """A row, one token, or with neither the end of the answer."""

    number: int
    step: int
    value: dict[str, Any] | int | None = None
    error: str | None = None


@dataclass
class Ready:
    share_url: str | None = None
    share_error: str | None = None
