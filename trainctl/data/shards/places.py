"""Where each image of a split lies in its shards, in a few flat arrays."""

from array import array
from bisect import bisect_right

import numpy as np

from trainctl.data.shards.scan import ShardIndex
from trainctl.data.shards.source import Shard


class ImagePlaces:
    """The places of a split's labelled images, which are numbered through all its shards.

    A piece is the images that begin within the same `piece_bytes` of one tar.

    Attributes:
        shards: Those that have a labelled image.
        is_compressed: For each shard, whether it is.
        offsets: Where each image begins in its tar.
        sizes: Each image's length.
        hashes: Each image's `hash_bytes`.
    """

    def __init__(self, piece_bytes: int) -> None:
        self.piece_bytes = piece_bytes
        self.shards: list[Shard] = []
        self.is_compressed: list[bool] = []
        self.offsets = array("q")
        self.sizes = array("I")
        self.hashes = array("Q")
        self._shard_starts = [0]  # each one's first image, and then the number of images
        self._piece_starts = array("q", [0])  # likewise

    def __len__(self) -> int:
        return len(self.offsets)

    def add(self, shard: Shard, index: ShardIndex) -> None:
        """Append a shard's labelled images."""
        offsets = index.labelled(index.offsets)
        if not offsets:
            return
        pieces = np.array(offsets) // self.piece_bytes
        self._piece_starts.extend((len(self) + 1 + np.flatnonzero(np.diff(pieces))).tolist())
        self.shards.append(shard)
        self.is_compressed.append(index.is_compressed)
        self.offsets.extend(offsets)
        self.sizes.extend(index.labelled(index.sizes))
        self.hashes.extend(index.labelled(index.hashes))
        self._shard_starts.append(len(self))
        self._piece_starts.append(len(self))

    def shard_of(self, image: int) -> int:
        """Return the number of an image's shard."""
        return bisect_right(self._shard_starts, image) - 1

    def images_in(self, shard: int) -> range:
        """Return the images of the shard with that number."""
        return range(self._shard_starts[shard], self._shard_starts[shard + 1])

    def piece_of(self, image: int) -> range:
        """Return the images of the piece that an image is in."""
        piece = bisect_right(self._piece_starts, image) - 1
        return range(self._piece_starts[piece], self._piece_starts[piece + 1])

    def units(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the first image and the bytes of each unit that is fetched whole: a piece, or a compressed shard."""
        starts = np.array(self._piece_starts[:-1])
        shards = np.searchsorted(self._shard_starts, starts, side="right") - 1
        begins_shard = np.array(self._shard_starts)[shards] == starts
        starts = starts[begins_shard | ~np.array(self.is_compressed)[shards]]
        return starts, np.add.reduceat(np.frombuffer(self.sizes, np.uint32), starts, dtype=np.int64)
