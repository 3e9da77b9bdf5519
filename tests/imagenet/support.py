"""A small folder in ImageNet's layout, the recipes cut down to it, and a record of what a run trains on."""

import copy
from pathlib import Path

import pytest

from tests.data.making import QUICK, class_folders
from trainctl import Algorithm

V1, V2, A3, MILD = RECIPES = [f"imagenet_resnet50{suffix}" for suffix in ("", "_v2", "_a3", "_mild")]
STEPS_PER_EPOCH = 2


def folder():
    class_folders(Path("photos/train"), each=8)
    class_folders(Path("photos/val"), each=2, seed=1)
    return "data.root=photos"


def small(recipe, *model):
    """The recipe with an eight-layer ResNet, on 24 images of 16 pixels."""
    if recipe == A3:
        pytest.importorskip("timm")
    sizes = ["data.image_size=20", "data.train_image_size=16", "batch_size=12", "eval_interval=null"]
    return [f"+recipe={recipe}", *(model or ["model=resnet20", "model.depth=8"]), folder(), *QUICK, *sizes]


class Recorder(Algorithm):
    """Keeps the starting model, and each batch after any mixing and before label smoothing."""

    rank = 650
    last = None

    def start(self, state):
        Recorder.last = self
        self.model = copy.deepcopy(state.model)
        self.batches = []
        self.indices = []

    def transform_batch(self, state, batch, draws):
        self.batches.append(copy.deepcopy(batch))
        self.indices.append(draws.indices.tolist())
        return batch


RECORDED = [f"+algorithm.recorder._target_={__name__}.Recorder", "log_interval=1ba"]
