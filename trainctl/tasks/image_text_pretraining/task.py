"""The pre-training task, whose loss is a weighted sum of named objectives."""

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
    """Pre-training on image-text pairs without labels.

    The loss is the weighted sum of the objectives' means, and each mean is logged.

    Args:
        model: A model with `encode` and `pooler`, such as ViLT.
        objectives: Each `Objective`, by name. One that is None or has weight 0 is not run.
        special_tokens: Each special token's id, by its text. Image-text data without labels supplies it.
    """

    loss_decomposes = True  # ensured by `train_step` and `derived`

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
        self._active: dict[str, Objective] = {
            name: objective for name, objective in objectives.items() if objective and objective.weight
        }
        if not self._active:
            raise InputError("'task.objectives' has none with a weight above 0.")
        self.objectives = nn.ModuleDict(self._active)
        for objective in self._active.values():
            objective.build(model, special_tokens)
        matching_names = [name for name, objective in self._active.items() if isinstance(objective, ImageTextMatching)]
        self._matching = matching_names[0] if matching_names else ""

    def networks(self) -> list[nn.Module]:
        return [getattr(self.model, "backbone", self.model)]  # the objectives call `encode`, not `forward`

    def train_step(self, step: Stepper, batch: Batch) -> None:
        """Scale each objective by its count over the whole step, then update.

        Each objective has a count of its own. All-reducing them first makes the update independent of microbatches.
        """
        pairs = _pair_batch(batch)
        counts = [torch.ones_like(pairs.seeds), *(objective.count(pairs) for objective in self._active.values())]
        samples, *totals = step.sum(torch.stack([count.sum().float() for count in counts]))
        scales = {name: samples / _nonzero(total) for name, total in zip(self._active, totals, strict=True)}
        step.optimize((batch[0], batch[1] | {"scales": scales}))

    def forward(self, batch: Batch) -> Any:
        """Run each objective, or only the model if the batch has no second part.

        Args:
            batch: `(inputs, extras)`. The inputs are the model's keyword arguments, each of shape (batch, ...). The
                extras are the other fields of `PairBatch`, or None in prediction.

        Returns:
            For each objective by name, a dict of values of shape (batch,). In prediction, the matching logits of shape
            (batch, 2), or the pooled vector of shape (batch, hidden) if there is no matching objective.
        """
        if batch[1] is None:
            pooled = self.model(**batch[0])
            return self._active[self._matching].get_submodule("fc")(pooled) if self._matching else pooled
        return {name: dict(objective(self.model, _pair_batch(batch))) for name, objective in self._active.items()}

    def loss(self, outputs: Mapping[str, Mapping[str, Tensor]], batch: Batch) -> Loss:
        """Log each objective's values, and return the weighted sum of their losses."""
        pairs = _pair_batch(batch)
        terms = []
        for name, objective in self._active.items():
            if "loss" not in outputs[name]:
                raise InputError(f"The forward of 'task.objectives.{name}' must return a dict with 'loss'.")
            count = objective.count(pairs).sum()
            for key, values in outputs[name].items():
                self.log(f"{key}_{name}", values.sum(), count)
            scale = batch[1]["scales"][name] if "scales" in batch[1] else len(pairs.seeds) / _nonzero(count)
            terms.append(objective.weight * scale * outputs[name]["loss"].sum())
        return Loss(torch.stack(terms).sum(), len(pairs.seeds))

    def derived(self, means: Mapping[str, float]) -> dict[str, float]:
        """Recompute `loss` as the weighted sum of the objectives' means.

        Unlike the mean of the batches' losses, this does not depend on the batch size.
        """
        # An objective's mean is also NaN when its count is 0, so only the total loss shows a real failure.
        if not math.isfinite(means.get("loss", math.nan)):
            return {}
        terms = [objective.weight * means.get(f"loss_{name}", math.nan) for name, objective in self._active.items()]
        return {"loss": sum(term for term in terms if not math.isnan(term))}

    def count_tokens(self, batch: Batch) -> int:
        return int(batch[0]["attention_mask"].sum())

    def predict(self, outputs: Any, top_k: int = 1) -> list[dict[str, Any]]:
        """Return whether each text matches its image, or the pooled vector if there is no matching objective.

        The outputs for a split's samples are the objectives' values, of which a row has the losses.
        """
        if isinstance(outputs, Mapping):
            return super().predict({f"loss_{name}": values["loss"] for name, values in outputs.items()})
        if not self._matching:
            return super().predict(outputs, top_k)
        probabilities = outputs.float().softmax(1)[:, 1].tolist()
        return [{"prediction": "match" if p > 0.5 else "mismatch", "confidence": max(p, 1 - p)} for p in probabilities]


def _nonzero(count: Tensor) -> Tensor:
    """Replace a count of 0 with 1, so that it can be a divisor, without reading it from the device."""
    return count.masked_fill(count == 0, 1)


def _pair_batch(batch: Batch) -> PairBatch:
    inputs, extras = batch
    return PairBatch(inputs, extras["wrong_text"], extras["has_wrong"], extras["seeds"], extras.get("normalization"))
