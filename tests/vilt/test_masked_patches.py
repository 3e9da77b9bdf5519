"""The objectives `mpp` and `mppd`, and ViLT's RandAugment."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance, ImageOps

from tests.support import runs
from tests.support.commands import SGD, cli, sabotage
from tests.vilt.vilt_support import info, inputs, pairs, tiny
from trainctl.data import ViltRandAugment
from trainctl.models import Vilt
from trainctl.tasks import MaskedPatchColor, MaskedPatchState
from trainctl.tasks.image_text_pretraining.pairs import PairBatch

MEAN, STD = torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.2, 0.3, 0.5])


def pair_batch(sizes=((64, 96), (96, 32), (48, 48))):
    made = inputs((4,) * len(sizes), sizes)
    levels = torch.randint(256, made["pixel_values"].shape, generator=torch.Generator().manual_seed(0))
    levels[:, :, :16] = 51  # a mean that floats could put just below its level
    made["pixel_values"] = (levels / 255 - MEAN.view(3, 1, 1)) / STD.view(3, 1, 1)
    normalization = torch.stack([MEAN, STD]).expand(len(sizes), 2, 3)
    return PairBatch(made, {}, torch.zeros(len(sizes)), torch.arange(len(sizes)), normalization), levels


def built(hub, objective):
    model = Vilt(None, str(hub / "vilt"), prompts="none", data_info=info()).eval()
    objective.build(model, {})
    return model, objective


def states_with_patches_replaced(model, objective, batch):
    """The patch projection's outputs are overwritten from outside."""
    replaced = objective.replaced(batch)

    def overwrite(module, arguments, output):
        patches = output.permute(0, 2, 3, 1).clone()
        patches[replaced.view(patches.shape[:3])] = objective.mask_token
        return patches.permute(0, 3, 1, 2)

    with model.backbone.embeddings.patch_embeddings.projection.register_forward_hook(overwrite):
        return model.encode(**batch.inputs).states[:, 5:]


def test_mpp_is_the_cross_entropy_of_each_chosen_patch_and_channel(hub):
    model, objective = built(hub, MaskedPatchColor(probability=0.5))
    batch, levels = pair_batch()
    logits = objective.head(states_with_patches_replaced(model, objective, batch))
    expected = torch.zeros(3)
    for sample, patch in objective.chosen(batch).nonzero().tolist():
        top, left = 16 * (patch // 6), 16 * (patch % 6)
        assert batch.inputs["pixel_mask"][sample, top : top + 16, left : left + 16].all()
        colour = levels[sample, :, top : top + 16, left : left + 16].sum((1, 2)) // 256
        expected[sample] += F.cross_entropy(logits[sample, patch].view(3, 256), colour, reduction="sum").detach()
    torch.testing.assert_close(objective(model, batch)["loss"], expected)
    assert expected.sum() / objective.count(batch).sum() == pytest.approx(math.log(256), abs=0.1)


def test_mppd_regresses_on_a_detached_pass_that_sees_every_patch(hub):
    model, objective = built(hub, MaskedPatchState(probability=0.5))
    batch, _ = pair_batch()
    chosen = objective.chosen(batch)
    targets = model.encode(**batch.inputs).states[:, 5:].detach()
    expected = F.mse_loss(
        objective.head(states_with_patches_replaced(model, objective, batch))[chosen], targets[chosen]
    )
    actual = objective(model, batch)["loss"].sum() / objective.count(batch).sum()
    torch.testing.assert_close(actual, expected)
    weights = [model.backbone.layernorm.weight, objective.mask_token]
    torch.testing.assert_close(torch.autograd.grad(actual, weights), torch.autograd.grad(expected, weights))


def test_patches_are_chosen_at_the_published_rates_whatever_the_padding(hub):
    _, objective = built(hub, MaskedPatchColor())
    many, _ = pair_batch([(160, 160)] * 100)
    chosen = objective.chosen(many)
    assert chosen.float().mean() == pytest.approx(0.15, abs=0.015)
    assert objective.replaced(many).sum() / chosen.sum() == pytest.approx(0.8, abs=0.04)
    padded, _ = pair_batch([(160, 160), (192, 320)])
    assert torch.equal(objective.chosen(padded)[0].view(12, 20)[:10, :10].flatten(), chosen[0])
    many.inputs["missing"] = torch.full((100,), 2)
    assert not objective.chosen(many).any()


@pytest.mark.slow
def test_a_run_with_both_resumes_exactly_and_microbatches_change_nothing(hub):
    overrides = ["+recipe=vilt_pretrain", f"data.train={pairs()}", *tiny(hub, False), *SGD, "optimizer.lr=0.02"]
    overrides += ["task.objectives.mpp.weight=1", "task.objectives.mppd.weight=0.5", "model.dropout=0"]
    overrides += [
        "task.objectives.mlm.probability=0.9",
        "max_duration=3ba",
        "checkpoint.interval=1ba",
        *sabotage("raise", 2),
    ]
    with pytest.raises(ZeroDivisionError):
        cli("fit", *overrides, "output_dir=broken")
    cli("resume", "broken")
    cli("fit", *overrides, "output_dir=one")
    runs.assert_same_ending("one", "broken")
    cli("fit", *overrides, "microbatch_size=3", "output_dir=many")
    runs.assert_close(runs.tensors("one"), runs.tensors("many"), 1e-5)
    assert {"val/loss_mpp", "val/accuracy_mpp", "train/loss_mppd"} <= runs.summary("one")["metrics"].keys()


def test_randaugment_draws_from_the_published_operations_at_their_strengths():
    pixels = np.random.default_rng(0).integers(20, 200, (40, 48, 3), dtype=np.uint8)
    image = Image.fromarray(pixels)
    added = np.minimum(pixels.astype(int) + 33, 255)
    expected = [
        ImageOps.autocontrast(image),
        ImageOps.equalize(image),
        pixels & 128,
        np.where(pixels < 76.8, pixels, 255 - pixels),
        np.where(added < 128, added, 255 - added),
        *(
            getattr(ImageEnhance, name)(image).enhance(0.64)
            for name in ("Color", "Contrast", "Brightness", "Sharpness")
        ),
    ]
    for sign in (1, -1):
        maps = [(1, 0.09 * sign, 0, 0, 1, 0), (1, 0, 0, 0.09 * sign, 1, 0)]
        maps += [(1, 0, 30 * sign, 0, 1, 0), (1, 0, 0, 0, 1, 30 * sign)]
        expected += [image.rotate(9 * sign), *(image.transform(image.size, Image.AFFINE, each) for each in maps)]
    np.random.seed(0)
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    drawn = {ViltRandAugment(operations=1)(tensor).tobytes() for _ in range(300)}
    assert drawn == {np.asarray(each, dtype=np.uint8).tobytes() for each in expected}
    assert len({ViltRandAugment()(tensor[:1]).tobytes() for _ in range(100)}) > 40
