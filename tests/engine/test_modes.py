"""A module that is held in evaluation mode stays in it, and the model trains in training mode."""

import copy

import pytest
import torch
from torch import nn

import trainctl
from tests.support import runs, toys
from trainctl.core.modes import isolated_evaluation


class Modes(trainctl.Callback):
    def __init__(self):
        self.seen = []

    def on_gradients(self, state):
        self.seen.append({name: module.training for name, module in state.task.named_modules()})


class Distillation(trainctl.Task):
    def __init__(self, model, late=False):
        super().__init__(model)
        self.teacher = None if late else toys.mlp(batchnorm=True).eval()
        self.projection = nn.Linear(3, 3)

    def setup(self, info, outputs):
        self.teacher = self.teacher or toys.mlp(batchnorm=True).eval()
        self.first = copy.deepcopy(self.teacher.state_dict())

    def forward(self, batch):
        return self.projection(self.model(batch[0]))

    def loss(self, outputs, batch):
        with torch.no_grad():
            wanted = self.teacher(batch[0])
        return trainctl.Loss((outputs - wanted).square().sum(), len(outputs))


def modes_in_each_step(task, **options):
    """The names of the modules in evaluation mode. The run has evaluations between its steps."""
    settings = {"max_duration": "3ba", "batch_size": 8, "eval_interval": "1ba", "accelerator": "cpu", "loggers": []}
    trainctl.Trainer(task, toys.points(), toys.points(9), callbacks=[modes := Modes()], **settings | options).fit()
    assert len(modes.seen) == 3
    return [{name for name, training in step.items() if not training} for step in modes.seen]


@pytest.mark.parametrize("late", [False, True], ids=["made at once", "made in setup"])
@pytest.mark.parametrize("options", [{}, {"microbatch_size": 4}, {"freeze": {"task.teacher": "1ba"}}], ids=str)
def test_a_teacher_keeps_its_mode_and_statistics_beside_a_model_that_came_in_evaluation_mode(late, options):
    task = Distillation(toys.mlp(batchnorm=True).eval(), late)
    teacher = {"teacher", *(f"teacher.{index}" for index in range(5))}
    assert modes_in_each_step(task, **options) == [teacher] * 3
    runs.assert_close(task.teacher.state_dict(), task.first)
    assert task.model[1].num_batches_tracked >= 3


def test_within_the_model_a_part_stays_in_evaluation_mode_only_if_it_is_frozen():
    frozen = toys.mlp(outputs=6, batchnorm=True).eval().requires_grad_(False)
    pretrained = toys.mlp(batchnorm=True).eval()
    held = {"model.0", *(f"model.0.{index}" for index in range(5))}
    assert modes_in_each_step(nn.Sequential(frozen, pretrained)) == [held] * 3


def test_isolated_evaluation_leaves_no_trace_even_after_an_error():
    task = Distillation(toys.mlp(batchnorm=True))
    task.log("kept", 1.0)
    modes = [module.training for module in task.modules()]
    rng_state = torch.get_rng_state()

    with pytest.raises(KeyError), isolated_evaluation(task, torch.device("cpu"), lambda: torch.autocast("cpu")):
        assert not any(module.training for module in task.modules())
        assert not torch.is_grad_enabled()
        assert torch.is_autocast_enabled("cpu")
        task.log("dropped", torch.rand(()))
        raise KeyError

    assert [module.training for module in task.modules()] == modes
    assert [entry.name for entry in task.averages.entries()] == ["kept"]
    assert torch.equal(torch.get_rng_state(), rng_state)
