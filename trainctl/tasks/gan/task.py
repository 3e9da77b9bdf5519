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

_GRID = 8  # samples along each side of the picture
_POOLED = 8  # the side to which images are shrunk for their statistics


class _Paired(NamedTuple):
    """Noise travels with the real images, so a microbatch gets its own rows of it."""

    images: torch.Tensor
    noise: torch.Tensor


class Verdicts(NamedTuple):
    real: torch.Tensor
    fake: torch.Tensor
    real_logits: torch.Tensor
    fake_logits: torch.Tensor


class GAN(Task):
    """The non-saturating loss of Goodfellow et al. (2014). Labels are not used.

    The model has a `generator`, from noise (batch, latent_size) to images with values from -1 to 1, a
    `discriminator`, from such images to one logit each, and a `latent_size`.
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
        """Data that says how it was normalised is brought to the generator's range. Other data is taken as it is."""
        if "mean" in info.preprocessing:
            device = next(self.parameters()).device
            mean, std = (torch.tensor(info.preprocessing[key], device=device).view(-1, 1, 1) for key in ("mean", "std"))
            self._scale, self._shift = 2 * std, 2 * mean - 1

    def parameter_sets(self) -> dict[str, nn.Module]:
        return {name: self.model.get_submodule(name) for name in ("discriminator", "generator")}

    def networks(self) -> list[nn.Module]:
        return list(self.parameter_sets().values())

    def train_step(self, step: Stepper, batch: Batch) -> None:
        draws, images = step.draws, _images(batch)
        noise = draws.shared.standard_normal((draws.total, self.latent_size), np.float32)[draws.start : draws.stop]
        paired = _Paired(images, to_device(torch.from_numpy(noise), images.device))
        step.optimize(paired, optimizer="discriminator")
        step.optimize(paired, self._generator_loss, optimizer="generator")

    def forward(self, batch: Batch) -> Verdicts:
        images = _images(batch)
        noise = batch.noise if isinstance(batch, _Paired) else images.new_empty(len(images), self.latent_size).normal_()
        real, fake = images * self._scale + self._shift, self._generate(noise)
        if real.shape != fake.shape:
            raise InputError(f"The generator makes {list(fake.shape[1:])}, but the data has {list(real.shape[1:])}.")
        return Verdicts(real, fake, self._judge(real), self._judge(fake))

    def loss(self, outputs: Verdicts, batch: Batch) -> Loss:
        """The discriminator's."""
        return Loss(F.softplus(-outputs.real_logits).sum() + F.softplus(outputs.fake_logits).sum(), len(outputs.real))

    def metrics(self) -> dict[str, Metric]:
        return {"pixel_distance": PixelDistance()}

    def measure(self, outputs: Verdicts, batch: Batch, metrics: Mapping[str, Metric]) -> None:
        self.log("loss_generator", F.softplus(-outputs.fake_logits).sum(), len(outputs.fake))
        metrics["pixel_distance"].update(outputs.real, outputs.fake)

    def predict(self, outputs: Verdicts, top_k: int = 1) -> list[dict[str, Any]]:
        """The discriminator's view of each image."""
        chances = outputs.real_logits.sigmoid().tolist()
        return [{"prediction": "real" if p >= 0.5 else "fake", "confidence": max(p, 1 - p)} for p in chances]

    def export_spec(self) -> ExportSpec:
        return ExportSpec(self.model.get_submodule("generator"), "noise", [self.latent_size], "image")

    def callbacks(self) -> dict[str, Callback]:
        return {"samples": _Samples(self.latent_size)}

    @property
    def latent_size(self) -> int:
        return int(self.model.latent_size)  # type: ignore[arg-type]

    def _generate(self, noise: torch.Tensor) -> torch.Tensor:
        return self.model.get_submodule("generator")(noise)

    def _judge(self, images: torch.Tensor) -> torch.Tensor:
        return self.model.get_submodule("discriminator")(images).float().reshape(len(images))

    def _generator_loss(self, batch: _Paired) -> Loss:
        return Loss(F.softplus(-self._judge(self._generate(batch.noise))).sum(), len(batch.noise))


class PixelDistance(Metric):
    """The Fréchet distance between real and generated images, in grey at 8 by 8 pixels.

    A GAN's losses say nothing about its samples. This does, without the download that FID needs, though it sees
    shapes only and not texture.
    """

    higher_is_better = False
    moments: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        # A constant feature makes one product hold the count, the sums and the sums of squares.
        self.add_state("moments", torch.zeros(2, _POOLED**2 + 1, _POOLED**2 + 1), dist_reduce_fx="sum")

    def update(self, real: torch.Tensor, fake: torch.Tensor) -> None:
        for moments, images in zip(self.moments, (real, fake), strict=True):
            grey = images.float().mean(1, keepdim=True)
            pooled = F.interpolate(grey, (_POOLED, _POOLED), mode="bilinear", antialias=True)
            features = F.pad(pooled.flatten(1), (0, 1), value=1.0)
            moments += features.T @ features

    def compute(self) -> torch.Tensor:
        moments = self.moments.cpu().double()
        if not moments.isfinite().all():
            return torch.tensor(math.nan)
        moments = moments / moments[:, -1:, -1:]
        means = moments[:, -1, :-1]
        real, fake = moments[:, :-1, :-1] - means[:, :, None] * means[:, None, :]
        shared = torch.linalg.eigvals(real @ fake).real.clamp(min=0).sqrt().sum()
        return ((means[0] - means[1]).square().sum() + real.trace() + fake.trace() - 2 * shared).clamp(min=0)


class _Samples(Callback):
    """Logs a picture at each evaluation, always from the same noise."""

    def __init__(self, latent_size: int) -> None:
        self._latent_size = latent_size

    def on_eval_end(self, state: State, metrics: dict[str, float]) -> None:
        generator = torch.Generator().manual_seed(address(state.settings.seed, "samples"))
        noise = torch.randn(_GRID, _GRID, self._latent_size, generator=generator).to(state.device)
        images = _images(state.example)[[0] * _GRID]
        rows = [torch.cat([*state.try_forward(_Paired(images, row)).fake.float().cpu()], dim=2) for row in noise]
        if state.ranks.rank:
            return
        pixels = ((torch.cat(rows, dim=1).nan_to_num().clamp(-1, 1) + 1) * 127.5).round().to(torch.uint8)
        picture = Image.fromarray((pixels.permute(1, 2, 0) if len(pixels) == 3 else pixels[0]).numpy())
        state.log_images("samples", [picture])


def _images(batch: Batch) -> torch.Tensor:
    images = batch[0] if isinstance(batch, tuple | list) else batch
    if not isinstance(images, torch.Tensor) or images.ndim != 4 or not images.is_floating_point():
        raise InputError(
            "A GAN needs each sample to be a float image (channels, height, width), alone or with a label."
        )
    return images
