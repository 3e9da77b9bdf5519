"""What an exported model takes and gives, and the description that goes with its file."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from trainctl import __version__
from trainctl.core.batch import Batch
from trainctl.core.batch_spec import BATCH_AXIS, random_batch, varying_axes
from trainctl.core.names import named_tensors
from trainctl.core.outputs import ExportSpec
from trainctl.core.preprocessor import CUSTOM
from trainctl.core.task import Task
from trainctl.data.preprocessors import BUNDLED
from trainctl.data.tensors import TensorPreprocessor
from trainctl.inference.model import TrainedModel
from trainctl.storage.checkpoint import Checkpoint
from trainctl.utils.errors import InputError
from trainctl.utils.tree import equal, map_tensors, tensors_in

Tensors = dict[str, torch.Tensor]

_FOR_WEIGHTS = ("num_classes", "in_channels", "input_shape", "vocab_size", "target_mean", "target_std")


class Graph(nn.Module):
    """A task's forward pass, from positional tensors to one tensor or a tuple of them.

    Args:
        task: What to run.
        build_batch: Puts the tensors in their places in a batch.
    """

    def __init__(self, task: Task, build_batch: Callable[[tuple[torch.Tensor, ...]], Batch]) -> None:
        super().__init__()
        self.task = task
        self.build_batch = build_batch
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> Any:
        outputs = tuple(named_tensors(self.task(self.build_batch(tensors)), "output").values())
        return outputs[0] if len(outputs) == 1 else outputs


class _ModuleTask(Task):
    """Runs the module of an `ExportSpec`."""

    def forward(self, batch: Batch) -> Any:
        return self.model(batch[0])


class _Examples(NamedTuple):
    """Where random batches come from."""

    make: Callable[[int, int], Batch]
    """From a batch size and a length."""
    axes: list[dict[int, str]]
    """The varying axes of each of a batch's tensors."""
    input_name: str


class Signature:
    """The graph of a trained model, with the names and the varying axes of its inputs and outputs."""

    def __init__(self, trained: TrainedModel) -> None:
        task = trained.task
        if spec := task.export_spec():
            task = _ModuleTask(spec.module)
            self._examples = _spec_examples(spec)
            self._output_stem = spec.output_name
        else:
            self._examples = _data_examples(trained)
            self._output_stem = "logits" if task.output_spec().activation else "output"
        self.pair_outputs = spec.pair_outputs if spec else None
        self._task = task.eval()
        self._template = self._examples.make(2, 8)
        self._used = self._used_tensors()
        names = self._input_names()
        self.axes = {names[index]: self._examples.axes[index] for index in self._used}
        """By input, the names of the dimensions that may have any size."""
        self.graph = Graph(task, self._build_batch)

    def inputs(self, count: int, length: int = 8) -> Tensors:
        """Make random inputs for `count` samples, by name."""
        tensors = tensors_in(self._examples.make(count, length))
        return {name: tensors[index] for name, index in zip(self.axes, self._used, strict=True)}

    @torch.no_grad()
    def outputs(self, inputs: Tensors) -> Tensors:
        """Run the model. Its outputs keep the names that a dict gives them."""
        named = named_tensors(self._task(self._build_batch(tuple(inputs.values()))), self._output_stem)
        return {f"{name}_output" if name in inputs else name: tensor for name, tensor in named.items()}

    def _build_batch(self, tensors: tuple[torch.Tensor, ...]) -> Batch:
        return _filled(self._template, dict(zip(self._used, tensors, strict=True)))

    @torch.no_grad()
    def _used_tensors(self) -> list[int]:
        """Return the places, among a batch's tensors, of the inputs and of any others that `forward` needs."""
        tensors = dict(enumerate(tensors_in(self._template)))
        inputs = self._template[0] if isinstance(self._template, tuple) else None
        others = range(len(tensors_in(inputs)), len(tensors))
        if not others:
            return list(tensors)
        expected = self._task(self._template)
        for index in others:
            rest = {place: tensor for place, tensor in tensors.items() if place != index}
            try:
                needed = not equal(tensors_in(self._task(_filled(self._template, rest))), tensors_in(expected))
            except Exception:  # it reads that tensor
                needed = True
            if not needed:
                tensors = rest
        return list(tensors)

    def _input_names(self) -> list[str]:
        batch = self._template
        stem = self._examples.input_name
        if not isinstance(batch, tuple):
            return list(named_tensors(batch, stem))
        others = {f"batch_{place}": part for place, part in enumerate(batch) if place}
        return [*named_tensors(batch[0], stem), *named_tensors(others, stem)]


def describe(trained: TrainedModel, checkpoint: Checkpoint, signature: Signature | None = None) -> dict[str, Any]:
    """Describe an exported file: with a `signature` one that holds the computation, and without one only weights."""
    info = trained.info
    outputs = trained.task.output_spec()
    classes = info.classes
    preprocessing = {key: value for key, value in info.preprocessing.items() if key != "columns"}
    if "mean" in preprocessing:
        preprocessing = {"type": None, "crop_ratio": 1.0, "interpolation": "bilinear"} | preprocessing
    spec = _export_spec_or_none(trained.task)
    if spec and spec.examples is None:  # the data's classes and preprocessing say nothing about it
        classes = None
        preprocessing = {"type": spec.input_name}

    description: dict[str, Any] = {"trainctl": __version__, "step": checkpoint.step, "classes": classes}
    description |= {"activation": outputs.activation, "targets": info.extra.get("targets")}
    if outputs.threshold is not None:
        description["threshold"] = outputs.threshold
    if signature is None:
        description |= {"model": checkpoint.config.get("model"), "surgery": trained.surgery}
        description |= {key: value for key, value in info.offers().items() if key in _FOR_WEIGHTS}
    else:
        description |= _interface(signature)
    return description | {"preprocessing": preprocessing}


def _export_spec_or_none(task: Task) -> ExportSpec | None:
    try:
        return task.export_spec()
    except InputError:  # its weights can still be exported
        return None


def _spec_examples(spec: ExportSpec) -> _Examples:
    make = spec.examples or TensorPreprocessor(spec.input_shape, "float32").example
    return _Examples(lambda count, length: (make(count), None), [{0: BATCH_AXIS}], spec.input_name)


def _data_examples(trained: TrainedModel) -> _Examples:
    """Take the preprocessor's own examples if it has any, and otherwise the shapes that were noted in training."""
    preprocessor = trained.optional_preprocessor
    spec = trained.info.batch_spec
    name = preprocessor.input_name if preprocessor else "input"
    prefers_examples = spec is None or trained.info.preprocessing.get("type") in (*BUNDLED, CUSTOM)
    inputs = preprocessor.example(2) if preprocessor and prefers_examples else None
    if preprocessor and inputs is not None:
        varying = preprocessor.dynamic_axes()
        axes = [{0: BATCH_AXIS} | varying.get(key, {}) for key in named_tensors(inputs, name)]
        return _Examples(lambda count, length: (preprocessor.example(count, length), None), axes, name)
    if spec is None:
        raise InputError(
            "The run's batches have no fixed structure of tensors, dicts and tuples, so the model has no one graph. "
            "Export its weights with --format safetensors, or call trainctl.load(RUN).model in Python."
        )
    return _Examples(lambda count, length: random_batch(spec, count, length), varying_axes(spec), name)


def _filled(template: Batch, tensors: dict[int, torch.Tensor]) -> Batch:
    """Copy `template` with these tensors in place of its own, by their order, and None in the other places."""
    places = iter(range(len(tensors_in(template))))
    return map_tensors(lambda _: tensors.get(next(places)), template)


def _interface(signature: Signature) -> dict[str, Any]:
    inputs = signature.inputs(2, 8)
    outputs = signature.outputs(inputs)
    other_outputs = signature.outputs(signature.inputs(3, 7))
    return {
        "inputs": [_entry(name, tensor, signature.axes[name]) for name, tensor in inputs.items()],
        "outputs": [_entry(name, tensor, _varying(tensor, other_outputs[name])) for name, tensor in outputs.items()],
    }


def _entry(name: str, tensor: torch.Tensor, axes: dict[int, str]) -> dict[str, Any]:
    shape = [axes.get(axis, size) for axis, size in enumerate(tensor.shape)]
    return {"name": name, "dtype": str(tensor.dtype).removeprefix("torch."), "shape": shape}


def _varying(for_two: torch.Tensor, for_three: torch.Tensor) -> dict[int, str]:
    """Name the axes in which the outputs for two samples and for three shorter ones differ."""
    sizes = enumerate(zip(for_two.shape, for_three.shape, strict=False))
    return {axis: BATCH_AXIS if pair == (2, 3) else "sequence" for axis, pair in sizes if pair[0] != pair[1]}
