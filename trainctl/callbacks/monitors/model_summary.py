"""A table of the model's modules, with their shapes and sizes."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from trainctl.core.batch import columns
from trainctl.core.hooks import Callback
from trainctl.core.schema import PositiveInt
from trainctl.core.state import State
from trainctl.utils.errors import abridge
from trainctl.utils.messages import log
from trainctl.utils.tables import aligned

_HEADER = ("module", "type", "input", "output", "parameters", "trainable")


class ModelSummary(Callback):
    """A callback that prints the model's modules, shapes and parameter counts before the first step.

    The table is printed before the first step, and into `train.log`. Shapes are from each module's first call on two
    training samples. A tied weight counts once in the total.

    Args:
        depth: The levels of modules to show. None shows all.
    """

    def __init__(self, depth: PositiveInt | None = 2) -> None:
        self.depth = depth

    def on_fit_start(self, state: State) -> None:
        named = [*state.model.named_modules()]
        for name, module in state.task.named_modules():
            if _is_task_module(name, module):
                named.append((f"task.{name}", module))
        shown = {name: module for name, module in named if self.depth is None or name.count(".") < self.depth}
        shapes = _record_shapes(state, shown)
        if state.ranks.rank:
            return
        rows = [
            (name or "(model)", _type_name(module), *shapes.get(name, ("", "")), *_counts(module.parameters()))
            for name, module in shown.items()
        ]
        total, trainable = _counts(state.task.parameters())
        size = sum(
            tensor.numel() * tensor.element_size() for tensor in (*state.task.parameters(), *state.task.buffers())
        )
        footer = f"{total} parameters, {trainable} trainable; {size / 2**20:,.1f} MiB with buffers. B is the batch."
        table = "\n".join(aligned([_HEADER, *rows], text_columns=4))
        log.info(f"{table}\n{footer}\n")


def _record_shapes(state: State, modules: dict[str, nn.Module]) -> dict[str, tuple[str, str]]:
    """Return each module's input and output shapes at its first call, in a forward pass that every rank makes."""
    shapes: dict[str, tuple[str, str]] = {}
    samples = state.example_size

    def record(name: str, module: nn.Module, args: Any, kwargs: Any, outputs: Any) -> None:
        shapes.setdefault(name, (_format_shapes([args, kwargs], samples), _format_shapes(outputs, samples)))

    with ExitStack() as stack:
        for name, module in modules.items():
            if not isinstance(module, torch.jit.ScriptModule):  # those take no hooks
                stack.enter_context(module.register_forward_hook(partial(record, name), with_kwargs=True))
        state.try_forward(state.example)
    return shapes


def _format_shapes(values: Any, samples: int) -> str:
    """Format the shapes of the tensors in `values`, with B for a first dimension of `samples`."""
    texts = []
    for column in columns(values):
        if isinstance(column, torch.Tensor):
            sizes = [str(size) for size in column.shape]
            if column.shape[:1] == (samples,):
                sizes[0] = "B"
            texts.append(f"[{', '.join(sizes)}]")
    return abridge(texts, 2)


def _is_task_module(name: str, module: nn.Module) -> bool:
    """Return whether the task holds this module beside the model, such as a head, which is trained too."""
    return name.partition(".")[0] not in ("", "model") and next(module.parameters(), None) is not None


def _type_name(module: nn.Module) -> str:
    return type(module).__name__.removeprefix("FSDP")


def _counts(parameters: Iterable[nn.Parameter]) -> tuple[str, str]:
    """Format the total and the trainable parameter counts."""
    sizes = [(parameter.numel(), parameter.requires_grad) for parameter in parameters]
    return f"{sum(size for size, _ in sizes):,}", f"{sum(size for size, trained in sizes if trained):,}"
