"""Skipping torch's wrapper around `step` must not skip anything that someone put there."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from trainctl.runtime.update import skip_capture_check, update


def ready(kind=torch.optim.AdamW):
    weight = torch.nn.Parameter(torch.arange(4.0))
    weight.grad = torch.tensor([1.0, -2.0, 0.5, 0.0])
    return weight, kind([weight], lr=0.1)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop])
def test_it_equals_step(kind):
    (ours, first), (theirs, second) = ready(kind), ready(kind)
    for _ in range(3):
        update(first)
        second.step()
    assert torch.equal(ours, theirs) and ours[0] != 0


@pytest.mark.parametrize(
    "register",
    [
        lambda optimizer, hook: optimizer.register_step_pre_hook(hook),
        lambda optimizer, hook: optimizer.register_step_post_hook(hook),
        lambda optimizer, hook: register_optimizer_step_pre_hook(hook),
        lambda optimizer, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_hooks_run(register):
    optimizer, calls = ready()[1], []
    with register(optimizer, lambda *arguments: calls.append(1)):
        update(optimizer)
    assert calls == [1]


def test_a_replaced_step_runs():
    optimizer, calls = ready()[1], []
    optimizer.step = lambda: calls.append(1)
    update(optimizer)
    assert calls == [1]


def test_the_profiler_sees_the_step():
    optimizer = ready()[1]
    with torch.autograd.profiler.profile() as profile:
        update(optimizer)
    assert "Optimizer.step#AdamW.step" in {event.name for event in profile.function_events}


def test_an_optimizer_on_the_cpu_need_not_ask_for_an_accelerator(monkeypatch):
    weights = [torch.nn.Parameter(torch.ones(3)) for _ in range(2)]
    plain, quick = (torch.optim.AdamW([weight], lr=0.1) for weight in weights)
    for weight in weights:
        weight.grad = torch.arange(3.0)
    plain.step()
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: pytest.fail("it was asked"))

    skip_capture_check(quick)
    update(quick)

    assert torch.equal(*weights)
