"""Seeing the graphs that `compile=true` makes."""

from functools import partial
from typing import NamedTuple

import torch


class Graph(NamedTuple):
    shapes: list
    """Of its inputs that are no parameters."""
    dynamic: bool
    with_gradients: bool
    code: str


def record_graphs(monkeypatch):
    """Return a list that gets each graph. They are captured as ever, but run as they are, with no C++ compiler."""
    graphs = []

    def backend(graph, inputs):
        tensors = [each for each in inputs if type(each) is torch.Tensor]
        dynamic = any(isinstance(each, torch.SymInt) for each in inputs)
        graphs.append(Graph([tuple(each.shape) for each in tensors], dynamic, torch.is_grad_enabled(), graph.code))
        return graph.forward

    def compile_with(compile, function, mode=None, **options):
        return compile(function, backend=backend, **options)

    monkeypatch.setattr(torch, "compile", partial(compile_with, torch.compile))
    return graphs
