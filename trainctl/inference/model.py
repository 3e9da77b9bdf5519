"""A trained model, with what it takes to go from raw inputs to labels."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from trainctl.core.batch import length, rows, to_device
from trainctl.core.info import DataInfo
from trainctl.core.task import Task
from trainctl.data.text.tokenizer import join_pair
from trainctl.inference.intake import Arrays, Intake, intake_for, is_task
from trainctl.inference.predict.reader import InputReader, Item, text_item
from trainctl.inference.predict.rows import Row
from trainctl.runtime.cuda import without_cudnn_attention
from trainctl.runtime.device import cores, is_out_of_memory
from trainctl.runtime.hugging_face import use_torch_kernels
from trainctl.utils.errors import InputError, RunError

BATCH_SIZE = 32


class TrainedModel:
    """What `trainctl.load` returns. Calling it runs the model on tensors that are already preprocessed."""

    def __init__(self, task: Task, info: DataInfo, device: torch.device, surgery: Iterable[str] = ()) -> None:
        use_torch_kernels(task)
        self.task, self.info, self.device = task.to(device).eval(), info, device
        self.surgery = list(surgery)
        """The algorithms that changed the model after it was built."""

    @property
    def model(self) -> nn.Module:
        return self.task.model

    @property
    def classes(self) -> list[str] | None:
        """The names of the model's outputs, in order."""
        return self.info.classes

    def __repr__(self) -> str:
        classes = f", {len(self.classes)} classes" if self.classes else ""
        return f"TrainedModel({type(self.model).__name__}{classes}, on {self.device})"

    @torch.no_grad()
    def __call__(self, *inputs: Any, **named: Any) -> Any:
        """The outputs that an exported file gives: logits, or a regression's values in the labels' own units."""
        inputs, named = to_device(inputs, self.device), to_device(named, self.device)
        if is_task(self.task, "Supervised") and len(inputs) + bool(named) == 1:
            return self.task((named or inputs[0], None))
        return self.model(*inputs, **named)

    def predict(self, inputs: Any, top_k: int = 1, batch_size: int = BATCH_SIZE) -> list[Row]:
        """One row per input, with `prediction` and, where it has a meaning, `confidence`.

        `inputs` is a preprocessed batch (a tensor, an array or a dict of them), or one raw input or several: a path
        to a file, folder or table, a PIL image, a file's bytes, a text, or a dict of `image` and `text`. To a model
        that takes text a `str` is always text, so give it paths as `Path`s.
        """
        if top_k < 1 or batch_size < 1:
            raise InputError("top_k and batch_size must be at least 1.")
        if _is_ready(inputs):
            batch = self._ready(inputs)
            parts = (rows(batch, start, start + batch_size) for start in range(0, length(batch), batch_size))
            return [row for part in parts for row in self._predict(part, top_k)]
        single = isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable)
        single = single or (isinstance(inputs, tuple) and self._is_pair(inputs))
        items = (item for index, each in enumerate([inputs] if single else inputs) for item in self._items(each, index))
        return list(self.stream(items, top_k, batch_size))

    @cached_property
    def intake(self) -> Intake:
        if is_task(self.task, "GAN"):
            raise InputError(
                "A GAN labels nothing. Its pictures are in the run's samples/, `trainctl export` writes its generator, "
                "and in Python that is trainctl.load(RUN).model.generator."
            )
        return intake_for(self.info)

    def sources(self, **options: Any) -> InputReader:
        known = self.info.preprocessing
        options |= {"optional": known.get("missing", False), "image_place": known.get("image_place")}
        return InputReader(self.intake.fields, self.intake.columns, self.info.input_shape, **options)

    def stream(
        self,
        items: Iterable[Item],
        top_k: int = 1,
        batch_size: int = BATCH_SIZE,
        skip: Callable[[InputError], None] | None = None,
    ) -> Iterator[Row]:
        """Rows in the order of `items`, a batch in memory at a time. With `skip`, that is told of each bad input."""
        intake, items = self.intake, iter(items)
        with ThreadPoolExecutor(min(8, cores())) as pool:  # Pillow decodes without the interpreter's lock
            while chunk := list(islice(items, batch_size)):
                samples = list((pool.map if "image" in intake.fields else map)(self._sample, chunk))
                kept = []
                for item, sample in zip(chunk, samples, strict=True):
                    if not isinstance(sample, InputError):
                        kept.append((item, sample))
                    elif skip:
                        skip(sample)
                    else:
                        raise sample
                if not kept:
                    continue
                batch = intake.finish(to_device(intake.collate([sample for _, sample in kept]), self.device))
                for (item, _), row in zip(kept, self._predict(batch, top_k), strict=True):
                    if _has_nan(row.get("confidence", row.get("prediction"))):
                        raise InputError(f"The model gives NaN for {item.place or item.shown['input']}.")
                    yield item.shown | row

    def _sample(self, item: Item) -> Any:
        try:
            return self.intake.sample(**item.raw)
        except InputError as error:
            return BadInput(f"{item.place}: {error}" if item.place else str(error))

    @torch.no_grad()
    def _predict(self, inputs: Any, top_k: int) -> list[Row]:
        try:
            with without_cudnn_attention():
                return self.task.answer(to_device(inputs, self.device), top_k)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise RunError(f"Out of memory on {length(inputs)} inputs at once. Lower the batch size.") from error
            raise

    def _ready(self, inputs: Any) -> Any:
        if isinstance(inputs, Mapping):
            return {name: torch.as_tensor(part) for name, part in inputs.items()}
        batch, shape = torch.as_tensor(inputs), self.info.input_shape
        if shape is None or is_task(self.task, "GAN", "LanguageModeling", "RecurrentLanguageModeling"):
            return batch
        batch = batch[None] if list(batch.shape) == shape else batch
        if isinstance(self.intake, Arrays):
            return self.intake.cast(batch)
        if batch.ndim != 4 or batch.shape[1] != shape[0]:
            raise InputError(
                f"A batch of images has shape [count, {', '.join(map(str, shape))}], not {list(batch.shape)}. "
                "To have a picture preprocessed, pass it as a PIL image."
            )
        return self.intake.finish(batch) if batch.dtype is torch.uint8 else batch.float()

    def _is_pair(self, raw: Any) -> bool:
        two_texts = isinstance(raw, tuple | list) and len(raw) == 2 and all(isinstance(text, str) for text in raw)
        return two_texts and bool(self.info.preprocessing.get("text_pairs"))

    def _items(self, raw: Any, index: int) -> Iterable[Item]:
        """What has no name is shown by its place among the inputs."""
        fields = self.intake.fields
        if isinstance(raw, str) and fields == ("text",):
            return [text_item(raw)]
        if self._is_pair(raw):
            return [text_item(join_pair(*raw))]
        if isinstance(raw, str | os.PathLike):
            return self.sources().read([os.fspath(raw)], literals=False)
        if isinstance(raw, Mapping) and raw and raw.keys() <= set(fields) and self.info.preprocessing.get("missing"):
            raw = dict.fromkeys(fields) | dict(raw)
        if isinstance(raw, Mapping) and raw.keys() == set(fields):
            name = raw[fields[0]]
            return [Item({"input": os.fspath(name) if isinstance(name, str | os.PathLike) else index}, dict(raw))]
        if fields == ("array",) or (fields == ("image",) and isinstance(raw, bytes | Image.Image)):
            return [Item({"input": index}, {fields[0]: raw}, f"Input {index}")]
        wanted = {"image": "a path, a PIL image or a file's bytes", "text": "a str"}[fields[0]]
        wanted = "a dict of 'image' and 'text'" if len(fields) > 1 else wanted
        raise InputError(f"Input {index} is a {type(raw).__name__}, but the model takes {wanted}.")


class BadInput(InputError):
    """One input among many cannot be used."""


def _has_nan(value: Any) -> bool:
    return any(map(_has_nan, value)) if isinstance(value, list) else isinstance(value, float) and math.isnan(value)


def _is_ready(inputs: Any) -> bool:
    parts = inputs.values() if isinstance(inputs, Mapping) and inputs else [inputs]
    return all(isinstance(part, torch.Tensor | np.ndarray) for part in parts)
