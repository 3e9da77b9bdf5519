"""The data module for a table of numbers, categories and dates."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset, default_collate

from trainctl.core.batch import Batch, one_row_per_sample
from trainctl.core.data import KeyRoles
from trainctl.core.draws import Draws
from trainctl.core.info import DataInfo
from trainctl.data.io.tables import place
from trainctl.data.labelled.dataset import LabelledDataset
from trainctl.data.labelled.inputs import FieldReader, LabelledInput
from trainctl.data.labelled.label_text import cells_of
from trainctl.data.labelled.module import LabelledData
from trainctl.data.labelled.samples import Samples, Source
from trainctl.data.splits.names import named_splits
from trainctl.data.tabular.features import Feature
from trainctl.data.tabular.options import FeatureOptions
from trainctl.data.tabular.preprocessor import RowPreprocessor, identified
from trainctl.data.tabular.reader import SplitReader
from trainctl.data.tabular.report import column_lines, unlearned_line
from trainctl.data.tabular.samples import RowSamples
from trainctl.utils.calling import parameters
from trainctl.utils.errors import InputError

_COLUMN_KEYS = ("column_names", "number_columns", "category_columns", "date_columns", "ignore_columns")


@dataclass(kw_only=True, eq=False)
class Table(FeatureOptions, LabelledData):
    """A table in which every column but the label's is an input. Its splits are held in memory, as tensors.

    It takes the keys of `FeatureOptions` and `LabelledData`. A batch is `(inputs, targets)`, with the inputs that
    `RowPreprocessor` describes.
    """

    collate_only_stacks = True
    key_roles = KeyRoles(fixed=(*_COLUMN_KEYS, "gaps", "min_category_count"), training_only=("unseen_rate",))

    def __post_init__(self) -> None:
        self._stored: DataInfo | None = None
        self._unseen: dict[torch.device, torch.Tensor] = {}

    def columns(self) -> dict[str, Any]:
        return {}

    def input_fields(self) -> list[LabelledInput]:
        return [_RowInput(self._reader, self.min_category_count)]

    def sources(self, evaluating: bool) -> dict[str, Source]:
        stored = self._stored
        is_regression = evaluating and stored is not None and stored.extra.get("label_type") == "number"
        label_type = "number" if is_regression else self.label_type
        self._reader = SplitReader(self, label_type, stored.preprocessing if stored else None)
        tables = ({"train": self.train} if self.train else {}) | named_splits(self.val, self.test)
        return {name: partial(self._reader.read, name, Path(table)) for name, table in tables.items()}

    def setup(self, seed: int, trained: DataInfo | None = None) -> None:
        self._stored = trained or self.resumed
        super().setup(seed, trained)
        self._rows = RowPreprocessor(self.info.preprocessing)
        self._input_names = list(self._rows.example(1))
        self.datasets = {name: _RowTensors(split, self._rows) for name, split in self.datasets.items()}

    @one_row_per_sample
    def collate(self, samples: list[Any]) -> Batch:
        return default_collate(samples)

    def transform(self, batch: Batch, draws: Draws | None) -> Batch:
        *tensors, targets = batch
        inputs = dict(zip(self._input_names, tensors, strict=True))
        if draws is not None and self.unseen_rate and "categories" in inputs:
            inputs["categories"] = self._hide_some(inputs["categories"], draws)
        return inputs, targets

    def describe_sample(self, split: str, index: int) -> dict[str, Any]:
        samples, row = self._locate(split, index)
        identifier = self.info.preprocessing["table"]["identifier"]
        value = samples.cell(identifier, row) if identifier in samples.cells else None
        return identified(place(Path(Path(samples.source).name), samples.lines[row]), identifier, value)

    def raw_input(self, split: str, index: int) -> dict[str, Any]:
        samples, row = self._locate(split, index)
        return {"row": {name: samples.cell(name, row) for name in samples.cells}, "notations": samples.notations}

    def holdout_rows(self) -> Iterator[dict[str, Any]]:
        if not self.info.holds_out:
            return
        split = self.datasets["val"]
        labels = list(split.samples.labels.values)
        for index, code in enumerate(split.samples.labels.codes[split.indices].tolist()):
            yield self.describe_sample("val", index) | {"label": "|".join(cells_of(labels[code]))}

    def report(self) -> list[str]:
        train = self.datasets["train"]
        return [*column_lines(train.samples, train.indices, self.info.preprocessing), "", *super().report()]

    def _locate(self, split: str, index: int) -> tuple[RowSamples, int]:
        dataset = self.datasets[split]
        return dataset.samples, int(dataset.indices[index])

    def _hide_some(self, categories: torch.Tensor, draws: Draws) -> torch.Tensor:
        """Replace a few categories by their columns' index for an unseen one."""
        device = categories.device
        if device not in self._unseen:
            self._unseen[device] = torch.tensor(self._rows.offsets).to(device, non_blocking=categories.is_cuda)
        hidden = draws.uniform(categories.shape[1]) < self.unseen_rate
        return torch.where(hidden.to(device, non_blocking=categories.is_cuda), self._unseen[device], categories)


class _RowInput(LabelledInput):
    """Learns the scales and the categories from the rows that are trained on."""

    name = "row"
    noun = "row"

    def __init__(self, reader: SplitReader, min_count: int) -> None:
        self._reader = reader
        self._min_count = min_count

    def describe(self, info: DataInfo, samples: Samples, indices: np.ndarray, resumed: DataInfo | None) -> None:
        assert isinstance(samples, RowSamples)
        assert self._reader.settings is not None
        features = [Feature.from_plain(stored) for stored in self._reader.settings["features"]]
        if resumed is None:
            for feature in features:
                self._learn(feature, samples, indices)
        info.preprocessing = self._reader.settings | {"features": [feature.to_plain() for feature in features]}
        info.extra["num_rows"] = len(indices)
        info.extra["num_numbers"] = sum(feature.width for feature in features if feature.kind != "category")
        info.extra["category_sizes"] = [len(each.categories) + 1 for each in features if each.kind == "category"]

    def _learn(self, feature: Feature, samples: RowSamples, indices: np.ndarray) -> None:
        if feature.kind == "category":
            column = samples.categories[feature.name]
            feature.learn_categories(column.counts(indices), column.spellings, self._min_count)
        else:
            feature.learn_scale(samples.numbers[feature.name][indices])

    def adapt(self, model: nn.Module, preprocessing: dict[str, Any], is_new: bool) -> dict[str, Any]:
        taken = parameters(model.forward)
        needed = list(RowPreprocessor(preprocessing).example(1))
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
        if not takes_any and not set(needed) <= taken.keys():
            raise InputError(
                f"The data is a table, but {type(model).__name__} cannot take its rows. Add model=table_mlp, or a "
                f"model whose forward takes {' and '.join(needed)}."
            )
        return {}

    def reader(self, samples: Samples, preprocessor: Any, augments: bool) -> FieldReader:
        return FieldReader()  # never called: `_RowTensors` encodes whole columns at once

    def report(self, samples: Samples, indices: np.ndarray, preprocessing: dict[str, Any]) -> str | None:
        assert isinstance(samples, RowSamples)
        return unlearned_line(samples, indices, RowPreprocessor(preprocessing))


class _RowTensors(TensorDataset):
    """A split as tensors, so that a batch is one index operation. It keeps what `LabelledData` reads of a split."""

    def __init__(self, split: LabelledDataset, preprocessor: RowPreprocessor) -> None:
        samples = split.samples
        assert isinstance(samples, RowSamples)
        self.samples = samples
        self.indices = split.indices
        self.encoded = split.encoded
        self.input_hashes = split.input_hashes
        values = np.empty((len(split), len(preprocessor.numeric)))
        for position, feature in enumerate(preprocessor.numeric):
            values[:, position] = samples.numbers[feature.name][split.indices]
        indices = np.empty((len(split), len(preprocessor.categorical)), dtype=np.int64)
        for position, feature in enumerate(preprocessor.categorical):
            column = samples.categories[feature.name]
            by_code = np.array([preprocessor.index_of(feature.name, key) for key in column.keys])
            indices[:, position] = by_code[column.codes[split.indices]]
        targets = torch.from_numpy(np.array([split.labels.target(row) for row in split.encoded]))
        super().__init__(*preprocessor.to_tensors(values, indices).values(), targets)
