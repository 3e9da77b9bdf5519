"""The data module for labelled images in tar shards."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from trainctl.core.data import KeyRoles
from trainctl.core.info import DataInfo
from trainctl.core.schema import Positive
from trainctl.data.image.input import ImageInput
from trainctl.data.image.options import ImageOptions
from trainctl.data.labelled.dataset import LabelledDataset
from trainctl.data.labelled.inputs import LabelledInput
from trainctl.data.labelled.label_text import tidy
from trainctl.data.labelled.module import LabelledData
from trainctl.data.labelled.samples import Samples, Source
from trainctl.data.shards.locations import Locations, describe_locations, find_shards
from trainctl.data.shards.samples import ShardSamples
from trainctl.data.shards.scan import Layout
from trainctl.data.splits.names import named_splits
from trainctl.loading.locality import StoredInPieces
from trainctl.storage.files import cause
from trainctl.utils.errors import InputError, abridge

_CHECKED_AT_ONCE = 2048


@dataclass(kw_only=True, eq=False)
class WebDataset(ImageOptions, LabelledData):
    """Labelled images in tar shards, in WebDataset's layout, on disk or behind any fsspec URL.

    A sample is the files of a shard whose names agree up to the first dot, such as `0001.jpg` and `0001.cls`. Each
    shard is read through once, to index it. After that, a remote or compressed one is read through a bounded cache.
    It also takes the keys of `ImageOptions` and `LabelledData`.

    Args:
        train: The shards: a path or URL with braces or wildcards, a folder of tars, or a list of those.
        val: Likewise, or several such by name.
        test: Likewise.
        image_key: The extension of a sample's image. None takes its only image.
        label_key: The extension of the file that holds a sample's label as text.
        label_field: The label's field, if that file is a JSON object.
        classes: The names of the labels 0, 1, 2 and so on, or a text file with one on each line. None names the
            classes as their labels are written.
        shuffle_gb: How many gigabytes of images are shuffled together. The cache should hold twice as much.
    """

    train: Locations | None
    val: Locations | dict[str, Locations | None] | None = None
    test: Locations | dict[str, Locations | None] | None = None
    image_key: str | None = None
    label_key: str = "cls"
    label_field: str | None = None
    classes: list[str | int] | Path | None = None
    shuffle_gb: Positive = 4
    key_roles = KeyRoles(training_files="train", training_only=("shuffle_gb",))

    def input_fields(self) -> list[LabelledInput]:
        return [_ShardImageInput(self)]

    def sources(self, evaluating: bool) -> dict[str, Source]:
        splits = ({} if self.train is None else {"train": self.train}) | named_splits(self.val, self.test)
        return {name: partial(self._read, name, locations) for name, locations in splits.items()}

    def setup(self, seed: int, trained: DataInfo | None = None) -> None:
        super().setup(seed, trained)
        self.datasets = {name: _ShardDataset(split) for name, split in self.datasets.items()}
        if trained is None:
            train = self.datasets["train"].samples
            train.check_cache()
            self.info.fingerprint = train.order_fingerprint()

    def report(self) -> list[str]:
        lines = super().report()
        for samples in dict.fromkeys(split.samples for split in self.datasets.values()):
            shards = samples.places.shards
            gigabytes = sum(shard.size for shard in shards) / 1e9
            lines.append(f"{samples.source}: {len(samples):,} samples in {len(shards):,} shards, {gigabytes:,.2f} GB")
            lines += (f"left out: {line}" for line in samples.left_out)
        return lines

    def _read(self, split: str, locations: Locations) -> Samples | None:
        shards = find_shards(locations, f"data.{split.replace('_', '.', 1)}")
        image_key = self.image_key and self.image_key.lower().lstrip(".")
        layout = Layout(image_key, self.label_key.lower().lstrip("."), self.label_field)
        samples = ShardSamples(describe_locations(locations), layout, self.shuffle_gb * 1e9, self._class_names())
        samples.read(shards, self.skip_damaged, may_lack_labels=split.startswith("test"))
        return samples if len(samples) else None

    def _class_names(self) -> list[str] | None:
        if self.classes is None:
            return None
        if isinstance(self.classes, list):
            names = [tidy(str(name)) for name in self.classes]
        else:
            try:
                names = list(map(tidy, Path(self.classes).read_text(encoding="utf-8-sig").rstrip().splitlines()))
            except (OSError, UnicodeError) as error:
                raise InputError(f"'data.classes': cannot read {self.classes}: {cause(error)}.") from None
        if "" in names:
            raise InputError(f"'data.classes' has a blank in place of the name of label {names.index('')}.")
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"'data.classes' has these names more than once: {abridge(repeated)}. Make them differ.")
        if len(names) < 2:
            raise InputError("'data.classes' needs at least two names.")
        return names


class _ShardDataset(LabelledDataset, StoredInPieces):
    """A split, which tells the loader how its shards are best read."""

    samples: ShardSamples

    def __init__(self, split: LabelledDataset) -> None:
        vars(self).update(vars(split))

    def shuffled(self, indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return indices[self.samples.shuffled(self.indices[indices], rng)]

    def fetching(self, indices: np.ndarray) -> AbstractContextManager[None]:
        return self.samples.fetching(self.indices[indices], share=len(self) / len(self.samples))


class _ShardImageInput(ImageInput):
    """Fetches the images in bulk when they are all to be checked."""

    def find_damaged(self, samples: Samples, indices: np.ndarray) -> Iterator[tuple[int, str]]:
        assert isinstance(samples, ShardSamples)
        for start in range(0, len(indices), _CHECKED_AT_ONCE):
            chunk = indices[start : start + _CHECKED_AT_ONCE]
            with samples.fetching(chunk, share=len(indices) / len(samples)):
                faults = list(super().find_damaged(samples, chunk))
            yield from faults
