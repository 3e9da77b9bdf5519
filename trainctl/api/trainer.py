"""`trainctl.Trainer`, the Python interface to the engine."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Unpack

import torch
from torch import nn
from torch.optim import Optimizer

from trainctl.api import data as api_data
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
from trainctl.engine.job import Job
from trainctl.engine.loop import fit
from trainctl.engine.predict import predict_split
from trainctl.engine.run_context import RunContext, opened
from trainctl.engine.setup import prepare_job
from trainctl.engine.weights import load_trained
from trainctl.loading.loaders import DataLoaders
from trainctl.loading.streams import size_of
from trainctl.models.published_preprocessing import attach_preprocessing
from trainctl.runner.history import remember_run
from trainctl.runner.observers import add_observers
from trainctl.runner.resume_checks import review, review_data
from trainctl.storage.checkpoint import Checkpoint
from trainctl.storage.locate import find
from trainctl.storage.run import read_summary, what_is_saved
from trainctl.tasks.supervised.base import Supervised
from trainctl.tasks.supervised.classification import Classification
from trainctl.utils.errors import InputError, OutOfTime, Stopped
from trainctl.utils.messages import log
from trainctl.utils.secrets import conceal

Split = Literal["val", "test"]


class Trainer:
    """The engine of `trainctl fit`, for objects built in Python.

    It trains `model` in place and writes the same run folder. An omitted argument has the command line's default.

    Args:
        model: A `Task`, or a plain module. A plain module is a classifier, unless `loss` is something other than
            cross-entropy or NLL.
        train_data: A Dataset, a DataLoader, a tuple of tensors or arrays, or a `DataModule` with all the splits.
        eval_data: The validation data: the same except a `DataModule`, or a dict of several by name.
        test_data: The test data, in the same forms as `eval_data`.
        classes: The class names, by index. The default is the dataset's `classes`, or else numbers.
        loss: Called as `loss(outputs, targets)`. Only for a plain module.
        metrics: Torchmetrics, or short names for a classifier, in a list or a dict by name. Only for a plain module.
        optimizer: An optimizer class, a `functools.partial` of one, or a built optimizer. A task with several takes a
            dict of built ones, by the names of its parameter sets.
        scheduler: The learning-rate schedule.
        algorithms: A list, or a dict by name.
        callbacks: A list, or a dict by name.
        loggers: A list, or a dict by name. It replaces the default CSV and TensorBoard loggers.
        **options: Config keys of the command line, such as `max_duration="10ep"`. A group of keys is a dict.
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
        self._data = api_data.as_module(train_data, eval_data, test_data, classes)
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
        self._data_seed: int | None = None  # the seed that the data was set up with
        # The latest fit's run, and its last step if it succeeded.
        self._last_fit: tuple[RunContext, int | None] | None = None
        self._started_folder: Path | None = None  # of the latest fit that got far enough to change the model
        self._is_running = False

    @property
    def task(self) -> Task:
        """The task that was passed as `model`, or the one that wraps a plain module."""
        return self._spec.task

    @property
    def model(self) -> nn.Module:
        """The task's model."""
        return self._spec.task.model

    @property
    def output_dir(self) -> Path | None:
        """The run's folder. If none was given, it is None until `fit` creates one."""
        return self._spec.settings.output_dir

    def fit(self, *, resume_from: str | os.PathLike[str] | None = None, **options: Unpack[Options]) -> dict[str, Any]:
        """Train the model, resuming the run in `output_dir` if there is one.

        The model is left with the last step's weights, averaged if an algorithm averages them.

        Args:
            resume_from: Another run, or a checkpoint of one, for a new `output_dir` to continue from.
            **options: Config keys that change the trainer's, for this call and later ones.

        Returns:
            The run's summary, as in its `summary.json`. If the call ended at `time_limit`, its `status` is "stopped",
            and another call goes on from there.
        """
        previous_spec = self._spec
        self._spec = self._spec.changed(options)
        if (
            self._started_folder not in (None, self.output_dir)
            and resume_from is None
            and "load_weights" not in options
        ):
            self._spec = self._spec.changed({"load_weights": None})  # a new run starts from the current weights
        try:
            with self._running() as strategy, interruptible(quiet=strategy.rank > 0):
                return self._fit(strategy, None if resume_from is None else _full_checkpoint(resume_from))
        except InputError:
            # Roll back the refused options, but keep the folder if a run has started in it.
            self._spec = previous_spec.changed({"output_dir": self._started_folder} if self._started_folder else {})
            raise

    def evaluate(self, data: Data | DataModule | Split = "val") -> dict[str, float]:
        """Evaluate the model with its current weights.

        Args:
            data: "val" or "test" for the trainer's own splits of that kind, a `DataModule` for all its splits but
                `train`, or other data, which is reported as `val`.

        Returns:
            The metrics by name, such as `val/loss`.
        """
        with self._running() as strategy:
            settings = self._spec.settings
            if isinstance(data, str):
                module, splits = self._splits_of_kind(data)
            else:
                new_data = data if isinstance(data, DataModule) else api_data.as_module(None, data, None, self._classes)
                if new_data is None:
                    raise InputError("'data' must be val, test or the data to evaluate on, not None.")
                module = new_data
                api_data.set_up(module, settings.seed, strategy, self._data.info if self._data else None)
                splits = [name for name in module.datasets if name != "train"]
            if not splits:
                raise InputError("The data module has no val or test split to evaluate on.")
            with self._spec.job(module, not self._started_folder, debug=Debug()) as job:
                return evaluate(job, strategy, splits)

    def predict(self, inputs: Data | torch.Tensor | Split, top_k: int = 1) -> list[dict[str, Any]]:
        """Predict with the model's current weights.

        Args:
            inputs: A tensor of shape (samples, ...), a Dataset or a DataLoader, with inputs as the model takes them
                and with or without labels. "val" or "test" selects the trainer's own splits of that kind.
            top_k: How many of the likeliest classes to give for each sample.

        Returns:
            A dict for each sample, in order, as from the task's `predict`.
        """
        top_k = coerce(top_k, PositiveInt, "top_k")
        with self._running() as strategy:
            settings = self._spec.settings
            if isinstance(inputs, str):
                module, splits = self._splits_of_kind(inputs)
            else:
                module = Unlabelled(inputs, self._data, self._classes, self._batch_parts(strategy))
                splits = ["test"]
                if size_of(module.datasets["test"]) == 0:
                    return []
            size = settings.microbatch_size if isinstance(settings.microbatch_size, int) else None
            changes: dict[str, Any] = {"debug": Debug(), "eval_batch_size": settings.eval_batch_size or size}
            with (
                self._spec.job(module, not self._started_folder, **changes) as job,
                prepare_job(job, strategy, splits[0]) as prepared,
            ):
                return [row for split in splits for row in predict_split(prepared, split, top_k)]

    def save_checkpoint(self, path: str | os.PathLike[str]) -> Path:
        """Write the model's current weights to a checkpoint folder.

        If they are still the weights that `fit` left, the checkpoint holds the training state too and can be resumed.

        Args:
            path: The local folder to write.

        Returns:
            The folder's absolute path.
        """
        if "://" in str(path):
            raise InputError("save_checkpoint writes to a local folder. For a URL, set checkpoint={'dir': URL}.")
        folder = absolute(path).resolve()
        with self._running() as strategy:
            last = self._last_fit[0].store.newest() if self._last_fit else None
            if last and snapshot.holds(self.task, last):
                snapshot.save_copy(last, folder, strategy)
            elif self._data is None:
                raise InputError("A checkpoint describes the model's data, so the trainer needs some.")
            else:
                split = next(iter(self._data.datasets))
                with (
                    self._spec.job(self._data, not self._started_folder) as job,
                    prepare_job(job, strategy, split) as prepared,
                ):
                    snapshot.save_weights(prepared, folder)
        return folder

    def _fit(self, strategy: Strategy, branch_from: str | None) -> dict[str, Any]:
        """Open the run, train for whatever duration is left, load the final weights, and return the summary."""
        data = self._data
        if data is None or "train" not in data.datasets:
            raise InputError("There is nothing to train on. Give the trainer 'train_data'.")
        api_data.refuse_ignored_settings(data, self._spec.settings)
        if type(self.task) is Classification and self.task.criterion is None:
            api_data.refuse_regression(self._example(strategy))
        with opened(self._spec.config(), strategy, branch_from) as context:
            self._spec = self._spec.changed({"output_dir": context.folder})
            spec = self._spec
            checkpoint = context.resume_point()
            work_left = checkpoint is None or self._review_resume(context, checkpoint, data)
            if work_left:
                review_data(checkpoint.info if checkpoint else None, data.info)
            try:
                with spec.job(data, fresh=checkpoint is None, trains=True) as job:
                    if work_left:
                        add_observers(job, strategy)
                        if context.run:
                            remember_run(context.folder)
                        _fit_until_time_limit(job, context, checkpoint)
                        strategy.all_gather_scalars()  # a barrier: wait for rank 0 to publish the last checkpoint
                        checkpoint = context.store.newest()
                    else:
                        with prepare_job(job, strategy, fresh=False):
                            pass  # this applies the model surgery that the saved weights need
            except Stopped:
                if context.run:
                    log.info(f"Stopped. {what_is_saved(context.run.summary)} To go on, fit with the same output_dir.")
                raise
            finally:
                if context.begun:
                    self._started_folder = context.folder
                    self._last_fit = (context, None)
            if checkpoint:
                load_trained(self.task, checkpoint)
                self._started_folder = context.folder
                self._last_fit = (context, checkpoint.step)
        return strategy.run_on_rank_zero(lambda: read_summary(context.folder) or {})

    def _review_resume(self, context: RunContext, checkpoint: Checkpoint, data: DataModule) -> bool:
        """Check that the run can resume from `checkpoint`, and return whether any training is left."""
        is_from_last_fit = False
        if self._last_fit is not None:
            last_context, last_step = self._last_fit
            is_from_last_fit = last_context.run_id == checkpoint.run_id and last_step == checkpoint.step
        if is_from_last_fit and not snapshot.holds(self.task, checkpoint):
            raise InputError(
                "The model's weights have changed since the last fit, and resuming its run would undo that. "
                "To train from these weights, start a new run: fit(output_dir=...)."
            )
        if checkpoint.info.split_by != data.split_by:  # a run from format 1 keeps its hold-out and its preprocessing
            data.resumed = checkpoint.info
            self._set_up_data(context.strategy)
        stored = overlaid(defaults(), conceal(checkpoint.config, replace=False))
        return review(self._spec.config(), self._spec.settings, context, checkpoint, stored, lambda: data.info)

    @contextmanager
    def _running(self) -> Iterator[Strategy]:
        """Join the ranks and set up the data for one public call, and restore the caller's RNG state afterwards."""
        if self._is_running:
            raise InputError(
                "The trainer is already running. From a callback, use state.request_save() or state.try_forward()."
            )
        self._is_running = True
        settings = self._spec.settings
        try:
            with join_ranks(settings) as strategy, preserve_global_state(self.task, strategy.device):
                if self._data is not None and self._data_seed != settings.seed:
                    self._set_up_data(strategy)
                if size := api_data.loader_batch_size(self._data):
                    self._spec = self._spec.changed({"batch_size": self._spec.options.get("batch_size", size)})
                if hook := self._spec.options.get("distributed", {}).get("comm_hook"):
                    strategy.use_comm_hook(hook if callable(hook) else targets.bind(hook, "distributed.comm_hook"))
                yield strategy
        finally:
            self._is_running = False

    def _set_up_data(self, strategy: Strategy) -> None:
        """Set up the data with the current seed, adapt it to the model, and fingerprint its splits."""
        assert self._data is not None
        seed = self._spec.settings.seed
        api_data.set_up(self._data, seed, strategy)
        if "mean" in self._data.info.preprocessing:
            attach_preprocessing(self.model, {})
        self._data.adapt(self.model)
        describe_contents(self._data)
        self._data_seed = seed

    def _splits_of_kind(self, kind: str) -> tuple[DataModule, list[str]]:
        """Return the trainer's data module, and the names of its "val" or "test" splits."""
        if kind not in ("val", "test"):
            raise InputError(f"'{kind}' is not val or test. For files and text, use trainctl.load(RUN).predict.")
        datasets = self._data.datasets if self._data else {}
        splits = [name for name in datasets if name.startswith(kind)]
        if self._data is None or not splits:
            key = "eval_data" if kind == "val" else "test_data"
            raise InputError(f"The trainer has no {kind} data. Give it '{key}', or pass the data here.")
        return self._data, splits

    def _example(self, strategy: Strategy) -> Any:
        """Return an example batch of the first split, after the data module's `transform`."""
        assert self._data is not None
        with closing(DataLoaders(self._data, replace(self._spec.settings, debug=Debug()), strategy)) as loaders:
            return self._data.transform(loaders.example(next(iter(self._data.datasets))).batch, None)

    def _batch_parts(self, strategy: Strategy) -> int | None:
        """Return how many parts the task's batches have, or None if they are not tuples."""
        if isinstance(self.task, Supervised) or self._data is None:
            return 2
        example = self._example(strategy)
        return len(example) if isinstance(example, tuple | list) else None


def _fit_until_time_limit(job: Job, context: RunContext, checkpoint: Checkpoint | None) -> None:
    """Train, and at `time_limit` return as if the run had ended, since the program itself is not meant to stop."""
    try:
        fit(job, context, checkpoint)
    except OutOfTime as stop:
        context.update(status="stopped")
        if context.run:
            saved = what_is_saved(context.run.summary)
            log.info(f"Stopped at time_limit={stop.limit}. {saved} To go on, fit with the same output_dir.")


def _full_checkpoint(path: str | os.PathLike[str]) -> str:
    """Return the location of the checkpoint at `path`, or of a run's newest one. It must hold the training state."""
    source = find(os.fspath(path))
    checkpoint = source if isinstance(source, Checkpoint) else source.newest(lambda checkpoint: checkpoint.full)
    if checkpoint is None or not checkpoint.full:
        raise InputError(f"{path} holds no training state. To start from its weights, use load_weights.")
    return checkpoint.location
