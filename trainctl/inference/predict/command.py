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
from trainctl.data.text.tokenizer import join_pair
from trainctl.inference.intake import made_up
from trainctl.inference.model import BATCH_SIZE, BadInput, TrainedModel
from trainctl.inference.predict.reader import Item, text_item
from trainctl.inference.predict.rows import Row
from trainctl.runtime.channels_last import set_layout
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

_PROGRESS_SECONDS = 10


@dataclass
class Request:
    inputs: list[str]
    texts: list[str] = field(default_factory=list)
    table: Mapping[str, Any] = field(default_factory=dict)
    output: Path | None = None
    top_k: int = 1
    batch_size: int = BATCH_SIZE
    skip_damaged: bool = False


def label(trained: TrainedModel, request: Request) -> Iterator[Row]:
    """A mistake in the arguments is raised at once; one in a file, when the rows reach it."""
    items = _items(trained, request)
    _try_channels_last(trained)
    return _rows(trained, items, request)


def _items(trained: TrainedModel, request: Request) -> Iterable[Item]:
    fields, texts = trained.intake.fields, request.texts
    if texts and "text" not in fields:
        raise InputError(f"--text does not apply: the model takes an {fields[0]}.")
    if not request.inputs and trained.info.preprocessing.get("missing"):
        return [Item({"input": "", "text": text}, {"image": None, "text": text}) for text in texts]
    if len(fields) > 1 and len(texts) > 1:
        raise InputError("The model takes an image and a text, so give --text once, or a table of both.")
    if trained.info.preprocessing.get("text_pairs") and len(texts) == 2 and not any("\t" in text for text in texts):
        texts = [join_pair(*texts)]
    caption = texts[0] if texts and len(fields) > 1 else None
    named = trained.sources(options=request.table, caption=caption, output=request.output).read(request.inputs)
    return chain(named, map(text_item, texts)) if fields == ("text",) else named


def _rows(trained: TrainedModel, items: Iterable[Item], request: Request) -> Iterator[Row]:
    count, skipped, told = 0, 0, time.monotonic()
    targets = trained.info.extra.get("targets") or []
    watched = request.output is None and sys.stdout.isatty()

    def skip(error: InputError) -> None:
        nonlocal skipped
        skipped += 1
        log.warning(str(error))

    try:
        for row in trained.stream(items, request.top_k, request.batch_size, skip if request.skip_damaged else None):
            if len(targets) > 1 and isinstance(row.get("prediction"), list):  # a column each, so they stay numbers
                row |= {f"prediction_{name}": value for name, value in zip(targets, row.pop("prediction"), strict=True)}
            yield row
            count += 1
            if not watched and time.monotonic() - told > _PROGRESS_SECONDS:
                log.info(f"{count:,} labelled")
                told = time.monotonic()
    except BadInput as error:
        raise InputError(f"{error}\nTo pass over such inputs, add --skip-damaged.") from None
    if not count:
        raise InputError(f"None of the {skipped:,} inputs could be read." if skipped else "There is nothing to label.")
    if skipped:
        log.warning(f"Skipped {skipped:,} of {count + skipped:,} inputs, which could not be read.")


@torch.no_grad()
def _try_channels_last(trained: TrainedModel) -> None:
    """As in training, convolutions get the faster layout unless the model calls .view() on a feature map."""
    if trained.device.type != "mps" and set_layout(trained.model, torch.channels_last):
        try:
            trained.task((to_device(made_up(trained.intake, 2), trained.device), None))
        except RuntimeError:
            set_layout(trained.model, torch.contiguous_format)
