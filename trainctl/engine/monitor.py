"""Working out, before the first step, what "best" means for a job."""

import re

from trainctl.core.ranking import Ranking
from trainctl.engine.evaluate import Evaluator
from trainctl.engine.setup import PreparedJob
from trainctl.utils.errors import InputError, suggest

_LOWER = re.compile(r"loss|error|perplexity|(?<![a-z])(mse|rmse|mae|ppl|wer|cer|fid)(?![a-z])")
_HIGHER = re.compile(r"acc|auc|auroc|precision|recall|(?<![a-z])(f1|r2|iou|map|bleu|dice)(?![a-z])")


def ranking_for(prepared: PreparedJob, evaluator: Evaluator) -> Ranking:
    """Return an empty ranking by the monitored metric, having checked that the job will report it."""
    settings = prepared.state.settings
    task = prepared.state.task
    splits = prepared.loaders.splits("val")
    metric = settings.monitor.metric
    mode: str | None = settings.monitor.mode
    if metric is None:
        if not splits:
            return Ranking(None)
        default_metric, default_mode = task.monitor
        metric = default_metric.replace("val/", f"{splits[0]}/", 1)
        mode = mode or default_mode

    split, _, name = metric.partition("/")
    logged, computed = evaluator.names() if splits else ([], {})
    # A torchmetric may yield several values, whose names show only once it is computed.
    is_reported = name in logged or any(name == key or name.startswith(f"{key}_") for key in computed)
    if split != "train" and not (split in splits and is_reported):
        options = [f"{val_split}/{key}" for val_split in splits for key in (*logged, *computed)]
        why = "" if splits else "There is no validation data. "
        raise InputError(
            f"'monitor.metric': this job has no '{metric}'. {why}{suggest(metric, [*options, 'train/loss'])}"
        )

    mode = mode or _infer_mode(name, computed.get(name))
    if mode is None:
        raise InputError(f"Set 'monitor.mode' to min or max, to say which way '{metric}' is better.")
    return Ranking(metric, mode, settings.checkpoint.top_k)


def _infer_mode(name: str, torchmetric: object) -> str | None:
    """Return `min` or `max`, from what the torchmetric declares or else from the name. None if neither tells."""
    higher_is_better = getattr(torchmetric, "higher_is_better", None)
    if higher_is_better is not None:
        return "max" if higher_is_better else "min"
    if _LOWER.search(name.lower()):
        return "min"
    return "max" if _HIGHER.search(name.lower()) else None
