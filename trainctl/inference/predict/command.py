"""The work of `trainctl predict`: from its arguments to a stream of rows."""

import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from trainctl.core.batch import to_device
from trainctl.core.batch_spec import random_batch
from trainctl.core.outputs import OutputSpec
from trainctl.data.text.tokenizer import join_pair
from trainctl.inference.model import BATCH_SIZE, BadInput, TrainedModel
from trainctl.inference.predict.reader import InputReader, Item, field_of_kind
from trainctl.inference.predict.rows import Row
from trainctl.runtime.channels_last import set_layout
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

_PROGRESS_SECONDS = 10


@dataclass
class PredictRequest:
    """The arguments of `trainctl predict`."""

    inputs: list[str]
    """Files, folders, tables, literal texts, or `-` for standard input."""
    texts: list[str] = field(default_factory=list)
    """The values of `--text`."""
    table: Mapping[str, Any] = field(default_factory=dict)
    """How to read tables: the `data.*` overrides, without their prefix."""
    output: Path | None = None
    top_k: int = 1
    batch_size: int = BATCH_SIZE
    skip_damaged: bool = False
    picture_folders: list[Path] = field(default_factory=list)
    """Where masks and overlays will be written. What is in them is no input."""
    embeddings: Path | None = None
    """Where the embeddings will be written."""


def predict_inputs(trained: TrainedModel, request: PredictRequest) -> Iterator[Row]:
    """Return an iterator over the predictions for a request's inputs.

    A mistake in the arguments is raised at once. One in a file is raised when the iterator reaches it.
    """
    items = _read_items(trained, request)
    _try_channels_last(trained)
    return _predict_rows(trained, items, request)


def _read_items(trained: TrainedModel, request: PredictRequest) -> Iterable[Item]:
    """Check the request against the model's input fields, and stream its inputs."""
    preprocessor = trained.preprocessor
    fields = preprocessor.fields
    text_field = field_of_kind(preprocessor, "text")
    texts = request.texts
    if texts and text_field is None:
        raise InputError(f"--text does not apply: the model takes {_with_article(fields[0].name)}.")
    for key in request.table:
        if key.endswith("_column") and key not in preprocessor.column_keys():
            raise InputError(f"'data.{key}' does not apply: the model takes {_with_article(fields[0].name)}.")
    has_file = len(fields) > 1
    if has_file and request.inputs and len(texts) > 1:
        raise InputError(
            f"The model takes {_with_article(fields[0].name)} and a text, so give --text once, or a table of both."
        )
    if text_field and text_field.pair and len(texts) == 2 and not any("\t" in text for text in texts):
        texts = [join_pair(*texts)]
    caption = texts[0] if texts and has_file else None
    reader = InputReader(
        preprocessor, request.table, caption, request.output, request.picture_folders, request.embeddings
    )
    items = reader.read(request.inputs)
    if has_file and (request.inputs or not fields[0].optional):
        return items
    return chain(items, map(reader.text_item, texts))


def with_target_columns(row: Row, outputs: OutputSpec) -> Row:
    """Give each of several predicted numbers a column of its own, so that a spreadsheet takes them as numbers."""
    names = outputs.names or []
    if outputs.kind != "values" or len(names) < 2 or not isinstance(row.get("prediction"), list):
        return row
    values = row.pop("prediction")
    return row | {f"prediction_{name}": value for name, value in zip(names, values, strict=True)}


def _with_article(noun: str) -> str:
    return f"an {noun}" if noun[0] in "aeiou" else f"a {noun}"


def _predict_rows(trained: TrainedModel, items: Iterable[Item], request: PredictRequest) -> Iterator[Row]:
    """Yield the predictions, and log the progress and the inputs that are skipped."""
    count = 0
    skipped = 0
    last_logged = time.monotonic()
    outputs = trained.task.output_spec()
    prints_to_terminal = request.output is None and sys.stdout.isatty()

    def skip(error: InputError) -> None:
        nonlocal skipped
        skipped += 1
        log.warning(str(error))

    try:
        on_error = skip if request.skip_damaged else None
        for row in trained.stream(items, request.top_k, request.batch_size, on_error, with_origins=outputs.is_drawn):
            yield with_target_columns(row, outputs)
            count += 1
            if not prints_to_terminal and time.monotonic() - last_logged > _PROGRESS_SECONDS:
                log.info(f"{count:,} predicted so far")
                last_logged = time.monotonic()
    except BadInput as error:
        raise InputError(f"{error}\nTo skip such inputs, add --skip-damaged.") from None
    if not count:
        raise InputError(f"None of the {skipped:,} inputs could be read." if skipped else "There is nothing to label.")
    if skipped:
        log.warning(f"Skipped {skipped:,} of {count + skipped:,} inputs, which could not be read.")


@torch.no_grad()
def _try_channels_last(trained: TrainedModel) -> None:
    """Use the faster channels-last layout, as training does, unless the model fails on it.

    A model fails if it calls `.view()` on a feature map.
    """
    if trained.device.type != "mps" and set_layout(trained.model, torch.channels_last):
        try:
            trained.task.answer(to_device(_example_inputs(trained), trained.device))
        except Exception:  # the contiguous layout always works, and a real error will show on the real inputs
            set_layout(trained.model, torch.contiguous_format)


def _example_inputs(trained: TrainedModel) -> Any:
    inputs = trained.preprocessor.example(2)
    if inputs is None and trained.info.batch_spec:
        return random_batch(trained.info.batch_spec, 2)[0]
    return inputs
