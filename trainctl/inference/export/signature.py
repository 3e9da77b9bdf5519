"""What an exported model takes and gives, and the description that goes with its file."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from trainctl import __version__
from trainctl.core.task import Task
from trainctl.inference.intake import Arrays, Intake, is_task, made_up
from trainctl.inference.model import TrainedModel
from trainctl.storage.checkpoint import Checkpoint
from trainctl.utils.errors import InputError

Tensors = dict[str, torch.Tensor]

_TOKENS = ("input_ids", "attention_mask", "token_type_ids")
_SIDES = {"pixel_values": {2: "height", 3: "width"}, "pixel_mask": {1: "height", 2: "width"}}
_FOR_WEIGHTS = ("num_classes", "in_channels", "input_shape", "vocab_size", "target_mean", "target_std")


class Graph(nn.Module):
    """A task's forward pass, from positional tensors to one tensor or a tuple of them."""

    def __init__(self, task: Task, keywords: list[str] | None = None) -> None:
        super().__init__()
        self.task, self.keywords = task, keywords
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> Any:
        inputs = dict(zip(self.keywords, tensors, strict=True)) if self.keywords else tensors[0]
        outputs = [leaf for leaf in tree_leaves(self.task((inputs, None))) if isinstance(leaf, torch.Tensor)]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


class _Generator(Task):
    """What is wanted of a GAN."""

    def forward(self, batch: Any) -> torch.Tensor:
        return self.model(batch[0])


class Signature:
    def __init__(self, trained: TrainedModel) -> None:
        task: Any = trained.task
        if is_task(task, "RecurrentLanguageModeling"):
            raise InputError(
                "A recurrent language model carries a state from call to call, so it has no one graph. Export its "
                "weights with --format safetensors, or call trainctl.load(RUN).model(tokens, state) in Python."
            )
        if is_task(task, "GAN"):
            self._intake: Intake = Arrays([task.latent_size], "float32")
            self.graph, self._name, self.stem = Graph(_Generator(task.model.generator)), "noise", "image"
        else:
            self._intake = trained.intake
            example = made_up(self._intake, 2)
            self.graph = Graph(task, list(example) if isinstance(example, dict) else None)
            self._name = "input" if isinstance(self._intake, Arrays) else "image"
            self.stem = "logits" if _activation(trained) else "output"
        self.axes = {name: {0: "batch"} | ({1: "sequence"} if name in _TOKENS else {}) for name in self.inputs(2)}
        """By input, the names of the dimensions that may have any size."""
        if "pixel_mask" in self.axes:
            self.axes |= {name: self.axes[name] | sides for name, sides in _SIDES.items()}

    def inputs(self, count: int, tokens: int = 8) -> Tensors:
        batch = made_up(self._intake, count, tokens)
        return batch if isinstance(batch, dict) else {self._name: batch}

    @torch.no_grad()
    def outputs(self, inputs: Tensors) -> list[torch.Tensor]:
        return tree_leaves(self.graph(*inputs.values()))


def describe(trained: TrainedModel, checkpoint: Checkpoint, signature: Signature | None = None) -> dict[str, Any]:
    """With a `signature`, for a file that holds the computation; without, for one that holds only weights."""
    info, config = trained.info, checkpoint.config
    preprocessing = {key: value for key, value in info.preprocessing.items() if key != "columns"}
    if "mean" in preprocessing:
        preprocessing = {"type": None, "crop_ratio": 1.0, "interpolation": "bilinear"} | preprocessing
    if is_task(trained.task, "GAN"):  # its data's classes and preprocessing say nothing about the generator
        info, preprocessing = replace(info, classes=None), {"type": "noise"}
    description: dict[str, Any] = {"trainctl": __version__, "step": checkpoint.step, "classes": info.classes}
    description |= {"activation": _activation(trained), "targets": info.extra.get("targets")}
    if description["activation"] == "sigmoid":
        description["threshold"] = trained.task.threshold
    if signature is None:
        description |= {"model": config.get("model"), "surgery": trained.surgery}
        description |= {key: value for key, value in info.offers().items() if key in _FOR_WEIGHTS}
    else:
        description |= _interface(signature)
    return description | {"preprocessing": preprocessing}


def _activation(trained: TrainedModel) -> str | None:
    """What turns the outputs into the confidences of `predict`."""
    kinds = {"softmax": "Classification", "sigmoid": "MultiLabel"}
    return next((name for name, kind in kinds.items() if is_task(trained.task, kind)), None)


def _interface(signature: Signature) -> dict[str, Any]:
    inputs, stem = signature.inputs(2, 8), signature.stem
    outputs, others = signature.outputs(inputs), signature.outputs(signature.inputs(3, 7))
    names = [stem] if len(outputs) == 1 else [f"{stem}_{index}" for index in range(len(outputs))]

    def entry(name: str, tensor: torch.Tensor, axes: dict[int, str]) -> dict[str, Any]:
        shape = [axes.get(axis, size) for axis, size in enumerate(tensor.shape)]
        return {"name": name, "dtype": str(tensor.dtype).removeprefix("torch."), "shape": shape}

    def varying(first: torch.Tensor, second: torch.Tensor) -> dict[int, str]:
        sizes = enumerate(zip(first.shape, second.shape, strict=False))
        return {axis: "batch" if pair == (2, 3) else "sequence" for axis, pair in sizes if pair[0] != pair[1]}

    return {
        "inputs": [entry(name, tensor, signature.axes[name]) for name, tensor in inputs.items()],
        "outputs": [
            entry(name, each, varying(each, other)) for name, each, other in zip(names, outputs, others, strict=True)
        ],
    }
