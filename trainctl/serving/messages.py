"""The messages between the model process and the server process."""

from dataclasses import dataclass, field
from typing import Any

from trainctl.core.info import DataInfo
from trainctl.core.outputs import OutputSpec
from trainctl.core.preprocessor import InputField
from trainctl.serving.options import ServerOptions

Point = tuple[float, float]
"""A step and a metric's value at that step."""


@dataclass
class Form:
    """The inputs that the page takes and the outputs that it shows."""

    outputs: OutputSpec
    fields: tuple[InputField, ...]
    model: str  # its description, for the heading
    sends_raw: bool = False  # the preprocessor is a user's, so only the model process can run it
    generation: dict[str, Any] = field(default_factory=dict)  # the initial settings, for "text" outputs
    context_length: int | None = None  # of a language model that has one


@dataclass
class Setup:
    """The first message to the server process."""

    options: ServerOptions
    password: str
    name: str
    form: Form
    info: DataInfo


@dataclass
class Status:
    """The state of the run, which the page shows below the form."""

    phase: str  # training, evaluating, checkpoint, or how the run ended
    step: int
    total_steps: int | None = None
    progress: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    curves: dict[str, list[Point]] = field(default_factory=dict)
    checkpoint_step: int | None = None  # the step of the served weights, if they are a checkpoint's


@dataclass
class Shutdown:
    """The last message to the server process."""

    reason: str


@dataclass
class Upload:
    """An uploaded file, for a user's preprocessor."""

    suffix: str
    contents: bytes


@dataclass
class Request:
    """An input for the model, which the server process has checked and, unless `Form.sends_raw`, encoded.

    A request without a `sample` cancels the earlier one with the same `id`.
    """

    id: int
    sample: Any = None
    generation: dict[str, Any] = field(default_factory=dict)


@dataclass
class Response:
    """The result of one forward pass for a request: a prediction row, one token or an error.

    A response with none of them ends a stream of tokens.
    """

    request_id: int
    step: int
    value: dict[str, Any] | int | None = None
    error: str | None = None


@dataclass
class Ready:
    """The server's notice that it is up or, with a field set, how opening the share link went."""

    share_url: str | None = None
    share_error: str | None = None
