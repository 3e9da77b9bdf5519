"""Building a `Job` from a validated config. The order is seed, data, model, task, and then the rest."""

import dataclasses
from pathlib import Path
from typing import Any

from torch import nn

from trainctl.config import targets
from trainctl.config.groups import TARGET, Config
from trainctl.config.imports import locate
from trainctl.config.optimization import optimization
from trainctl.config.surgery_checks import check_starting_weights
from trainctl.core.data import DataModule
from trainctl.core.draws import seed_cpu
from trainctl.core.hooks import Algorithm, Callback, Logger
from trainctl.core.info import DataInfo
from trainctl.core.settings import Settings
from trainctl.core.task import Task
from trainctl.data.splits.dataset_contents import describe_contents
from trainctl.distributed.deferred import deferring, guarded
from trainctl.distributed.strategy import Strategy
from trainctl.engine.job import Job
from trainctl.models.published_preprocessing import attach_preprocessing
from trainctl.storage.run import sweep_split_by
from trainctl.utils.errors import InputError


def build_job(config: Config, settings: Settings, strategy: Strategy, resumed: DataInfo | None = None) -> Job:
    """Build a training job.

    Args:
        config: A validated config.
        settings: Its checked settings.
        strategy: This rank's strategy.
        resumed: The data's description in the checkpoint that will supply the weights, if there is one.
    """
    algorithms = build_entries(config, "algorithm", Algorithm)
    callbacks = build_entries(config, "callback", Callback)
    loggers = build_entries(config, "logger", Logger)
    with deferring(strategy.defers_init):  # the starting weights may be as large as the model
        optimizers, extra_algorithms, load_weights = optimization(config, fresh=resumed is None)
    if resumed is None:
        check_starting_weights(config, algorithms, load_weights)
    if settings.distributed.comm_hook:
        strategy.use_comm_hook(targets.bind(settings.distributed.comm_hook, "distributed.comm_hook"))

    data = build_data(config, settings.seed, strategy, resumed=resumed)
    if data.info.num_classes is None and targets.needs(config["model"], "model", "num_classes"):
        data.info.num_classes = data.count_classes()
    data.info.architecture = resumed.architecture if resumed else None
    with deferring(strategy.defers_init):
        model = build_model(config, settings.seed, data.info, restored=resumed is not None)
    architecture = getattr(model, "architecture", None)
    if isinstance(architecture, dict):
        data.info.architecture = architecture
    if resumed is None and "mean" in data.info.preprocessing:
        attach_preprocessing(model, config["model"])
    if load_weights:
        load_weights.lend_preprocessing(model)
    with guarded():
        data.adapt(model)
        describe_contents(data)
        task = build_task(config, model, data.info)
    algorithms |= extra_algorithms
    return Job(settings, task, data, optimizers, algorithms, callbacks, loggers, load_weights, config)


def build_data(
    config: Config,
    seed: int,
    strategy: Strategy,
    trained: DataInfo | None = None,
    resumed: DataInfo | None = None,
    checking: bool = False,
    evaluates_train: bool = False,
) -> DataModule:
    """Build the data module and set it up.

    Args:
        config: A validated config.
        seed: The run's seed.
        strategy: This rank's strategy.
        trained: The description of the training data, when a trained model is to be evaluated.
        resumed: The data's description in the checkpoint, when a run is resumed.
        checking: Whether the data is built for `trainctl check`.
        evaluates_train: Whether the trained model is to read the training split.
    """
    seed_cpu(seed)
    task_class = locate(config["task"][TARGET], f"task.{TARGET}") if TARGET in config.get("task", {}) else None
    data = targets.build(config["data"], "data", label_type=getattr(task_class, "label_type", None))
    _expect(data, DataModule, "data", " For a torch Dataset, use data=torch_dataset data.train._target_=...")
    data.resumed = resumed
    data.evaluates_train = evaluates_train
    data.checking = checking
    if config.get("output_dir"):
        data.split_by = sweep_split_by(Path(config["output_dir"]).parent)
    set_up(data, seed, strategy, trained)
    return data


def set_up(data: DataModule, seed: int, strategy: Strategy, trained: DataInfo | None = None) -> None:
    """Prepare and set up the data. `trained` describes the data of a model that is to be evaluated."""
    if stored_info := trained or data.resumed:
        data.split_by = stored_info.split_by
    data.copies = {}
    strategy.once_per_node(data.prepare)
    seed_cpu(seed)
    data.setup(seed, trained)
    # A user's module may have passed on `trained`, whose fingerprints are of the run's data and not of this.
    is_passed_on = trained is not None and data.info.fingerprints is trained.fingerprints
    fingerprints = {} if is_passed_on else dict(data.info.fingerprints)
    data.info = dataclasses.replace(data.info, split_by=data.split_by, fingerprints=fingerprints)
    for name in data.datasets:
        if name != "train" and not name.startswith(("val", "test")):
            raise InputError(f"The data has a split '{name}'. A split is 'train', or starts with 'val' or 'test'.")


def build_model(config: Config, seed: int, info: DataInfo, restored: bool = False) -> nn.Module:
    """Seed the RNG and build the model, with those facts about the data that its constructor takes.

    A model whose weights will come from a checkpoint is told that it is `restored`, so that it downloads none.
    """
    node = config["model"]
    takes_images = targets.needs(node, "model", "in_channels") and not targets.needs(node, "model", "vocab_size")
    if takes_images and info.preprocessing.get("type") == "text":
        raise InputError("The data is text, but the model takes images. Add model=small_text, or a model of your own.")
    if takes_images and info.preprocessing.get("type") == "row":
        raise InputError("The data is a table, but the model takes images. Add model=table_mlp, or one of your own.")
    if restored and node.get("pretrained") and node["_target_"].startswith("timm."):
        node = {**node, "pretrained": False}
    seed_cpu(seed)
    injected = info.offers() | {"restored": restored, "data_info": info}
    if info.architecture:
        injected["architecture"] = info.architecture
    return _expect(targets.build(node, "model", **injected), nn.Module, "model")


def build_task(config: Config, model: nn.Module, info: DataInfo) -> Task:
    """Build the task around `model`, with those facts about the data that its constructor takes."""
    return _expect(targets.build(config["task"], "task", model=model, **info.offers()), Task, "task")


def build_entries(config: Config, group: str, kind: type) -> dict[str, Any]:
    """Build each entry of a list group, such as `callback`, by name. Each must be an instance of `kind`."""
    return {
        name: _expect(targets.build(node, f"{group}.{name}"), kind, f"{group}.{name}")
        for name, node in config[group].items()
    }


def _expect(built: Any, kind: type, key: str, hint: str = "") -> Any:
    """Return `built`, or raise `InputError` if it is not an instance of `kind`."""
    if not isinstance(built, kind):
        wanted = "torch.nn.Module" if kind is nn.Module else f"trainctl.{kind.__name__}"
        raise InputError(f"'{key}._target_' must make a {wanted}, but made a {type(built).__name__}.{hint}")
    return built
