"""Logged images and text as files in the run's `samples/` folder."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from PIL.Image import Image

from trainctl.core.hooks import Logger
from trainctl.storage.files import retrying
from trainctl.utils.secrets import redact

_SAMPLE_FILE = re.compile(r"step-(\d{6,})\.(png|txt)")


def one_picture(images: Sequence[Image], captions: Sequence[str]) -> Image:
    """Return the images as one that PNG can hold: a grid with the captions, or a lone image as it is."""
    from trainctl.data.image.grid import image_grid

    picture = images[0] if len(images) == 1 and not captions[0] else image_grid(images, captions)
    return picture if picture.mode in ("L", "RGB", "RGBA") else picture.convert("RGB")


class SampleFiles(Logger):
    """A logger that every run has, whichever others it has.

    What is logged under the name `samples` goes at the top of the folder, and each other name gets a subfolder.
    """

    def start(self, folder: Path, config: dict[str, Any], step: int) -> None:
        self._folder = folder / "samples"
        for path in [*self._folder.glob("step-*"), *self._folder.glob("*/step-*")]:
            match = _SAMPLE_FILE.fullmatch(path.name)
            if match and int(match[1]) > step and path.is_file():
                path.unlink()

    def log_images(self, name: str, images: Sequence[Image], captions: Sequence[str], step: int) -> None:
        if images:
            self._write(name, f"step-{step:06}.png", one_picture(images, captions).save)

    def log_text(self, name: str, text: str, step: int) -> None:
        content = f"{redact(text)}\n".encode(errors="backslashreplace")
        self._write(name, f"step-{step:06}.txt", lambda path: path.write_bytes(content))

    def _write(self, name: str, file: str, save: Callable[[Path], object]) -> None:
        path = self._folder / ("" if name == "samples" else re.sub(r"[^\w-]", "_", name)) / file

        def write() -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            save(path)

        retrying(write, path)
