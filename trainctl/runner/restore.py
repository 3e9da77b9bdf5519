"""Loading a run's trained model.

Only the checkpoint is read: no training data, starting weights or hub.
"""

import copy
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainctl.config import targets
from trainctl.config.build import build_entries, build_model, build_task
from trainctl.config.groups import TARGET, Config, flatten
from trainctl.config.trust import TRUSTS_ANOTHER_RUN, require_trusted
from trainctl.core.draws import generators_kept
from trainctl.core.hooks import Algorithm, overriding
from trainctl.core.info import DataInfo
from trainctl.core.settings import Settings
from trainctl.core.task import Task
from trainctl.engine.job import in_rank_order
from trainctl.engine.weights import apply_model_surgery, load_trained
from trainctl.inference.model import TrainedModel
from trainctl.runner.history import expand_last
from trainctl.runtime.cuda import require_driver, try_kernel
from trainctl.runtime.device import accelerator
from trainctl.storage.checkpoint import Checkpoint
from trainctl.storage.locate import best_checkpoint, origin_of, winner_if_sweep
from trainctl.utils.errors import InputError


def load(
    run: str | Path,
    *,
    device: str | torch.device | None = None,
    trust: bool = False,
    model: nn.Module | None = None,
) -> TrainedModel:
    """Load a trained model from a run's best checkpoint, or from one checkpoint.

    Args:
        run: A run's folder, a checkpoint, a folder or URL that holds checkpoints, a sweep's folder for its winner, or
            "last" for the newest run.
        device: Where the model runs, such as "cuda" or "cuda:1". The default is the CPU; "auto" takes the fastest.
        trust: Whether the run's config may name any code, as with `--trust`.
        model: A newly built module, or a whole `Task`, to load the weights into in place of the one that the
            config names.

    Returns:
        The model in evaluation mode, with its classes and its preprocessing.

    Raises:
        InputError: If there is no valid checkpoint, or its config needs `trust` or cannot rebuild the model.
    """
    run = winner_if_sweep(expand_last(run) if isinstance(run, str) else str(run))
    try:
        return restore(best_checkpoint(run), origin_of(run), device=device, trust=trust, model=model)
    except InputError as error:
        error.args = (str(error).replace("add --trust", "pass trust=True"),)
        raise


def restore(
    checkpoint: Checkpoint,
    origin: Path | None,
    *,
    device: str | torch.device | None = None,
    trust: bool = False,
    model: nn.Module | None = None,
) -> TrainedModel:
    """Rebuild a checkpoint's task and load its weights.

    `origin` is the folder that the checkpoint came in, for the trust check. The other arguments are those of `load`.
    """
    target_device = find_device(device)
    info = checkpoint.info
    if isinstance(model, Task):
        groups = ["algorithm"]
    elif model is not None:
        groups = ["task", "algorithm"]
    else:
        groups = ["model", "task", "algorithm"]
    config = trusted_config(checkpoint, groups, origin, trust)
    if TARGET in info.preprocessing:  # a user's own preprocessor
        node = {TARGET: info.preprocessing[TARGET]}
        require_trusted({"preprocessor": node, "project_dir": checkpoint.config.get("project_dir")}, origin, trust)
    seed = checkpoint.config.get("seed", 0)
    weights = checkpoint
    for key in made_in_python(config.get("task") or {}):
        if key not in ("loss", "metrics"):
            raise _cannot_rebuild("task")
        config["task"] |= {key: None}  # predicting needs neither
        if key == "loss":
            weights = _WithoutLoss(**{field.name: getattr(checkpoint, field.name) for field in fields(checkpoint)})
    # Building seeds the global RNGs, which a program that only loads a model must not notice.
    with generators_kept():
        task = rebuild_task(config, seed, info, model)
        algorithms = in_rank_order(build_entries(config, "algorithm", Algorithm))
        surgery = {
            name: algorithm
            for name, algorithm in algorithms.items()
            if overriding([algorithm], Algorithm, "modify_model")
        }
        apply_model_surgery(task.model, surgery, seed)
        task.setup(info, None)
    load_trained(task, weights)
    return TrainedModel(task, info, target_device, surgery)


def trusted_config(checkpoint: Checkpoint, groups: Collection[str], origin: Path | None, trust: bool) -> Config:
    """Return these groups of the stored config, once they have passed the trust check.

    A group that a command does not build needs neither trust nor its code.
    """
    stored = copy.deepcopy(checkpoint.config)
    config: Config = {group: stored.get(group) for group in groups}
    for group in ("model", "task", "data"):
        if group in config and not _has_target(config[group]):
            raise _cannot_rebuild(group)
    if "algorithm" in config:
        algorithms = config["algorithm"] or {}
        config["algorithm"] = {name: node for name, node in algorithms.items() if _has_target(node)}
        for node in config["algorithm"].values():
            if TRUSTS_ANOTHER_RUN in node:  # only training opens that run
                node[TRUSTS_ANOTHER_RUN] = False
    require_trusted(config | {"project_dir": stored.get("project_dir")}, origin, trust)
    return config


def rebuild_task(config: Config, seed: int, info: DataInfo, model: nn.Module | None = None) -> Task:
    """Build the task, and its model unless one is given, without surgery or the trained weights."""
    if isinstance(model, Task):
        return model
    if model is None:
        targets.check(config["model"], "model", None)
        model = build_model(config, seed, info, restored=True)
    targets.check(config["task"], "task", None)
    return build_task(config, model, info)


def find_device(name: str | torch.device | None) -> torch.device:
    """Return the device of this name, after checking that it works. None is the CPU, and "auto" the fastest."""
    if name == "auto":
        name = accelerator(Settings())
    try:
        device = torch.device(name or "cpu")
    except RuntimeError:
        raise InputError(f"'{name}' is not a device. Use auto, cpu, cuda, cuda:1 or mps.") from None
    device_counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if device.type != "cpu" and (device.index or 0) >= device_counts.get(device.type, 0):
        raise InputError(f"torch finds no device '{name}'. Use auto or cpu.")
    if device.type == "cuda":
        require_driver()
        try_kernel(device)
    return device


def made_in_python(node: Config) -> list[str]:
    """Return the arguments for which a run from the Python API could store only a description."""
    return [key for key, value in node.items() if any(path.endswith(".python") for path in flatten(value, "_"))]


class _WithoutLoss(Checkpoint):
    """A checkpoint without the state of its loss, for a task that is rebuilt without that loss."""

    def task_state(self) -> dict[str, Any]:
        return {name: value for name, value in super().task_state().items() if not name.startswith("criterion.")}


def _has_target(node: object) -> bool:
    return isinstance(node, dict) and TARGET in node


def _cannot_rebuild(group: str) -> InputError:
    advice = {
        "model": "Open it in Python: trainctl.load(RUN, model=YourModel()).",
        "task": "Open it in Python: trainctl.load(RUN, model=YourTask(YourModel())).",
        "data": "Name data to evaluate, as in data=image_folder data.root=DIR, or use Trainer.evaluate.",
    }
    return InputError(f"This run was made in Python, so its config cannot rebuild its {group}. {advice[group]}")
