"""Finding the samples in a shard. Members whose names agree up to the first dot are one sample."""

import json
import tarfile
from dataclasses import dataclass, field
from typing import Any

from trainctl.data.io.folders import IMAGE_SUFFIXES, is_hidden
from trainctl.data.io.hashing import hash_bytes
from trainctl.data.labelled.samples import RawLabel
from trainctl.data.shards.archive import Archive
from trainctl.data.shards.cache import PieceWriter
from trainctl.data.shards.source import Shard
from trainctl.utils.errors import InputError

_MAX_LABEL_BYTES = 1 << 20
_MAX_IMAGE_BYTES = 1 << 30


@dataclass(frozen=True)
class Layout:
    """Which of a sample's members are read.

    Attributes:
        image_key: The image's extension, in lower case. None is that of any image.
        label_key: The label's extension, in lower case.
        label_field: The label's field, if that member is a JSON object.
    """

    image_key: str | None
    label_key: str
    label_field: str | None

    def is_image(self, extension: str) -> bool:
        return extension == self.image_key if self.image_key else f".{extension}".endswith(IMAGE_SUFFIXES)


@dataclass
class ShardIndex:
    """What a shard holds. Its first five lists have an entry for each image, in the tar's order.

    Attributes:
        names: The member's name.
        offsets: Where its bytes begin in the decompressed tar.
        sizes: Their number.
        hashes: Their `hash_bytes`.
        labels: Its label as written, or None if it has none.
        imageless: The names of the labels that have no image.
        extensions: Those of all the members, for messages.
        is_compressed: Whether the shard is.
    """

    names: list[str] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    hashes: list[int] = field(default_factory=list)
    labels: list[RawLabel | None] = field(default_factory=list)
    imageless: list[str] = field(default_factory=list)
    extensions: list[str] = field(default_factory=list)
    is_compressed: bool = False

    def labelled(self, column: list[Any]) -> list[Any]:
        """Return those entries of one of the five lists whose images have a label."""
        return [entry for entry, label in zip(column, self.labels, strict=True) if label is not None]


@dataclass
class _Sample:
    """The members of a sample that have been seen so far, which need not be next to each other."""

    names: dict[str, str] = field(default_factory=dict)  # by extension
    row: int | None = None  # of its image in the index
    label: RawLabel | None = None


def scan(shard: Shard, layout: Layout, pieces: PieceWriter | None) -> ShardIndex:
    """Read a shard through, and list its samples.

    Args:
        shard: What to read.
        layout: Which members to take.
        pieces: Gets the images, unless they can be read where they are.

    Raises:
        DamagedShard: If it is no complete tar.
    """
    archive = Archive(shard)
    if shard.server is None and not archive.is_compressed:
        pieces = None
    index = ShardIndex(is_compressed=archive.is_compressed)
    extensions = set()
    samples: list[_Sample] = []
    latest: dict[str, _Sample] = {}  # by key
    for member in archive.members():
        key, extension = _key_and_extension(member)
        if not extension:
            continue
        extensions.add(extension)
        if extension != layout.label_key and not layout.is_image(extension):
            continue
        if not member.isreg():
            raise InputError(
                f"{shard.name} has a link in place of the file {member.name}. Pack it with `tar --dereference "
                "--hard-dereference`."
            )
        if key not in latest or extension in latest[key].names:  # a writer may use a key again
            latest[key] = _Sample()
            samples.append(latest[key])
        sample = latest[key]
        sample.names[extension] = member.name
        if extension == layout.label_key:
            sample.label = _read_label(archive, member, layout.label_field, shard)
            continue
        if sample.row is not None:
            raise InputError(
                f"{shard.name} has two images for one sample, {index.names[sample.row]} and {member.name}. A sample's "
                f"name ends at the first dot. Choose one image, as with data.image_key={extension}."
            )
        if member.size > _MAX_IMAGE_BYTES:
            raise InputError(f"{member.name} in {shard.name} is larger than the limit of 1 GiB for an image.")
        sample.row = len(index.names)
        _add_image(index, member, archive.contents(member.offset_data, member.size), pieces)
    if pieces:
        pieces.finish()

    for sample in samples:
        if sample.row is None:
            index.imageless.append(sample.names[layout.label_key])
        else:
            index.labels[sample.row] = sample.label
    index.extensions = sorted(extensions)[:20]
    return index


def _add_image(index: ShardIndex, member: tarfile.TarInfo, image: bytes, pieces: PieceWriter | None) -> None:
    image_hash = hash_bytes(image)
    index.names.append(member.name.removeprefix("./"))
    index.offsets.append(member.offset_data)
    index.sizes.append(member.size)
    index.hashes.append(image_hash)
    index.labels.append(None)
    if pieces:
        pieces.add(member.offset_data, image, image_hash)


def _key_and_extension(member: tarfile.TarInfo) -> tuple[str, str]:
    """Split a member's name at the first dot of its last part. What belongs to no sample gets no extension."""
    folder, _, name = member.name.removeprefix("./").rpartition("/")
    top = folder.partition("/")[0]
    is_metadata = top.startswith("__") and top.endswith("__")
    if member.isdir() or is_hidden(name) or is_metadata:
        return member.name, ""
    stem, _, extension = name.partition(".")
    return f"{folder}/{stem}", extension.lower()


def _read_label(archive: Archive, member: tarfile.TarInfo, label_field: str | None, shard: Shard) -> RawLabel | None:
    """Return the label in a member, or None if that is blank."""
    place = f"{member.name} in {shard.name}"
    if member.size > _MAX_LABEL_BYTES:
        raise InputError(f"{place} is larger than the limit of 1 MiB for a label. Is 'data.label_key' right?")
    try:
        text = archive.contents(member.offset_data, member.size).decode("utf-8-sig").strip()
        is_json = label_field is not None or member.name.lower().endswith(".json")
        label = json.loads(text) if is_json else text
    except (ValueError, RecursionError):
        raise InputError(f"{place} is no label, which is UTF-8 text or, for a field, JSON.") from None
    if isinstance(label, dict) and label_field is None:
        raise InputError(f"{place} has the fields {', '.join(label)}. Name the label's with data.label_field=...")
    if label_field is not None:
        label = label.get(label_field) if isinstance(label, dict) else None
    if isinstance(label, list):
        return tuple(map(str, label))
    return None if label in (None, "") else str(label)
