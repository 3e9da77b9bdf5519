"""`torch.compile` for the training passes alone.

The start-up trials, evaluation and generation run eagerly. Each would cost a compilation that it seldom earns back, and
its other shapes would make torch trade the training graph for a slower one with dynamic shapes.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from trainctl.utils.tree import map_tensors, tensors_in

_MAX_STATIC_SHAPES = 8
_MAX_GRAPHS = 64  # of one function; past its limit torch falls back to eager mode
_CUDA_GRAPH_MODES = ("reduce-overhead", "max-autotune")


class Compiled:
    """A function with a static graph for each shape of its arguments, or with one graph for all shapes.

    After `_MAX_STATIC_SHAPES`, further shapes share a dynamic graph.
    """

    def __init__(self, function: Callable[..., Any], mode: str | None, dynamic: bool) -> None:
        self._static = torch.compile(function, mode=mode)
        self._dynamic = torch.compile(function, mode=mode, dynamic=True)
        self._max_shapes = 0 if dynamic else _MAX_STATIC_SHAPES
        self._shapes: set[tuple[torch.Size, ...]] = set()
        self._copies_results = mode in _CUDA_GRAPH_MODES

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        tensors = tensors_in((arguments, named))
        shapes = tuple(tensor.shape for tensor in tensors)
        if len(self._shapes) < self._max_shapes:
            self._shapes.add(shapes)
        graph = self._static if shapes in self._shapes else self._dynamic
        if graph is self._static:
            # Only the arguments are pinned. Sizes that the model derives from values may still turn dynamic.
            for tensor in tensors:
                torch._dynamo.mark_static(tensor)
        with torch._dynamo.config.patch(recompile_limit=_MAX_GRAPHS):
            results = graph(*arguments, **named)
        # A CUDA graph writes its next results over these, and a logged loss is read many steps later.
        return map_tensors(torch.clone, results) if self._copies_results else results


class CompiledNetworks:
    """The compiled `forward` of some modules, which their calls use inside `in_use`."""

    def __init__(self, modules: Iterable[nn.Module], mode: str | None, dynamic: bool) -> None:
        networks = [network for module in modules for network in _networks(module)]
        self._forwards = {network: Compiled(network.forward, mode, dynamic) for network in networks}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Replace each module's `forward` with the compiled one, and put the original back on exit."""
        with ExitStack() as restore:
            for network, compiled in self._forwards.items():
                attributes = vars(network)
                if "forward" in attributes:
                    restore.callback(attributes.update, forward=attributes["forward"])
                else:
                    restore.callback(attributes.pop, "forward")
                attributes["forward"] = compiled
            yield


def _networks(model: nn.Module) -> list[nn.Module]:
    """Return the model, or its parts if it only holds them and has no `forward`."""
    if type(model).forward is not nn.Module.forward:
        return [model]
    return [network for child in model.children() for network in _networks(child)]
