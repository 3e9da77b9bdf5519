"""The file formats of `export`. Each writes a file and reads it back, as its user would."""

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

METADATA = "trainctl.json"
"""The name under which a file carries its own description."""


@dataclass
class Plan:
    graph: Graph
    example: Tensors
    axes: dict[str, dict[int, str]]
    """By input, the names of the dimensions that may have any size."""
    outputs: list[str]
    description: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    """Warnings for the user."""

    @property
    def arguments(self) -> tuple[torch.Tensor, ...]:
        return tuple(self.example.values())


def write_onnx(plan: Plan, path: Path) -> Reloaded:
    require("onnxscript", "onnx")
    runtime = require("onnxruntime", "onnx")
    program = torch.onnx.export(
        plan.graph,
        plan.arguments,
        input_names=list(plan.example),
        output_names=plan.outputs,
        dynamic_shapes=(tuple(plan.axes.values()),),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.model.metadata_props[METADATA] = json.dumps(plan.description)
    program.save(path)  # one file, unless the weights pass ONNX's limit of 2 GB
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(inputs: Tensors) -> list[torch.Tensor]:
        feed = {each.name: inputs[each.name].contiguous().numpy() for each in session.get_inputs()}
        return [torch.from_numpy(output) for output in session.run(None, feed)]

    return run


def write_pt2(plan: Plan, path: Path) -> Reloaded:
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in plan.axes.values())
    program = torch.export.export(plan.graph, plan.arguments, dynamic_shapes=(shapes,))
    torch.export.save(program, path, extra_files={METADATA: json.dumps(plan.description)})
    return _positional(torch.export.load(path).module())


def write_torchscript(plan: Plan, path: Path) -> Reloaded:
    """A trace records one path through the code, so a model that branches is compiled from its source if it can be."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", torch.jit.TracerWarning)
        traced = torch.jit.trace(plan.graph, plan.arguments, check_trace=False)
    if branches := [each for each in caught if each.category is torch.jit.TracerWarning]:
        task, model = plan.graph.task, plan.graph.task.model
        try:
            task.model = torch.jit.script(model)
            traced = torch.jit.trace(plan.graph, plan.arguments, check_trace=False)
        except Exception:  # the compiler has many ways to refuse
            plan.notes.append(
                f"Tracing froze a value at {branches[0].filename}:{branches[0].lineno}. If that depends on the "
                "input's values, the file is wrong for inputs that take another branch."
            )
        finally:
            task.model = model
    torch.jit.save(traced, path, _extra_files={METADATA: json.dumps(plan.description)})
    return _positional(torch.jit.load(path))


def _positional(module: Callable[..., Any]) -> Reloaded:
    return lambda inputs: tree_leaves(module(*inputs.values()))


GRAPH_FORMATS: dict[str, Callable[[Plan, Path], Reloaded]] = {
    "onnx": write_onnx,
    "pt2": write_pt2,
    "torchscript": write_torchscript,
}
