"""What a task's page looks like, and the passes that answer a question."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any, cast

import torch

from trainctl.core.batch import to_device
from trainctl.core.info import DataInfo
from trainctl.core.task import Task
from trainctl.data.image_text.preprocessor import PairPreprocessor
from trainctl.inference.intake import intake_for, is_task, made_up
from trainctl.serving.messages import Form, Request
from trainctl.serving.offer import PAGE_INPUTS
from trainctl.tasks.language_modeling.generation import Generation
from trainctl.utils.errors import InputError, describe

_TOP = {"classes": 5, "labels": 10, "values": 1}


class ModelHandler:
    """Raises `InputError` for a job that has no page."""

    def __init__(self, task: Task, info: DataInfo, device: torch.device) -> None:
        self.task, self.device = task, device
        self._task = cast(Any, task)  # for what only some tasks have
        model = f"{type(task.model).__name__.removeprefix('FSDP')}, {_parameters(task)} parameters"
        if is_task(task, "GAN"):
            raise InputError("A GAN takes no input, so it has no page. Its pictures are in the run's samples/.")
        if is_task(task, "LanguageModeling", "RecurrentLanguageModeling"):
            if not self._task.codec.size:
                raise InputError("The page needs to know how text becomes tokens, which data=text_corpus records.")
            if (how := self._task.generation).temperature is None:
                how = replace(how, temperature=0 if self._task.codec.responds else 0.8)
            self.form = Form("text", ("text",), model, generation=asdict(how))
            return
        if not task.predicts:
            raise InputError(f"The task {type(task).__name__} predicts nothing, so it has no page.")
        if info.preprocessing.get("type") not in PAGE_INPUTS:
            raise InputError(
                "The page takes images and text, and this job's data does not say how they become the model's input. "
                "Data such as image_folder, image_table and text_table does; torch_dataset does not."
            )
        self._intake = intake_for(info)
        self.form = Form("values", self._intake.fields, model, isinstance(self._intake, PairPreprocessor))
        if is_task(task, "MultiLabel"):
            self.form.kind, self.form.threshold = "labels", self._task.threshold
        elif is_task(task, "Classification"):
            self.form.kind = "classes"

    def to(self, question: Request) -> Iterator[dict[str, Any] | int]:
        """A row, or tokens. Each item takes one pass, so the caller can stop between them."""
        if self.form.kind == "text":
            yield from self._task.stream(question.sample, Generation(**question.generation))
        else:
            batch = to_device(self._intake.collate([question.sample]), self.device)
            yield self._row(self._intake.finish(batch))

    def rehearse(self) -> None:
        """A task that cannot answer should say so at the start, not to the first visitor."""
        if self.form.kind == "text":
            return
        try:
            self._row(to_device(made_up(self._intake, 1), self.device))
        except Exception as error:
            raise InputError(
                f"{type(self.task).__name__} cannot answer an input that has no label, so it has no page. "
                f"{describe(error)}"
            ) from error

    def _row(self, inputs: Any) -> dict[str, Any]:
        return _plain(self.task.answer(inputs, _TOP[self.form.kind])[0])


def _plain(value: Any) -> Any:
    """The page's process cannot import a user's classes, nor should it get a tensor on a device."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if type(value) in (int, float, bool) else str(value)


def _parameters(task: Task) -> str:
    count = sum(parameter.numel() for parameter in task.model.parameters())
    size, unit = next(each for each in ((1e9, "B"), (1e6, "M"), (1e3, "K"), (1, "")) if count >= each[0] or not each[1])
    return f"{count / size:.1f}{unit}" if unit else str(count)
