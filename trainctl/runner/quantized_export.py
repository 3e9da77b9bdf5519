"""The work of `export --int8`: calibrate on training samples, and score both files on the validation split."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from trainctl.core.batch import Batch, length
from trainctl.core.task import Task
from trainctl.engine.evaluate import Evaluator
from trainctl.engine.precompute import precompute
from trainctl.engine.setup import PreparedJob
from trainctl.inference.destination import staged, writing
from trainctl.inference.export.command import export_graph, quiet_exporter
from trainctl.inference.export.formats import Reloaded, open_onnx
from trainctl.inference.export.int8 import quantize, seconds_per_run
from trainctl.inference.export.signature import Signature
from trainctl.inference.model import TrainedModel
from trainctl.runner.evaluate import trained_job
from trainctl.runner.evaluation_job import plan_evaluation
from trainctl.storage.checkpoint import Checkpoint
from trainctl.storage.files import to_json
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log
from trainctl.utils.tables import aligned
from trainctl.utils.tree import map_tensors, tensors_in

CALIBRATION_SAMPLES = 256
_BATCH_SIZE = 16
_SETTINGS = ["accelerator=cpu", "precision=fp32", "channels_last=false", f"eval_batch_size={_BATCH_SIZE}"]
_NOTABLE_LOSS = 0.02  # as a share of the fp32 score


def export_int8(run: str, trust: bool, trained: TrainedModel, checkpoint: Checkpoint, target: Path) -> None:
    """Write a quantised ONNX file with its description, and log its size, speed and score beside those of fp32."""
    signature = Signature(trained)
    config, plan = plan_evaluation(run, _SETTINGS, "train", trust, [target])
    with (
        trained_job(config, replace(plan, checkpoint=checkpoint)) as (prepared, _),
        tempfile.TemporaryDirectory(prefix="trainctl-fp32-") as folder,
        staged(target) as temporary,
    ):
        _require_scorable(prepared, trained, signature)
        files = {"fp32": Path(folder, target.name), "int8": temporary}
        description = export_graph(trained, checkpoint, "onnx", files["fp32"])
        batches = prepared.loaders.sample(CALIBRATION_SAMPLES, _BATCH_SIZE)
        calibration = [signature.inputs_in(prepared.prepare_for_evaluation(batch)) for batch in batches]
        with quiet_exporter("The model cannot be quantised"):
            quantize(files["fp32"], temporary, calibration)
            sessions = {name: open_onnx(path) for name, path in files.items()}
        metric, mode = _metric(prepared, checkpoint)
        results = {
            name: {
                "bytes": sum(file.stat().st_size for file in files[name].parent.iterdir()),
                "samples_per_second": length(calibration[0]) / seconds_per_run(session, calibration[0]),
                "score": _score(prepared, signature, session, metric) if metric else None,
            }
            for name, session in sessions.items()
        }
        description["quantization"] = {
            "calibration_samples": sum(map(length, calibration)),
            "metric": metric,
            **results,
        }
        with writing(target):
            temporary.with_name(f"{temporary.name}.json").write_text(to_json(description), "utf-8", "backslashreplace")
    _log_comparison(results, metric, mode)


def _require_scorable(prepared: PreparedJob, trained: TrainedModel, signature: Signature) -> None:
    """Refuse a job whose evaluation computes anything but what the file does, since that could not score the file."""
    state = prepared.state
    spec = trained.task.export_spec()
    refusal = InputError(f"--int8 cannot score a file for {type(trained.task).__name__}. Export it without --int8.")
    if not state.stacked_batches or (spec and spec.examples is None):
        raise refusal
    exported = tensors_in(signature.outputs(signature.inputs_in(state.example)))
    evaluated = tensors_in(state.try_forward(state.example))
    if spec:  # the file is the model alone, without what the task adds
        if len(exported) > 1:
            raise refusal
    elif [tensor.shape for tensor in exported] != [tensor.shape for tensor in evaluated]:
        raise refusal


def _metric(prepared: PreparedJob, checkpoint: Checkpoint) -> tuple[str | None, str]:
    """Return the run's monitored metric and its mode, or else the validation loss. Without validation it is None."""
    splits = prepared.loaders.splits("val")
    ranking = checkpoint.progress["ranking"]
    if str(ranking["metric"]).partition("/")[0] in splits:
        return ranking["metric"], ranking["mode"]
    return f"{splits[0]}/loss" if splits else None, "min"


def _score(prepared: PreparedJob, signature: Signature, session: Reloaded, metric: str) -> float:
    split = metric.partition("/")[0]
    precompute(prepared, [split])
    evaluator = Evaluator(prepared)
    with _computed_by(session, signature, prepared):
        return evaluator([split])[metric]


@contextmanager
def _computed_by(session: Reloaded, signature: Signature, prepared: PreparedJob) -> Iterator[None]:
    """Have the file compute the task's outputs, or its model's if the task exports only that."""
    task: Task = prepared.state.task
    template = prepared.state.try_forward(prepared.state.example)

    def task_outputs(batch: Batch) -> Any:
        outputs = iter(session(signature.inputs_in(batch)))
        return map_tensors(lambda _: next(outputs), template)

    def model_outputs(inputs: torch.Tensor) -> torch.Tensor:
        return session(dict.fromkeys(signature.axes, inputs))[0]

    module, forward = (task.model, model_outputs) if task.export_spec() else (task, task_outputs)
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]


def _log_comparison(results: dict[str, dict[str, Any]], metric: str | None, mode: str) -> None:
    table = [["", "MB", "samples/s", *filter(None, [metric])]]
    for name, result in results.items():
        score = [f"{result['score']:.4f}"] if metric else []
        table.append([name, f"{result['bytes'] / 1e6:,.2f}", f"{result['samples_per_second']:,.1f}", *score])
    log.info("\n".join(aligned(table)))
    if metric is None:
        log.warning("The run has no validation data, so what the quantisation costs is not known.")
        return
    exact, quantized = (result["score"] for result in results.values())
    worsening = exact - quantized if mode == "max" else quantized - exact
    if not worsening <= _NOTABLE_LOSS * abs(exact):
        log.warning(f"In 8 bits {metric} is worse by {worsening:.4f}. This model may be better served in fp32.")
