"""The base of the data modules for images with masks or boxes."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from trainctl.core.batch import Batch, one_row_per_sample
from trainctl.core.data import DataModule, KeyRoles
from trainctl.core.draws import Draws
from trainctl.core.info import DataInfo
from trainctl.core.outputs import Origin
from trainctl.core.schema import PositiveInt
from trainctl.data.framed.augment import JointAugment
from trainctl.data.framed.dataset import FramedDataset
from trainctl.data.framed.files import scan_files
from trainctl.data.framed.findings import Findings
from trainctl.data.framed.frame import Placement, Size, choose_frame, rounded_up
from trainctl.data.framed.samples import Checked, FramedSamples, Layout, Listing, RarestClass
from trainctl.data.image.decode import open_image, upright_size
from trainctl.data.image.options import ImageOptions
from trainctl.data.image.reader import damaged
from trainctl.data.io.file_hashes import hash_files
from trainctl.data.io.folders import subfolders
from trainctl.data.io.table_paths import SplitPaths
from trainctl.data.labelled.samples import Source
from trainctl.data.labelled.splitter import Splitter, training_data_record
from trainctl.data.preprocessors import bundled_preprocessor
from trainctl.data.splits.dataset_contents import find_copies
from trainctl.data.splits.names import named_splits
from trainctl.data.splits.options import HoldOutOptions
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.messages import log
from trainctl.utils.tables import aligned
from trainctl.utils.text import printable

_NESTED_PROBES = 20


@dataclass(kw_only=True, eq=False)
class FramedData(HoldOutOptions, DataModule):
    """Images whose annotations follow them through scaling, crops and flips. It takes `HoldOutOptions`' keys too.

    Args:
        root: The data set, in any layout that the subclass knows.
        val: Validation data in another place, or several such by name.
        test: Likewise.
        image_size: The long side, or the height and width, of the model's input. Each is rounded up to a multiple of
            32. None chooses it from the training data.
        pixel_range: The values of black and white in images of more than 8 bits. None finds them.
        encoding: That of the text files. None detects it.
        augment: The augmentation of training samples.
        skip_damaged: Decode every image at the start, and leave out the samples that have a fault.
    """

    root: Path | str | None
    val: SplitPaths = None
    test: SplitPaths = None
    image_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    pixel_range: tuple[float, float] | None = None
    encoding: str | None = None
    augment: JointAugment | None = None
    skip_damaged: bool = False
    key_roles = KeyRoles(fixed=("pixel_range",), training_files="root")

    preprocessing_type: ClassVar[str]
    counted: ClassVar[str]
    """What `Checked.counts` counts, such as "pixels"."""
    layouts: ClassVar[str]
    """The layouts that `find_layout` knows, for an error message."""

    def find_layout(self, path: Path) -> Layout:
        """Return the splits of the data set at `path`, or none if it has no known layout."""
        raise NotImplementedError

    def describe_classes(self, train: Listing) -> DataInfo:
        """Find the classes, and describe them with all else that `checker` needs in this and any later process."""
        raise NotImplementedError

    def checker(self, listing: Listing, info: DataInfo) -> Callable[[Any, str, Size], Checked]:
        """Return a function of one of the listing's annotations, its image and that image's size.

        It raises `InputError` for an annotation that cannot be used.
        """
        raise NotImplementedError

    def default_long_side(self, train: FramedDataset) -> float:
        """Return the long side of the frame that suits the training data."""
        raise NotImplementedError

    @staticmethod
    def make_target(stored: bytes, placement: Placement, position: int | None) -> dict[str, Any]:
        """See `dataset.MakeTarget`."""
        raise NotImplementedError

    def collate_targets(self, targets: list[dict[str, Any]]) -> dict[str, Any]:
        """Join the results of `make_target`, with one row for each sample in every entry."""
        raise NotImplementedError

    def setup(self, seed: int, trained: DataInfo | None = None) -> None:
        if self.fold == "all":
            raise InputError("data.fold=all is a sweep over the folds, for `trainctl fit`. Here, give a fold's index.")
        self._findings = Findings()
        self._is_trained = trained is not None
        if trained and trained.preprocessing.get("type") != self.preprocessing_type:
            raise InputError(f"The model was not trained on data of this kind, {type(self).__name__}.")
        layout = self._layout()
        train = None if trained else self._training_samples(layout)
        self.info = trained or self.info
        sources: dict[str, Source] = {name: partial(self._read, list_split) for name, list_split in layout.items()}
        splitter = Splitter(self, RarestClass(self.info.classes or []), "content", seed, lambda name, split: split)
        if train is None:
            splits = splitter.evaluation_splits(sources, self.info, self.evaluates_train)
        else:
            splits = splitter.training_splits(train, sources)
        self._announce_findings()
        if not splits:
            raise InputError("The data has no annotated split to evaluate. Name one with data.val=...")
        self.datasets = {}
        for name, split in splits.items():
            assert isinstance(split.samples, FramedSamples)
            self.datasets[name] = FramedDataset(split.samples, split.indices, self.make_target)
        if train is not None:
            self._describe_training(self.datasets["train"])
        self.info = dataclasses.replace(
            self.info,
            sizes={name: len(split) for name, split in splits.items()},
            fingerprints={name: split.fingerprint(name) for name, split in splits.items()},
            holds_out=splitter.holdout is not None,
        )
        if "train" in splits:
            self.copies = find_copies({name: split.input_hashes() for name, split in splits.items()})
        self._use_preprocessing()

    def fold_names(self) -> list[str]:
        """Return a name for each value of `fold`. It needs no `setup`."""
        self._findings = Findings()
        self._is_trained = False
        train = self._training_samples(self._layout())
        return self.names_of_folds(train, self.groups(train))

    @one_row_per_sample
    def collate(self, samples: list[Any]) -> Batch:
        inputs, targets = zip(*samples, strict=True)
        return self._preprocessor.collate(inputs), self.collate_targets(list(targets))

    def transform(self, batch: Batch, draws: Draws | None) -> Batch:
        inputs, targets = batch
        return self._preprocessor.to_model(inputs), targets

    def describe_sample(self, split: str, index: int) -> dict[str, Any]:
        dataset = self.datasets[split]
        return {"input": dataset.samples.names[dataset.indices[index]]}

    def origin(self, split: str, index: int) -> Origin:
        dataset = self.datasets[split]
        return dataset.samples.origin(dataset.indices[index])

    def training_classes(self) -> np.ndarray:
        train = self.datasets["train"]
        return train.samples.rarest_classes(len(self.info.classes or ()))[train.indices]

    def holdout_rows(self) -> Iterator[dict[str, Any]]:
        if self.info.holds_out:
            yield from (self.describe_sample("val", index) for index in range(len(self.datasets["val"])))

    def report(self) -> list[str]:
        classes = self.info.classes or []
        columns = [["class", *map(printable, classes), "total"]]
        for name, dataset in self.datasets.items():
            totals, images = dataset.samples.class_counts(dataset.indices, len(classes))
            columns.append([f"{name} images", *(f"{count:,}" for count in (*images, len(dataset)))])
            columns.append([self.counted, *(f"{count:,}" for count in (*totals, totals.sum()))])
        return [*aligned(list(zip(*columns, strict=True))), *self._findings.lines(self.skip_damaged)]

    def require_readable(self) -> None:
        if self.skip_damaged:
            return
        for dataset in self.datasets.values():
            self._findings.faults += (line for _, line in damaged(dataset.samples, dataset.indices))
        self._findings.refuse_faults(in_full=True)

    def _layout(self) -> Layout:
        """Find the splits of `root`, and put those that `val` and `test` name in their places."""
        named = named_splits(self.val, self.test)
        found: Layout = {}
        if not (self._is_trained and named and not (self.root and Path(self.root).exists())):
            if self.root is None:
                raise InputError("'data.root' is required. Set it with data.root=...")
            found = self._layout_at(Path(self.root), "root")
        replaced = tuple({name.partition("_")[0] for name in named})
        layout = {name: list_split for name, list_split in found.items() if not name.startswith(replaced)}
        for name, path in named.items():
            kind = name.partition("_")[0]
            splits = self._layout_at(Path(path), kind)
            if kind not in splits and len(splits) > 1:
                raise InputError(f"'data.{kind}': {path} has no {kind} split, but {abridge(splits)}.")
            layout[name] = splits.get(kind) or next(iter(splits.values()))
        return layout

    def _layout_at(self, path: Path, key: str) -> Layout:
        if not path.exists():
            raise InputError(f"'data.{key}': {path} does not exist.")
        if layout := self.find_layout(path):
            return dict(sorted(layout.items()))
        # An archive is often unpacked one folder deeper than the user thinks.
        nested = next(filter(self.find_layout, subfolders(path)[:_NESTED_PROBES]), None) if path.is_dir() else None
        hint = f"Did you mean {nested}?" if nested else f"It needs {self.layouts}."
        raise InputError(f"'data.{key}': {path} has no layout that trainctl knows. {hint}")

    def _training_samples(self, layout: Layout) -> FramedSamples:
        """Read the training data, and set `info` to the description of its classes."""
        if "train" not in layout:
            raise InputError(f"'data.root': {self.root} has no training split, only {abridge(layout)}.")
        listing = layout["train"]()
        if not listing.images:
            Findings(listing.faults).refuse_faults(in_full=False)
            first = f", such as {listing.unannotated[0]}" if listing.unannotated else ""
            raise InputError(
                f"{listing.source} has no annotation for any of its {len(listing.unannotated)} images{first}."
            )
        self.info = self.describe_classes(listing)
        samples = self._read(lambda: listing)
        assert samples is not None
        return samples

    def _read(self, list_split: Callable[[], Listing]) -> FramedSamples | None:
        """List a split, and keep the samples that pass the checks. A split without annotations gives None."""
        listing = list_split()
        findings = self._findings
        findings.unannotated += listing.unannotated
        if not listing.images and not listing.faults:
            return None
        findings.faults += listing.faults
        findings.warnings += listing.warnings
        findings.remarks += listing.remarks
        check = self.checker(listing, self.info)
        samples = FramedSamples(listing)
        samples.only_for_training = listing.source != listing.root
        for image, annotation, size in zip(listing.images, listing.annotations, self._sizes(listing), strict=True):
            try:
                if isinstance(size, str):
                    raise InputError(size)
                checked = check(annotation, image, (size[0], size[1]))
            except InputError as fault:
                findings.faults.append(str(fault))
            else:
                samples.append(image, (size[0], size[1]), checked)
                findings.warnings += checked.warnings
                findings.remarks += checked.remarks
        if not len(samples):
            findings.refuse_faults(in_full=self.checking)
        return samples

    def _sizes(self, listing: Listing) -> list[Any]:
        """Return each image's size, or why it cannot be read."""

        def size(path: str) -> list[int]:
            if self.skip_damaged:
                open_image(path, at_least=1)
            return list(upright_size(path))

        hashes = hash_files(listing.images, str(listing.source))
        return scan_files(size, listing.images, hashes, f"sizes {self.skip_damaged}", listing.source)

    def _announce_findings(self) -> None:
        if self.checking:  # `report` and `require_readable` give them in full
            return
        if not self.skip_damaged:
            self._findings.refuse_faults(in_full=False)
        self._findings.log_summary()

    def _describe_training(self, train: FramedDataset) -> None:
        """Add the class counts, the source and the preprocessing to `info`, and have the split augmented."""
        train.augment = self.augment or JointAugment()
        classes = self.info.classes or []
        totals, _ = train.samples.class_counts(train.indices, len(classes))
        if absent := [printable(name) for name, total in zip(classes, totals, strict=True) if not total]:
            log.warning(f"These classes have no {self.counted} in the training split: {abridge(absent)}.")
        self.info.extra |= {"class_counts": totals.tolist()} | training_data_record(train.samples)
        sizes = train.photo_sizes()
        if isinstance(self.image_size, int | None):
            width, height = choose_frame(sizes, self.image_size or self.default_long_side(train))
        else:
            height, width = map(rounded_up, self.image_size)
        self.info.preprocessing |= {
            "type": self.preprocessing_type,
            "size": [height, width],
            "photo_size": sizes[np.argsort(sizes.prod(1), kind="stable")[len(sizes) // 2]].tolist(),
            "pixel_ranges": ImageOptions(pixel_range=self.pixel_range).pixel_ranges(train.samples, as_format_1=False),
        }
        if self.resumed:
            self.info.preprocessing = self.resumed.preprocessing
        self.info.in_channels = 3
        self.info.input_shape = [3, *self.info.preprocessing["size"]]

    def _use_preprocessing(self) -> None:
        self._preprocessor = bundled_preprocessor(self.info.preprocessing)
        for dataset in self.datasets.values():
            dataset.preprocessor = self._preprocessor
