"""EMA, SWA, SAM and layer freezing in the engine, against loops written by hand."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import swa_utils

from tests.algorithms.cases import POINTS, use
from tests.algorithms.harness import started
from tests.support import runs, toys
from tests.support.commands import cli, sabotage
from trainctl import Algorithm
from trainctl.algorithms.weights.averaging import WeightAverage

PLAIN = [*POINTS, "scheduler=constant", "loader.shuffle=false", "+model.batchnorm=true", "output_dir=run"]


def by_hand():
    """The job `PLAIN`: its model, its optimizer, and its batches, numbered from 1."""
    torch.manual_seed(0)
    model = toys.mlp(batchnorm=True)
    batches = [*torch.utils.data.DataLoader(toys.points(), 16)] * 4
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), enumerate(batches, start=1)


def backward(model, batch):
    model.zero_grad()
    (loss := F.cross_entropy(model(batch[0]), batch[1])).backward()
    return loss.item()


@pytest.mark.parametrize(
    ("settings", "kept", "updates"),
    [
        ({"half_life": "3ba"}, 2 ** (-1 / 3), range(1, 13)),
        ({"half_life": "0.1dur"}, 2 ** (-1 / 1.2), range(1, 13)),
        ({"half_life": "2ep"}, 2**-0.5, (3, 6, 9, 12)),
        ({"half_life": "1ep", "update_interval": "2ba", "ema_start": "5ba"}, 2 ** (-2 / 3), (6, 8, 10, 12)),
        ({"smoothing": 0.6}, 0.6, range(1, 13)),
    ],
)
def test_ema_scores_and_publishes_the_average_and_keeps_the_raw_weights(settings, kept, updates):
    cli("fit", *PLAIN, *use("ema", **settings))
    (model, optimizer, batches), average = by_hand(), None
    for step, batch in batches:
        backward(model, batch)
        optimizer.step()
        if step in updates:
            now = copy.deepcopy(dict(model.state_dict()))
            average = {
                name: kept * (average or now)[name] + (1 - kept) * value if value.is_floating_point() else value
                for name, value in now.items()
            }
    runs.assert_close(runs.tensors("run"), average, 1e-6)
    runs.assert_close(runs.tensors("run", "state")["trained_weights/0.weight"], model[0].weight.detach(), 1e-6)
    model.load_state_dict(average)
    inputs, labels = toys.points(21, seed=1).tensors
    assert runs.column("run", "val/loss")[12] == pytest.approx(
        F.cross_entropy(model.eval()(inputs), labels).item(), 1e-5
    )


def test_ema_warns_of_a_half_life_too_long_for_the_run():
    assert "99% of the average" in cli("fit", *PLAIN, *use("ema", half_life="1000ba")).err


def test_an_average_keeps_ties_masks_and_small_changes_of_half_precision_weights():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)).bfloat16()
    model[1].weight = model[0].weight
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    model.register_buffer("level", torch.zeros(1))
    nn.init.ones_(model[0].weight)
    state = started(Algorithm(), None, model)
    state.optimizers = {"": torch.optim.SGD(model.parameters())}
    average = WeightAverage(state, "ema", buffers=True)
    average.add(1)
    nn.init.constant_(model[0].weight, 2)
    model.level = torch.ones(1)
    for _ in range(693):
        average.add(0.001)  # less than bfloat16 can add to 1
    halfway = torch.full((2, 2), 1.5, dtype=torch.bfloat16)
    runs.assert_close(average.weights(), {"level": torch.tensor([0.5]), "0.weight": halfway, "1.weight": halfway}, 1e-3)


def test_swa_puts_torchs_average_of_the_snapshots_in_the_model_and_trains_on():
    cli("fit", *PLAIN, *use("swa", swa_start="4ba", swa_end="0.9dur", update_interval="2ba"))
    model, optimizer, batches = by_hand()
    average = swa_utils.AveragedModel(model)
    for step, batch in batches:
        backward(model, batch)
        optimizer.step()
        if step in (4, 6, 8, 10):
            average.update_parameters(model)
        if step == 11:
            nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(average.parameters()), model.parameters())
    runs.assert_close(runs.tensors("run"), dict(model.state_dict()), 1e-6)


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("strategy", ["linear", "cos"])
def test_swa_anneals_the_rate_as_torchs_swalr_even_across_a_resume(strategy):
    annealing = {"schedule_swa_lr": True, "swa_lr": 0.02, "anneal_steps": 3, "anneal_strategy": strategy}
    swa = use("swa", swa_start="3ba", swa_end="10ba", update_interval="2ba", **annealing)
    cli("fit", *PLAIN, *swa, *sabotage("SIGTERM", 5), status=143)
    cli("resume", "run")
    _, optimizer, batches = by_hand()
    scheduler, rates = swa_utils.SWALR(optimizer, 0.02, 3, strategy), {}
    for step, _ in batches:
        rates[step] = optimizer.param_groups[0]["lr"] if step <= 10 else 0.1
        if step in (4, 6, 8, 10):
            scheduler.step()
    assert runs.column("run", "lr") == pytest.approx(rates)


@pytest.mark.parametrize(
    ("interval", "precision", "tolerance"), [(1, "fp32", 2e-6), (3, "fp32", 2e-6), (1, "amp_fp16", 3e-3)]
)
def test_sam_steps_with_the_gradient_from_uphill_and_batchnorm_learns_once(interval, precision, tolerance):
    cli("fit", *PLAIN, *use("sam", rho=0.3, interval=interval), f"precision={precision}")
    (model, optimizer, batches), losses = by_hand(), []
    for step, batch in batches:
        uphill = copy.deepcopy(model)
        losses.append(backward(model, batch))
        if step % interval == 0:
            norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm()
            for moved, parameter in zip(uphill.parameters(), model.parameters(), strict=True):
                moved.data += 0.3 * parameter.grad / norm
            backward(uphill, batch)
            for moved, parameter in zip(uphill.parameters(), model.parameters(), strict=True):
                parameter.grad = moved.grad
        optimizer.step()
    runs.assert_close(runs.tensors("run"), dict(model.state_dict()), tolerance)
    assert list(runs.column("run", "train/loss").values()) == pytest.approx(losses, abs=tolerance)


CARRYING = """
import torch, toys, trainctl
class Carrying(trainctl.Task):
    carried = 0.0
    def forward(self, batch):
        outputs = self.model(batch[0] + self.carried)
        if self.training:
            self.carried += 0.1
        return outputs
    def loss(self, outputs, batch):
        return trainctl.Loss(torch.nn.functional.cross_entropy(outputs, batch[1], reduction="sum"), len(outputs))
    def get_extra_state(self):
        return self.carried
    def set_extra_state(self, carried):
        self.carried = carried
def steep(outputs, labels):
    return 100 * torch.nn.functional.cross_entropy(outputs, labels)
"""


def test_sam_without_a_radius_is_plain_training_with_dropout_and_carried_state(project):
    (project / "own.py").write_text(CARRYING)
    job = [*PLAIN, "+model.dropout=0.5", "task._target_=own.Carrying"]
    cli("fit", *job, *use("sam", rho=0))
    cli("fit", *job, "output_dir=plain")
    runs.assert_close(runs.tensors("run"), runs.tensors("plain"))


def test_sam_skips_an_overflow_of_fp16_and_goes_on(project):
    (project / "own.py").write_text(CARRYING)
    steep = ["task.loss._target_=own.steep", "+task.loss._partial_=true", "precision=amp_fp16", "optimizer.lr=0.001"]
    cli("fit", *PLAIN, *steep, *use("sam"))
    losses = runs.column("run", "val/loss")
    assert 0 < runs.summary("run")["skipped_steps"] < 9
    assert losses[12] < losses[3]


@pytest.mark.parametrize(("level", "frozen_after"), [(1.0, {6: 1, 9: 1}), (0.7, {9: 1})])
def test_layers_freeze_in_order_and_stay_unchanged(level, frozen_after):
    # Of three layers, floor(2 * level * progress) are frozen at each epoch's end.
    cli("fit", *PLAIN, *use("layer_freezing", freeze_start="0dur", freeze_level=level), "optimizer.weight_decay=0.1")
    model, optimizer, batches = by_hand()
    optimizer.param_groups[0]["weight_decay"] = 0.1
    for step, batch in batches:
        backward(model, batch)
        optimizer.step()
        model[: frozen_after.get(step, 0)].requires_grad_(False)
    runs.assert_close(runs.tensors("run"), dict(model.state_dict()), 1e-6)


def test_a_thaw_does_not_undo_layer_freezing():
    freezing = [*use("layer_freezing", freeze_start="0dur"), "+freeze.0=8ba"]
    cli("fit", *PLAIN, *freezing)
    runs.assert_close(runs.tensors("run")["0.weight"], by_hand()[0][0].weight.detach())
