"""From RUN to its trained model. Only the checkpoint is read: no training data, starting weights or hub."""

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
from trainctl.config.trust import admit
from trainctl.core.draws import generators_kept
from trainctl.core.hooks import Algorithm, overriding
from trainctl.core.info import DataInfo
from trainctl.core.settings import Settings
from trainctl.core.task import Task
from trainctl.engine.job import in_rank_order
from trainctl.engine.weights import apply_model_surgery, load_trained
from trainctl.inference.model import TrainedModel
from trainctl.runtime.cuda import require_driver, try_kernel
from trainctl.runtime.device import accelerator
from trainctl.storage.checkpoint import Checkpoint
from trainctl.storage.locate import best_checkpoint, origin_of
from trainctl.utils.errors import InputError


def load(
    run: str | Path,
    *,
    device: str | torch.device | None = None,
    trust: bool = False,
    model: nn.Module | None = None,
) -> TrainedModel:
    """The model of a run's best checkpoint, or of the checkpoint that `run` is, in evaluation mode.

    `device` is the CPU unless named; "auto" takes the fastest. `trust` lets the run's config name any code.
    `model` is a newly built module, or a whole `Task`, to fill in place of the one that the config names.
    """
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
    chosen, info = find_device(device), checkpoint.info
    supplied = ("model", "task") if isinstance(model, Task) else ("model",) if model is not None else ()
    groups = [group for group in ("model", "task", "algorithm") if group not in supplied]
    config = trusted_config(checkpoint, groups, origin, trust)
    if TARGET in info.preprocessing:  # a user's own preprocessor
        node = {TARGET: info.preprocessing[TARGET]}
        admit({"preprocessor": node, "project_dir": checkpoint.config.get("project_dir")}, origin, trust)
    seed, source = checkpoint.config.get("seed", 0), checkpoint
    for key in made_in_python(config.get("task") or {}):
        if key not in ("loss", "metrics"):
            raise _unnamed("task")
        config["task"] |= {key: None}  # predicting needs neither
        if key == "loss":
            source = _WithoutLoss(**{each.name: getattr(checkpoint, each.name) for each in fields(checkpoint)})
    # Building seeds the global generators, which a program that only opens a model must not notice.
    with generators_kept():
        task = rebuild_task(config, seed, info, model)
        algorithms = in_rank_order(build_entries(config, "algorithm", Algorithm))
        surgery = {name: each for name, each in algorithms.items() if overriding([each], Algorithm, "modify_model")}
        apply_model_surgery(task.model, surgery, seed)
        task.setup(info, None)
    load_trained(task, source)
    return TrainedModel(task, info, chosen, surgery)


def trusted_config(checkpoint: Checkpoint, groups: Collection[str], origin: Path | None, trust: bool) -> Config:
    """The stored `groups`, safe to build. What a command does not build needs neither trust nor its code."""
    stored = copy.deepcopy(checkpoint.config)
    config: Config = {group: stored.get(group) for group in groups}
    for group in ("model", "task", "data"):
        if group in config and not _is_named(config[group]):
            raise _unnamed(group)
    if "algorithm" in config:
        config["algorithm"] = {name: node for name, node in (config["algorithm"] or {}).items() if _is_named(node)}
    admit(config | {"project_dir": stored.get("project_dir")}, origin, trust)
    return config


def rebuild_task(config: Config, seed: int, info: DataInfo, model: nn.Module | None = None) -> Task:
    """Before surgery, and without the trained weights."""
    if isinstance(model, Task):
        return model
    if model is None:
        targets.check(config["model"], "model", None)
        model = build_model(config, seed, info, restored=True)
    targets.check(config["task"], "task", None)
    return build_task(config, model, info)


def find_device(name: str | torch.device | None) -> torch.device:
    if name == "auto":
        name = accelerator(Settings())
    try:
        device = torch.device(name or "cpu")
    except RuntimeError:
        raise InputError(f"'{name}' is not a device. Use auto, cpu, cuda, cuda:1 or mps.") from None
    present = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if device.type != "cpu" and (device.index or 0) >= present.get(device.type, 0):
        raise InputError(f"torch finds no device '{name}'. Use auto or cpu.")
    if device.type == "cuda":
        require_driver()
        try_kernel(device)
    return device


def made_in_python(node: Config) -> list[str]:
    """The arguments for which a run from the Python API could store only a description."""
    return [key for key, value in node.items() if any(path.endswith(".python") for path in flatten(value, "_"))]


class _WithoutLoss(Checkpoint):
    def task_state(self) -> dict[str, Any]:
        return {name: value for name, value in super().task_state().items() if not name.startswith("criterion.")}


def _is_named(node: object) -> bool:
    return isinstance(node, dict) and TARGET in node


def _unnamed(group: str) -> InputError:
    advice = {
        "model": "Open it in Python: trainctl.load(RUN, model=YourModel()).",
        "task": "Open it in Python: trainctl.load(RUN, model=YourTask(YourModel())).",
        "data": "Name data to score, as in data=image_folder data.root=DIR, or use Trainer.evaluate.",
    }
    return InputError(f"This run was made in Python, so its config cannot rebuild its {group}. {advice[group]}")
