"""LAMB against timm's."""

import copy

import pytest
import torch

from tests.support import toys
from trainctl.optim import LAMB


def with_gradients(model, seed, size=1.0):
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.grad = torch.empty_like(weight).copy_(size * torch.randn(weight.shape, generator=generator))


def groups(model):
    weights = list(model.parameters())
    return [{"params": weights[:4]}, {"params": weights[4:], "weight_decay": 0.0, "lr": 0.02}]


def models():
    """Two equal ones, in channels-last layout. BatchNorm's bias starts with a norm of 0."""
    torch.manual_seed(0)
    model = toys.convnet(batchnorm=True).to(memory_format=torch.channels_last)
    return model, copy.deepcopy(model)


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": None, "betas": (0.8, 0.9)}, {"always_adapt": True}])
def test_it_takes_timms_steps(options):
    timm = pytest.importorskip("timm.optim")
    ours, theirs = models()
    optimizers = LAMB(groups(ours), 0.1, **options), timm.Lamb(groups(theirs), 0.1, **options)
    for seed, size in enumerate([1.0, 0.01, 5.0, 0.0, 0.1]):
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            with_gradients(model, seed, size)
            optimizer.step()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_loss_scaling_changes_nothing_and_an_overflow_leaves_no_trace():
    scaled, plain = models()
    optimizer, reference = LAMB(groups(scaled), 0.1), LAMB(groups(plain), 0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    scaler.scale(torch.ones(()))
    for seed, overflows in enumerate([True, False, True, False]):
        with_gradients(scaled, seed, 0.01 * scaler.get_scale())
        if overflows:
            scaled[0].bias.grad[0] = float("inf")
        else:
            with_gradients(plain, seed, 0.01)
            reference.step()
        scaler.step(optimizer)
        scaler.update()
        torch.testing.assert_close(scaled.state_dict(), plain.state_dict())


def test_a_group_cannot_clip_by_itself():
    with pytest.raises(ValueError, match="over all parameters"):
        LAMB([{"params": toys.mlp().parameters(), "max_grad_norm": 2.0}])
