"""BatchNorm with statistics over all ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from trainctl.utils.errors import InputError


def synchronise(model: nn.Module, device: torch.device) -> bool:
    """Convert the model's BatchNorm layers in place, and return whether it has any."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, _BatchNorm)}
    for name, layer in layers.items():
        if type(layer) not in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm):
            raise InputError(f"'distributed.sync_batchnorm' cannot convert {name}, a {type(layer).__name__}.")
        layer.__class__ = nn.SyncBatchNorm if device.type == "cuda" else CPUSyncBatchNorm
        vars(layer)["process_group"] = None
    return bool(layers)


class CPUSyncBatchNorm(_BatchNorm):
    """`SyncBatchNorm` for the CPU, since torch's own runs only on a GPU."""

    def _check_input_dim(self, input: torch.Tensor) -> None:
        pass

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return super().forward(input)
        dims = [0, *range(2, input.ndim)]
        shape = [-1] + [1] * (input.ndim - 2)
        doubles = input.double()  # the variance comes from a difference of sums
        local_sums = torch.stack(
            [doubles.sum(dims), doubles.square().sum(dims), doubles.new_ones(input.shape).sum(dims)]
        )
        total, squares, count = _SumOverRanks.apply(local_sums)
        mean = total / count
        variance = squares / count - (total / count).square()
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            self.num_batches_tracked += 1
            momentum = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean.detach().float(), momentum)
            self.running_var.lerp_((variance * count / (count - 1).clamp(min=1)).detach().float(), momentum)
        normalised = (doubles - mean.view(shape)) * (variance + self.eps).rsqrt().view(shape)
        if self.affine:
            normalised = normalised * self.weight.view(shape) + self.bias.view(shape)
        return normalised.to(input.dtype)


class _SumOverRanks(torch.autograd.Function):
    """A differentiable all-reduce."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.clone()
        dist.all_reduce(tensor)
        return tensor

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        gradient = gradient.clone()
        dist.all_reduce(gradient)
        return gradient
