"""A trained model, with what it takes to go from raw inputs to labels."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from trainctl.core.batch import length, rows, to_device
from trainctl.core.generative import GenerativeTask
from trainctl.core.info import DataInfo
from trainctl.core.preprocessor import Preprocessor
from trainctl.core.task import Task
from trainctl.data.preprocessors import preprocessor_for
from trainctl.data.text.tokenizer import join_pair
from trainctl.inference.predict.reader import InputReader, Item, field_of_kind
from trainctl.inference.predict.rows import Row
from trainctl.runtime.cuda import without_cudnn_attention
from trainctl.runtime.device import cores, is_out_of_memory
from trainctl.runtime.hugging_face import use_torch_kernels
from trainctl.utils.errors import InputError, RunError, describe

BATCH_SIZE = 32
_IN_PYTHON = {"image": "a path, a PIL image or a file's bytes", "text": "a str", "file": "a path"}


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
        is_one_input = len(inputs) == (0 if named else 1)
        if self.task.takes_bare_inputs and is_one_input:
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
    def optional_preprocessor(self) -> Preprocessor | None:
        """What turns raw inputs into the model's, or None if the run's data does not say."""
        return preprocessor_for(self.info)

    @property
    def preprocessor(self) -> Preprocessor:
        """What turns raw inputs into the model's. Raises `InputError` if the model cannot predict on such inputs."""
        self.task.require_predictions()
        if self.optional_preprocessor is None:
            raise InputError(
                "The run's data does not say how a file becomes the model's input. Predict on one of its own splits, "
                "as with --split val, or give the data a trainctl.Preprocessor."
            )
        return self.optional_preprocessor

    def stream(
        self,
        items: Iterable[Item],
        top_k: int = 1,
        batch_size: int = BATCH_SIZE,
        skip: Callable[[InputError], None] | None = None,
    ) -> Iterator[Row]:
        """Rows in the order of `items`, a batch in memory at a time. With `skip`, that is told of each bad input."""
        preprocessor = self.preprocessor
        items = iter(items)
        # Pillow decodes without the interpreter's lock. A user's own code need not be safe on threads.
        decodes_images = field_of_kind(preprocessor, "image") is not None
        with ThreadPoolExecutor(min(8, cores())) as pool:
            while chunk := list(islice(items, batch_size)):
                samples = (pool.map if decodes_images else map)(self._encode, chunk)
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
                batch = to_device(preprocessor.collate([sample for _, sample in kept]), self.device)
                rows = self._predict(preprocessor.to_model(batch), top_k)
                for (item, _), row in zip(kept, rows, strict=True):
                    yield joined_row(item.shown, row, item.place)

    def _encode(self, item: Item) -> Any:
        """Return the sample, or the error that its input causes."""
        raw = dict(item.raw)
        place = item.place
        file = field_of_kind(self.preprocessor, "file")
        if file and isinstance(raw[file.name], str | os.PathLike):
            raw[file.name] = Path(raw[file.name])
            place = place or str(raw[file.name])
        try:
            return self.preprocessor.encode(**raw)
        except InputError as error:
            return BadInput(f"{place}: {error}" if place else str(error))
        except Exception as error:
            if file is None:
                raise
            return BadInput(f"{place}: {describe(error)}")  # whatever the user's library raises for a bad file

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
        batch = torch.as_tensor(inputs)
        shape = self.info.input_shape
        if shape is None or isinstance(self.task, GenerativeTask) or not self.task.predicts:
            return batch
        return self.preprocessor.accept(batch[None] if list(batch.shape) == shape else batch)

    def _is_pair(self, raw: Any) -> bool:
        two_texts = isinstance(raw, tuple | list) and len(raw) == 2 and all(isinstance(text, str) for text in raw)
        return two_texts and any(field.pair for field in self.preprocessor.fields)

    def _items(self, raw: Any, index: int) -> Iterable[Item]:
        """Read one of the inputs given in Python. What has no name is shown by its place among them."""
        fields = self.preprocessor.fields
        names = [field.name for field in fields]
        kinds = [field.kind for field in fields]
        reader = InputReader(self.preprocessor)
        if isinstance(raw, str) and kinds == ["text"]:
            return [reader.text_item(raw)]
        if self._is_pair(raw):
            return [reader.text_item(join_pair(*raw))]
        if isinstance(raw, str | os.PathLike):
            return reader.read([os.fspath(raw)], literals=False)
        if isinstance(raw, Mapping) and raw:
            values = {field.name: None for field in fields if field.optional} | dict(raw)
            if values.keys() == set(names):
                first = values[names[0]]
                return [Item({"input": os.fspath(first) if isinstance(first, str | os.PathLike) else index}, values)]
        if kinds == ["array"] or (kinds == ["image"] and isinstance(raw, bytes | Image.Image)):
            return [Item({"input": index}, {names[0]: raw}, f"Input {index}")]
        wanted = _IN_PYTHON[kinds[0]] if len(fields) == 1 else f"a dict of {' and '.join(map(repr, names))}"
        raise InputError(f"Input {index} is a {type(raw).__name__}, but the model takes {wanted}.")


def joined_row(shown: Row, row: Row, place: str = "") -> Row:
    """Put the columns that name an input before its prediction, and refuse a prediction that is NaN."""
    checked = [row[name] for name in ("confidence", "prediction") if name in row][:1] or list(row.values())
    if _has_nan(checked):
        raise InputError(f"The model gives NaN for {place or shown['input']}.")
    return shown | row


class BadInput(InputError):
    """One input among many cannot be used."""


def _has_nan(value: Any) -> bool:
    return any(map(_has_nan, value)) if isinstance(value, list) else isinstance(value, float) and math.isnan(value)


def _is_ready(inputs: Any) -> bool:
    parts = inputs.values() if isinstance(inputs, Mapping) and inputs else [inputs]
    return all(isinstance(part, torch.Tensor | np.ndarray) for part in parts)
