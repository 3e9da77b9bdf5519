"""Encoders from raw labels to targets: one class, several classes, or numbers."""

from collections import Counter
from typing import Any, Literal

import numpy as np

from trainctl.core.info import DataInfo
from trainctl.data.io.numerals import BadNumber, is_plain_number, read_numbers
from trainctl.data.labelled.label_text import SEPARATORS, cells_of, listed, natural_order, refuse_unlike_classes, tidy
from trainctl.data.labelled.samples import RawLabel, Samples
from trainctl.data.labelled.spellings import ClassIndex, Spellings, class_names
from trainctl.data.splits.names import class_counts
from trainctl.utils.errors import InputError, abridge, suggest
from trainctl.utils.messages import log
from trainctl.utils.tables import aligned

LabelType = Literal["single", "multi", "number"]

_NUMERIC_FLAGS = {"0", "0.0", "1", "1.0"}
_YES = ("1", "1.0", "true", "yes", "y", "x")
_NO = ("0", "0.0", "false", "no", "n", "")


class Labels:
    """The base of the label encoders. An encoder is fitted to the training split, and applied to every split."""

    type: LabelType
    classes: list[str] | None = None

    def encode(self, samples: Samples) -> np.ndarray:
        """Return the encoded labels, with a row for each sample."""
        raise NotImplementedError

    def target(self, row: np.ndarray) -> Any:
        """Convert one row of `encode`'s result to the target that the task gets."""
        return row

    def strata(self, encoded: np.ndarray) -> np.ndarray:
        """Return each sample's stratum, of shape (samples,). A hold-out keeps the strata in proportion."""
        raise NotImplementedError

    def describe(self, train: np.ndarray) -> DataInfo:
        """Return the classes and label statistics of the encoded training split, and warn of empty classes."""
        assert self.classes is not None
        counts = np.bincount(train[train >= 0], minlength=len(self.classes))
        if absent := [name for name, count in zip(self.classes, counts, strict=True) if not count]:
            log.warning(f"These classes have no training sample: {abridge(absent)}.")
        extra = {"label_type": self.type, "class_counts": counts.tolist()}
        return DataInfo(self.classes, len(self.classes), extra=extra)

    def report(self, encoded: dict[str, np.ndarray]) -> list[str]:
        """Return the lines of a table that summarizes each split's encoded labels."""
        return class_counts(self.classes or [], encoded)

    def _indices(self, samples: Samples, names: dict[RawLabel, list[str]]) -> list[list[int]]:
        """Return the class indices for each distinct label, given the class `names` in it. Refuse unknown classes."""
        classes = [tidy(name) for name in self.classes or ()]
        finder = ClassIndex(classes)
        indices: dict[str, int] = {}
        unknown: dict[str, RawLabel] = {}  # the first label that each unknown name is in
        for raw in reversed(names):
            for name in names[raw]:
                index = finder.find(name)
                if index is None:
                    unknown[name] = raw
                else:
                    indices[name] = index
        if unknown:
            first, name = min((samples.labels.first(raw), name) for name, raw in list(unknown.items())[-100:])
            others = f" It also lacks {abridge(sorted(unknown.keys() - {name}))}." if len(unknown) > 1 else ""
            raise InputError(
                f"{samples.place(first)}: the training split has no class '{name}'.{others} {suggest(name, classes)}"
            )
        return [[indices[name] for name in label_names] for label_names in names.values()]


class OneClass(Labels):
    """The encoder for one class per sample. A sample's row is its class index."""

    type = "single"

    def __init__(self, classes: list[str]) -> None:
        self.classes = classes

    @classmethod
    def learn(cls, train: Samples, insist: bool, spellings: Spellings | None) -> "OneClass":
        """Find the classes of `train`. Unless `insist` is set, refuse a table whose labels do not look like classes."""
        names = [name for (name,) in cls._names(train).values()]
        if train.lines and not train.classes and not insist:
            refuse_unlike_classes(train, names)
        return cls(train.classes or _sorted_classes(train, [[name] for name in names], spellings))

    def encode(self, samples: Samples) -> np.ndarray:
        return np.array(self._indices(samples, self._names(samples)), dtype=np.int64)[samples.labels.codes, 0]

    def strata(self, encoded: np.ndarray) -> np.ndarray:
        return encoded

    @staticmethod
    def _names(samples: Samples) -> dict[RawLabel, list[str]]:
        """Map each distinct label to a list of its one class name."""
        names = {raw: [tidy(name) for name in cells_of(raw)] for raw in samples.labels.values}
        for raw, label_names in names.items():
            if len(label_names) > 1:
                raise _label_error(
                    samples, raw, "has several labels. Use task=multilabel, or task=regression for numbers"
                )
            if not any(label_names):
                raise _label_error(samples, raw, "has no label. Give it one or remove the row")
        return names


class MultiLabelEncoder(Labels):
    """The encoder for any number of classes per sample. A sample's row lists its class indices, padded with -1.

    Args:
        classes: The class names.
        separator: What separates the names in a cell.
        flags: Whether a label is a 0 or a 1 for each class, instead of a list of names.
    """

    type = "multi"

    def __init__(self, classes: list[str], separator: str | None, flags: bool) -> None:
        self.classes = classes
        self._separator = separator
        self._flags = flags

    @classmethod
    def learn(cls, train: Samples, separator: str | None, spellings: Spellings | None) -> "MultiLabelEncoder":
        """Find the classes of `train` and how its labels are written. Without a `separator`, detect one."""
        raw_labels = train.labels.values
        if len(train.label_columns) > 1:
            return cls(train.label_columns, separator=None, flags=True)

        lists = [listed(raw, None) for raw in raw_labels]
        width = len(lists[0])
        are_flags = width > 1 and all(len(items) == width and set(items) <= _NUMERIC_FLAGS for items in lists)
        if are_flags and not train.classes:
            return cls([str(index) for index in range(width)], separator=None, flags=True)

        plain = [raw for raw in raw_labels if isinstance(raw, str) and not raw.startswith("[")]
        if not separator:
            separator = next((mark for mark in SEPARATORS if any(mark in raw for raw in plain)), None)
        if not separator and len(plain) == len(raw_labels) and all(plain):
            hint = ", or set the separator, as in data.label_separator=\"' '\"" if train.lines else ""
            raise InputError(
                f"The task is multilabel, but each sample of {train.source} has one label, such as '{plain[0]}'. "
                f"Use task=classification{hint}."
            )
        classes = train.classes or _sorted_classes(train, [listed(raw, separator) for raw in raw_labels], spellings)
        return cls(classes, separator, flags=False)

    def encode(self, samples: Samples) -> np.ndarray:
        rows = self._indices(samples, {raw: self._names(samples, raw) for raw in samples.labels.values})
        width = max(1, *map(len, rows))
        distinct = (sorted(set(row)) for row in rows)
        padded = [row + [-1] * (width - len(row)) for row in distinct]
        return np.array(padded, dtype=np.int32)[samples.labels.codes]

    def target(self, row: np.ndarray) -> np.ndarray:
        """Return a multi-hot float32 vector of shape (classes,)."""
        target = np.zeros(len(self.classes or ()), dtype=np.float32)
        target[row[row >= 0]] = 1
        return target

    def strata(self, encoded: np.ndarray) -> np.ndarray:
        """Return each sample's rarest class plus 1, or 0 for a sample without classes."""
        counts = np.bincount(encoded.ravel() + 1)
        counts[0] = encoded.size + 1  # so that padding is never the rarest
        return np.take_along_axis(encoded + 1, counts[encoded + 1].argmin(1)[:, None], 1)[:, 0]

    def describe(self, train: np.ndarray) -> DataInfo:
        info = super().describe(train)
        info.extra |= {"label_separator": self._separator, "label_flags": self._flags, "counted_samples": len(train)}
        return info

    def _names(self, samples: Samples, raw: RawLabel) -> list[str]:
        """Return the class names in one label."""
        if not self._flags:
            return listed(raw, self._separator)
        classes = self.classes or []
        cells = listed(raw, None) if isinstance(raw, str) else raw
        flags = [cell.lower() for cell in cells]
        if len(flags) != len(classes) or not set(flags) <= {*_YES, *_NO}:
            raise _label_error(
                samples, raw, f"must have a 0 or a 1 for each of {abridge(classes)}, not {abridge(flags)}"
            )
        return [tidy(name) for name, flag in zip(classes, flags, strict=True) if flag in _YES]


class RegressionEncoder(Labels):
    """The encoder for regression. A sample's row has a float32 for each of the targets that `names` lists."""

    type = "number"

    def __init__(self, names: list[str]) -> None:
        self._names = names

    @classmethod
    def learn(cls, train: Samples) -> "RegressionEncoder":
        """Name the targets after their columns, or number them if one column holds several."""
        first_label = next(iter(train.labels.values))
        width = len(cells_of(first_label))
        names = train.label_columns or ["label"]
        if len(names) != width:
            names = [f"{names[0]}_{index}" for index in range(width)]
        return cls(names)

    def encode(self, samples: Samples) -> np.ndarray:
        rows = {raw: cells_of(raw) for raw in samples.labels.values}
        for raw, row in rows.items():
            if len(row) != len(self._names) or not all(row):
                raise _label_error(samples, raw, f"must have a number for {abridge(self._names)}")
        table = np.empty((len(rows), len(self._names)), dtype=np.float32)
        for index, column in enumerate(zip(*rows.values(), strict=True)):
            try:
                numbers = read_numbers(column)
            except BadNumber as error:
                text, reason = error.args
                place = samples.place(samples.labels.first(list(rows)[column.index(text)]))
                no_numbers = not any(map(is_plain_number, column))
                hint = " For classes, use task=classification." if no_numbers else ""
                raise InputError(f"{place}: the task is regression, but the label '{text}' {reason}.{hint}") from None
            table[:, index] = [numbers[text] for text in column]
        return table[samples.labels.codes]

    def strata(self, encoded: np.ndarray) -> np.ndarray:
        """Return each sample's quantile bin of the first target: up to ten bins, of about twenty samples or more."""
        values = encoded[:, 0]
        bins = min(10, max(1, len(values) // 20))
        edges = np.sort(values)[np.arange(1, bins) * len(values) // bins]
        return np.searchsorted(edges, values, side="right")

    def describe(self, train: np.ndarray) -> DataInfo:
        """Return the targets' names, means and standard deviations."""
        mean = train.mean(0, dtype=np.float64)
        std = train.std(0, dtype=np.float64)
        scale = {"target_mean": mean.tolist(), "target_std": np.where(std > 0, std, 1).tolist()}
        return DataInfo(num_classes=len(self._names), extra={"label_type": self.type, "targets": self._names, **scale})

    def report(self, encoded: dict[str, np.ndarray]) -> list[str]:
        rows = [["target", "samples", "min", "mean", "max"]]
        for split, values in encoded.items():
            for name, column in zip(self._names, values.T, strict=True):
                figures = (column.min(), column.mean(), column.max())
                rows.append([f"{name} ({split})", f"{len(column):,}", *(f"{figure:.5g}" for figure in figures)])
        return aligned(rows)


def learn_labels(train: Samples, kind: LabelType | None, separator: str | None, spellings: Spellings | None) -> Labels:
    """Fit an encoder to the training split.

    Args:
        train: The training samples.
        kind: The type of the labels. None means one class each, and refuses labels that do not look like classes.
        separator: What separates several labels in a cell, or None to detect it.
        spellings: Whether to merge or keep similar spellings of a class. None refuses them.
    """
    if kind == "number":
        return RegressionEncoder.learn(train)
    if kind == "multi":
        return MultiLabelEncoder.learn(train, separator, spellings)
    return OneClass.learn(train, kind == "single", spellings)


def trained_labels(info: DataInfo, separator: str | None) -> Labels:
    """Rebuild the encoder of a trained model. A `separator` overrides the stored one."""
    extra = info.extra
    if extra.get("label_type") == "number":
        return RegressionEncoder(extra.get("targets", ["label"]))
    if extra.get("label_type") == "multi":
        return MultiLabelEncoder(info.classes or [], separator or extra["label_separator"], extra["label_flags"])
    return OneClass(info.classes or [])


def _sorted_classes(train: Samples, labels: list[list[str]], spellings: Spellings | None) -> list[str]:
    """Return the sorted classes, given the class names in each of the split's distinct `labels`.

    They are sorted by name, as in torchvision, but whole numbers by value, so that class `10` is output 10.
    """
    counts: Counter[str] = Counter()
    for label_names, count in zip(labels, np.bincount(train.labels.codes).tolist(), strict=True):
        counts.update(dict.fromkeys(label_names, count))
    names = class_names(counts, spellings, train.source)
    if len(names) < 2:
        raise InputError(f"{train.source} has only the class '{abridge(names)}'. Training needs at least two.")
    return sorted(names, key=natural_order if all(name.isdecimal() for name in names) else None)


def _label_error(samples: Samples, raw: RawLabel, problem: str) -> InputError:
    """Return an error that points to the first sample with the label `raw`."""
    return InputError(f"{samples.place(samples.labels.first(raw))} {problem}.")
