"""What the data modules for users' folders and tables share: splits, labels, preprocessing and the scan."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from trainctl.core.batch import Batch, one_row_per_sample
from trainctl.core.data import DataModule
from trainctl.core.draws import Draws
from trainctl.core.info import DataInfo
from trainctl.core.preprocessor import Preprocessor
from trainctl.data.io.hashing import split_fingerprint
from trainctl.data.labelled.dataset import LabelledDataset
from trainctl.data.labelled.inputs import SKIP_ADVICE, LabelledInput
from trainctl.data.labelled.label_text import cells_of
from trainctl.data.labelled.labels import Labels, LabelType, RegressionEncoder, learn_labels, trained_labels
from trainctl.data.labelled.samples import Samples, Source
from trainctl.data.labelled.spellings import Spellings, whole_number
from trainctl.data.preprocessors import BUNDLED, bundled_preprocessor
from trainctl.data.splits.dataset_contents import find_copies
from trainctl.data.splits.options import HoldOutOptions
from trainctl.data.splits.positional_splits import number_strata
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.messages import log
from trainctl.utils.secrets import redact


@dataclass(kw_only=True, eq=False)
class LabelledData(HoldOutOptions, DataModule):
    """Inputs with labels. A subclass says where its splits are, and lists the input fields of a sample."""

    label_type: LabelType | None = None
    """The task sets it. None is one class per sample, with a check that the labels look like that."""
    label_spellings: Spellings | None = None
    """What to do with training labels that differ only in letter case, width or a final full stop. None refuses."""

    def input_fields(self) -> list[LabelledInput]:
        """List the parts of a sample's input, with a file before a text."""
        raise NotImplementedError

    def build_preprocessor(self, preprocessing: dict[str, Any]) -> Preprocessor:
        """Build the preprocessor that the input fields have described."""
        if preprocessing.get("type") not in BUNDLED:
            raise InputError("The run's data does not say how an image or a text becomes the model's input.")
        return bundled_preprocessor(preprocessing)

    def sources(self, scoring: bool) -> dict[str, Source]:
        """By split. `scoring` says that a trained model is at hand, so that there need be no `train`."""
        raise NotImplementedError

    def columns(self) -> dict[str, Any]:
        """Each input's column, in a table."""
        return {}

    def separator(self) -> str | None:
        """What stands between a sample's labels."""
        return None

    def labels(self, train: Samples | None, trained: DataInfo | None) -> Labels:
        if trained is not None:
            return trained_labels(trained, self.separator())
        assert train is not None
        known = self.resumed.classes if self.resumed else None
        # A resumed run keeps its classes' spellings. Format 1 took each spelling for a class.
        spellings: Spellings | None = self.label_spellings or ("keep" if known else None)
        labels = learn_labels(train, self.label_type, self.separator(), spellings)
        named_by_rows = train.classes is None and len(train.label_columns) <= 1
        if (
            known
            and named_by_rows
            and sorted(map(whole_number, known)) == sorted(map(whole_number, labels.classes or ()))
        ):
            labels.classes = known
        return labels

    def fold_names(self) -> list[str]:
        """A name for each value of `fold`. It needs no `setup`, and decodes no image."""
        train = self._training(self.sources(False))
        return self.names_of_folds(train, self.groups(train))

    def setup(self, seed: int, trained: DataInfo | None = None) -> None:
        if self.fold == "all":
            raise InputError("data.fold=all is a sweep over the folds, for `trainctl fit`. Here, give a fold's index.")
        sources = self.sources(trained is not None)
        self._inputs = self.input_fields()
        self._trained = trained is not None
        self._skipped: list[str] = []
        self._held: LabelledDataset | None = None
        if trained is None:
            train = self._training(sources)
            self._labels = self.labels(train, None)
            splits = self._divided(LabelledDataset(train, self._labels), self._others(sources), seed)
        else:
            self._labels = self.labels(None, trained)
            splits = self._scored_splits(sources, trained, seed)
        if not splits:
            raise InputError("The data has no labelled split to score. Name one with data.val=...")
        self.datasets = {name: self._drop_corrupt(name, split) for name, split in splits.items()}

        self.info = dataclasses.replace(
            trained or self._describe(self.datasets["train"]),
            sizes={name: len(split) for name, split in self.datasets.items()},
            fingerprints={name: split.fingerprint(name) for name, split in self.datasets.items()},
            holds_out=self._held is not None,
        )
        if "train" in self.datasets:
            self.copies = find_copies({name: split.input_hashes() for name, split in self.datasets.items()})
        self._use(self.info.preprocessing)

    def adapt(self, model: nn.Module) -> None:
        if self._trained:
            return
        changes: dict[str, Any] = {}
        for field in self._inputs:
            changes |= field.adapt(model, self.info.preprocessing, is_new=self.resumed is None)
        if changes:
            self._use(self.info.preprocessing | changes)

    @one_row_per_sample
    def collate(self, samples: list[Any]) -> Batch:
        inputs, targets = zip(*samples, strict=True)
        return self._preprocessor.collate(inputs), torch.from_numpy(np.array(targets))

    def transform(self, batch: Batch, draws: Draws | None) -> Batch:
        inputs, targets = batch
        if draws is not None:
            for field in self._inputs:
                inputs = field.augment(inputs, draws)
        return self._preprocessor.to_model(inputs), targets

    def describe_sample(self, split: str, index: int) -> dict[str, Any]:
        dataset = self.datasets[split]
        return _input_columns(dataset.samples, int(dataset.indices[index]))

    def holdout_rows(self) -> Iterator[dict[str, Any]]:
        if self._held is None:
            return
        samples = self._held.samples
        labels = list(samples.labels.values)
        indices = self.datasets["val"].indices
        for index, code in zip(indices.tolist(), samples.labels.codes[indices].tolist(), strict=True):
            yield _input_columns(samples, index) | {"label": "|".join(cells_of(labels[code]))}

    def report(self) -> list[str]:
        lines = self._labels.report({name: split.encoded for name, split in self.datasets.items()})
        for field in self._inputs:
            for name, split in self.datasets.items():
                if line := field.report(split.samples, split.indices, self.info.preprocessing):
                    lines.append(f"{name}: {line}")
        return [*lines, *(f"left out: {line}" for line in self._skipped)]

    def require_readable(self) -> None:
        for field in self._inputs:
            if field.skips_damaged:
                continue
            found = (field.find_damaged(split.samples, split.indices) for split in self.datasets.values())
            if faults := sorted(line for damaged in found for _, line in damaged):
                listed = "".join(f"  {line}\n" for line in faults)
                raise InputError(f"Damaged {field.noun}s ({len(faults):,}):\n{listed}{SKIP_ADVICE}")

    def _training(self, sources: dict[str, Source]) -> Samples:
        if "train" not in sources:
            raise InputError("'data.train' is required. Set it with data.train=...")
        if (train := sources["train"]()) is None:
            raise InputError("The training split has no labels.")
        return train

    def _others(self, sources: dict[str, Source]) -> dict[str, LabelledDataset]:
        read = {name: source() for name, source in sources.items() if name != "train"}
        read = {name: None if self._withholds_labels(name, samples) else samples for name, samples in read.items()}
        if unlabelled := [name for name, samples in read.items() if samples is None]:
            log.warning(f"Skipping the {abridge(unlabelled)} split: it has no labels. `trainctl predict` can label it.")
        names = sorted(read, key=lambda name: name.startswith("test"))
        return {name: LabelledDataset(samples, self._labels) for name in names if (samples := read[name])}

    def _withholds_labels(self, split: str, samples: Samples | None) -> bool:
        """Published test sets have the label -1 throughout."""
        if samples is None or not split.startswith("test") or not samples.lines:
            return False
        given = {whole_number(cell) for raw in samples.labels.values for cell in cells_of(raw)}
        return given - {""} == {"-1"} and "-1" not in map(whole_number, self._labels.classes or ())

    def _scored_splits(self, sources: dict[str, Source], trained: DataInfo, seed: int) -> dict[str, LabelledDataset]:
        """The run's training data gives its hold-out again. Other data in its place is scored whole."""
        others = self._others(sources)
        has_val = any(name.startswith("val") for name in sources)
        if "train" not in sources or (self.fold is None and has_val):
            return others
        try:
            train = self._training(sources)
            splits = self._divided_as_trained(train, others, trained, seed)
        except InputError as error:
            if len(sources) == 1:
                raise
            log.warning(f"{error}\nSo no samples are held out of the training split.")
            return others
        if splits is not None:
            return splits
        if has_val or (len(sources) > 1 and train.only_for_training):
            return others
        log.info(f"{train.source} is not the run's training data, so all {len(train):,} samples are scored.")
        return {"val": LabelledDataset(train, self._labels), **others}

    def _divided_as_trained(
        self, train: Samples, others: dict[str, LabelledDataset], trained: DataInfo, seed: int
    ) -> dict[str, LabelledDataset] | None:
        """Divide the run's training data as the run did. Returns None for other data, and refuses what has changed."""
        same_samples = _is_training_data(train, trained)
        if not same_samples and redact(str(train.source)) != trained.extra.get("train_source"):
            return None
        splits = self._divided(LabelledDataset(train, self._labels), others, seed)
        if self._held is None and same_samples:
            return splits
        held = self._held and self._drop_corrupt("val", self._held)
        if trained.fingerprints:
            same_split = held is not None and held.fingerprint("val") == trained.fingerprints.get("val")
        else:  # format 1 recorded only the sizes
            same_split = same_samples and held is not None and len(held) == trained.sizes.get("val")
        if same_split:
            return splits
        self._held = None
        if not trained.fingerprints and not same_samples and train.texts is not None:
            log.info("An earlier trainctl may have read it differently. To name its encoding, set data.encoding.")
        cause = "its groups or the hold-out's settings have" if same_samples else "it has"
        raise InputError(
            f"The samples that were held out of {train.source} are not known, as {cause} changed since training. "
            "Put it back, or name the data to score with data.val=..."
        )

    def _divided(
        self, whole: LabelledDataset, others: dict[str, LabelledDataset], seed: int
    ) -> dict[str, LabelledDataset]:
        has_val = any(name.startswith("val") for name in others)
        by_position = self.split_by == "position"
        strata = self._labels.strata(whole.encoded)
        if by_position and isinstance(self._labels, RegressionEncoder):
            strata = number_strata(whole.encoded)
        held = self.held_out(whole.samples, strata, has_val, seed if by_position else None)
        self._warn_of_overlap(whole.samples, others)
        if not held.any():
            return {"train": whole, **others}
        self._held = whole.only(held if by_position else _without_copies(whole, held))
        renamed = {"val_given" if name == "val" else name: split for name, split in others.items()}
        return {"train": whole.only(~held), "val": self._held, **renamed}

    def _warn_of_overlap(self, train: Samples, others: dict[str, LabelledDataset]) -> None:
        if not others or (own := self.groups(train)) is None:
            return
        for name, split in others.items():
            if shared := sorted(set(own[0]) & self.groups_among(split.samples)):
                log.warning(f"These groups are in both the train and the {name} split: {abridge(shared)}.")

    def _drop_corrupt(self, name: str, split: LabelledDataset) -> LabelledDataset:
        for field in self._inputs:
            if not field.skips_damaged:
                continue
            faults = dict(field.find_damaged(split.samples, split.indices))
            if len(faults) == len(split):
                first = next(iter(faults.values()))
                raise InputError(f"No {field.noun} of the {name} split can be read. The first is {first}.")
            if faults:
                listed = abridge(faults.values(), 3)
                log.warning(f"Skipping {len(faults):,} damaged of the {len(split):,} {name} {field.noun}s: {listed}.")
                self._skipped += faults.values()
            split = split.only(~np.isin(split.indices, list(faults)))
        return split

    def _describe(self, train: LabelledDataset) -> DataInfo:
        samples = train.samples
        info = self._labels.describe(train.encoded)
        info.extra |= {"train_source": redact(str(samples.source)), "train_contents": _contents(samples)}
        if self.resumed and not self.resumed.fingerprints and _is_training_data(samples, self.resumed):
            info.fingerprint = self.resumed.fingerprint
        info.preprocessing = {"type": "_".join(samples.fields), "columns": self.columns()}
        for field in self._inputs:
            field.describe(info, samples, train.indices, self.resumed)
        return info

    def _use(self, preprocessing: dict[str, Any]) -> None:
        """Make every split read its samples with this preprocessing."""
        self.info.preprocessing = preprocessing
        self._preprocessor = self.build_preprocessor(preprocessing)
        wanted = tuple(field.name for field in self._preprocessor.fields)
        for name, split in self.datasets.items():
            samples = split.samples
            if samples.fields != wanted:
                given = " and ".join(samples.fields)
                raise InputError(f"The model takes {' and '.join(wanted)}, but {samples.source} gives {given}.")
            augments = name == "train" and not self._trained
            split.readers = {}
            for field in self._inputs:
                field.require_match(samples, preprocessing)
                split.readers[field.name] = field.reader(samples, self._preprocessor, augments)
        for field in self._inputs:
            self.info.input_shape = field.input_shape(preprocessing) or self.info.input_shape


def _input_columns(samples: Samples, index: int) -> dict[str, Any]:
    """Name a sample by its file's relative path, by its text, or by both."""
    inputs = [] if samples.images is None else [samples.names[index]]
    if samples.texts is not None:
        inputs.append(samples.texts[index])
    return dict(zip(("input", "text"), inputs, strict=False))


def _contents(samples: Samples) -> str:
    """A digest of all the samples, in any order."""
    return split_fingerprint("all", samples.hashes)


def _is_training_data(samples: Samples, known: DataInfo) -> bool:
    """Whether these are the samples that a checkpoint's run divided into its training split and its hold-out."""
    if known.fingerprints:
        return _contents(samples) == known.extra.get("train_contents")
    # Most of the checksums, not all: one of those files may have been mended since.
    pairs = list(zip(samples.image_checksums(), known.extra.get("image_checksums", []), strict=False))
    same_images = sum(new == old for new, old in pairs) * 2 >= len(pairs)
    return same_images and samples.format_1_fingerprint() == known.fingerprint


def _without_copies(whole: LabelledDataset, held: np.ndarray) -> np.ndarray:
    """An input may occur in several groups. If one of them trains, its copies in the others are not scored."""
    inputs = whole.input_hashes()
    copies = held & np.isin(inputs, inputs[~held])
    if not copies.any() or copies.sum() == held.sum():
        return held
    log.info(f"Leaving out {copies.sum():,} held-out samples whose inputs are in a training group too.")
    return held & ~copies
