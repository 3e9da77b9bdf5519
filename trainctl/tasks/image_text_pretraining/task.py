"""A weighted mix of named losses."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainctl.core.batch import Batch
from trainctl.core.task import Loss, Stepper, Task
from trainctl.tasks.image_text_pretraining.objectives import ImageTextMatching, Objective
from trainctl.tasks.image_text_pretraining.pairs import PairBatch
from trainctl.utils.errors import InputError


class Pretraining(Task):
    """The loss is the sum over `objectives` of the weight times that objective's mean, and each mean is logged.

    An objective that is None or weighs 0 is not run.
    """

    loss_decomposes = True  # `train_step` and `derived` see to that

    def __init__(
        self, model: nn.Module, objectives: dict[str, Any], special_tokens: dict[str, int] | None = None
    ) -> None:
        super().__init__(model)
        if not hasattr(model, "encode") or not hasattr(model, "pooler"):
            raise InputError(f"task=pretraining needs model=vilt, not a {type(model).__name__}.")
        if special_tokens is None:
            raise InputError(
                "task=pretraining needs pairs without labels: data=image_text_table data.label_column=null."
            )
        for name, objective in objectives.items():
            if objective is not None and not isinstance(objective, Objective):
                raise InputError(f"'task.objectives.{name}' needs a _target_ that makes a trainctl.tasks.Objective.")
        self._active: dict[str, Objective] = {name: each for name, each in objectives.items() if each and each.weight}
        if not self._active:
            raise InputError("'task.objectives' has none with a weight above 0.")
        self.objectives = nn.ModuleDict(self._active)
        for objective in self._active.values():
            objective.build(model, special_tokens)
        self._matching = next((name for name, each in self._active.items() if isinstance(each, ImageTextMatching)), "")

    def networks(self) -> list[nn.Module]:
        return [getattr(self.model, "backbone", self.model)]  # the objectives call `encode`, not `forward`

    def train_step(self, step: Stepper, batch: Batch) -> None:
        """Each loss has a count of its own. Those of the whole step are taken first, so microbatches change nothing."""
        pairs = _pairs(batch)
        counts = [torch.ones_like(pairs.seeds), *(each.count(pairs) for each in self._active.values())]
        samples, *totals = step.sum(torch.stack([count.sum().float() for count in counts]))
        scales = {name: samples / (total + (total == 0)) for name, total in zip(self._active, totals, strict=True)}
        step.optimize((batch[0], batch[1] | {"scales": scales}))

    def forward(self, batch: Batch) -> Any:
        """Each objective's values by sample. For inputs alone: the logits of matching, else the pooled vector."""
        if batch[1] is None:
            pooled = self.model(**batch[0])
            return self._active[self._matching].get_submodule("fc")(pooled) if self._matching else pooled
        return {name: dict(objective(self.model, _pairs(batch))) for name, objective in self._active.items()}

    def loss(self, outputs: Mapping[str, Mapping[str, Tensor]], batch: Batch) -> Loss:
        pairs, terms = _pairs(batch), []
        for name, objective in self._active.items():
            if "loss" not in outputs[name]:
                raise InputError(f"The forward of 'task.objectives.{name}' must return a dict with 'loss'.")
            count = objective.count(pairs).sum()
            for key, values in outputs[name].items():
                self.log(f"{key}_{name}", values.sum(), count)
            scale = batch[1]["scales"][name] if "scales" in batch[1] else len(pairs.seeds) / (count + (count == 0))
            terms.append(objective.weight * scale * outputs[name]["loss"].sum())
        return Loss(torch.stack(terms).sum(), len(pairs.seeds))

    def derived(self, means: Mapping[str, float]) -> dict[str, float]:
        """The mix of the means, which unlike the mean of the batches' mixes does not depend on the batch size."""
        terms = [each.weight * means.get(f"loss_{name}", math.nan) for name, each in self._active.items()]
        # A mean over nothing is NaN too. That of the mix shows whether it was a fault.
        sound = math.isfinite(means.get("loss", math.nan))
        return {"loss": sum(term for term in terms if not math.isnan(term))} if sound else {}

    def count_tokens(self, batch: Batch) -> int:
        return int(batch[0]["attention_mask"].sum())

    def predict(self, outputs: Tensor, top_k: int = 1) -> list[dict[str, Any]]:
        if not self._matching:
            return super().predict(outputs, top_k)
        chances = outputs.float().softmax(1)[:, 1].tolist()
        return [
            {"prediction": "match" if each > 0.5 else "mismatch", "confidence": max(each, 1 - each)} for each in chances
        ]


def _pairs(batch: Batch) -> PairBatch:
    inputs, extras = batch
    return PairBatch(inputs, extras["wrong_text"], extras["has_wrong"], extras["seeds"])
