"""The base of the data modules for labelled folders and tables: labels, preprocessing and the check for damage."""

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
from trainctl.data.labelled.dataset import LabelledDataset
from trainctl.data.labelled.inputs import SKIP_ADVICE, LabelledInput
from trainctl.data.labelled.label_text import cells_of
from trainctl.data.labelled.labels import Labels, LabelType, learn_labels, trained_labels
from trainctl.data.labelled.samples import Samples, Source
from trainctl.data.labelled.spellings import Spellings, whole_number
from trainctl.data.labelled.splitter import Splitter, is_training_data, read_training_split, training_data_record
from trainctl.data.preprocessors import BUNDLED, bundled_preprocessor
from trainctl.data.splits.dataset_contents import find_copies
from trainctl.data.splits.options import HoldOutOptions
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.messages import log


@dataclass(kw_only=True, eq=False)
class LabelledData(HoldOutOptions, DataModule):
    """A data module of inputs with labels.

    A subclass says where its splits are in `sources`, and lists the parts of a sample in `input_fields`.
    It also takes the keys of `HoldOutOptions`.

    Args:
        label_type: The kind of label, which the task sets. None is one class per sample, with a check that the labels
            look like that.
        label_spellings: What to do with training labels that differ only in letter case, width or a final full stop.
            None refuses them.
    """

    label_type: LabelType | None = None
    label_spellings: Spellings | None = None

    def input_fields(self) -> list[LabelledInput]:
        """List the parts of a sample's input, with a file before a text."""
        raise NotImplementedError

    def build_preprocessor(self, preprocessing: dict[str, Any]) -> Preprocessor:
        """Build the preprocessor that the input fields have described."""
        if preprocessing.get("type") not in BUNDLED:
            raise InputError("The run's data does not say how an image or a text becomes the model's input.")
        return bundled_preprocessor(preprocessing)

    def sources(self, evaluating: bool) -> dict[str, Source]:
        """Find the splits, without reading them.

        Args:
            evaluating: Whether a trained model is being evaluated, so that there need be no `train`.

        Returns:
            By split name, a function that reads the split.
        """
        raise NotImplementedError

    def columns(self) -> dict[str, Any]:
        """Return each input field's column, if the data is a table."""
        return {}

    def separator(self) -> str | None:
        """Return the separator between a sample's labels, if one is set."""
        return None

    def labels(self, train: Samples | None, trained: DataInfo | None) -> Labels:
        """Build the label encoder.

        Args:
            train: The training data to learn the classes from. None if `trained` is given.
            trained: A checkpoint's description of its data, whose classes are kept.
        """
        if trained is not None:
            return trained_labels(trained, self.separator())
        assert train is not None
        resumed_classes = self.resumed.classes if self.resumed else None
        # A resumed run keeps its classes' spellings. Format 1 took each spelling for a class.
        spellings: Spellings | None = self.label_spellings or ("keep" if resumed_classes else None)
        labels = learn_labels(train, self.label_type, self.separator(), spellings)
        named_by_rows = train.classes is None and len(train.label_columns) <= 1
        if resumed_classes and named_by_rows:
            learned = sorted(map(whole_number, labels.classes or ()))
            if learned == sorted(map(whole_number, resumed_classes)):
                labels.classes = resumed_classes
        return labels

    def fold_names(self) -> list[str]:
        """Return a name for each value of `fold`. It needs no `setup`, and decodes no image."""
        train = read_training_split(self.sources(evaluating=False))
        return self.names_of_folds(train, self.groups(train))

    def setup(self, seed: int, trained: DataInfo | None = None) -> None:
        if self.fold == "all":
            raise InputError("data.fold=all is a sweep over the folds, for `trainctl fit`. Here, give a fold's index.")
        sources = self.sources(trained is not None and not self.evaluates_train)
        self._inputs = self.input_fields()
        self._trained = trained is not None
        self._skipped: list[str] = []
        train = read_training_split(sources) if trained is None else None
        self._labels = self.labels(train, trained)
        splitter = Splitter(self, self._labels, self.split_by, seed, self._drop_corrupt)
        if trained is None:
            assert train is not None
            splits = splitter.training_splits(train, sources)
        else:
            splits = splitter.evaluation_splits(sources, trained, self.evaluates_train)
        if not splits:
            raise InputError("The data has no labelled split to evaluate. Name one with data.val=...")
        self.datasets = {name: self._drop_corrupt(name, split) for name, split in splits.items()}

        self.info = dataclasses.replace(
            trained or self._describe(self.datasets["train"]),
            sizes={name: len(split) for name, split in self.datasets.items()},
            fingerprints={name: split.fingerprint(name) for name, split in self.datasets.items()},
            holds_out=splitter.holdout is not None,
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

    def training_classes(self) -> np.ndarray | None:
        if self.info.extra.get("label_type") not in ("single", "multi"):
            return None
        return self._labels.strata(self.datasets["train"].encoded)

    def describe_sample(self, split: str, index: int) -> dict[str, Any]:
        dataset = self.datasets[split]
        return _input_columns(dataset.samples, int(dataset.indices[index]))

    def raw_input(self, split: str, index: int) -> dict[str, Any] | None:
        dataset = self.datasets[split]
        if dataset.samples.fields != ("text",):
            return None
        return {"text": dataset.samples.texts[int(dataset.indices[index])]}

    def holdout_rows(self) -> Iterator[dict[str, Any]]:
        if not self.info.holds_out:
            return
        samples = self.datasets["val"].samples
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
            faults: list[str] = []
            for split in self.datasets.values():
                faults += (line for _, line in field.find_damaged(split.samples, split.indices))
            if faults:
                listed = "".join(f"  {line}\n" for line in sorted(faults))
                raise InputError(f"Damaged {field.noun}s ({len(faults):,}):\n{listed}{SKIP_ADVICE}")

    def _drop_corrupt(self, name: str, split: LabelledDataset) -> LabelledDataset:
        """Return the split without the samples that are damaged in a field that skips such samples."""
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
        """Describe the labels, the source and the preprocessing of the training split."""
        samples = train.samples
        info = self._labels.describe(train.encoded)
        info.extra |= training_data_record(samples)
        if self.resumed and not self.resumed.fingerprints and is_training_data(samples, self.resumed):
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
                actual = " and ".join(samples.fields)
                raise InputError(f"The model takes {' and '.join(wanted)}, but {samples.source} gives {actual}.")
            augments = name == "train" and not self._trained
            split.readers = {}
            for field in self._inputs:
                field.require_match(samples, preprocessing)
                split.readers[field.name] = field.reader(samples, self._preprocessor, augments)
        for field in self._inputs:
            self.info.input_shape = field.input_shape(preprocessing) or self.info.input_shape


def _input_columns(samples: Samples, index: int) -> dict[str, Any]:
    """Name a sample by its file's relative path, by its text, or by both."""
    inputs = [] if samples.files is None else [samples.names[index]]
    if samples.texts is not None:
        inputs.append(samples.texts[index])
    return dict(zip(("input", "text"), inputs, strict=False))
