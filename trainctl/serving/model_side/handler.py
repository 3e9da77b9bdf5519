"""The form of a task's page, and the forward passes that its requests take."""

import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image

from trainctl.core.batch import to_device
from trainctl.core.generative import Generation, GenerativeTask
from trainctl.core.info import DataInfo
from trainctl.core.preprocessor import CUSTOM, InputField
from trainctl.core.task import Task
from trainctl.data.preprocessors import preprocessor_for, takes_raw_inputs
from trainctl.inference.predict.rows import to_json_types
from trainctl.serving.messages import Form, Request, Upload
from trainctl.utils.errors import InputError, describe

_TOP_K = {"classes": 5, "labels": 10, "values": 1, "mask": 1, "boxes": 1}


class BadRequest(InputError):
    """An input that a user's preprocessor has refused. The message is shown on the page."""


class ModelHandler:
    """An adapter that runs requests on a task. Creating one raises `InputError` for a job that cannot be served."""

    def __init__(self, task: Task, info: DataInfo, device: torch.device) -> None:
        self.task = task
        self.device = device
        task.require_predictions()
        model = f"{type(task.model).__name__.removeprefix('FSDP')}, {_format_parameter_count(task)} parameters"
        if isinstance(task, GenerativeTask):
            self.form = _generation_form(task, model)
            return
        preprocessor = preprocessor_for(info) if takes_raw_inputs(info) else None
        if preprocessor is None:
            raise InputError(
                "The page takes files and text, and this job's data does not say how they become the model's input. "
                "Data such as image_folder, text_table and class_folders does; torch_dataset does not."
            )
        if any(field.kind == "array" for field in preprocessor.fields):
            raise InputError("The page takes files and text, but the job's preprocessor takes an array.")
        self._preprocessor = preprocessor
        fields = preprocessor.page_fields()
        self.form = Form(task.output_spec(), fields, model, sends_raw=info.preprocessing["type"] == CUSTOM)

    def respond(self, request: Request) -> Iterator[dict[str, Any] | int]:
        """Yield a row, or tokens. Each item takes one forward pass, so the caller can stop between them."""
        if isinstance(self.task, GenerativeTask):
            yield from self.task.stream(request.sample, Generation(**request.generation))
            return
        sample = self._encode(request.sample) if self.form.sends_raw else request.sample
        batch = to_device(self._preprocessor.collate([sample]), self.device)
        yield self._predict_row(self._preprocessor.to_model(batch))

    def warm_up(self) -> None:
        """Run an example input, so that a task that cannot predict fails at the start and not on the first request."""
        inputs = None if isinstance(self.task, GenerativeTask) else self._preprocessor.example(1)
        if inputs is None:
            return
        try:
            self._predict_row(to_device(inputs, self.device))
        except Exception as error:
            raise InputError(
                f"{type(self.task).__name__} cannot answer an input that has no label, so it has no page. "
                f"{describe(error)}"
            ) from error

    def _encode(self, raw: dict[str, Any]) -> Any:
        """Run a user's preprocessor. An upload comes as bytes, since a rank may be on another machine than the page."""
        with tempfile.TemporaryDirectory(prefix="trainctl-upload-") as folder:
            values = {}
            for name, value in raw.items():
                if isinstance(value, Upload):
                    path = Path(folder, name + value.suffix)
                    path.write_bytes(value.contents)
                    value = path
                values[name] = value
            try:
                return self._preprocessor.encode(**values)
            except InputError as error:
                raise BadRequest(str(error).replace(f"{folder}/", "")) from None

    def _predict_row(self, inputs: Any) -> dict[str, Any]:
        """Return the prediction for a batch of one, as JSON types and PIL images.

        The server process cannot import a user's classes, nor should it get a tensor on a device.
        """
        row = self.task.answer(inputs, _TOP_K[self.form.outputs.kind])[0]
        return {str(name): value if isinstance(value, Image) else to_json_types(value) for name, value in row.items()}


def _generation_form(task: GenerativeTask, model: str) -> Form:
    if not task.codec.size:
        raise InputError("The page needs to know how text becomes tokens, which data=text_corpus records.")
    settings = replace(task.generation, temperature=task.generation.temperature_for(task.codec.responds))
    fields = (InputField("text", "text"),)
    return Form(task.output_spec(), fields, model, generation=asdict(settings), context_length=task.context_length)


def _format_parameter_count(task: Task) -> str:
    count = sum(parameter.numel() for parameter in task.model.parameters())
    for size, unit in ((1e9, "B"), (1e6, "M"), (1e3, "K")):
        if count >= size:
            return f"{count / size:.1f}{unit}"
    return str(count)
