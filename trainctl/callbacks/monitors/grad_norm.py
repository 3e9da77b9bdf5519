"""The gradient norm, computed at every step and read from the device only when a row is logged."""

import math
from collections import defaultdict
from typing import Any, Literal

import torch
from torch import nn

from trainctl.callbacks.monitors import is_training_row
from trainctl.core.hooks import Callback
from trainctl.core.schema import Positive
from trainctl.core.state import State
from trainctl.distributed.shards import local


class GradNormMonitor(Callback):
    """A callback that logs the norm of each step's whole gradient, unscaled and before clipping.

    With `p=2`, `grad_norm/l2` is the mean since the previous row and `grad_norm/l2_max` the maximum, so that a spike
    between two rows shows. `per_layer` adds `grad_norm/l2/MODULE`. Several optimizers each get their own columns.

    The norm is of a step's whole unscaled gradient, the value that `grad_clip.threshold` is compared with. Skipped
    steps, as after an fp16 overflow, are left out.

    Args:
        p: The order of the norm: any number above 0, or `inf`.
        per_layer: Also log the mean for each module that has parameters of its own.
    """

    def __init__(self, p: Positive | Literal["inf"] = 2, per_layer: bool = False) -> None:
        self.p = p
        self.per_layer = per_layer
        self._column = f"grad_norm/l{float(p):g}"
        self._totals: dict[str, dict[str, Any]] = {}  # by optimizer, since the row before

    def on_fit_start(self, state: State) -> None:
        names = state.task.parameter_names()
        self._layers: dict[str, dict[str, list[nn.Parameter]]] = {}
        for name, optimizer in state.optimizers.items():
            optimized = {parameter for group in optimizer.param_groups for parameter in group["params"]}
            layers = self._layers[name] = defaultdict(list)
            for parameter, path in names.items():
                if parameter in optimized:
                    module_name = path.rpartition(".")[0] or path
                    layers[module_name if self.per_layer else ""].append(parameter)
        # In a new run, or after a resume with other layers to train, what was added up no longer fits.
        self._totals = {
            name: totals | {key: totals[key].to(state.device) for key in ("sums", "largest", "steps")}
            for name, totals in self._totals.items()
            if state.clock.step and totals["layers"] == list(self._layers.get(name, ()))
        }

    @torch.no_grad()
    def on_gradients(self, state: State) -> None:
        # Only the optimizer that is about to step has gradients.
        for name, layers in self._layers.items():
            parameters = [parameter for layer in layers.values() for parameter in layer]
            if any(parameter.grad is not None for parameter in parameters):
                self._accumulate(state, name, self._norms(state, list(layers.values())))

    def on_log(self, state: State, metrics: dict[str, float]) -> None:
        if not is_training_row(metrics):
            return
        for name, totals in self._totals.items():
            column = f"{self._column}_{name}" if name else self._column
            if steps := totals["steps"].item():
                total, *by_layer = (value / steps for value in totals["sums"].tolist())
                metrics |= {column: total, f"{column}_max": totals["largest"].item()}
                for layer, value, reached in zip(totals["layers"], by_layer, totals["reached"], strict=True):
                    if self.per_layer and reached:
                        metrics[f"{column}/{layer}"] = value
        self._totals = {}

    def state_dict(self) -> dict[str, Any]:
        return {"column": self._column, "tallies": self._totals}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._totals = saved["tallies"] if saved["column"] == self._column else {}

    def _norms(self, state: State, layers: list[list[nn.Parameter]]) -> torch.Tensor:
        """Return the total norm followed by each layer's, with shape (1 + layers,).

        The norm of the parts' norms is the norm of the whole, for layers and for shards.
        """
        p = float(self.p)
        zero = torch.zeros((), device=state.device)
        width = max(map(len, layers))
        gradients = {}
        for layer in layers:
            for parameter in layer:
                if parameter.grad is None:
                    continue
                values = _values(parameter.grad)
                if values.numel():
                    gradients[parameter] = values
        if p in (1, 2, math.inf) and gradients:
            norms = list(torch._foreach_norm(list(gradients.values()), p))
        else:
            norms = [_norm(values.reshape(-1), p) for values in gradients.values()]
        norm_of = dict(zip(gradients, norms, strict=True))
        # With every layer padded to the same number of parameters, one call gives all the layers' norms.
        padded = []
        for layer in layers:
            padded += [norm_of.get(parameter, zero) for parameter in layer]
            padded += [zero] * (width - len(layer))
        by_layer = _norm(torch.stack(padded).float().view(-1, width), p)
        if state.ranks.sharded:
            table = by_layer.new_zeros(len(layers), state.ranks.size)
            table[:, state.ranks.rank] = by_layer
            by_layer = _norm(state.ranks.sum_over_shards(table), p)
        return torch.cat([_norm(by_layer, p)[None], by_layer])

    def _accumulate(self, state: State, name: str, norms: torch.Tensor) -> None:
        layers = self._layers[name]
        if name not in self._totals:
            sums = {"sums": torch.zeros_like(norms), "largest": norms.new_zeros(()), "steps": norms.new_zeros(())}
            self._totals[name] = {"layers": list(layers), "reached": [False] * len(layers), **sums}
        totals = self._totals[name]
        if state.precision == "amp_fp16":  # an overflow is routine there, and its step is skipped
            finite = norms[0].isfinite()
            norms = torch.where(finite, norms, 0)
            totals["steps"] = totals["steps"] + finite
        else:
            totals["steps"] = totals["steps"] + 1
        totals["sums"] = totals["sums"] + norms
        totals["largest"] = torch.maximum(totals["largest"], norms[0])
        totals["reached"] = [
            reached or any(parameter.grad is not None for parameter in layer)
            for reached, layer in zip(totals["reached"], layers.values(), strict=True)
        ]


def _values(gradient: torch.Tensor) -> torch.Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else local(gradient)
    return values.float() if values.element_size() < 4 else values


def _norm(values: torch.Tensor, p: float) -> torch.Tensor:
    """Return the `p`-norm along the last dimension."""
    if p in (1, 2, math.inf):
        return torch.linalg.vector_norm(values, p, dim=-1)
    # A high power of a small gradient would round to zero.
    scale = values.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    return torch.linalg.vector_norm(values / scale, p, dim=-1) * scale.squeeze(-1)
