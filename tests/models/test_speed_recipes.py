"""cifar10_94 against the published method written out by hand, and both speed recipes as ordinary runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import trainctl
from tests.support import runs
from tests.support.commands import cli, refused, sabotage
from tests.support.meta import meta_steps
from trainctl.config.compose import compose
from trainctl.models import Airbench


@pytest.fixture(autouse=True)
def archive(project):
    """20 training and 4 test images of noise, in CIFAR-10's binary layout."""
    rng, folder = np.random.default_rng(0), project / "cifar"
    folder.mkdir()
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        records = rng.integers(0, 256, (4, 3073), np.uint8)
        records[:, 0] %= 10
        (folder / f"{name}.bin").write_bytes(records.tobytes())
    (folder / "batches.meta.txt").write_text("\n".join("abcdefghij"))


def small(recipe):
    """8 steps over more than two epochs. SGD's rates are per sample of the batch, so they shrink with it."""
    config = compose([f"+recipe={recipe}"]).config
    share, rates = 8 / config["batch_size"], []
    for name, group in config["param_groups"].items():
        rates += [f"param_groups.{name}.lr={group['lr'] * share}"]
        rates += [f"param_groups.{name}.weight_decay={group['weight_decay'] / share}"]
    widths = [8, 16, 16][: len(config["model"]["widths"])]
    sizes = [f"model.widths={widths}", "batch_size=8", "max_duration=8ba"]
    return [f"+recipe={recipe}", "data.root=cifar", *sizes, *rates, "accelerator=cpu", "log_interval=1ba"]


RECORDER = """
import trainctl
batches, weights = [], []
class Record(trainctl.Algorithm):
    def before_step(self, state):
        weights.append({name: value.clone() for name, value in state.model.state_dict().items()})
    def transform_batch(self, state, batch, draws):
        batches.append(batch)
        return batch
"""


def published_logits(weights, images):
    features = F.gelu(F.conv2d(images, weights["stem.weight"], weights["stem.bias"]))
    for group in range(3):
        for convolution, norm in ((0, 2), (4, 5)):
            features = F.conv2d(features, weights[f"stages.{group}.{convolution}.weight"], padding=1)
            features = features if convolution else F.max_pool2d(features, 2)
            bias = weights[f"stages.{group}.{norm}.bias"]
            features = F.gelu(F.batch_norm(features, None, None, None, bias, training=True, eps=1e-12))
    features = F.max_pool2d(features, 3).flatten(1)
    return features @ weights["head.weight"].T / features.shape[1]


def published_update(update):
    matrix = update.flatten(1) / (update.norm() + 1e-7)
    for _ in range(3):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (-4.7750 * gram + 2.0315 * gram @ gram) @ matrix
    return matrix.view(update.shape)


def test_cifar10_94_takes_the_published_steps(project):
    """Each step starts from the run's own weights, or rounding would grow. The momenta are the reference's."""
    (project / "recorder.py").write_text(RECORDER)
    cli("fit", *small("cifar10_94"), "+algorithm.record._target_=recorder.Record", "output_dir=run")
    import recorder

    momenta, history = {}, [*recorder.weights, runs.tensors("run")]
    for step, (images, labels) in enumerate(recorder.batches):
        weights = {name: value.double().contiguous().requires_grad_() for name, value in history[step].items()}
        summed = F.cross_entropy(
            published_logits(weights, images.double()), labels, label_smoothing=0.2, reduction="sum"
        )
        (summed * 8 / len(labels)).backward()  # an epoch ends in a short batch, whose mean counts in full
        for name, weight in ((name, weight) for name, weight in weights.items() if weight.grad is not None):
            gradient, weight, factor = weight.grad, weight.detach(), 1 - step / 8
            if name == "stem.weight" or (name == "stem.bias" and step >= 3):
                assert torch.equal(history[step + 1][name], history[0 if step < 3 else 3][name])
                continue
            if weight.ndim == 4:
                momenta[name] = 0.6 * momenta.get(name, 0) + gradient
                weight = weight * len(weight) ** 0.5 / weight.norm()
                move = 0.24 * factor * published_update(gradient + 0.6 * momenta[name])
            else:
                rate = 0.67 if name == "head.weight" else 0.053
                gradient = gradient + 0.004 / rate * weight
                momenta[name] = 0.85 * momenta.get(name, 0) + gradient
                move = rate * factor * (gradient + 0.85 * momenta[name])
            assert (history[step + 1][name] - (weight - move)).norm() < 1e-3 * move.norm(), (step, name)
    assert (step, len(momenta)) == (7, 14)


def test_the_default_model_has_the_published_size():
    widths = [(24, 64), (64, 64), (64, 256), (256, 256), (256, 256), (256, 256)]
    trained = 24 * 13 + sum(9 * inputs * outputs + outputs for inputs, outputs in widths) + 2560
    model = Airbench(10)
    assert sum(each.numel() for each in model.parameters() if each.requires_grad) == trained
    assert model.head.weight.std().item() == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["cifar10_fast", "cifar10_94"])
def test_it_resumes_bit_for_bit_and_a_copied_checkpoint_is_enough(recipe):
    cli("fit", *small(recipe), "output_dir=whole")
    cli("fit", *small(recipe), *sabotage("SIGTERM", 4), "output_dir=parts", status=143)
    cli("resume", "parts")
    runs.assert_same_ending("parts", "whole")

    loss = runs.column("whole", "val/loss")[8]
    shutil.move(Path("whole", runs.summary("whole")["last_checkpoint"]), "copy")
    assert json.loads(cli("eval", "copy", "--json").out)["val/loss"] == pytest.approx(loss, abs=1e-5)
    shutil.rmtree("cifar")
    assert len(trainctl.load("copy").predict(torch.zeros(2, 3, 32, 32))) == 2


@pytest.mark.slow
def test_its_steps_never_read_from_the_device():
    state = meta_steps([*small("cifar10_94"), "model.depths=[1,1,1]"], 2)
    assert [total.is_meta for _, _, total, _ in state.task.averages.entries()] == [True, True]


@pytest.mark.parametrize(("sides", "least"), [({}, 9), ({"stem_kernel": 4, "stem_stride": 2, "first_kernel": 2}, 20)])
def test_the_least_image_size_is_the_true_one(sides, least):
    model = Airbench(2, widths=[4, 4, 4], **sides).eval()
    assert model(torch.zeros(1, 3, least, least)).shape == (1, 2)
    with pytest.raises(trainctl.InputError, match=f"at least {least} pixels"):
        model(torch.zeros(1, 3, least - 1, least))
    with pytest.raises(RuntimeError, match="too small"):
        model.stages(model.stem(torch.zeros(1, 3, least - 1, least)))


def test_stages_need_a_width_and_a_depth_each():
    assert "have 3 and 2" in refused("fit", *small("cifar10_fast"), "model.widths=[8,8,8]")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_make_the_same_update_and_resume_exactly(strategy):
    arguments = [*small("cifar10_94"), "max_duration=4ba"]
    ranks = ["devices=2", f"strategy={strategy}", "distributed.sync_batchnorm=true"]
    cli("fit", *arguments, "output_dir=one")
    cli("fit", *arguments, *ranks, "output_dir=two")
    runs.assert_close(runs.tensors("two"), runs.tensors("one"), 1e-3)
    cli("fit", *arguments, *ranks, *sabotage("SIGTERM", 1, rank=1), "output_dir=parts", status=143)
    cli("resume", "parts")
    runs.assert_same_ending("parts", "two")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["onnx", "pt2", "torchscript"])
def test_an_exported_graph_holds_the_views(form):
    cli("fit", *small("cifar10_94"), "output_dir=run")
    assert "outputs are within" in cli("export", "run", "--format", form, "--output", f"model.{form}").err
    if form == "pt2":
        exported, images = torch.export.load("model.pt2").module(), torch.randn(3, 3, 32, 32)
        torch.testing.assert_close(exported(images), trainctl.load("run")(images))
        assert not torch.allclose(exported(images), trainctl.load("run").model(images))
