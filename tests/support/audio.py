"""The audio example in the current folder, with synthetic tones for it."""

import shutil
import wave
from pathlib import Path

import numpy as np

EXAMPLE = Path(__file__).parents[2] / "examples" / "audio"
PITCHES = {"low": 220, "middle": 660, "high": 1800}
SPEAKERS = ("ann", "bob", "cyd")


def tone(path, pitch, seed=0, rate=8000, channels=1):
    """A noisy tone of a random length."""
    rng = np.random.default_rng(seed)
    times = np.arange(int(rate * rng.uniform(0.1, 0.4))) / rate
    sound = 0.5 * np.sin(2 * np.pi * pitch * rng.uniform(0.95, 1.05) * times) + rng.normal(0, 0.02, len(times))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes((np.repeat(sound, channels) * 2**15).astype("<i2").tobytes())
    return str(path)


def audio_project():
    """Returns the overrides of a short job."""
    shutil.copytree(EXAMPLE, ".", dirs_exist_ok=True)
    for number in range(36):
        name, speaker = list(PITCHES)[number % 3], SPEAKERS[number // 12]
        tone(f"clips/{name}/{name}_{speaker}_{number}.wav", PITCHES[name], number)
    return [
        "+recipe=audio",
        "data.root=clips",
        "max_duration=4ep",
        "model.width=16",
        "optimizer.lr=0.01",
        "batch_size=8",
    ]
