"""Test-time augmentation against views made by hand, in every command that runs a trained model."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import trainctl
from tests.algorithms.cases import PICTURES, POINTS, use
from tests.support import runs, toys
from tests.support.commands import cli, refused


@torch.no_grad()
def by_hand(model, images, views):
    padded = np.pad(images.numpy(), [(0, 0), (0, 0), (1, 1), (1, 1)], "reflect")
    total = 0
    for corner, weight in {"mirror": {1: 1}, "mirror_shift": {1: 0.5, 0: 0.25, 2: 0.25}}[views].items():
        view = padded[:, :, corner : corner + 16, corner : corner + 16]
        total += weight / 2 * sum(model(torch.tensor(each.copy())) for each in (view, view[..., ::-1]))
    return total


@pytest.mark.parametrize("views", ["mirror", "mirror_shift"])
def test_scores_and_predictions_are_of_the_views_and_training_is_not(views):
    cli("fit", *PICTURES, "eval_interval=null", f"task.tta={views}", "output_dir=run")
    cli("fit", *PICTURES, "eval_interval=null", "output_dir=plain")
    runs.assert_close(runs.tensors("run"), runs.tensors("plain"))

    (images, labels), trained = toys.pictures(21, seed=1).tensors, trainctl.load("run")
    logits = by_hand(trained.model, images, views)
    loss, plain = F.cross_entropy(logits, labels).item(), runs.column("plain", "val/loss")[12]
    assert loss != pytest.approx(plain, abs=1e-5)
    assert runs.column("run", "val/loss")[12] == pytest.approx(loss, abs=1e-6)
    assert json.loads(cli("eval", "run", "--json").out)["val/loss"] == pytest.approx(loss, abs=1e-6)
    assert json.loads(cli("eval", "run", "task.tta=null", "--json").out)["val/loss"] == pytest.approx(plain, abs=1e-6)
    confidences = torch.tensor([row["confidence"] for row in trained.predict(images)])
    torch.testing.assert_close(confidences, logits.softmax(1).amax(1))


def test_it_goes_with_an_algorithm_that_looks_for_the_head():
    assert cli("fit", *PICTURES, "task.tta=mirror", *use("multi_sample_dropout")).status == 0


def test_inputs_that_are_no_images_are_refused():
    assert "'task.tta' needs each input to be one image" in refused("fit", *POINTS, "task.tta=mirror")
    assert "mirror or mirror_shift" in refused("fit", *PICTURES, "task.tta=true")


def test_only_unsure_images_get_the_views_whatever_their_batch():
    cli("fit", *PICTURES, "eval_interval=null", "task.tta=mirror_shift", "output_dir=run")
    images, trained = toys.pictures(21, seed=1).tensors[0], trainctl.load("run")
    plain = trained.model(images).detach()
    confidences = plain.softmax(1).amax(1)
    below = confidences.sort().values[4:6].mean().item()
    expected = torch.where(confidences[:, None] < below, by_hand(trained.model, images, "mirror_shift"), plain)

    trained.task.tta_below, sizes = below, []
    trained.model.register_forward_pre_hook(lambda model, inputs: sizes.append(len(inputs[0])))
    torch.testing.assert_close(trained(images), expected)
    assert sizes == [21, 8, 8, 8, 8, 8]
    torch.testing.assert_close(torch.cat([trained(image[None]) for image in images]), expected)
    loss = json.loads(cli("eval", "run", f"task.tta_below={below}", "--json").out)["val/loss"]
    assert loss == pytest.approx(F.cross_entropy(expected, toys.pictures(21, seed=1).tensors[1]).item(), abs=1e-6)
    assert "needs task.tta" in refused("fit", *PICTURES, "task.tta_below=0.5")


@pytest.mark.parametrize("form", ["torchscript", pytest.param("pt2", marks=pytest.mark.slow)])
def test_an_export_chooses_the_unsure_images_too(form):
    cli("fit", *PICTURES, "max_duration=1ba", "task.tta=mirror", "task.tta_below=0.9", "output_dir=run")
    assert "Checked" in cli("export", "run", "--format", form).err


@pytest.mark.slow
def test_ranks_that_share_a_model_make_the_same_passes():
    overrides = [*PICTURES, "max_duration=3ba", "task.tta=mirror", "task.tta_below=0.999", "eval_batch_size=1"]
    cli("fit", *overrides, "output_dir=one")
    confidences = trainctl.load("one").model(toys.pictures(21, seed=1).tensors[0]).softmax(1).amax(1)
    overrides.append(f"task.tta_below={confidences.sort().values[9:11].mean().item()}")
    cli("fit", *overrides, "output_dir=single")
    cli("fit", *overrides, "devices=2", "strategy=fsdp", "distributed.timeout=30s", "output_dir=sharded")
    assert runs.column("sharded", "val/loss") == pytest.approx(runs.column("single", "val/loss"), abs=1e-5)
