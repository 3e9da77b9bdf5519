"""From one of a split's images to the pixels of a sample, in two stages.

Decoding draws no random number, so it may come from the cache or from another thread and give the same sample.
Augmenting follows, under the sample's own seed.
"""

import hashlib
import math
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice

import numpy as np
import torch
from PIL import Image

from trainctl.data.image.cache import ImageCache, file_stamp
from trainctl.data.image.decode import UnreadableImage, cut, open_image
from trainctl.data.image.options import PhotoAugment, Transform, random_box
from trainctl.data.image.preprocessor import ImagePreprocessor
from trainctl.data.labelled.samples import Images, Samples
from trainctl.runtime.device import cores
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

Decoded = np.ndarray | Image.Image

_MOST_THREADS = 8
_WORTH_THREADS = 1e-3  # CPU seconds an image. Below it, threads mostly wait for the interpreter's lock
_NOT_DECODING = ("type", "columns", "mean", "std", "tokenizer", "max_length", "missing")  # of the preprocessing
_SPARE = 1.5  # an image with more than this many times the side that crops need is reduced to that side


class ImageReader:
    def __init__(
        self, samples: Samples, preprocessor: ImagePreprocessor, augment: PhotoAugment | Transform, cache: bool
    ) -> None:
        assert samples.images is not None
        self._images, self._preprocessor, self._augment = samples.images, preprocessor, augment
        settings, side = preprocessor.settings, max(preprocessor.settings["size"])
        self._own_transform = not isinstance(augment, PhotoAugment)
        self._side: int | None = 2 * side  # that the augmentation needs; None where there is none to do here
        if isinstance(augment, PhotoAugment):
            self._side = math.floor(side / math.sqrt(augment.min_area)) if augment.crop else None
        rule = sorted((key, value) for key, value in settings.items() if key not in _NOT_DECODING)
        if settings.get("crop_mode") == "border":  # it is filled with the mean colour
            rule.append(("mean", settings["mean"]))
        self._cache = ImageCache(str(samples.source), rule, self._side, self._own_transform) if cache else None
        self._ahead: Iterator[Future[Decoded]] | None = None
        self._cost = 0.0  # of decoding an image of late, in CPU seconds

    def __call__(self, index: int) -> np.ndarray:
        """uint8 of shape (height, width, channels)."""
        decoded = next(self._ahead).result() if self._ahead else self._decoded(index)
        if self._side is None:
            return np.asarray(decoded)
        settings = self._preprocessor.settings
        height, width = settings["size"]
        if isinstance(self._augment, PhotoAugment):
            image = decoded if isinstance(decoded, Image.Image) else Image.fromarray(decoded)
            box = random_box(image.size, width / height, self._augment.min_area)
            return cut(image, box, (height, width), settings["interpolation"])
        result = _as_image(self._augment(torch.from_numpy(np.atleast_3d(np.array(decoded))).permute(2, 0, 1)))
        if result.size != (width, height):
            return self._preprocessor.pixels(result)
        return np.atleast_3d(np.array(open_image(result, settings["channels"])))

    @contextmanager
    def reading_ahead(self, indices: Iterable[int], threads: int) -> Iterator[None]:
        """Within it, these images are to be asked for in order. No thread outlives it, since workers may be forked."""
        threads = min(threads, _MOST_THREADS)
        pool = ThreadPoolExecutor(threads, thread_name_prefix="trainctl-decode")
        self._ahead = self._futures(iter(indices), pool, 2 * threads)
        try:
            yield
        finally:
            self._ahead = None
            pool.shutdown(cancel_futures=True)

    def _futures(self, indices: Iterator[int], pool: ThreadPoolExecutor, window: int) -> Iterator[Future[Decoded]]:
        """Only `window` are at work or waiting, since a decoded image may be large."""
        while self._cost < _WORTH_THREADS and (index := next(indices, None)) is not None:
            done: Future[Decoded] = Future()
            done.set_result(self._decoded(index))
            yield done
        waiting = deque(pool.submit(self._decoded, index) for index in islice(indices, window))
        while waiting:
            waiting.extend(pool.submit(self._decoded, index) for index in islice(indices, 1))
            yield waiting.popleft()

    def _decoded(self, index: int) -> Decoded:
        source, began = self._images[index], time.thread_time()
        if self._cache is None:
            decoded = self._decode(source)
        else:
            name, stamp = (source, file_stamp(source)) if isinstance(source, str) else (_content(source), ())
            decoded = self._cache.get(name, stamp, lambda: np.array(self._decode(source)))
        self._cost += (time.thread_time() - began - self._cost) / 8
        return decoded

    def _decode(self, source: str | bytes) -> Decoded:
        if self._side is None:
            return self._preprocessor.pixels(source)
        settings = self._preprocessor.settings
        image = open_image(source, settings["channels"], self._side, self._preprocessor.pixel_ranges)
        scale = self._side / min(image.size)
        if self._own_transform or scale * _SPARE >= 1:  # a user's transform may count in pixels
            return image
        size = round(image.width * scale), round(image.height * scale)
        return image.resize(size, Image.Resampling[settings["interpolation"].upper()])


def damaged(samples: Samples, indices: Sequence[int] | np.ndarray) -> Iterator[tuple[int, str]]:
    """Decode every image, and give the index and a line of text for each that fails."""
    images = samples.images
    assert images is not None
    if len(indices) > 5000:
        log.info(f"Decoding the {len(indices):,} images of {samples.source} to find damaged ones.")
    with ThreadPoolExecutor(min(_MOST_THREADS, cores())) as pool:  # Pillow releases the interpreter's lock
        for start in range(0, len(indices), 256):
            chunk = [int(index) for index in indices[start : start + 256]]
            for index, reason in zip(chunk, pool.map(_fault, [images] * len(chunk), chunk), strict=True):
                if reason:
                    name = f" ({samples.names[index]})" if samples.lines and samples.names[index] else ""
                    yield index, f"{samples.place(index)}{name}: {reason}"


def _fault(images: Images, index: int) -> str | None:
    try:
        open_image(images[index], at_least=1)
    except UnreadableImage as error:
        return error.reason
    return None


def _content(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _as_image(result: object) -> Image.Image:
    if isinstance(result, Image.Image):
        return result
    if not isinstance(result, torch.Tensor) or result.ndim != 3:
        raise InputError("'data.augment' must return an image of shape (channels, height, width).")
    if result.is_floating_point():
        if result.min() < -0.5 or result.max() > 1.5:
            raise InputError("'data.augment' must return uint8, or floats from 0 to 1. Normalisation comes after it.")
        result = (result * 255).round().clamp(0, 255).byte()
    return Image.fromarray(result.permute(1, 2, 0).squeeze(2).numpy())
