"""Helpers that find the images in a batch, and start-up checks that a job supports an algorithm."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from trainctl.core.batch import Batch, columns, map_columns
from trainctl.core.state import State
from trainctl.core.task import Task
from trainctl.utils.errors import InputError


def input_tensors(batch: Batch) -> list[torch.Tensor]:
    """Return the tensors among a batch's inputs, without its targets."""
    inputs = batch[0] if isinstance(batch, tuple | list) else batch
    return [column for column in columns(inputs) if isinstance(column, torch.Tensor)]


def images_in(batch: Batch) -> torch.Tensor:
    """Return the first floating-point input of shape (batch, channels, height, width)."""
    return next(filter(_is_images, input_tensors(batch)))


def require_images(state: State, name: str) -> torch.Tensor:
    """Return the example batch's images, or raise `InputError` for the algorithm `name` if there are none."""
    return require_images_in(state.example, name)


def require_images_in(batch: Batch, name: str) -> torch.Tensor:
    """Return the images in `batch`, or raise `InputError` for the algorithm `name` if there are none."""
    inputs = input_tensors(batch)
    if not any(map(_is_images, inputs)):
        kinds = [f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape[1:])}" for tensor in inputs]
        actual = " and ".join(kinds) or "text"
        raise InputError(f"{name} needs images, as floats [channels, height, width], but an input is {actual}.")
    return images_in(batch)


def require_one_input(state: State, name: str) -> None:
    """Raise `InputError` unless batches are (inputs, labels) with one floating-point input tensor."""
    inputs = state.example[0] if isinstance(state.example, tuple | list) else None
    if not isinstance(inputs, torch.Tensor) or not inputs.is_floating_point():
        raise InputError(f"{name} needs samples (input, label) with a floating-point input, not token ids or a dict.")


def require_min_batch(state: State, name: str) -> None:
    """Raise `InputError` unless a rank can get two samples, for an algorithm that works within a rank's batch."""
    if largest_batch(state) <= state.ranks.size:
        raise InputError(f"{name} needs at least two samples on each device. Raise 'batch_size'.")


def largest_batch(state: State) -> int:
    """Return the largest global batch size of the run, following `batch_schedule`."""
    return max([state.clock.batch_size, *(size for _, size in state.clock.batch_schedule)])


def is_aligned(column: Any, images: torch.Tensor) -> bool:
    """Return whether `column` has a value for each pixel, as the images themselves and a segmentation mask do."""
    return isinstance(column, torch.Tensor) and column.ndim >= 3 and column.shape[-2:] == images.shape[-2:]


def map_pixels(function: Callable[[torch.Tensor], torch.Tensor], batch: Batch) -> Batch:
    """Apply `function` to the images and to whatever is aligned with them."""
    images = images_in(batch)
    return map_columns(lambda column: function(column) if is_aligned(column, images) else column, batch)


def with_images(batch: Batch, new: torch.Tensor) -> Batch:
    """Return the batch with `new` in place of its images."""
    images = images_in(batch)
    return map_columns(lambda column: new if column is images else column, batch)


def to_device_of(tensor: torch.Tensor, values: torch.Tensor | np.ndarray) -> torch.Tensor:
    """Copy CPU `values`, such as random numbers, to `tensor`'s device without synchronising."""
    return torch.as_tensor(values).to(tensor.device, non_blocking=tensor.is_cuda)


def has_plain_step(task: Task) -> bool:
    """Return whether the task keeps the default `train_step`."""
    return type(task).train_step is Task.train_step


def carries_state(task: Task) -> bool:
    """Return whether the task carries state from one batch to the next, as a recurrent model's does."""
    return type(task).get_extra_state is not torch.nn.Module.get_extra_state


def require_plain_step(state: State, name: str) -> None:
    """Raise `InputError` if the task overrides `train_step`."""
    if not has_plain_step(state.task):
        raise InputError(f"{name} cannot work with {type(state.task).__name__}, which has a train_step of its own.")


def require_independent_batches(state: State, name: str) -> None:
    """Raise `InputError` if the task carries state from one batch to the next."""
    if carries_state(state.task):
        raise InputError(
            f"{name} cannot work with {type(state.task).__name__}, which carries state from one batch to the next."
        )


@contextmanager
def unlogged(state: State) -> Iterator[None]:
    """Run the block under autocast and without gradients, and discard what the task logs in it."""
    with state.task.averages.discarding(), torch.no_grad(), state.autocast():
        yield


@contextmanager
def trial(needs: str) -> Iterator[None]:
    """Turn a failed trial forward pass into an `InputError` whose message starts with `needs`."""
    try:
        yield
    except (RuntimeError, AssertionError, ValueError, IndexError) as error:
        raise InputError(f"{needs}: {error}") from None


def try_batch(state: State, batch: Batch, needs: str) -> None:
    """Run the forward pass and the loss on `batch`. If they fail, raise an `InputError` that starts with `needs`."""
    with trial(needs):
        outputs = state.try_forward(batch)
        if has_plain_step(state.task):
            with unlogged(state):
                state.task.loss(outputs, batch)


def _is_images(tensor: torch.Tensor) -> bool:
    return tensor.ndim == 4 and tensor.is_floating_point()
