"""The size of the gradient, taken at every step and read only when a row is logged."""

import math
from collections import defaultdict
from typing import Any, Literal

import torch
from torch import nn

from trainctl.callbacks.monitors.rows import is_training_row
from trainctl.core.hooks import Callback
from trainctl.core.schema import Positive
from trainctl.core.state import State
from trainctl.distributed.shards import local


class GradNormMonitor(Callback):
    """Logs the `p`-norm of the step's whole gradient, unscaled and before clipping: its mean since the row before, its
    largest value, and with `per_layer` the mean for each module that has parameters of its own.
    """

    def __init__(self, p: Positive | Literal["inf"] = 2, per_layer: bool = False) -> None:
        self.p, self.per_layer = p, per_layer
        self._column = f"grad_norm/l{float(p):g}"
        self._tallies: dict[str, dict[str, Any]] = {}  # by optimizer, since the row before

    def on_fit_start(self, state: State) -> None:
        names = state.task.parameter_names()
        self._layers: dict[str, dict[str, list[nn.Parameter]]] = {}
        for name, optimizer in state.optimizers.items():
            own = {parameter for group in optimizer.param_groups for parameter in group["params"]}
            layers = self._layers[name] = defaultdict(list)
            for parameter, path in names.items():
                if parameter in own:
                    layers[(path.rpartition(".")[0] or path) if self.per_layer else ""].append(parameter)
        # In a new run, or after a resume with other layers to train, what was added up no longer fits.
        self._tallies = {
            name: tally | {key: tally[key].to(state.device) for key in ("sums", "largest", "steps")}
            for name, tally in self._tallies.items()
            if state.clock.step and tally["layers"] == list(self._layers.get(name, ()))
        }

    @torch.no_grad()
    def on_gradients(self, state: State) -> None:
        # Only the optimizer that is about to step has gradients.
        for name, layers in self._layers.items():
            parameters = [parameter for layer in layers.values() for parameter in layer]
            if any(parameter.grad is not None for parameter in parameters):
                self._add(state, name, self._norms(state, list(layers.values())))

    def on_log(self, state: State, metrics: dict[str, float]) -> None:
        if not is_training_row(metrics):
            return
        for name, tally in self._tallies.items():
            column = f"{self._column}_{name}" if name else self._column
            if steps := tally["steps"].item():
                total, *by_layer = (value / steps for value in tally["sums"].tolist())
                metrics |= {column: total, f"{column}_max": tally["largest"].item()}
                for layer, value, reached in zip(tally["layers"], by_layer, tally["reached"], strict=True):
                    if self.per_layer and reached:
                        metrics[f"{column}/{layer}"] = value
        self._tallies = {}

    def state_dict(self) -> dict[str, Any]:
        return {"column": self._column, "tallies": self._tallies}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._tallies = saved["tallies"] if saved["column"] == self._column else {}

    def _norms(self, state: State, layers: list[list[nn.Parameter]]) -> torch.Tensor:
        """The total, and then each layer's. A norm of norms is the norm of the whole, for parts and for shards."""
        p, zero, width = float(self.p), torch.zeros((), device=state.device), max(map(len, layers))
        gradients = {each: _values(each.grad) for layer in layers for each in layer if each.grad is not None}
        gradients = {parameter: values for parameter, values in gradients.items() if values.numel()}
        if p in (1, 2, math.inf) and gradients:
            norms = list(torch._foreach_norm(list(gradients.values()), p))
        else:
            norms = [_norm(values.reshape(-1), p) for values in gradients.values()]
        found = dict(zip(gradients, norms, strict=True))
        padded = [
            [found.get(parameter, zero) for parameter in layer] + [zero] * (width - len(layer)) for layer in layers
        ]
        by_layer = _norm(torch.stack([norm for layer in padded for norm in layer]).float().view(-1, width), p)
        if state.ranks.sharded:
            table = by_layer.new_zeros(len(layers), state.ranks.size)
            table[:, state.ranks.rank] = by_layer
            by_layer = _norm(state.ranks.sum(table), p)
        return torch.cat([_norm(by_layer, p)[None], by_layer])

    def _add(self, state: State, name: str, norms: torch.Tensor) -> None:
        layers = self._layers[name]
        if name not in self._tallies:
            sums = {"sums": torch.zeros_like(norms), "largest": norms.new_zeros(()), "steps": norms.new_zeros(())}
            self._tallies[name] = {"layers": list(layers), "reached": [False] * len(layers), **sums}
        tally = self._tallies[name]
        if state.precision == "amp_fp16":  # an overflow is routine there, and its step is skipped
            taken = norms[0].isfinite()
            norms = torch.where(taken, norms, 0)
        tally["steps"] = tally["steps"] + (taken if state.precision == "amp_fp16" else 1)
        tally["sums"], tally["largest"] = tally["sums"] + norms, torch.maximum(tally["largest"], norms[0])
        tally["reached"] = [
            reached or any(parameter.grad is not None for parameter in layer)
            for reached, layer in zip(tally["reached"], layers.values(), strict=True)
        ]


def _values(gradient: torch.Tensor) -> torch.Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else local(gradient)
    return values.float() if values.element_size() < 4 else values


def _norm(values: torch.Tensor, p: float) -> torch.Tensor:
    """Along the last dimension."""
    if p in (1, 2, math.inf):
        return torch.linalg.vector_norm(values, p, dim=-1)
    # A high power of a small gradient would round to zero.
    scale = values.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    return torch.linalg.vector_norm(values / scale, p, dim=-1) * scale.squeeze(-1)
