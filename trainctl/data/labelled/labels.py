"""From labels as they were written to targets: one class, several classes, or numbers."""

from collections import Counter
from typing import Any, Literal

import numpy as np

from trainctl.core.info import DataInfo
from trainctl.data.io.numerals import BadNumber, is_plain_number, read_numbers
from trainctl.data.labelled.label_text import SEPARATORS, cells_of, listed, natural_order, refuse_unlike_classes, tidy
from trainctl.data.labelled.samples import RawLabel, Samples
from trainctl.data.labelled.spellings import ClassIndex, Spellings, class_names
from trainctl.data.splits.names import aligned, class_counts
from trainctl.utils.errors import InputError, abridge, suggest
from trainctl.utils.messages import log

LabelType = Literal["single", "multi", "number"]

_YES, _NO = ("1", "1.0", "true", "yes", "y", "x"), ("0", "0.0", "false", "no", "n", "")


class Labels:
    """Learnt from the training split, and the same for every other."""

    type: LabelType
    classes: list[str] | None = None

    def encode(self, samples: Samples) -> np.ndarray:
        """A row for each sample."""
        raise NotImplementedError

    def target(self, row: np.ndarray) -> Any:
        return row

    def strata(self, encoded: np.ndarray) -> np.ndarray:
        """What a split should keep in proportion."""
        raise NotImplementedError

    def describe(self, train: np.ndarray) -> DataInfo:
        assert self.classes is not None
        counts = np.bincount(train[train >= 0], minlength=len(self.classes))
        if absent := [name for name, count in zip(self.classes, counts, strict=True) if not count]:
            log.warning(f"These classes have no training sample: {abridge(absent)}.")
        extra = {"label_type": self.type, "class_counts": counts.tolist()}
        return DataInfo(self.classes, len(self.classes), extra=extra)

    def report(self, encoded: dict[str, np.ndarray]) -> list[str]:
        return class_counts(self.classes or [], encoded)

    def _indices(self, samples: Samples, names: dict[RawLabel, list[str]]) -> list[list[int]]:
        classes = [tidy(name) for name in self.classes or ()]
        finder = ClassIndex(classes)
        index = {name: found for each in names.values() for name in each if (found := finder.find(name)) is not None}
        unknown = {name: raw for raw in reversed(names) for name in names[raw] if name not in index}
        if unknown:
            first, name = min((samples.labels.first(raw), name) for name, raw in list(unknown.items())[-100:])
            others = f" Nor has it {abridge(sorted(unknown.keys() - {name}))}." if len(unknown) > 1 else ""
            raise InputError(
                f"{samples.place(first)}: the training split has no class '{name}'.{others} {suggest(name, classes)}"
            )
        return [[index[name] for name in each] for each in names.values()]


class OneClass(Labels):
    type = "single"

    def __init__(self, classes: list[str]) -> None:
        self.classes = classes

    @classmethod
    def learn(cls, train: Samples, insist: bool, spellings: Spellings | None) -> "OneClass":
        names = [name for (name,) in cls._names(train).values()]
        if train.lines and not train.classes and not insist:
            refuse_unlike_classes(train, names)
        return cls(train.classes or _ordered(train, [[name] for name in names], spellings))

    def encode(self, samples: Samples) -> np.ndarray:
        return np.array(self._indices(samples, self._names(samples)), dtype=np.int64)[samples.labels.codes, 0]

    def strata(self, encoded: np.ndarray) -> np.ndarray:
        return encoded

    @staticmethod
    def _names(samples: Samples) -> dict[RawLabel, list[str]]:
        names = {raw: [tidy(name) for name in cells_of(raw)] for raw in samples.labels.values}
        for raw, each in names.items():
            if len(each) > 1:
                raise _fault(samples, raw, "has several labels. Use task=multilabel, or task=regression for numbers")
            if not any(each):
                raise _fault(samples, raw, "has no label. Give it one or remove the row")
        return names


class SeveralClasses(Labels):
    """A sample's row lists its classes, and is filled up with -1."""

    type = "multi"

    def __init__(self, classes: list[str], separator: str | None, flags: bool) -> None:
        self.classes, self._separator, self._flags = classes, separator, flags

    @classmethod
    def learn(cls, train: Samples, separator: str | None, spellings: Spellings | None) -> "SeveralClasses":
        raws = train.labels.values
        if len(train.label_columns) > 1:
            return cls(train.label_columns, None, True)
        lists = [listed(raw, None) for raw in raws]
        width = len(lists[0])
        if not train.classes and width > 1 and all(len(e) == width and set(e) <= {*_YES[:2], *_NO[:2]} for e in lists):
            return cls([str(index) for index in range(width)], None, True)
        plain = [raw for raw in raws if isinstance(raw, str) and not raw.startswith("[")]
        found = separator or next((mark for mark in SEPARATORS if any(mark in raw for raw in plain)), None)
        if not found and len(plain) == len(raws) and all(plain):
            parted = ", or say what parts the labels, as in data.label_separator=\"' '\"" if train.lines else ""
            raise InputError(
                f"The task is multilabel, but each sample of {train.source} has one label, such as '{plain[0]}'. "
                f"Use task=classification{parted}."
            )
        return cls(train.classes or _ordered(train, [listed(raw, found) for raw in raws], spellings), found, False)

    def encode(self, samples: Samples) -> np.ndarray:
        rows = self._indices(samples, {raw: self._names(samples, raw) for raw in samples.labels.values})
        width = max(1, *map(len, rows))
        padded = [[*sorted(set(row)), *[-1] * (width - len(set(row)))] for row in rows]
        return np.array(padded, dtype=np.int32)[samples.labels.codes]

    def target(self, row: np.ndarray) -> np.ndarray:
        target = np.zeros(len(self.classes or ()), dtype=np.float32)
        target[row[row >= 0]] = 1
        return target

    def strata(self, encoded: np.ndarray) -> np.ndarray:
        """Each sample's rarest class."""
        counts = np.bincount(encoded.ravel() + 1)
        counts[0] = encoded.size + 1
        return np.take_along_axis(encoded + 1, counts[encoded + 1].argmin(1)[:, None], 1)[:, 0]

    def describe(self, train: np.ndarray) -> DataInfo:
        info = super().describe(train)
        info.extra |= {"label_separator": self._separator, "label_flags": self._flags, "counted_samples": len(train)}
        return info

    def _names(self, samples: Samples, raw: RawLabel) -> list[str]:
        if not self._flags:
            return listed(raw, self._separator)
        flags, classes = [flag.lower() for flag in (listed(raw, None) if isinstance(raw, str) else raw)], self.classes
        if len(flags) != len(classes or ()) or not set(flags) <= {*_YES, *_NO}:
            raise _fault(
                samples, raw, f"must have a 0 or a 1 for each of {abridge(classes or ())}, not {abridge(flags)}"
            )
        return [tidy(name) for name, flag in zip(classes or (), flags, strict=True) if flag in _YES]


class Numbers(Labels):
    type = "number"

    def __init__(self, names: list[str]) -> None:
        self._names = names

    @classmethod
    def learn(cls, train: Samples) -> "Numbers":
        width, names = len(cells_of(next(iter(train.labels.values)))), train.label_columns or ["label"]
        return cls(names if len(names) == width else [f"{names[0]}_{index}" for index in range(width)])

    def encode(self, samples: Samples) -> np.ndarray:
        rows = {raw: cells_of(raw) for raw in samples.labels.values}
        for raw, row in rows.items():
            if len(row) != len(self._names) or not all(row):
                raise _fault(samples, raw, f"must have a number for {abridge(self._names)}")
        table = np.empty((len(rows), len(self._names)), dtype=np.float32)
        for at, column in enumerate(zip(*rows.values(), strict=True)):
            try:
                numbers = read_numbers(column)
            except BadNumber as error:
                text, why = error.args
                place = samples.place(samples.labels.first(list(rows)[column.index(text)]))
                words = not any(map(is_plain_number, column))
                hint = " For classes, use task=classification." if words else ""
                raise InputError(f"{place}: the task is regression, but the label '{text}' {why}.{hint}") from None
            table[:, at] = [numbers[text] for text in column]
        return table[samples.labels.codes]

    def strata(self, encoded: np.ndarray) -> np.ndarray:
        """Up to ten bands of the first target, each with about twenty samples or more."""
        values = encoded[:, 0]
        bands = min(10, max(1, len(values) // 20))
        edges = np.sort(values)[np.arange(1, bands) * len(values) // bands]
        return np.searchsorted(edges, values, side="right")

    def describe(self, train: np.ndarray) -> DataInfo:
        mean, std = train.mean(0, dtype=np.float64), train.std(0, dtype=np.float64)
        scale = {"target_mean": mean.tolist(), "target_std": np.where(std > 0, std, 1).tolist()}
        return DataInfo(num_classes=len(self._names), extra={"label_type": self.type, "targets": self._names, **scale})

    def report(self, encoded: dict[str, np.ndarray]) -> list[str]:
        rows = [["target", "samples", "least", "mean", "most"]]
        for split, values in encoded.items():
            for name, column in zip(self._names, values.T, strict=True):
                figures = (column.min(), column.mean(), column.max())
                rows.append([f"{name} ({split})", f"{len(column):,}", *(f"{figure:.5g}" for figure in figures)])
        return aligned(rows)


def learn_labels(train: Samples, kind: LabelType | None, separator: str | None, spellings: Spellings | None) -> Labels:
    if kind == "number":
        return Numbers.learn(train)
    if kind == "multi":
        return SeveralClasses.learn(train, separator, spellings)
    return OneClass.learn(train, kind == "single", spellings)


def trained_labels(info: DataInfo, separator: str | None) -> Labels:
    extra = info.extra
    if extra.get("label_type") == "number":
        return Numbers(extra.get("targets", ["label"]))
    if extra.get("label_type") == "multi":
        return SeveralClasses(info.classes or [], separator or extra["label_separator"], extra["label_flags"])
    return OneClass(info.classes or [])


def _ordered(train: Samples, labels: list[list[str]], spellings: Spellings | None) -> list[str]:
    """The classes in `labels`, which has the names in each of the split's distinct labels.

    They are ordered by name, as in torchvision; but whole numbers by value, so that class `10` is output 10.
    """
    counts: Counter[str] = Counter()
    for each, count in zip(labels, np.bincount(train.labels.codes).tolist(), strict=True):
        counts.update(dict.fromkeys(each, count))
    names = class_names(counts, spellings, train.source)
    if len(names) < 2:
        raise InputError(f"{train.source} has only the class '{abridge(names)}'. Training needs at least two.")
    return sorted(names, key=natural_order if all(name.isdecimal() for name in names) else None)


def _fault(samples: Samples, raw: RawLabel, what: str) -> InputError:
    return InputError(f"{samples.place(samples.labels.first(raw))} {what}.")
