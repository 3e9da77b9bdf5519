"""Scoring a checkpoint, on its own data or on other data. Nothing in the run is changed."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from trainctl.config import overrides, targets
from trainctl.config.build import build_data, build_entries
from trainctl.config.compose import recompose
from trainctl.config.groups import TARGET
from trainctl.config.validate import check_settings
from trainctl.core.data import DataModule
from trainctl.core.errors import InputError
from trainctl.core.hooks import Algorithm
from trainctl.core.messages import log
from trainctl.core.settings import Debug, Settings
from trainctl.engine.evaluate import evaluate
from trainctl.engine.job import Job
from trainctl.inference.confusion import Confusions
from trainctl.loading.streams import size_of
from trainctl.runner.restore import admitted, find_device, rebuild_task
from trainctl.runtime.device import accelerator
from trainctl.runtime.parallel import Parallel
from trainctl.storage.checkpoint import Checkpoint
from trainctl.storage.locate import best_checkpoint, origin_of

_LIMITS = ("debug.limit_val_batches", "debug.limit_test_batches")
_ACTING = (
    *("data", "task", "seed", "batch_size", "eval_batch_size", "microbatch_size", "accelerator", "devices"),
    *("precision", "compile", "deterministic", "channels_last", "cudnn_benchmark", "tf32"),
    *("loader.num_workers", "loader.pin_memory", *_LIMITS),
)
_FIXED = ("data.image_size", "data.augment", "data.mean", "data.std", "data.channels", "task.train_metrics")


@dataclass
class Scores:
    checkpoint: Checkpoint
    metrics: dict[str, float]
    confusions: Confusions


def score(run: str, arguments: list[str], split: str | None = None, trust: bool = False) -> Scores:
    """`split` is `val`, `test` or the name of one set. By default it is the one that `arguments` name, else `val`."""
    keys = [overrides.parse(argument).key for argument in arguments]
    _refuse_idle(keys, arguments)
    checkpoint = best_checkpoint(run)
    replaced = [group for group in ("data", "task") if group in keys or f"{group}.{TARGET}" in keys]
    groups = [group for group in ("data", "model", "task", "algorithm") if group not in replaced]
    stored = checkpoint.config | dict.fromkeys(replaced, {}) | admitted(checkpoint, groups, origin_of(run), trust)
    composed = recompose(stored, arguments)
    config, trained = composed.config, checkpoint.info
    settings, device = _on_one_device(check_settings(config), checkpoint, keys)
    settings = _with_limits(settings, keys)
    targets.check(config["task"], "task", None, composed.invented)
    targets.check(config["data"], "data", (), composed.invented)

    parallel = Parallel(device)
    data = build_data(config, settings.seed, parallel, trained)
    splits = _choose_splits(data, split, keys, settings)
    if data.info.classes is None:
        data.info.classes, data.info.num_classes = trained.classes, trained.num_classes
    task, confusions = rebuild_task(config, checkpoint.config.get("seed", 0), trained), Confusions()
    algorithms = build_entries(config, "algorithm", Algorithm)
    job = Job(settings, task, data, algorithms=algorithms, callbacks={"confusions": confusions}, config=config)
    return Scores(checkpoint, evaluate(job, parallel, splits, checkpoint), confusions)


def _under(key: str, *parents: str) -> bool:
    return any(key == parent or key.startswith(f"{parent}.") for parent in parents)


def _refuse_idle(keys: list[str], arguments: list[str]) -> None:
    for key, argument in zip(keys, arguments, strict=True):
        if _under(key, "model", "algorithm", *_FIXED):
            raise InputError(f"'{argument}' cannot change a trained model: it keeps its layers and its preprocessing.")
        if not _under(key, *_ACTING):
            raise InputError(f"'{argument}' has no effect on eval, which takes keys under: {', '.join(_ACTING)}.")


def _on_one_device(settings: Settings, checkpoint: Checkpoint, keys: list[str]) -> tuple[Settings, torch.device]:
    """The run's kind of device and its precision where this machine has that kind, so that the numbers repeat."""
    layout, changes = checkpoint.progress["layout"], dict[str, Any]()
    several = len(settings.devices) > 1 if isinstance(settings.devices, list) else settings.devices != 1
    if "devices" in keys and several:
        raise InputError("eval runs on one device. To choose which, type devices=[1].")
    try:
        kind = accelerator(settings)
    except InputError:
        if "accelerator" in keys:
            raise
        kind = accelerator(Settings())
    if kind != layout["device"] and "precision" not in keys:
        changes["precision"] = "auto"
    if layout["ranks"] > 1 and settings.microbatch_size is None:  # a whole batch may not fit on one device
        changes["microbatch_size"] = math.ceil(settings.batch_size / layout["ranks"])
    index = settings.devices[0] if "devices" in keys and isinstance(settings.devices, list) else 0
    device = find_device(f"cuda:{index}" if kind == "cuda" else kind)
    return replace(settings, devices=1, num_nodes=1, strategy="auto", **changes), device


def _with_limits(settings: Settings, keys: list[str]) -> Settings:
    """The run's limits under `debug` hold on its own data, where they decide the numbers that it logged."""
    debug, own_data = settings.debug, not any(_under(key, "data") for key in keys)
    limits = {}
    for key in (*_LIMITS, "debug.overfit_batches"):
        name = key.removeprefix("debug.")
        if (limit := getattr(debug, name)) and (own_data or key in keys):
            limits[name] = limit
    return replace(settings, debug=Debug(**limits))


def _choose_splits(data: DataModule, asked: str | None, keys: list[str], settings: Settings) -> list[str]:
    if settings.debug.overfit_batches:
        log.warning("This run has debug.overfit_batches, so its first training batches are scored.")
        return ["val"]
    names = [name for name, dataset in data.datasets.items() if name != "train" and size_of(dataset) != 0]
    typed = [kind for kind in ("val", "test") if any(_under(key, f"data.{kind}") for key in keys)]
    for wanted in [[asked]] if asked else [typed, ["val"], ["test"]]:
        if found := [name for name in names if name in wanted or name[:3] in wanted or name[:4] in wanted]:
            return found
    if names:
        raise InputError(f"The data has no split '{asked}'. It has: {', '.join(names)}.")
    raise InputError("The data has no validation or test split. Name one, as with data.val=... or data.root=...")
