"""The features under a model's head, as one vector for each input."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from trainctl.core.task import Task
from trainctl.inference.destination import staged, writing
from trainctl.inference.predict.rows import Row
from trainctl.models.parts import head
from trainctl.utils.errors import InputError
from trainctl.utils.tree import tensors_in

EMBEDDING = "_embedding"
"""The key of a row's embedding, which is never written as a column."""


def with_embeddings(task: Task, rows: Iterable[Row]) -> Iterator[Row]:
    """Give each row the embedding of its input. The rows must be computed by `task` only as they are asked for."""
    with _listening(task) as waiting:
        for row in rows:
            if not waiting:
                raise InputError(f"{type(task.model).__name__} does not pass one vector for each input to its head.")
            yield row | {EMBEDDING: waiting.popleft()}


def require_head(task: Task) -> list[nn.Module]:
    """Return the layers of the model's head, of which the first to run takes the embedding."""
    parts = [module for part in head(task.model) for module in part.modules()]
    layers: list[nn.Module] = [module for module in parts if isinstance(module, nn.Linear | _ConvNd)]
    if not layers or type(task).answer is not Task.answer or task.output_spec().is_drawn:
        raise InputError(
            f"Embeddings are what the head of a classifier or a regression takes. {type(task).__name__} has none."
        )
    return layers


def write_embeddings(rows: Iterable[Row], path: Path) -> Iterator[Row]:
    """Pass the rows on without their embeddings, which go to a `.npy` file. It appears once the rows have ended."""
    with staged(path) as temporary, temporary.open("wb") as file:
        count = 0
        width = 0
        for count, row in enumerate(rows, start=1):
            vector = row.pop(EMBEDDING)
            with writing(path):
                if count == 1:
                    width = len(vector)
                    _write_header(file, count, width)
                elif len(vector) != width:
                    raise InputError(
                        f"The embeddings differ in length, {width} and {len(vector)}, so they make no array."
                    )
                file.write(vector.astype("<f4").tobytes())
            yield row
        with writing(path):
            file.seek(0)
            _write_header(file, count, width)  # NumPy leaves room for the first dimension to grow
            file.flush()


def _write_header(file: Any, count: int, width: int) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (count, width)})


@contextmanager
def _listening(task: Task) -> Iterator[deque[np.ndarray]]:
    """Yield a queue that holds the embeddings of the task's latest forward pass.

    Only the first use of the head in a pass counts, so test-time augmentation does not change an embedding.
    """
    waiting: deque[np.ndarray] = deque()
    inputs: list[Any] = []  # of the current pass, until its head has run

    def begin(module: nn.Module, arguments: tuple[Any, ...]) -> None:
        batch = arguments[0]
        waiting.clear()
        inputs[:] = [batch[0] if isinstance(batch, tuple | list) else batch]

    def take(layer: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        if inputs:
            waiting.extend(_pooled(layer, arguments[0], inputs.pop()).detach().float().cpu().numpy().copy())

    with ExitStack() as hooks:
        hooks.enter_context(task.register_forward_pre_hook(begin))
        for layer in require_head(task):
            hooks.enter_context(layer.register_forward_pre_hook(take))
        yield waiting


def _pooled(layer: nn.Module, features: torch.Tensor, inputs: Any) -> torch.Tensor:
    """Reduce what a layer takes to the shape (batch, width), or to nothing if it has no row for each sample."""
    if features.ndim < 2 or len(features) != len(tensors_in(inputs)[0]):
        return features.new_zeros(0, 0)
    if features.ndim == 2:
        return features
    if isinstance(layer, _ConvNd):
        return features.flatten(2).mean(2)
    mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
    if mask is not None and mask.shape == features.shape[:-1]:  # a decoder classifies by a text's last token
        return features[torch.arange(len(mask)), (mask.sum(1) - 1).clamp(min=0)]
    return features.flatten(1, -2).mean(1)
