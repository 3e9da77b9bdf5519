"""A split's samples, read from the indexes of its shards."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cached_property

import numpy as np

from trainctl.data.io.hashing import combine, split_fingerprint
from trainctl.data.labelled.inputs import SKIP_ADVICE
from trainctl.data.labelled.samples import RawLabel, Samples, Strings
from trainctl.data.shards.cache import LIMIT_VARIABLE, ShardCache
from trainctl.data.shards.files import ShardFiles
from trainctl.data.shards.indexes import Indexes
from trainctl.data.shards.order import piece_length, visits, widened, windowed_order
from trainctl.data.shards.places import ImagePlaces
from trainctl.data.shards.scan import Layout
from trainctl.data.shards.source import Shard
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.messages import log

_WINDOWS_IN_CACHE = 2  # with less, a piece that is still needed may be the least recently used
_MAX_LISTED = 20


class ShardSamples(Samples):
    """The samples of some shards. Their images and their names stay on disk.

    Args:
        source: What to call the shards in a message.
        layout: Which members of a sample are read.
        window: How many bytes of images are shuffled together.
        classes: The names that the labels are the numbers of, if they are given.

    Attributes:
        places: Where each image is.
        left_out: A line of text for each damaged shard and incomplete sample that was skipped.
    """

    files: ShardFiles
    names: "_MemberNames"

    def __init__(self, source: str, layout: Layout, window: float, classes: list[str] | None) -> None:
        super().__init__(source)
        self._cache = ShardCache()
        self._window = window
        self._indexes = Indexes(layout, self._cache, piece_length(window))
        self.places = ImagePlaces(piece_length(window))
        self.files = ShardFiles(self.places, self._cache)
        self.names = _MemberNames(self.places, self._indexes)
        self.classes = classes
        self.left_out: list[str] = []

    def read(self, shards: list[Shard], skip_damaged: bool, may_lack_labels: bool) -> None:
        """Take the samples of these shards, indexing those that are new.

        Args:
            shards: In order.
            skip_damaged: Whether to leave out damaged shards and incomplete samples. Otherwise they are refused.
            may_lack_labels: Whether images without any label are no mistake. They leave this split empty.
        """
        damaged = self._indexes.prepare(shards, str(self.source))
        skips_shards = skip_damaged and len(damaged) < len(shards)
        self._skip_or_refuse("damaged shards", sorted(damaged.values()), skips_shards)
        label_key = self._indexes.layout.label_key
        incomplete: list[str] = []
        extensions: set[str] = set()
        images = 0
        for shard in shards:
            if shard in damaged:
                continue
            index = self._indexes.load(shard)
            self.places.add(shard, index)
            self.labels.extend(self._class_name(label, shard) for label in index.labelled(index.labels))
            unlabelled = [name for name, label in zip(index.names, index.labels, strict=True) if label is None]
            if unlabelled:
                incomplete.append(f"{shard.name}: no label in a .{label_key} for {abridge(unlabelled, 3)}")
            if index.imageless:
                incomplete.append(f"{shard.name}: no image for {abridge(index.imageless, 3)}")
            extensions.update(index.extensions)
            images += len(index.names)
        self._count = len(self.places)
        if self._count:
            self._skip_or_refuse("shards with incomplete samples", incomplete, skip_damaged)
        elif not (images and may_lack_labels):
            raise self._nothing_found(images, extensions)

    def place(self, index: int) -> str:
        shard = self.places.shards[self.places.shard_of(index)]
        return f"{self.names.member(index)} in {shard.name}"

    @cached_property
    def input_hashes(self) -> np.ndarray:
        """The hash of each image, which is the one that its file would have in a folder."""
        return np.frombuffer(self.places.hashes, np.uint64)

    def order_fingerprint(self) -> str:
        """Return a digest of what decides the order besides the samples: how they are packed, if that matters."""
        return "one window" if self._is_one_window else split_fingerprint("train", combine(*self._units))

    def shuffled(self, indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a permutation of the positions in `indices`, which are some of these samples."""
        starts, sizes = self._units
        if self._is_one_window:
            return rng.permutation(len(indices))
        stops = np.append(starts[1:], len(self))
        classes = self.labels.codes[(starts + stops) // 2]
        sample_visits, units = visits(np.searchsorted(stops, indices, side="right"), stops - starts, rng)
        return windowed_order(sample_visits, sizes[units], classes[units], widened(self._window, sizes), rng)

    def fetching(self, indices: np.ndarray, share: float) -> AbstractContextManager[None]:
        """Return a context within which threads fetch these samples, for a reader of that `share` of all of them."""
        is_worth_caching = share >= 0.5 and self._cache.limit >= self._cache_needed
        return self.files.fetching(indices.tolist(), is_worth_caching or self._cache.limit >= self._bytes_to_fetch)

    def check_cache(self) -> None:
        """Warn of a cache that is too small for training on these samples, or refuse one if they are compressed."""
        if self._cache.limit >= self._cache_needed:
            return
        problem = (
            f"The cache holds {self._cache.limit / 1e9:.3g} GB, and shuffling {self.source} needs "
            f"{self._cache_needed / 1e9:.3g} GB"
        )
        advice = f"Raise {LIMIT_VARIABLE}, or lower data.shuffle_gb"
        if any(self.places.is_compressed):
            raise InputError(f"{problem}. {advice}, or decompress the shards.")
        log.warning(f"{problem}, so each image is fetched by itself, which is slow. {advice}.")

    @cached_property
    def _units(self) -> tuple[np.ndarray, np.ndarray]:
        return self.places.units()

    @property
    def _is_one_window(self) -> bool:
        """Whether all the images fit in the window, so that they are shuffled as a folder's are."""
        _, sizes = self._units
        return bool(sizes.sum() <= widened(self._window, sizes))

    @cached_property
    def _bytes_to_fetch(self) -> int:
        """The size of the images that are read through the cache."""
        places = self.places
        fetched = (places.images_in(n) for n in range(len(places.shards)) if not self.files.is_read_in_place(n))
        return sum(sum(places.sizes[images.start : images.stop]) for images in fetched)

    @cached_property
    def _cache_needed(self) -> float:
        """The least cache with which an epoch fetches each piece once."""
        return min(self._bytes_to_fetch, _WINDOWS_IN_CACHE * widened(self._window, self._units[1]))

    def _class_name(self, label: RawLabel, shard: Shard) -> RawLabel:
        """Return a label with each number replaced by its entry of `classes`. A name stays as it is."""
        if self.classes is None:
            return label
        if isinstance(label, tuple):
            return tuple(str(self._class_name(part, shard)) for part in label)
        if not label.isdecimal():
            return label
        if len(label) > 18 or int(label) >= len(self.classes):
            last = len(self.classes) - 1
            raise InputError(
                f"{shard.name} has the label {label}, but 'data.classes' names only those from 0 to {last}."
            )
        return self.classes[int(label)]

    def _skip_or_refuse(self, what: str, faults: list[str], skips: bool) -> None:
        if not faults:
            return
        if skips:
            log.warning(f"Skipping what is unusable in {len(faults):,} {what}: {abridge(faults, 3)}.")
            self.left_out += faults
            return
        listed = "".join(f"  {line}\n" for line in faults[:_MAX_LISTED])
        more = f"  and {len(faults) - _MAX_LISTED:,} more\n" if len(faults) > _MAX_LISTED else ""
        raise InputError(f"{what.capitalize()} ({len(faults):,}):\n{listed}{more}{SKIP_ADVICE}")

    def _nothing_found(self, images: int, extensions: set[str]) -> InputError:
        if not extensions:
            return InputError(f"{self.source} has no samples.")
        found = f"Its files' extensions, from the first dot, are: {abridge(sorted(extensions))}."
        if not images:
            return InputError(f"{self.source} has no images. {found} Name the images' with data.image_key=...")
        layout = self._indexes.layout
        field = f" with the field '{layout.label_field}'" if layout.label_field else ""
        return InputError(
            f"No image of {self.source} has a .{layout.label_key} file{field} of the same name. {found} "
            "Name the labels' with data.label_key=..."
        )


class _MemberNames(Strings):
    """Each sample's name, as `shard.tar/member.jpg`. Only one shard's are in memory."""

    def __init__(self, places: ImagePlaces, indexes: Indexes) -> None:
        super().__init__()
        self._places = places
        self._indexes = indexes
        self._loaded: tuple[int, list[str]] = (-1, [])  # a shard's number, and its members

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> str:
        return f"{self._shard_names[self._places.shard_of(index)]}/{self.member(index)}"

    def __iter__(self) -> Iterator[str]:
        for shard, shard_name in enumerate(self._shard_names):
            yield from (f"{shard_name}/{member}" for member in self._members(shard))

    @property
    def sizes(self) -> np.ndarray:
        return np.fromiter((len(name.encode(errors="surrogatepass")) for name in self), np.int64)

    def member(self, index: int) -> str:
        """Return the name of a sample's image within its shard."""
        shard = self._places.shard_of(index)
        return self._members(shard)[index - self._places.images_in(shard).start]

    @cached_property
    def _shard_names(self) -> list[str]:
        """The shards' names, without the folder that they are all in."""
        names = [shard.name for shard in self._places.shards]
        start = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071  (commonpath would spoil a URL's //)
        return [name[start:] for name in names]

    def _members(self, shard: int) -> list[str]:
        loaded = self._loaded
        if loaded[0] != shard:
            index = self._indexes.load(self._places.shards[shard])
            loaded = self._loaded = (shard, index.labelled(index.names))
        return loaded[1]
