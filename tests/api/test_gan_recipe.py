"""`gan_fashion_mnist`, on the embedded sample, against a loop written by hand."""

import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import trainctl
from tests.support import runs
from tests.support.commands import cli, refused, sabotage
from tests.support.meta import meta_steps
from tests.support.processes import spawn
from trainctl.core.draws import address
from trainctl.data import FashionSample
from trainctl.models import DCGAN

GAN = [
    *("+recipe=gan_fashion_mnist", "data=fashion_sample", "model.width=8", "model.latent_size=6", "accelerator=cpu"),
    *("batch_size=12", "max_duration=4ba", "log_interval=1ba", "debug.limit_val_batches=2"),
]
SGD = ["optimizer=sgd", "optimizer.lr=0.05", "optimizer.momentum=0.5"]


def by_hand(clip=None, bf16=False):
    (data := FashionSample()).setup(0)
    pixels = data.datasets["train"].tensors[0][:48] / 127.5 - 1
    torch.manual_seed(0)
    model = DCGAN([1, 28, 28], latent_size=6, width=8)
    generator, discriminator = model.generator, model.discriminator
    optimizers = {part: torch.optim.SGD(part.parameters(), 0.05, momentum=0.5) for part in (generator, discriminator)}

    autocast = torch.autocast("cpu", torch.bfloat16, enabled=bf16)

    @autocast
    def judged(images, real):
        return F.binary_cross_entropy_with_logits(discriminator(images), torch.full((len(images), 1), float(real)))

    def update(part, loss):
        optimizers[part].zero_grad()
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(part.parameters(), clip)
        optimizers[part].step()
        return loss.item()

    losses = []
    for step, real in enumerate(pixels.split(12)):
        draws = np.random.default_rng(address(0, "batch", step, "task"))
        fake = autocast(generator)(torch.from_numpy(draws.standard_normal((12, 6), np.float32)))
        first = update(discriminator, judged(real, True) + judged(fake.detach(), False))
        losses.append((first, update(generator, judged(fake, True))))
    return dict(model.state_dict()), *zip(*losses, strict=True)


@pytest.mark.parametrize(
    ("extra", "tolerance"),
    [
        ([], 2e-5),
        (["microbatch_size=5"], 2e-5),
        (["grad_clip.threshold=0.1", "microbatch_size=5"], 2e-5),
        (["grad_clip.threshold=0.1", "precision=amp_bf16", "channels_last=false"], 1e-3),
    ],
)
def test_both_networks_move_as_in_a_hand_written_loop(extra, tolerance):
    cli("fit", *GAN, *SGD, "loader.shuffle=false", "output_dir=run", *extra)
    weights, discriminator, generator = by_hand(
        0.1 if "grad_clip.threshold=0.1" in extra else None, "precision=amp_bf16" in extra
    )
    runs.assert_close(runs.tensors("run"), weights, tolerance)
    for name, losses in (("discriminator", discriminator), ("generator", generator)):
        assert list(runs.column("run", f"train/loss_{name}").values()) == pytest.approx(losses, abs=20 * tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "amp_fp16"])
def test_a_killed_run_resumes_exactly(precision):
    command = ["fit", *GAN, f"precision={precision}", "grad_clip.threshold=1", "microbatch_size=8", "max_duration=8ba"]
    command += ["checkpoint.interval=2ba", "eval_interval=4ba", *sabotage("SIGKILL", 5, hook="on_gradients")]
    spawn(*command, "output_dir=parts", status=-signal.SIGKILL)
    assert "Resuming from" in cli("resume", "parts").err
    cli(*command, "output_dir=whole")
    runs.assert_same_ending("whole", "parts")
    assert runs.summary("whole")["skipped_steps"] < 8  # of 16 updates
    for name in ("step-000004.png", "step-000008.png"):
        assert Path("parts/samples", name).read_bytes() == Path("whole/samples", name).read_bytes()


def test_the_picture_shows_what_the_loaded_generator_makes():
    cli("fit", *GAN, *SGD, "output_dir=run")
    picture = np.asarray(Image.open("run/samples/step-000004.png"))
    noise = torch.randn(8, 8, 6, generator=torch.Generator().manual_seed(address(0, "samples")))
    made = (trainctl.load("run")(noise[2, 5:6])[0, 0] + 1) * 127.5
    assert picture.shape == (224, 224)
    assert np.abs(picture[56:84, 140:168] - made.numpy()).max() <= 0.51
    assert runs.summary("run")["best"]["metric"] == "val/pixel_distance"
    assert "val/pixel_distance" in cli("eval", "run", "--json").out


def test_pixel_distance_equals_the_formula():
    from trainctl.tasks.gan.task import PixelDistance

    def root(matrix):
        values, vectors = np.linalg.eigh(matrix)
        return vectors * np.sqrt(values) @ vectors.T

    generator = torch.Generator().manual_seed(0)
    real, fake = torch.randn(300, 1, 8, 8, generator=generator), torch.rand(300, 1, 8, 8, generator=generator)
    metric = PixelDistance()
    for pair in zip(real.split(70), fake.split(70), strict=True):
        metric.update(*pair)
    first, second = (images.flatten(1).double().numpy() for images in (real, fake))
    one, other = np.cov(first.T, bias=True), np.cov(second.T, bias=True)
    spread = np.trace(one + other - 2 * root(root(one) @ other @ root(one)))
    expected = np.square(first.mean(0) - second.mean(0)).sum() + spread
    assert metric.compute().item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("shape", [[1, 28, 28], [3, 32, 32], [3, 37, 50], [1, 4, 64]])
def test_the_model_takes_any_image_size(shape):
    model = DCGAN(shape, width=6)
    images = model(torch.randn(2, 64))
    assert list(images.shape) == [2, *shape] and model.discriminator(images).shape == (2, 1)


def test_a_model_without_the_two_networks_is_refused():
    assert "needs a .generator" in refused("fit", "task=gan")


def test_a_step_never_waits_for_the_device():
    state = meta_steps([*GAN, "microbatch_size=5", "grad_clip.threshold=1"])
    assert {name for _, name, total, _ in state.task.averages.entries() if total.is_meta} == {
        "loss_discriminator",
        "loss_generator",
    }


@pytest.mark.slow
def test_two_ranks_give_the_update_of_one():
    spawn("fit", *GAN, *SGD, "loader.shuffle=false", "output_dir=run", "devices=2")
    runs.assert_close(runs.tensors("run"), by_hand()[0], 2e-5)
