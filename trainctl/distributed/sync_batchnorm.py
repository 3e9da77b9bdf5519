"""BatchNorm with statistics over all ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from trainctl.utils.errors import InputError


def synchronise(model: nn.Module, device: torch.device) -> bool:
    """Convert the layers in place. False if there are none."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, _BatchNorm)}
    for name, layer in layers.items():
        if type(layer) not in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm):
            raise InputError(f"'distributed.sync_batchnorm' cannot convert {name}, a {type(layer).__name__}.")
        layer.__class__ = nn.SyncBatchNorm if device.type == "cuda" else CPUSyncBatchNorm
        vars(layer)["process_group"] = None
    return bool(layers)


class CPUSyncBatchNorm(_BatchNorm):
    """torch's own runs only on a GPU."""

    def _check_input_dim(self, input: torch.Tensor) -> None:
        pass

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return super().forward(input)
        dims, shape = [0, *range(2, input.ndim)], [-1] + [1] * (input.ndim - 2)
        wide = input.double()  # the variance comes from a difference of sums
        own = torch.stack([wide.sum(dims), wide.square().sum(dims), wide.new_ones(input.shape).sum(dims)])
        total, squares, count = _SumOverRanks.apply(own)
        mean, variance = total / count, squares / count - (total / count).square()
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            self.num_batches_tracked += 1
            share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean.detach().float(), share)
            self.running_var.lerp_((variance * count / (count - 1).clamp(min=1)).detach().float(), share)
        normalised = (wide - mean.view(shape)) * (variance + self.eps).rsqrt().view(shape)
        if self.affine:
            normalised = normalised * self.weight.view(shape) + self.bias.view(shape)
        return normalised.to(input.dtype)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(tensor := tensor.clone())
        return tensor

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        dist.all_reduce(gradient := gradient.clone())
        return gradient
