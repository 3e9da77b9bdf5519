"""`TrainedModel`, which predicts on raw inputs or preprocessed tensors."""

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
from trainctl.core.hooks import Algorithm, overriding
from trainctl.core.info import DataInfo
from trainctl.core.outputs import Origin
from trainctl.core.preprocessor import Preprocessor
from trainctl.core.task import Task
from trainctl.data.preprocessors import preprocessor_for
from trainctl.data.text.tokenizer import join_pair
from trainctl.inference.predict.embeddings import EMBEDDING, require_head, with_embeddings
from trainctl.inference.predict.reader import InputReader, Item, field_of_kind
from trainctl.inference.predict.rows import ORIGIN, Row
from trainctl.runtime.cuda import without_cudnn_attention
from trainctl.runtime.device import cores, is_out_of_memory
from trainctl.runtime.hugging_face import use_torch_kernels
from trainctl.utils.errors import InputError, RunError, describe

BATCH_SIZE = 32
_ACCEPTED_TYPES = {
    "image": "a path, a PIL image or a file's bytes",
    "text": "a str",
    "file": "a path",
    "row": "a dict of values by column, a data frame or the path of a table",
}


class TrainedModel:
    """A trained model in evaluation mode, with its preprocessing. `trainctl.load` returns one.

    Use `predict` for raw inputs, or call it on tensors that are already preprocessed.

    Args:
        task: The task, with its trained weights. It is moved to `device`.
        info: The description of the training data, from the checkpoint.
        device: Where the model runs.
        surgery: The algorithms that changed the model after it was built, by name and in that order.
    """

    def __init__(
        self, task: Task, info: DataInfo, device: torch.device, surgery: Mapping[str, Algorithm] | None = None
    ) -> None:
        use_torch_kernels(task)
        self.task = task.to(device).eval()
        self.info = info
        self.device = device
        self._surgeons = dict(surgery or {})
        self.surgery = list(self._surgeons)

    @property
    def model(self) -> nn.Module:
        """The module that was trained, without the task around it."""
        return self.task.model

    @property
    def classes(self) -> list[str] | None:
        """The names of the model's outputs, in order."""
        return self.info.classes

    def undo_surgery(self) -> None:
        """Give the model its original structure back, as far as its algorithms know how. It computes the same.

        Raises:
            InputError: If one of them has made a change that the original structure cannot hold.
        """
        for name in reversed(self.surgery.copy()):
            for undo in overriding([self._surgeons[name]], Algorithm, "undo_surgery"):
                undo(self.model)
                self.surgery.remove(name)

    def __repr__(self) -> str:
        classes = f", {len(self.classes)} classes" if self.classes else ""
        return f"TrainedModel({type(self.model).__name__}{classes}, on {self.device})"

    @torch.no_grad()
    def __call__(self, *inputs: Any, **named: Any) -> Any:
        """Run a forward pass on preprocessed tensors, without gradients.

        Args:
            *inputs: The model's positional inputs, each of shape (batch, ...). They are moved to the device.
            **named: Its inputs by name, such as `input_ids` and `attention_mask`.

        Returns:
            What an exported file gives, on the device: logits, of shape (batch, classes) for a classifier, or a
            regression's values in the labels' own units.
        """
        inputs = to_device(inputs, self.device)
        named = to_device(named, self.device)
        is_one_input = len(inputs) == (0 if named else 1)
        if self.task.takes_bare_inputs and is_one_input:
            return self.task((named or inputs[0], None))
        return self.model(*inputs, **named)

    def predict(self, inputs: Any, top_k: int = 1, batch_size: int = BATCH_SIZE) -> list[Row]:
        """Predict on one input or several.

        Args:
            inputs: A preprocessed batch, which is a tensor or an array of shape (batch, ...) or a dict of them. Or
                one raw input or several: a path to a file, folder or table, a PIL image, a file's bytes, a text, or
                a dict of the preprocessor's fields, such as `image` and `text`. A model that takes text reads every
                `str` as text, so give it paths as `Path`s. A chat model also takes dialogues, each a list of turns.
                A model of a table takes rows, each a dict of values by column, or a pandas data frame of them.
            top_k: How many classes to give for each input.
            batch_size: How many inputs go into one forward pass.

        Returns:
            One dict per input, in order, with `prediction` and, where it has a meaning, `confidence`. The row of a
            raw input also names it, under `input`.

        Raises:
            InputError: If an input cannot be read, or is not of a kind that the model takes.
        """
        return list(self._rows(inputs, top_k, batch_size))

    def embed(self, inputs: Any, batch_size: int = BATCH_SIZE) -> np.ndarray:
        """Return the features under the model's head, for the same inputs as `predict` takes.

        Returns:
            A float32 array of shape (inputs, width), in the inputs' order.

        Raises:
            InputError: If an input cannot be read, or the model has no head that takes one vector for each.
        """
        require_head(self.task)
        vectors = [row[EMBEDDING] for row in with_embeddings(self.task, self._rows(inputs, 1, batch_size))]
        return np.stack(vectors) if vectors else np.zeros((0, 0), np.float32)

    def _rows(self, inputs: Any, top_k: int, batch_size: int) -> Iterator[Row]:
        """Yield the rows of `predict`, and compute each batch only when its first row is asked for."""
        if top_k < 1 or batch_size < 1:
            raise InputError("top_k and batch_size must be at least 1.")
        if _is_preprocessed(inputs):
            batch = self._as_batch(inputs)
            for start in range(0, length(batch), batch_size):
                yield from self._predict(rows(batch, start, start + batch_size), top_k)
            return
        if hasattr(inputs, "columns") and hasattr(inputs, "to_dict"):  # a data frame
            inputs = inputs.to_dict("records")
        if self._is_single_input(inputs):
            inputs = [inputs]
        items = (item for index, raw in enumerate(inputs) for item in self._items(raw, index))
        yield from self.stream(items, top_k, batch_size)

    @cached_property
    def optional_preprocessor(self) -> Preprocessor | None:
        """The run's preprocessor, or None if its data has none."""
        return preprocessor_for(self.info)

    @property
    def preprocessor(self) -> Preprocessor:
        """The preprocessor, which turns raw inputs into the model's.

        Raises:
            InputError: If the model cannot predict on raw inputs.
        """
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
        with_origins: bool = False,
    ) -> Iterator[Row]:
        """Predict on a stream of inputs, with one batch in memory at a time.

        Args:
            items: The raw inputs, as `InputReader` gives them.
            top_k: How many classes to give for each input.
            batch_size: How many inputs go into one forward pass.
            skip: Called with the error of each bad input, which is then left out. Without it, the error is raised.
            with_origins: Whether each row is to have the `Origin` of its image, under the key `ORIGIN`.

        Returns:
            An iterator over the rows, as from `predict`, in the order of `items`.
        """
        preprocessor = self.preprocessor
        items = iter(items)
        # Only images are decoded on threads: Pillow releases the GIL, and a user's own code need not be thread-safe.
        image_field = field_of_kind(preprocessor, "image")
        with ThreadPoolExecutor(min(8, cores())) as pool:
            while chunk := list(islice(items, batch_size)):
                samples = pool.map(self._encode, chunk) if image_field else map(self._encode, chunk)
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
                predictions = self._predict(preprocessor.to_model(batch), top_k)
                for (item, _), row in zip(kept, predictions, strict=True):
                    origin = {ORIGIN: Origin(item.raw[image_field.name])} if with_origins and image_field else {}
                    yield joined_row(item.shown, row, item.place) | origin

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

    def _as_batch(self, inputs: Any) -> Any:
        """Convert preprocessed inputs to tensors. A single sample gets a batch dimension."""
        if isinstance(inputs, Mapping):
            return {name: torch.as_tensor(part) for name, part in inputs.items()}
        batch = torch.as_tensor(inputs)
        shape = self.info.input_shape
        if shape is None or isinstance(self.task, GenerativeTask) or not self.task.predicts:
            return batch
        return self.preprocessor.accept(batch[None] if list(batch.shape) == shape else batch)

    def _is_single_input(self, inputs: Any) -> bool:
        if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
            return True
        return self._is_dialogue(inputs) or (isinstance(inputs, tuple) and self._is_pair(inputs))

    def _is_dialogue(self, raw: Any) -> bool:
        """Return whether the model writes text, and `raw` is a list of turns or a dict with `messages`."""
        if not isinstance(self.task, GenerativeTask):
            return False
        if isinstance(raw, list):
            return bool(raw) and isinstance(raw[0], Mapping) and "role" in raw[0]
        return isinstance(raw, Mapping) and "messages" in raw

    def _is_pair(self, raw: Any) -> bool:
        """Return whether `raw` is two texts, and the model takes pairs of texts."""
        two_texts = isinstance(raw, tuple | list) and len(raw) == 2 and all(isinstance(text, str) for text in raw)
        return two_texts and any(field.pair for field in self.preprocessor.fields)

    def _items(self, raw: Any, index: int) -> Iterable[Item]:
        """Read one of the inputs given in Python. One that has no name is shown by its index."""
        fields = self.preprocessor.fields
        names = [field.name for field in fields]
        kinds = [field.kind for field in fields]
        reader = InputReader(self.preprocessor)
        if isinstance(raw, str) and kinds == ["text"]:
            return [reader.text_item(raw)]
        if self._is_dialogue(raw):
            return [Item({"input": index}, {names[0]: raw}, f"Input {index}")]
        if self._is_pair(raw):
            return [reader.text_item(join_pair(*raw))]
        if isinstance(raw, str | os.PathLike):
            return reader.read([os.fspath(raw)], literals=False)
        if isinstance(raw, Mapping) and kinds == ["row"]:
            return [Item({"input": index}, {names[0]: raw}, f"Input {index}")]
        if isinstance(raw, Mapping) and raw:
            values = {field.name: None for field in fields if field.optional} | dict(raw)
            if values.keys() == set(names):
                first = values[names[0]]
                shown = os.fspath(first) if isinstance(first, str | os.PathLike) else index
                return [Item({"input": shown}, values)]
        if kinds == ["array"] or (kinds == ["image"] and isinstance(raw, bytes | Image.Image)):
            return [Item({"input": index}, {names[0]: raw}, f"Input {index}")]
        wanted = _ACCEPTED_TYPES[kinds[0]] if len(fields) == 1 else f"a dict of {' and '.join(map(repr, names))}"
        raise InputError(f"Input {index} is a {type(raw).__name__}, but the model takes {wanted}.")


def joined_row(shown: Row, row: Row, place: str = "") -> Row:
    """Put the columns that name an input before its prediction, and refuse a prediction that is NaN."""
    if "confidence" in row:
        checked = row["confidence"]
    elif "prediction" in row:
        checked = row["prediction"]
    else:
        checked = list(row.values())
    if _has_nan(checked):
        raise InputError(f"The model gives NaN for {place or shown['input']}.")
    return shown | row


class BadInput(InputError):
    """The error for one input that cannot be used, which a caller may skip."""


def _has_nan(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_has_nan, value))
    return isinstance(value, float) and math.isnan(value)


def _is_preprocessed(inputs: Any) -> bool:
    parts = inputs.values() if isinstance(inputs, Mapping) and inputs else [inputs]
    return all(isinstance(part, torch.Tensor | np.ndarray) for part in parts)
