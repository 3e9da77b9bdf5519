"""A table of the model's modules, with their shapes and sizes."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from trainctl.callbacks.plain_table import plain_table
from trainctl.core.batch import columns
from trainctl.core.hooks import Callback
from trainctl.core.schema import PositiveInt
from trainctl.core.state import State
from trainctl.utils.errors import abridge
from trainctl.utils.messages import log

_HEADER = ("module", "type", "input", "output", "parameters", "trainable")


class ModelSummary(Callback):
    """Prints the modules down to `depth` levels, or all of them, before the first step."""

    def __init__(self, depth: PositiveInt | None = 2) -> None:
        self.depth = depth

    def on_fit_start(self, state: State) -> None:
        named = [*state.model.named_modules()]
        named += [(f"task.{name}", each) for name, each in state.task.named_modules() if _is_the_tasks(name, each)]
        shown = {name: each for name, each in named if self.depth is None or name.count(".") < self.depth}
        shapes = _shapes(state, shown)
        if state.ranks.rank:
            return
        rows = [
            (name or "(model)", _type(module), *shapes.get(name, ("", "")), *_counts(module.parameters()))
            for name, module in shown.items()
        ]
        total, trainable = _counts(state.task.parameters())
        size = sum(
            tensor.numel() * tensor.element_size() for tensor in (*state.task.parameters(), *state.task.buffers())
        )
        footer = f"{total} parameters, {trainable} trainable; {size / 2**20:,.1f} MiB with buffers. B is the batch."
        log.info(f"{plain_table(_HEADER, rows, texts=4)}\n{footer}\n")


def _shapes(state: State, modules: dict[str, nn.Module]) -> dict[str, tuple[str, str]]:
    """What goes in and out at each module's first call, in a pass that every rank makes."""
    shapes: dict[str, tuple[str, str]] = {}
    samples = state.example_size

    def note(name: str, module: nn.Module, args: Any, kwargs: Any, outputs: Any) -> None:
        shapes.setdefault(name, (_spelled([args, kwargs], samples), _spelled(outputs, samples)))

    with ExitStack() as stack:
        for name, module in modules.items():
            if not isinstance(module, torch.jit.ScriptModule):  # those take no hooks
                stack.enter_context(module.register_forward_hook(partial(note, name), with_kwargs=True))
        state.try_forward(state.example)
    return shapes


def _spelled(values: Any, samples: int) -> str:
    found = [list(each.shape) for each in columns(values) if isinstance(each, torch.Tensor)]
    return abridge((str(["B", *shape[1:]] if shape[:1] == [samples] else shape).replace("'", "") for shape in found), 2)


def _is_the_tasks(name: str, module: nn.Module) -> bool:
    """A head that the task holds beside the model is trained too."""
    return name.partition(".")[0] not in ("", "model") and next(module.parameters(), None) is not None


def _type(module: nn.Module) -> str:
    return type(module).__name__.removeprefix("FSDP")


def _counts(parameters: Iterable[nn.Parameter]) -> tuple[str, str]:
    sizes = [(parameter.numel(), parameter.requires_grad) for parameter in parameters]
    return f"{sum(size for size, _ in sizes):,}", f"{sum(size for size, trained in sizes if trained):,}"
