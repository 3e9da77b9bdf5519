"""Evaluating a checkpoint, or predicting with it, on its own data or on other data. Nothing in the run is changed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from trainctl.config.groups import Config
from trainctl.core.batch import Batch
from trainctl.core.data import DataModule
from trainctl.core.hooks import Callback
from trainctl.core.outputs import EvalReport, FinishedReport, OutputSpec
from trainctl.core.state import State
from trainctl.distributed.strategy import Strategy
from trainctl.distributed.topology import node_ranks
from trainctl.engine.evaluate import evaluate
from trainctl.engine.job import Job
from trainctl.engine.precompute import precompute
from trainctl.engine.predict import predict_split
from trainctl.engine.setup import PreparedJob, prepare_job
from trainctl.engine.weights import load_trained
from trainctl.inference.model import joined_row
from trainctl.inference.predict.command import with_target_columns
from trainctl.inference.predict.results import Predictions
from trainctl.inference.predict.rows import ORIGIN, Row
from trainctl.runner.evaluation_job import EvaluationPlan, build_evaluation_job, plan_evaluation
from trainctl.runner.mistakes import SampleFiles, evaluate_and_list
from trainctl.runner.supervise import on_ranks
from trainctl.runtime.cuda import claim
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log


@dataclass
class Scores:
    """The result of `trainctl eval`."""

    metrics: dict[str, float]
    reports: dict[str, FinishedReport]
    """By split. There are none unless the task has an `eval_report`."""


def score(
    run: str,
    arguments: list[str],
    split: str | None = None,
    trust: bool = False,
    output: Path | None = None,
    samples: SampleFiles | None = None,
) -> Scores:
    """Evaluate a run's best checkpoint. The first arguments are those of `plan_evaluation`.

    `output` is a file that the caller means to write. `samples` says where the results of single samples go.
    """
    written = [*filter(None, [output]), *(samples.paths() if samples else ())]
    config, plan = plan_evaluation(run, arguments, split, trust, written)
    places = node_ranks(plan.settings, alone=True)
    if samples:
        if len(places) > 1:
            raise InputError("--samples and --report take one device. Leave out 'devices'.")
        return _score_by_sample(config, plan, samples)
    score_rank = partial(_score_rank, plan=plan)
    if len(places) > 1:
        return on_ranks(config, plan.settings, places, score_rank)
    claim(places[0].device)
    return score_rank(config, Strategy(places[0].device))


@contextmanager
def trained_job(config: Config, plan: EvaluationPlan) -> Iterator[tuple[PreparedJob, list[str]]]:
    """Yield the job on one device, with the checkpoint's weights and ready to evaluate, and the splits to evaluate."""
    device = node_ranks(plan.settings, alone=True)[0].device
    claim(device)
    strategy = Strategy(device)
    job, splits = build_evaluation_job(config, strategy, plan)
    with prepare_job(job, strategy, splits[0], fresh=False) as prepared:
        load_trained(job.task, plan.checkpoint, other_task=plan.other_task)
        precompute(prepared, splits)
        yield prepared, splits


@contextmanager
def predicting_on_split(
    run: str, arguments: list[str], split: str, top_k: int, trust: bool = False, output: Path | None = None
) -> Iterator[Predictions]:
    """Yield the predictions for a split of the run's own data, on one device. Read their rows within the context."""
    config, plan = plan_evaluation(run, arguments, split, trust, [output] if output else [])
    device = node_ranks(plan.settings, alone=True)[0].device
    claim(device)
    strategy = Strategy(device)
    job, splits = build_evaluation_job(config, strategy, plan)
    job.task.require_predictions()
    with prepare_job(job, strategy, splits[0], fresh=False) as prepared:
        load_trained(job.task, plan.checkpoint, other_task=plan.other_task)
        outputs = job.task.output_spec()
        rows = _split_rows(prepared, splits, outputs, top_k)
        folder = _common_folder(job.data, splits) if outputs.is_drawn else None
        yield Predictions(outputs, rows, job.task, plan.checkpoint.info, folder)


def _common_folder(data: DataModule, splits: list[str]) -> Path | None:
    """Return the deepest folder that has all the files by which the samples are named, if there is one."""
    samples = ((split, index) for split in splits for index in range(data.info.sizes.get(split) or 0))
    try:
        return Path(
            os.path.commonpath({Path(str(data.describe_sample(*sample)["input"])).parent for sample in samples})
        )
    except ValueError:  # there are none, or only some are absolute
        return None


def _split_rows(prepared: PreparedJob, splits: list[str], outputs: OutputSpec, top_k: int) -> Iterator[Row]:
    data = prepared.job.data
    for name in splits:
        for index, row in enumerate(predict_split(prepared, name, top_k)):
            shown = data.describe_sample(name, index)
            if len(splits) > 1:
                shown["split"] = name
            origin = data.origin(name, index) if outputs.is_drawn else None
            yield joined_row(shown, with_target_columns(row, outputs)) | ({ORIGIN: origin} if origin else {})


class _Reports(Callback):
    """Fills a report of the task's for each split."""

    def __init__(self, splits: list[str]) -> None:
        self._splits = splits
        self._reports: dict[str, EvalReport | None] = {}

    def on_eval_batch(self, state: State, split: str, batch: Batch, outputs: Any) -> None:
        if split not in self._reports:
            self._reports[split] = state.task.eval_report()
        report = self._reports[split]
        if report is not None:
            report.update(outputs, batch)

    def merged(self, job: Job, strategy: Strategy) -> dict[str, FinishedReport]:
        """Join the reports of all ranks. Every rank calls this, also one that had no samples."""
        finished = {}
        for split in self._splits:
            report = self._reports.get(split) or job.task.eval_report()
            if report is not None:
                finished[split] = report.merged(strategy.gather(report.counts()))
        return finished


def _score_rank(config: Config, strategy: Strategy, plan: EvaluationPlan) -> Scores:
    job, splits = build_evaluation_job(config, strategy, plan)
    reports = _Reports(splits)
    job.callbacks["reports"] = reports
    _announce(job, splits, plan)
    metrics = evaluate(job, strategy, splits, plan.checkpoint, other_task=plan.other_task)
    return Scores(metrics, reports.merged(job, strategy))


def _score_by_sample(config: Config, plan: EvaluationPlan, files: SampleFiles) -> Scores:
    with trained_job(config, plan) as (prepared, splits):
        job = prepared.job
        reports = _Reports(splits)
        job.callbacks["reports"] = reports
        _announce(job, splits, plan)
        metrics = evaluate_and_list(
            prepared, splits, replace(files, title=f"{files.title}, step {plan.checkpoint.step:,}")
        )
        return Scores(metrics, reports.merged(job, prepared.strategy))


def _announce(job: Job, splits: list[str], plan: EvaluationPlan) -> None:
    sizes = job.data.info.sizes
    counted = {split: f" ({size:,} sample{'s' * (size > 1)})" for split, size in sizes.items() if size}
    names = [split + counted.get(split, "") for split in splits]
    log.info(f"Scoring step {plan.checkpoint.step:,} on {', '.join(names)}.")
    for kind in ("val", "test"):
        limit = getattr(plan.settings.debug, f"limit_{kind}_batches")
        if limit and any(split.partition("_")[0] == kind for split in splits):
            log.info(f"Only part is scored, since debug.limit_{kind}_batches is {limit}.")
