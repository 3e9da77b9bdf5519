"""Turning a trainer's arguments into a job for the engine, and into the config that records it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from trainctl.algorithms.weights.freeze import Freeze
from trainctl.api import model_config, parts
from trainctl.api.object_config import function_node, object_node
from trainctl.api.optimizers import ReadyOptimizers
from trainctl.api.options import defaults, with_options
from trainctl.config.finetuning import Finetuning
from trainctl.config.groups import Config
from trainctl.config.optimization import optimization
from trainctl.config.surgery_checks import check_starting_weights
from trainctl.config.validate import section
from trainctl.core.averages import Averages
from trainctl.core.data import DataModule
from trainctl.core.hooks import Algorithm, Callback, Logger, Schedule, overriding
from trainctl.core.settings import Settings
from trainctl.core.task import Task
from trainctl.engine.job import Job, in_rank_order
from trainctl.engine.weights import apply_model_surgery
from trainctl.runner.resources import connect_algorithms
from trainctl.utils.errors import InputError
from trainctl.utils.secrets import conceal

_OBJECT_ARGUMENTS = (
    "train_data",
    "eval_data",
    "test_data",
    "loss",
    "optimizer",
    "scheduler",
    "algorithms",
    "callbacks",
)
_GROUPING_KEYS = ("param_groups", "layer_decay", "decay_norm_and_bias")


@dataclass(frozen=True)
class TrainerSpec:
    """The objects and options that a `Trainer` was given."""

    task: Task
    data_node: Config
    optimizer: Callable[..., Optimizer] | ReadyOptimizers
    schedule: Schedule
    algorithms: dict[str, Algorithm]
    callbacks: dict[str, Callback]
    loggers: dict[str, Logger]
    options: Mapping[str, Any]
    """The options as the user gave them, including any objects."""

    def __post_init__(self) -> None:
        for schema in (Settings, Finetuning):
            section(schema, self._keys)  # raises if an option is invalid
        grouping = [key for key in _GROUPING_KEYS if self._keys[key] != defaults()[key]]
        if grouping and isinstance(self.optimizer, ReadyOptimizers):
            raise InputError(
                f"'{grouping[0]}' cannot regroup a ready optimizer. Pass it unbuilt, as functools.partial(SGD, lr=0.1)."
            )

    @cached_property
    def settings(self) -> Settings:
        return section(Settings, self._keys)

    def changed(self, options: Mapping[str, Any]) -> TrainerSpec:
        """Return a copy with `options` applied. A section such as `checkpoint` keeps the keys that are not named."""
        merged = dict(self.options)
        for key, value in options.items():
            grouped = isinstance(defaults().get(key), dict) and isinstance(value, Mapping)
            merged[key] = {**merged.get(key, {}), **value} if grouped else value
        return replace(self, options=merged)

    def config(self) -> Config:
        """Describe the objects as they are now, so that a change to one shows in the config of the next fit."""
        ready = isinstance(self.optimizer, ReadyOptimizers)
        paths = {key: getattr(self.settings, key) for key in ("output_dir", "project_dir")}
        config = {
            **self._keys,
            **{key: str(path) if path else None for key, path in paths.items()},
            "task": parts.task_node(self.task),
            "model": model_config.model_node(self.task.model, self._surgery()),
            "data": self.data_node,
            "optimizer": self.optimizer.node() if ready else function_node(self.optimizer),  # type: ignore[union-attr]
            "scheduler": object_node(self.schedule),
            "algorithm": {name: object_node(part) for name, part in self.algorithms.items()},
            "callback": {name: parts.observer_node(part) for name, part in self.callbacks.items()},
            "logger": {name: parts.observer_node(part) for name, part in self.loggers.items()},
        }
        return conceal(config)

    @contextmanager
    def job(self, data: DataModule, fresh: bool, trains: bool = False, **changes: Any) -> Iterator[Job]:
        """Yield a job for the engine, and afterwards undo its temporary changes to the user's objects.

        Args:
            data: The job's data.
            fresh: Whether the model has yet to get the weights of `load_weights`.
            trains: Whether the job is for training, which adds the callbacks, loggers and implied algorithms.
            **changes: Settings to replace for this job only.
        """
        config = self.config()
        task = self.task
        ready = self.optimizer if isinstance(self.optimizer, ReadyOptimizers) else None
        finetuning = {key: self.options[key] for key in Finetuning.__annotations__ if key in self.options}
        unbuilt = parts.default_part("optimizer", "adamw") if ready else self.optimizer
        plan, implied, load_weights = optimization(config | finetuning, fresh, unbuilt, self.schedule)  # type: ignore[arg-type]
        if fresh and trains:
            check_starting_weights(config, self.algorithms, load_weights)
        task.averages = Averages()
        with ExitStack() as stack:
            stack.callback(model_config.remember, task.model, config["model"], self._surgery())
            stack.callback(task.zero_grad)
            if self.settings.shards_model:  # sharding cannot be undone, so it is done to a copy
                apply_model_surgery(task.model, in_rank_order(self.algorithms), self.settings.seed)
                task = copy.deepcopy(task)
            settings = replace(self.settings, **changes)
            job = Job(settings, task, data, ready or plan, self.algorithms, load_weights=load_weights, config=config)
            if trains:
                job = replace(job, algorithms=self.algorithms | implied, callbacks=self.callbacks, loggers=self.loggers)
                connect_algorithms(job.algorithms, data)
                freeze = implied.get("freeze")
                if isinstance(freeze, Freeze):
                    stack.callback(freeze.release)
                    freeze.modify_model(task.model)  # the engine does surgery once, but this is undone after each fit
                if ready:
                    stack.callback(ready.release)
            yield job

    @cached_property
    def _keys(self) -> Config:
        """The default config keys, with the options applied."""
        start = defaults() | {"name": type(self.task.model).__name__.lower(), "project_dir": str(Path.cwd())}
        return with_options(start, self.options, _OBJECT_ARGUMENTS)

    def _surgery(self) -> Config:
        """Return the nodes of the algorithms that modify the model."""
        return {
            name: object_node(algorithm)
            for name, algorithm in self.algorithms.items()
            if overriding([algorithm], Algorithm, "modify_model")
        }
