"""`trainctl.Trainer`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Unpack

import torch
from torch import nn
from torch.optim import Optimizer

from trainctl.api import data as given_data
from trainctl.api import parts, snapshot
from trainctl.api.data import Data, Splits
from trainctl.api.global_state import interruptible, preserve_global_state
from trainctl.api.model_config import data_node
from trainctl.api.options import Options, defaults, overlaid
from trainctl.api.prediction import Unlabelled
from trainctl.api.spec import TrainerSpec
from trainctl.config import targets
from trainctl.core.data import DataModule
from trainctl.core.hooks import Algorithm, Callback, Logger, Schedule
from trainctl.core.schema import PositiveInt, absolute, coerce
from trainctl.core.settings import Debug
from trainctl.core.task import Task
from trainctl.data.splits.dataset_contents import describe_contents
from trainctl.distributed.process_group import join_ranks
from trainctl.distributed.strategy import Strategy
from trainctl.engine.evaluate import evaluate
from trainctl.engine.loop import fit
from trainctl.engine.predict import predict_split
from trainctl.engine.run_context import RunContext, opened
from trainctl.engine.setup import prepare_job
from trainctl.engine.weights import load_trained
from trainctl.loading.loaders import DataLoaders
from trainctl.loading.streams import size_of
from trainctl.models.published_preprocessing import attach_preprocessing
from trainctl.runner.observers import add_observers
from trainctl.runner.resume_checks import review, review_data
from trainctl.storage.checkpoint import Checkpoint
from trainctl.storage.locate import find
from trainctl.storage.run import read_summary
from trainctl.tasks.supervised.base import Supervised
from trainctl.tasks.supervised.classification import Classification
from trainctl.utils.errors import InputError
from trainctl.utils.secrets import conceal

Split = Literal["val", "test"]


class Trainer:
    """Trains `model` in place with the engine of `trainctl fit`, and writes the same run folder.

    `model` is a `Task`, or a plain module: a classifier, unless `loss` is something other than cross-entropy. Data is
    a Dataset, a DataLoader or a tuple of tensors; `train_data` may be a `DataModule` with all the splits. `optimizer`
    is a class, a `functools.partial` of one, or ready built. What is left out has the command line's default, and
    `options` are its config keys.
    """

    def __init__(
        self,
        model: nn.Module,
        train_data: Data | DataModule | None = None,
        eval_data: Splits | None = None,
        *,
        test_data: Splits | None = None,
        classes: Sequence[str] | None = None,
        loss: Callable[..., torch.Tensor] | None = None,
        metrics: Sequence[Any] | Mapping[str, Any] | None = None,
        optimizer: Callable[..., Optimizer] | Optimizer | Mapping[str, Optimizer] | None = None,
        scheduler: Schedule | None = None,
        algorithms: Iterable[Algorithm] | Mapping[str, Algorithm] = (),
        callbacks: Iterable[Callback] | Mapping[str, Callback] = (),
        loggers: Iterable[Logger] | Mapping[str, Logger] | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._data = given_data.as_module(train_data, eval_data, test_data, classes)
        self._classes = None if classes is None else [str(name) for name in classes]
        schedule = parts.as_schedule(scheduler)
        self._spec = TrainerSpec(
            parts.as_task(model, loss, metrics),
            data_node(train_data),
            parts.as_optimizer(optimizer, schedule),
            schedule,
            parts.named(algorithms, Algorithm, "algorithm"),
            parts.named(callbacks, Callback, "callback"),
            parts.named(parts.default_loggers() if loggers is None else loggers, Logger, "logger"),
            options,
        )
        self._data_seed: int | None = None  # that the data was set up with
        self._last: tuple[RunContext, int | None] | None = None  # the newest fit's run, and its step if it ended well
        self._begun_in: Path | None = None  # the folder of the newest fit that got as far as the model
        self._busy = False

    @property
    def task(self) -> Task:
        return self._spec.task

    @property
    def model(self) -> nn.Module:
        return self._spec.task.model

    @property
    def output_dir(self) -> Path | None:
        """The run's folder. Unless it was named, `fit` makes it."""
        return self._spec.settings.output_dir

    def fit(self, *, resume_from: str | os.PathLike[str] | None = None, **options: Unpack[Options]) -> dict[str, Any]:
        """Train, on from where `output_dir` stands, and return the run's summary. `options` change the trainer's.

        `resume_from` is a checkpoint of another run, for a new `output_dir` to go on from. The model is left with
        the last step's weights, averaged if an algorithm averages them.
        """
        before, self._spec = self._spec, self._spec.changed(options)
        if self._begun_in not in (None, self.output_dir) and resume_from is None and "load_weights" not in options:
            self._spec = self._spec.changed({"load_weights": None})  # a new run starts from the model as it stands
        try:
            with self._working() as strategy, interruptible(quiet=strategy.rank > 0):
                return self._fit(strategy, None if resume_from is None else _full_checkpoint(resume_from))
        except InputError:
            # Refused options are not kept. A folder is, if the run has begun in it.
            self._spec = before.changed({"output_dir": self._begun_in} if self._begun_in else {})
            raise

    def evaluate(self, data: Data | DataModule | Split = "val") -> dict[str, float]:
        """Score the model as it stands: on the trainer's own splits of that kind, or on `data`, which counts as val."""
        with self._working() as strategy:
            settings = self._spec.settings
            if isinstance(data, str):
                module, splits = self._own_splits(data)
            else:
                given = data if isinstance(data, DataModule) else given_data.as_module(None, data, None, self._classes)
                if given is None:
                    raise InputError("'data' must be val, test or the data to score, not None.")
                given_data.set_up(module := given, settings.seed, strategy, self._data.info if self._data else None)
                splits = [name for name in module.datasets if name != "train"]
            if not splits:
                raise InputError("The data module has no val or test split to score.")
            with self._spec.job(module, not self._begun_in, debug=Debug()) as job:
                return evaluate(job, strategy, splits)

    def predict(self, inputs: Data | torch.Tensor | Split, top_k: int = 1) -> list[dict[str, Any]]:
        """A row for each sample, in order. Labels may be missing; inputs are as the model takes them."""
        top_k = coerce(top_k, PositiveInt, "top_k")
        with self._working() as strategy:
            settings = self._spec.settings
            if isinstance(inputs, str):
                module, splits = self._own_splits(inputs)
            else:
                module, splits = Unlabelled(inputs, self._data, self._classes, self._batch_width(strategy)), ["test"]
                if size_of(module.datasets["test"]) == 0:
                    return []
            size = settings.microbatch_size if isinstance(settings.microbatch_size, int) else None
            changes: dict[str, Any] = {"debug": Debug(), "eval_batch_size": settings.eval_batch_size or size}
            with (
                self._spec.job(module, not self._begun_in, **changes) as job,
                prepare_job(job, strategy, splits[0]) as prepared,
            ):
                return [row for split in splits for row in predict_split(prepared, split, top_k)]

    def save_checkpoint(self, path: str | os.PathLike[str]) -> Path:
        """Write the model as it stands to a checkpoint folder. Straight after `fit`, training can go on from it."""
        if "://" in str(path):
            raise InputError("save_checkpoint writes to a local folder. For a URL, set checkpoint={'dir': URL}.")
        folder = absolute(path).resolve()
        with self._working() as strategy:
            last = self._last and self._last[0].store.newest()
            if last and snapshot.holds(self.task, last):
                snapshot.save_copy(last, folder, strategy)
            elif self._data is None:
                raise InputError("A checkpoint describes the model's data, so the trainer needs some.")
            else:
                split = next(iter(self._data.datasets))
                with (
                    self._spec.job(self._data, not self._begun_in) as job,
                    prepare_job(job, strategy, split) as prepared,
                ):
                    snapshot.save_weights(prepared, folder)
        return folder

    def _fit(self, strategy: Strategy, branch_from: str | None) -> dict[str, Any]:
        data = self._data
        if data is None or "train" not in data.datasets:
            raise InputError("There is nothing to train on. Give the trainer 'train_data'.")
        given_data.refuse_idle_settings(data, self._spec.settings)
        if type(self.task) is Classification and self.task.criterion is None:
            given_data.refuse_regression(self._example(strategy))
        with opened(self._spec.config(), strategy, branch_from) as context:
            spec = self._spec = self._spec.changed({"output_dir": context.folder})
            checkpoint = context.resume_point()
            work_left = checkpoint is None or self._review(context, checkpoint, data)
            if work_left:
                review_data(checkpoint.info if checkpoint else None, data.info)
            try:
                with spec.job(data, fresh=checkpoint is None, trains=True) as job:
                    if work_left:
                        add_observers(job, strategy)
                        fit(job, context, checkpoint)
                        strategy.all_gather_scalars()  # rank 0 has published the last checkpoint
                        checkpoint = context.store.newest()
                    else:
                        with prepare_job(job, strategy, fresh=False):
                            pass  # for the surgery that the saved weights need
            finally:
                if context.begun:
                    self._begun_in, self._last = context.folder, (context, None)
            if checkpoint:
                load_trained(self.task, checkpoint)
                self._begun_in, self._last = context.folder, (context, checkpoint.step)
        return strategy.run_on_rank_zero(lambda: read_summary(context.folder) or {})

    def _review(self, context: RunContext, checkpoint: Checkpoint, data: DataModule) -> bool:
        left_here = self._last and (self._last[0].run_id, self._last[1]) == (checkpoint.run_id, checkpoint.step)
        if left_here and not snapshot.holds(self.task, checkpoint):
            raise InputError(
                "The model's weights have changed since the last fit, and going on with its run would undo that. "
                "To train on from these weights, start a new run: fit(output_dir=...)."
            )
        if checkpoint.info.split_by != data.split_by:  # a run from format 1 keeps its hold-out and its preprocessing
            data.resumed = checkpoint.info
            self._set_up_data(context.strategy)
        stored = overlaid(defaults(), conceal(checkpoint.config, replace=False))
        return review(self._spec.config(), self._spec.settings, context, checkpoint, stored, lambda: data.info)

    @contextmanager
    def _working(self) -> Iterator[Strategy]:
        """With the ranks joined and the data set up. The caller's random generators are left as they were."""
        if self._busy:
            raise InputError(
                "The trainer is at work. From a callback, use state.request_save() or state.try_forward()."
            )
        self._busy, settings = True, self._spec.settings
        try:
            with join_ranks(settings) as strategy, preserve_global_state(self.task, strategy.device):
                if self._data is not None and self._data_seed != settings.seed:
                    self._set_up_data(strategy)
                if size := given_data.loader_batch_size(self._data):
                    self._spec = self._spec.changed({"batch_size": self._spec.options.get("batch_size", size)})
                if hook := self._spec.options.get("distributed", {}).get("comm_hook"):
                    strategy.use_comm_hook(hook if callable(hook) else targets.bind(hook, "distributed.comm_hook"))
                yield strategy
        finally:
            self._busy = False

    def _set_up_data(self, strategy: Strategy) -> None:
        assert self._data is not None
        seed = self._spec.settings.seed
        given_data.set_up(self._data, seed, strategy)
        if "mean" in self._data.info.preprocessing:
            attach_preprocessing(self.model, {})
        self._data.adapt(self.model)
        describe_contents(self._data)
        self._data_seed = seed

    def _own_splits(self, kind: str) -> tuple[DataModule, list[str]]:
        if kind not in ("val", "test"):
            raise InputError(f"'{kind}' is not val or test. For files and text, use trainctl.load(RUN).predict.")
        splits = [name for name in (self._data.datasets if self._data else ()) if name.startswith(kind)]
        if self._data is None or not splits:
            key = "eval_data" if kind == "val" else "test_data"
            raise InputError(f"The trainer has no {kind} data. Give it '{key}', or pass the data here.")
        return self._data, splits

    def _example(self, strategy: Strategy) -> Any:
        assert self._data is not None
        with closing(DataLoaders(self._data, replace(self._spec.settings, debug=Debug()), strategy)) as loaders:
            return self._data.transform(loaders.example(next(iter(self._data.datasets))).batch, None)

    def _batch_width(self, strategy: Strategy) -> int | None:
        """How many parts the task's batches have, or None if they are not tuples."""
        if isinstance(self.task, Supervised) or self._data is None:
            return 2
        return len(example) if isinstance(example := self._example(strategy), tuple | list) else None


def _full_checkpoint(place: str | os.PathLike[str]) -> str:
    found = find(os.fspath(place))
    checkpoint = found if isinstance(found, Checkpoint) else found.newest(lambda checkpoint: checkpoint.full)
    if checkpoint is None or not checkpoint.full:
        raise InputError(f"{place} holds no training state. To start from its weights, use load_weights.")
    return checkpoint.location
