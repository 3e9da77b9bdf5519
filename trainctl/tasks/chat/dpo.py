"""Direct preference optimisation (arXiv 2305.18290)."""

from collections.abc import Mapping
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from torch import nn

from trainctl.core.batch import Batch
from trainctl.core.generative import Generation
from trainctl.core.schema import Positive, Range
from trainctl.core.task import Loss, Passes
from trainctl.data.chat.packing import PackedBatch
from trainctl.tasks.chat.base import ChatTask
from trainctl.tasks.chat.reference import Reference
from trainctl.utils.errors import InputError


class DPO(ChatTask):
    """Raises the likelihood of each chosen reply over that of the rejected one, relative to the starting model.

    The model's own dropout is turned off, since the reference is taken without it. For the arguments that are not
    listed, see `ChatTask`.

    Args:
        beta: The scale of the rewards. A higher one keeps the model closer to the reference.
        loss: `sigmoid` is DPO's own, `hinge` that of arXiv 2309.06657, and `ipo` that of arXiv 2310.12036.
        label_smoothing: For `sigmoid`, the fraction of the preferences that are taken to be wrong.
    """

    takes_preferences = True
    loss_decomposes = True
    loss_options = ("beta", "loss", "label_smoothing")

    def __init__(
        self,
        model: nn.Module,
        beta: Positive = 0.1,
        loss: Literal["sigmoid", "hinge", "ipo"] = "sigmoid",
        label_smoothing: Annotated[float, Range(0, 0.49)] = 0.0,
        prompts: list[str] | None = None,
        generation: Generation | None = None,
        exact_match_after: str | None = None,
    ) -> None:
        super().__init__(model, prompts, generation, exact_match_after)
        if label_smoothing and loss != "sigmoid":
            raise InputError("'task.label_smoothing' would do nothing. It needs task.loss=sigmoid.")
        self.beta = beta
        self.kind = loss
        self.label_smoothing = label_smoothing
        self.reference = Reference()
        _turn_off_dropout(model)

    def precompute(self, passes: Passes) -> None:
        self.reference.fill(self.model, passes, lambda batch: _by_reply(self(batch), batch))

    def loss(self, outputs: torch.Tensor, batch: Batch) -> Loss:
        """Return the summed loss and the number of pairs, and log the rewards.

        Args:
            outputs: The log-probability of each target, of shape (targets,).
            batch: A `PackedBatch` of preferences.
        """
        log_ratios = _by_reply(outputs, batch) - self.reference(batch.keys)
        rewards = self.beta * log_ratios
        margins = rewards[:, 0] - rewards[:, 1]
        if self.kind == "hinge":
            losses = F.relu(1 - margins)
        elif self.kind == "ipo":
            per_token = log_ratios / _by_reply(torch.ones_like(outputs), batch)
            losses = (per_token[:, 0] - per_token[:, 1] - 1 / (2 * self.beta)) ** 2
        else:
            losses = -(1 - self.label_smoothing) * F.logsigmoid(margins) - self.label_smoothing * F.logsigmoid(-margins)

        pairs = len(margins)
        self.log("reward_accuracy", (margins > 0).sum(), pairs)
        self.log("reward_margin", margins.sum(), pairs)
        self.log("chosen_reward", rewards[:, 0].sum(), pairs)
        self.log("rejected_reward", rewards[:, 1].sum(), pairs)
        return Loss(losses.sum(), pairs)

    def derived(self, means: Mapping[str, float]) -> dict[str, float]:
        """Return nothing, since this loss has no perplexity."""
        return {}


def _by_reply(values: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
    """Sum a value of each target over each pair's chosen and rejected reply, into the shape (pairs, 2)."""
    groups = torch.arange(2 * len(batch.keys), device=values.device)
    # Unlike `index_add`, this sums in the same order every time on a GPU.
    return torch.where(batch.target_groups == groups[:, None], values, 0).sum(1).view(-1, 2)


def _turn_off_dropout(model: nn.Module) -> None:
    """Turn off all dropout but the adapters', which is there only if it was asked for."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        for attribute, value in vars(module).items():
            if "dropout" in attribute and isinstance(value, float):
                setattr(module, attribute, 0.0)
