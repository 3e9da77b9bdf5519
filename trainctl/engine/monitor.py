"""Working out, before the first step, what "best" means for a job."""

import re

from trainctl.core.ranking import Ranking
from trainctl.engine.evaluate import Evaluator
from trainctl.engine.setup import PreparedJob
from trainctl.utils.errors import InputError, suggest

_LOWER = re.compile(r"loss|error|perplexity|(?<![a-z])(mse|rmse|mae|ppl|wer|cer|fid)(?![a-z])")
_HIGHER = re.compile(r"acc|auc|auroc|precision|recall|(?<![a-z])(f1|r2|iou|map|bleu|dice)(?![a-z])")


def ranking_for(prepared: PreparedJob, evaluator: Evaluator) -> Ranking:
    settings, task, splits = prepared.state.settings, prepared.state.task, prepared.loaders.splits("val")
    metric, mode, top_k = settings.monitor.metric, settings.monitor.mode, settings.checkpoint.top_k
    if metric is None:
        if not splits:
            return Ranking(None)
        metric = task.monitor[0].replace("val/", f"{splits[0]}/", 1)
        mode = mode or task.monitor[1]  # type: ignore[assignment]

    split, _, name = metric.partition("/")
    logged, computed = evaluator.names() if splits else ([], {})
    # A torchmetric may yield several values, whose names show only once it is computed.
    known = split in splits and (name in logged or any(name == key or name.startswith(f"{key}_") for key in computed))
    if not known and split != "train":
        options = [f"{each}/{name}" for each in splits for name in (*logged, *computed)]
        why = "" if splits else "There is no validation data. "
        raise InputError(
            f"'monitor.metric': this job has no '{metric}'. {why}{suggest(metric, [*options, 'train/loss'])}"
        )

    higher = getattr(computed.get(name), "higher_is_better", None)
    if higher is None:
        higher = False if _LOWER.search(name.lower()) else True if _HIGHER.search(name.lower()) else None
    if mode is None and higher is None:
        raise InputError(f"Set 'monitor.mode' to min or max, to say which way '{metric}' is better.")
    return Ranking(metric, mode or ("max" if higher else "min"), top_k)
