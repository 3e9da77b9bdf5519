"""A generative adversarial network: two optimizers, and two updates from each batch."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torchmetrics import Metric

from trainctl.core.batch import Batch, to_device
from trainctl.core.draws import address
from trainctl.core.hooks import Callback
from trainctl.core.info import DataInfo
from trainctl.core.outputs import ExportSpec
from trainctl.core.state import State
from trainctl.core.task import Loss, Stepper, Task
from trainctl.utils.errors import InputError

_GRID_SIDE = 8  # samples along each side of the logged image
_POOLED_SIDE = 8  # the side to which images are shrunk for their statistics


class _NoiseBatch(NamedTuple):
    """Real images with the generator's noise, in one batch so that each microbatch gets its own rows of both."""

    images: torch.Tensor
    noise: torch.Tensor


class GANOutputs(NamedTuple):
    """The outputs of `GAN.forward`.

    Attributes:
        real: The data's images in the generator's range, of shape (batch, channels, height, width).
        fake: The generated images, of the same shape.
        real_logits: The discriminator's logits for `real`, of shape (batch,).
        fake_logits: Its logits for `fake`, of shape (batch,).
    """

    real: torch.Tensor
    fake: torch.Tensor
    real_logits: torch.Tensor
    fake_logits: torch.Tensor


class GAN(Task):
    """A generative adversarial network with the non-saturating loss of Goodfellow et al. (2014).

    Labels are not used.

    Args:
        model: A module with three attributes. `generator` maps noise of shape (batch, latent_size) to images with
            values from -1 to 1, `discriminator` maps such images to one logit each, and `latent_size` is an integer.
    """

    monitor = ("val/pixel_distance", "min")
    predicts = False
    instead_of_predicting = (
        "A GAN's pictures are in the run's samples/, `trainctl export` writes its generator, and in Python that is "
        "trainctl.load(RUN).model.generator."
    )
    loss_decomposes = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        if missing := [name for name in ("generator", "discriminator", "latent_size") if not hasattr(model, name)]:
            raise InputError(
                f"A GAN's model needs a .{missing[0]}, which {type(model).__name__} lacks. See model=dcgan."
            )
        self.register_buffer("_scale", torch.ones(()), persistent=False)
        self.register_buffer("_shift", torch.zeros(()), persistent=False)

    def setup(self, info: DataInfo, outputs: Any) -> None:
        """Set the scale and shift that map normalised images to the generator's range.

        Data that does not record its normalisation is used as it is.
        """
        if "mean" in info.preprocessing:
            device = next(self.parameters()).device
            mean = torch.tensor(info.preprocessing["mean"], device=device).view(-1, 1, 1)
            std = torch.tensor(info.preprocessing["std"], device=device).view(-1, 1, 1)
            self._scale = 2 * std
            self._shift = 2 * mean - 1

    def parameter_sets(self) -> dict[str, nn.Module]:
        return {name: self.model.get_submodule(name) for name in ("discriminator", "generator")}

    def networks(self) -> list[nn.Module]:
        return list(self.parameter_sets().values())

    def train_step(self, step: Stepper, batch: Batch) -> None:
        """Update the discriminator and then the generator, with the same noise."""
        draws = step.draws
        images = _images_in(batch)
        noise = draws.shared.standard_normal((draws.total, self.latent_size), np.float32)[draws.start : draws.stop]
        noise_batch = _NoiseBatch(images, to_device(torch.from_numpy(noise), images.device))
        step.optimize(noise_batch, optimizer="discriminator")
        step.optimize(noise_batch, self._generator_loss, optimizer="generator")

    def forward(self, batch: Batch) -> GANOutputs:
        """Generate images, and run the discriminator on the real and the generated ones.

        Args:
            batch: Float images of shape (batch, channels, height, width), alone or first in a tuple. Noise is sampled
                unless the batch carries it.

        Returns:
            Both sets of images, in that shape, and their logits of shape (batch,).
        """
        images = _images_in(batch)
        noise = (
            batch.noise if isinstance(batch, _NoiseBatch) else images.new_empty(len(images), self.latent_size).normal_()
        )
        real = images * self._scale + self._shift
        fake = self._generate(noise)
        if real.shape != fake.shape:
            raise InputError(f"The generator makes {list(fake.shape[1:])}, but the data has {list(real.shape[1:])}.")
        return GANOutputs(real, fake, self._discriminate(real), self._discriminate(fake))

    def loss(self, outputs: GANOutputs, batch: Batch) -> Loss:
        """Compute the discriminator's loss."""
        return Loss(F.softplus(-outputs.real_logits).sum() + F.softplus(outputs.fake_logits).sum(), len(outputs.real))

    def metrics(self) -> dict[str, Metric]:
        return {"pixel_distance": PixelDistance()}

    def measure(self, outputs: GANOutputs, batch: Batch, metrics: Mapping[str, Metric]) -> None:
        """Log the generator's loss, and update the pixel distance."""
        self.log("loss_generator", F.softplus(-outputs.fake_logits).sum(), len(outputs.fake))
        metrics["pixel_distance"].update(outputs.real, outputs.fake)

    def predict(self, outputs: GANOutputs, top_k: int = 1) -> list[dict[str, Any]]:
        """Return whether the discriminator classifies each input image as real or fake."""
        probabilities = outputs.real_logits.sigmoid().tolist()
        return [{"prediction": "real" if p >= 0.5 else "fake", "confidence": max(p, 1 - p)} for p in probabilities]

    def export_spec(self) -> ExportSpec:
        return ExportSpec(self.model.get_submodule("generator"), "noise", [self.latent_size], "image")

    def callbacks(self) -> dict[str, Callback]:
        return {"samples": _SampleLogger(self.latent_size)}

    @property
    def latent_size(self) -> int:
        return int(self.model.latent_size)  # type: ignore[arg-type]

    def _generate(self, noise: torch.Tensor) -> torch.Tensor:
        return self.model.get_submodule("generator")(noise)

    def _discriminate(self, images: torch.Tensor) -> torch.Tensor:
        return self.model.get_submodule("discriminator")(images).float().reshape(len(images))

    def _generator_loss(self, batch: _NoiseBatch) -> Loss:
        return Loss(F.softplus(-self._discriminate(self._generate(batch.noise))).sum(), len(batch.noise))


class PixelDistance(Metric):
    """The Fréchet distance between real and generated images, in grey at 8 by 8 pixels.

    A GAN's losses do not measure the quality of its samples. This does, without the download that FID needs, though it
    compares only shapes and not texture.
    """

    higher_is_better = False
    moments: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        # A constant feature makes one product hold the count, the sums and the sums of squares.
        self.add_state("moments", torch.zeros(2, _POOLED_SIDE**2 + 1, _POOLED_SIDE**2 + 1), dist_reduce_fx="sum")

    def update(self, real: torch.Tensor, fake: torch.Tensor) -> None:
        """Add real and generated images, both of shape (batch, channels, height, width)."""
        for moments, images in zip(self.moments, (real, fake), strict=True):
            grey = images.float().mean(1, keepdim=True)
            pooled = F.interpolate(grey, (_POOLED_SIDE, _POOLED_SIDE), mode="bilinear", antialias=True)
            features = F.pad(pooled.flatten(1), (0, 1), value=1.0)
            moments += features.T @ features

    def compute(self) -> torch.Tensor:
        """Return the distance as a scalar, or NaN if any image was not finite."""
        moments = self.moments.cpu().double()
        if not moments.isfinite().all():
            return torch.tensor(math.nan)
        moments = moments / moments[:, -1:, -1:]
        means = moments[:, -1, :-1]
        real_covariance, fake_covariance = moments[:, :-1, :-1] - means[:, :, None] * means[:, None, :]
        sqrt_trace = torch.linalg.eigvals(real_covariance @ fake_covariance).real.clamp(min=0).sqrt().sum()
        mean_distance = (means[0] - means[1]).square().sum()
        return (mean_distance + real_covariance.trace() + fake_covariance.trace() - 2 * sqrt_trace).clamp(min=0)


class _SampleLogger(Callback):
    """A callback that logs a grid of generated images at each evaluation, always from the same noise."""

    def __init__(self, latent_size: int) -> None:
        self._latent_size = latent_size

    def on_eval_end(self, state: State, metrics: dict[str, float]) -> None:
        generator = torch.Generator().manual_seed(address(state.settings.seed, "samples"))
        noise = torch.randn(_GRID_SIDE, _GRID_SIDE, self._latent_size, generator=generator).to(state.device)
        images = _images_in(state.example)[[0] * _GRID_SIDE]
        rows = []
        for row_noise in noise:
            fake = state.try_forward(_NoiseBatch(images, row_noise)).fake.float().cpu()
            rows.append(torch.cat(list(fake), dim=2))
        if state.ranks.rank:
            return
        pixels = ((torch.cat(rows, dim=1).nan_to_num().clamp(-1, 1) + 1) * 127.5).round().to(torch.uint8)
        picture = Image.fromarray((pixels.permute(1, 2, 0) if len(pixels) == 3 else pixels[0]).numpy())
        state.log_images("samples", [picture])


def _images_in(batch: Batch) -> torch.Tensor:
    """Return a batch's images, of shape (batch, channels, height, width)."""
    images = batch[0] if isinstance(batch, tuple | list) else batch
    if not isinstance(images, torch.Tensor) or images.ndim != 4 or not images.is_floating_point():
        raise InputError(
            "A GAN needs each sample to be a float image (channels, height, width), alone or with a label."
        )
    return images
