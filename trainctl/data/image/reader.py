"""Reading a split's images as the pixels of samples, in two stages.

Decoding uses no RNG, so its result may come from the cache or from another thread and give the same sample.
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
from trainctl.data.image.effects import Effects
from trainctl.data.image.options import PhotoAugment, Transform, inception_box, random_box
from trainctl.data.image.preprocessor import ImagePreprocessor
from trainctl.data.labelled.samples import Files, Samples
from trainctl.runtime.device import cores
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

Decoded = np.ndarray | Image.Image

_MAX_THREADS = 8
_WORTH_THREADS = 1e-3  # CPU seconds per image. Below it, threads mostly wait for the GIL
# The keys of `preprocessing` that do not affect decoding, and so are no part of the cache's key.
_NOT_DECODING = ("type", "columns", "mean", "std", "tokenizer", "max_length", "missing", "train_size")
_MAX_OVERSIZE = 1.5  # an image with more than this many times the side that crops need is reduced to that side


class ImageReader:
    """A function from a sample's index to its decoded and augmented pixels.

    Args:
        samples: The split whose files are read.
        preprocessor: Gives the size, the channels and the resizing.
        augment: The built-in augmentation, of which all but the flip is done here, or the user's transform.
        cache: Whether to keep decoded images on disk.
    """

    def __init__(
        self, samples: Samples, preprocessor: ImagePreprocessor, augment: PhotoAugment | Transform, cache: bool
    ) -> None:
        assert samples.files is not None
        self._files = samples.files
        self._preprocessor = preprocessor
        self._augment = augment
        self._has_user_transform = not isinstance(augment, PhotoAugment)
        settings = preprocessor.settings
        output_side = max(settings["size"])
        # The short side that the augmentation needs, or None if there is no augmentation to do here.
        self._side: int | None = None
        if not isinstance(augment, PhotoAugment):
            self._side = 2 * output_side
        elif augment.crop:
            self._side = math.floor(output_side / math.sqrt(augment.min_area))
        self._effects: Effects | None = None
        if isinstance(augment, PhotoAugment) and augment.has_effects:
            self._effects = Effects(augment, settings["mean"], settings["interpolation"])
        decoding = sorted((key, value) for key, value in settings.items() if key not in _NOT_DECODING)
        if settings.get("crop_mode") == "border":  # the border is filled with the mean colour
            decoding.append(("mean", settings["mean"]))
        self._cache = ImageCache(str(samples.source), decoding, self._side, self._has_user_transform) if cache else None
        self._ahead: Iterator[Future[Decoded]] | None = None
        self._decode_seconds = 0.0  # a moving average of the CPU time per image

    def __call__(self, index: int) -> np.ndarray:
        """Return a sample's pixels, as uint8 of shape (height, width, channels)."""
        decoded = next(self._ahead).result() if self._ahead else self._load(index)
        pixels = self._cropped(decoded)
        return self._effects(pixels) if self._effects else pixels

    def _cropped(self, decoded: Decoded) -> np.ndarray:
        """Apply the random crop or the user's transform, if there is one."""
        if self._side is None:
            return np.asarray(decoded)
        settings = self._preprocessor.settings
        height, width = settings["size"]
        if isinstance(self._augment, PhotoAugment):
            image = decoded if isinstance(decoded, Image.Image) else Image.fromarray(decoded)
            if self._augment.crop == "inception":  # cut out first, so that the filter sees nothing beyond the box
                image = image.crop(inception_box(image, width / height, self._augment.min_area))
                return cut(image, (0, 0, *image.size), (height, width), settings["interpolation"])
            box = random_box(image.size, width / height, self._augment.min_area)
            return cut(image, box, (height, width), settings["interpolation"])
        channels_first = torch.from_numpy(np.atleast_3d(np.array(decoded))).permute(2, 0, 1)
        result = _as_image(self._augment(channels_first))
        if result.size != (width, height):
            return self._preprocessor.pixels(result)
        return np.atleast_3d(np.array(open_image(result, settings["channels"])))

    @contextmanager
    def reading_ahead(self, indices: Iterable[int], threads: int) -> Iterator[None]:
        """Decode these images in threads. Within the context, the caller must read exactly these, in order.

        No thread outlives the context, since workers may be forked.
        """
        threads = min(threads, _MAX_THREADS)
        pool = ThreadPoolExecutor(threads, thread_name_prefix="trainctl-decode")
        self._ahead = self._futures(iter(indices), pool, 2 * threads)
        try:
            yield
        finally:
            self._ahead = None
            pool.shutdown(cancel_futures=True)

    def _futures(self, indices: Iterator[int], pool: ThreadPoolExecutor, window: int) -> Iterator[Future[Decoded]]:
        """Yield a future for each image, decoding in this thread until images prove slow enough for the pool.

        Only `window` of them are running or waiting at a time, since a decoded image may be large.
        """
        while self._decode_seconds < _WORTH_THREADS:
            index = next(indices, None)
            if index is None:
                return
            done: Future[Decoded] = Future()
            done.set_result(self._load(index))
            yield done
        waiting = deque(pool.submit(self._load, index) for index in islice(indices, window))
        while waiting:
            waiting.extend(pool.submit(self._load, index) for index in islice(indices, 1))
            yield waiting.popleft()

    def _load(self, index: int) -> Decoded:
        """Decode an image or take it from the cache, and record how long that took."""
        source = self._files[index]
        start_time = time.thread_time()
        if self._cache is None:
            decoded = self._decode(source)
        else:
            name = source if isinstance(source, str) else hashlib.sha256(source).hexdigest()
            stamp = file_stamp(source) if isinstance(source, str) else ()
            decoded = self._cache.get(name, stamp, lambda: np.array(self._decode(source)))
        self._decode_seconds += (time.thread_time() - start_time - self._decode_seconds) / 8
        return decoded

    def _decode(self, source: str | bytes) -> Decoded:
        """Return the final pixels if no augmentation follows, and otherwise an image large enough for it."""
        if self._side is None:
            return self._preprocessor.pixels(source)
        settings = self._preprocessor.settings
        image = open_image(source, settings["channels"], self._side, self._preprocessor.pixel_ranges)
        scale = self._side / min(image.size)
        if self._has_user_transform or scale * _MAX_OVERSIZE >= 1:  # a user's transform may count in pixels
            return image
        size = round(image.width * scale), round(image.height * scale)
        return image.resize(size, Image.Resampling[settings["interpolation"].upper()])


def damaged(samples: Samples, indices: Sequence[int] | np.ndarray) -> Iterator[tuple[int, str]]:
    """Decode the images at `indices`, and yield the index and a line of text for each that fails."""
    files = samples.files
    assert files is not None
    if len(indices) > 5000:
        log.info(f"Decoding the {len(indices):,} images of {samples.source} to find damaged ones.")
    with ThreadPoolExecutor(min(_MAX_THREADS, cores())) as pool:  # Pillow releases the GIL
        for start in range(0, len(indices), 256):
            chunk = [int(index) for index in indices[start : start + 256]]
            for index, reason in zip(chunk, pool.map(_decode_error, [files] * len(chunk), chunk), strict=True):
                if reason:
                    name = f" ({samples.names[index]})" if samples.lines and samples.names[index] else ""
                    yield index, f"{samples.place(index)}{name}: {reason}"


def _decode_error(files: Files, index: int) -> str | None:
    """Return why an image cannot be decoded, or None if it can."""
    try:
        open_image(files[index], at_least=1)
    except UnreadableImage as error:
        return error.reason
    return None


def _as_image(result: object) -> Image.Image:
    """Check what a user's transform returned, and convert it to a PIL image."""
    if isinstance(result, Image.Image):
        return result
    if not isinstance(result, torch.Tensor) or result.ndim != 3:
        raise InputError("'data.augment' must return an image of shape (channels, height, width).")
    if result.is_floating_point():
        if result.min() < -0.5 or result.max() > 1.5:
            raise InputError("'data.augment' must return uint8, or floats from 0 to 1. Normalisation comes after it.")
        result = (result * 255).round().clamp(0, 255).byte()
    return Image.fromarray(result.permute(1, 2, 0).squeeze(2).numpy())
