"""Classifying WAV clips of any length: how a clip becomes a tensor, and a model that takes it."""

import wave
from pathlib import Path

import numpy as np
import torch
from torch import nn

import trainctl


class LogMel(trainctl.Preprocessor):
    """Turns a clip into a log-mel spectrogram, with a frame for every 10 ms."""

    fields = (trainctl.InputField("clip", suffixes=(".wav",)),)

    def __init__(self, sample_rate: int = 8000, bands: int = 40, max_seconds: float = 10.0) -> None:
        self.sample_rate = sample_rate
        self.max_seconds = max_seconds
        self.window = torch.hann_window(sample_rate * 32 // 1000)
        self.filters = mel_filters(bands, len(self.window) // 2 + 1, sample_rate)

    def encode(self, clip: Path) -> torch.Tensor:
        """Return features of shape (frames, bands). Loudness does not change them."""
        sound = torch.from_numpy(read_wav(clip, self.sample_rate, self.max_seconds))
        hop = self.sample_rate // 100
        spectrum = torch.stft(
            sound, len(self.window), hop, window=self.window, pad_mode="constant", return_complex=True
        )
        power = spectrum.abs().square().T @ self.filters
        features = (power / power.max().clamp(min=1e-12) + 1e-6).log()
        return (features - features.mean()) / 4

    def collate(self, samples: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Pad the clips to the longest. The keys are the model's arguments."""
        masks = [torch.ones(len(sample)) for sample in samples]
        return {
            "features": nn.utils.rnn.pad_sequence(samples, batch_first=True),
            "mask": nn.utils.rnn.pad_sequence(masks, batch_first=True),
        }


class ClipClassifier(nn.Module):
    """Dilated convolutions over time, and a mean over the frames that are no padding."""

    def __init__(self, num_classes: int, bands: int = 40, width: int = 96, dropout: float = 0.15) -> None:
        super().__init__()
        self.stem = nn.Linear(bands, width)
        self.convolutions = nn.ModuleList(nn.Conv1d(width, width, 5, padding=2 * d, dilation=d) for d in (1, 2, 4))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in self.convolutions)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, num_classes)

    def forward(self, features: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Map features (batch, frames, bands) and their mask (batch, frames) to logits (batch, classes)."""
        mask = mask[:, :, None]
        states = self.stem(features)
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            # With its padding zeroed, a clip gets the same answer in any batch.
            update = convolution((norm(states) * mask).mT).mT
            states = states + self.dropout(update.relu())
        return self.head((states * mask).sum(1) / mask.sum(1))


def read_wav(path: Path, sample_rate: int, max_seconds: float) -> np.ndarray:
    """Read the start of a 16-bit WAV file as one channel at `sample_rate`."""
    try:
        with wave.open(str(path)) as file:
            layout = file.getparams()
            frames = file.readframes(int(max_seconds * layout.framerate))
    except (wave.Error, EOFError) as error:
        raise trainctl.InputError(f"This is not a PCM WAV file ({str(error) or 'it ends early'}).") from None
    if layout.sampwidth != 2 or len(frames) < 2 * layout.nchannels:
        raise trainctl.InputError("The clip must have 16-bit samples, and at least one.")
    count = len(frames) // (2 * layout.nchannels)
    sound = np.frombuffer(frames, "<i2", count * layout.nchannels).reshape(count, -1).mean(1) / 2**15
    # Resampling in the frequency domain drops what the new rate cannot hold.
    length = max(2, round(count * sample_rate / layout.framerate))
    return np.fft.irfft(np.fft.rfft(sound), length).astype(np.float32)


def mel_filters(bands: int, bins: int, sample_rate: int) -> torch.Tensor:
    """Return triangular filters of shape (bins, bands), evenly spaced on the mel scale."""
    mels = torch.log1p(torch.linspace(0, sample_rate / 2, bins) / 700)
    spacing = mels[-1] / (bands + 1)
    centres = spacing * torch.arange(1, bands + 1)
    return (1 - (mels[:, None] - centres).abs() / spacing).clamp(min=0)
