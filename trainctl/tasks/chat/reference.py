"""The reference of DPO: the log-probabilities that the starting model gives to each reply."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from trainctl.core.task import Passes
from trainctl.data.chat.packing import PackedBatch
from trainctl.distributed.shards import whole
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log
from trainctl.utils.text import plural

_MAX_KEPT_FRACTION = 0.25  # of the model's weights. Keeping more would be keeping a second model


class Reference(nn.Module):
    """A table of log-probabilities by each pair's hash, which every checkpoint holds.

    Where only adapters are trained, it also keeps their starting values, so that it can add any pair later.
    """

    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("keys", torch.zeros(0, dtype=torch.int64), persistent=False)  # sorted
        self.register_buffer("values", torch.zeros(0, 2), persistent=False)
        self._starting_weights: dict[str, torch.Tensor] = {}

    def forward(self, keys: torch.Tensor) -> torch.Tensor:
        """Return the chosen and the rejected reply's log-probability for each pair, of shape (pairs, 2).

        They are 0 for the trial passes that come before `fill`, and NaN for a pair that `fill` has not seen.
        """
        if not len(self.keys):
            return self.values.new_zeros(len(keys), 2)
        rows = torch.searchsorted(self.keys, keys).clamp(max=len(self.keys) - 1)
        return self.values[rows].masked_fill((self.keys[rows] != keys)[:, None], torch.nan)

    def fill(self, model: nn.Module, passes: Passes, score: Callable[[PackedBatch], torch.Tensor]) -> None:
        """Add the pairs that the job will read. On the first call, the model is the reference as it is."""
        is_start = not len(self.keys)
        if is_start:
            self._keep_starting_weights(model)
        data: Any = passes.data
        for split, used in passes.used.items():
            keys = data.sample_keys(split)
            # Without the starting weights, this is the last chance for the samples that a longer run would read.
            indices = np.arange(len(keys)) if is_start and not self._starting_weights else np.sort(used)
            indices = indices[np.sort(np.unique(keys[indices], return_index=True)[1])]
            indices = indices[~np.isin(keys[indices], self.keys.cpu().numpy())]
            if not len(indices):
                continue
            if not is_start and not self._starting_weights:
                raise InputError(
                    f"The {split} split has {plural(len(indices), 'pair')} that the run's reference model has not "
                    "scored, and that model is gone, since all of it was trained. Name such pairs when you train, as "
                    "data.val or data.test, or train adapters."
                )
            log.info(f"Computing the reference's log-probabilities for {len(indices):,} {split} pairs.")
            weights = None if is_start else self._starting_weights
            self._add(passes.map(lambda batch: (batch.keys, score(batch)), split, indices, weights))

    def get_extra_state(self) -> dict[str, Any]:
        return {"keys": self.keys, "values": self.values, "starting_weights": self._starting_weights}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.keys = state["keys"].to(self.keys.device, copy=True)
        self.values = state["values"].to(self.values.device, copy=True)
        self._starting_weights = {name: value.clone() for name, value in state["starting_weights"].items()}

    def _keep_starting_weights(self, model: nn.Module) -> None:
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        size = sum(parameter.numel() for parameter in trained.values())
        has_adapters = hasattr(model, "peft_config")
        if has_adapters or size <= _MAX_KEPT_FRACTION * sum(parameter.numel() for parameter in model.parameters()):
            self._starting_weights = {
                name: whole(value.detach()).to("cpu", copy=True) for name, value in trained.items()
            }

    def _add(self, results: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        device = self.keys.device
        keys = torch.cat([self.keys.cpu(), *(keys for keys, _ in results)])
        values = torch.cat([self.values.cpu(), *(values for _, values in results)])
        keys, order = keys.sort()
        self.keys = keys.to(device)
        self.values = values[order].to(device)
