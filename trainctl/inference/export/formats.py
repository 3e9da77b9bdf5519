"""The graph formats of `export`. Each writer saves a file and loads it again, as its user would."""

import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from trainctl.inference.export.signature import Graph, Tensors
from trainctl.utils.extras import require

Reloaded = Callable[[Tensors], list[torch.Tensor]]
"""A function that runs an exported file: from its inputs by name to its outputs in order."""

METADATA = "trainctl.json"
"""The name under which a file carries its own description."""


@dataclass
class GraphExport:
    """A graph to export, with all that a format's writer needs to trace and describe it."""

    graph: Graph
    example: Tensors
    """The inputs to trace with, by name."""
    axes: dict[str, dict[int, str]]
    """By input, the names of the dimensions that may have any size."""
    output_names: list[str]
    description: dict[str, Any]
    """What the file stores under `METADATA`."""
    notes: list[str] = field(default_factory=list)
    """Warnings for the user, which the writer adds."""

    @property
    def arguments(self) -> tuple[torch.Tensor, ...]:
        """The example inputs as positional arguments."""
        return tuple(self.example.values())


def write_onnx(export: GraphExport, path: Path) -> Reloaded:
    """Write an ONNX file, and load it in onnxruntime."""
    require("onnxscript", "deploy")
    require("onnxruntime", "deploy")
    program = torch.onnx.export(
        export.graph,
        export.arguments,
        input_names=list(export.example),
        output_names=export.output_names,
        dynamic_shapes=(tuple(export.axes.values()),),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which hold local paths
    program.model.metadata_props[METADATA] = json.dumps(export.description)
    program.save(path)  # one file, unless the weights pass ONNX's limit of 2 GB
    return open_onnx(path)


def open_onnx(path: Path) -> Reloaded:
    """Load an ONNX file in onnxruntime, on the CPU."""
    runtime = require("onnxruntime", "deploy")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(inputs: Tensors) -> list[torch.Tensor]:
        feed = {node.name: inputs[node.name].contiguous().numpy() for node in session.get_inputs()}
        return [torch.from_numpy(output) for output in session.run(None, feed)]

    return run


def write_pt2(export: GraphExport, path: Path) -> Reloaded:
    """Write a `torch.export` program, and load it again."""
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in export.axes.values())
    program = torch.export.export(export.graph, export.arguments, dynamic_shapes=(shapes,))
    torch.export.save(program, path, extra_files={METADATA: json.dumps(export.description)})
    return _positional(torch.export.load(path).module())


def write_torchscript(export: GraphExport, path: Path) -> Reloaded:
    """Write a TorchScript file, and load it again.

    A trace records one path through the code, so a model that branches is scripted if it can be.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", torch.jit.TracerWarning)
        traced = torch.jit.trace(export.graph, export.arguments, check_trace=False)
    if branches := [warning for warning in caught if warning.category is torch.jit.TracerWarning]:
        task = export.graph.task
        model = task.model
        try:
            task.model = torch.jit.script(model)
            traced = torch.jit.trace(export.graph, export.arguments, check_trace=False)
        except Exception:  # the script compiler raises errors of many types
            export.notes.append(
                f"Tracing froze a value at {branches[0].filename}:{branches[0].lineno}. If that depends on the "
                "input's values, the file is wrong for inputs that take another branch."
            )
        finally:
            task.model = model
    torch.jit.save(traced, path, _extra_files={METADATA: json.dumps(export.description)})
    return _positional(torch.jit.load(path))


def _positional(module: Callable[..., Any]) -> Reloaded:
    return lambda inputs: tree_leaves(module(*inputs.values()))


GRAPH_FORMATS: dict[str, Callable[[GraphExport, Path], Reloaded]] = {
    "onnx": write_onnx,
    "pt2": write_pt2,
    "torchscript": write_torchscript,
}
