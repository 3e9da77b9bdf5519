"""The options that say which training samples are held out for validation."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np

from trainctl.core.schema import Count, Range
from trainctl.data.io.hashing import hash_texts
from trainctl.data.labelled.label_text import natural_order
from trainctl.data.labelled.samples import Coded, Samples
from trainctl.data.splits import positional_splits
from trainctl.data.splits.holdout import assign_folds, hold_out, hold_out_by_class
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

Groups = tuple[list[str], np.ndarray]
"""The groups' names in order, and each sample's index among them."""


@dataclass(kw_only=True, eq=False)
class HoldOutOptions:
    val_fraction: Annotated[float, Range(0, 0.9)] | None = 0.1
    fold: Count | Literal["all"] | None = None
    folds: Annotated[int, Range(2)] | Literal["groups"] = 5
    group_pattern: str | None = None
    split_seed: Count = 0
    """Another number draws another hold-out, and other folds. The run's `seed` does not."""

    @staticmethod
    def check_config(**options: Any) -> None:
        fold, folds, pattern = options.get("fold"), options.get("folds", 5), options.get("group_pattern")
        if isinstance(fold, int) and isinstance(folds, int) and fold >= folds:
            raise InputError(f"'data.fold' must be from 0 to {folds - 1}, as 'data.folds' is {folds}.")
        if folds == "groups" and pattern is None and options.get("group_column") is None:
            column = " or 'data.group_column'" if "group_column" in options else ""
            raise InputError(f"data.folds=groups needs 'data.group_pattern'{column}, to say what the groups are.")
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise InputError(f"'data.group_pattern' is not a regular expression: {error}.") from None

    def groups(self, samples: Samples) -> Groups | None:
        """Find the samples' groups, if they have any."""
        found = samples.groups
        if self.group_pattern is not None:
            if not found.values and not len(samples.names):
                raise InputError("'data.group_pattern' needs image paths or a 'data.group_column' to search in.")
            pattern, cells, codes, found = re.compile(self.group_pattern), list(found.values), found.codes, Coded()
            for index in range(len(samples)):
                text = cells[codes[index]] if cells else samples.names[index]
                if not (match := pattern.search(text)):
                    raise InputError(f"{samples.place(index)}: 'data.group_pattern' finds nothing in '{text}'.")
                found.append(_captured(match))
        if "" in found.values:
            raise InputError(f"{samples.place(found.first(''))} has no group.")
        if len(found.values) == 1:
            raise InputError(f"All of {samples.source} is in the group '{next(iter(found.values))}'. Two are needed.")
        names = sorted(found.values, key=natural_order)
        return (names, np.argsort([found.values[name] for name in names])[found.codes]) if names else None

    def groups_among(self, samples: Samples) -> set[str]:
        """The groups that can be made out in a split that is not divided, and so need not name any."""
        if self.group_pattern is None:
            return set(samples.groups.values)
        texts = samples.groups.values or (samples.names[index] for index in range(len(samples.names)))
        return {_captured(match) for text in texts if (match := re.search(self.group_pattern, text))}

    def names_of_folds(self, train: Samples, groups: Groups | None) -> list[str]:
        if self.folds == "groups":
            if groups is None:
                raise InputError("data.folds=groups needs 'data.group_pattern' or 'data.group_column'.")
            return groups[0]
        if (most := len(groups[0]) if groups else len(np.unique(train.input_hashes))) < self.folds:
            what = "groups" if groups else "different samples"
            raise InputError(f"'data.folds' is {self.folds}, but {train.source} has only {most} {what}.")
        return [str(index) for index in range(self.folds)]

    def held_out(self, train: Samples, strata: np.ndarray, has_val: bool, positional_seed: int | None) -> np.ndarray:
        """Whether each sample of `train` is for validation. A run from format 1 gives its seed, to go by position."""
        groups = self.groups(train)
        if self.fold is not None:
            names = self.names_of_folds(train, groups)
            if not isinstance(self.fold, int) or self.fold >= len(names):
                raise InputError(f"'data.fold' must be from 0 to {len(names) - 1}, not {self.fold}.")
            held = self._folds(train, strata, groups, len(names), positional_seed is not None) == self.fold
            group = f" (group {names[self.fold]})" if self.folds == "groups" else ""
            log.info(f"Fold {self.fold} of {len(names)}{group}: validating on {held.sum():,} of {len(held):,} samples.")
            return held
        if not self.val_fraction or has_val:
            return np.zeros(len(train), dtype=bool)
        held = self._fraction(train, strata, groups, self.val_fraction, positional_seed)
        if held.any():
            how = "whole groups" if groups else "stratified"
            log.info(f"Holding out {held.sum():,} of the {len(held):,} training samples for validation ({how}).")
        else:
            log.warning("No class has two different samples, so there is no validation.")
        return held

    def _folds(
        self, train: Samples, strata: np.ndarray, groups: Groups | None, count: int, by_position: bool
    ) -> np.ndarray:
        if groups and self.folds == "groups":
            return groups[1]
        if not by_position:
            return assign_folds(_keys(train, groups), strata, count, self.split_seed)
        if groups:
            return positional_splits.group_folds(groups[1], strata, count)
        return positional_splits.stratified_folds(strata, count)

    def _fraction(
        self, train: Samples, strata: np.ndarray, groups: Groups | None, fraction: float, positional_seed: int | None
    ) -> np.ndarray:
        if positional_seed is None:
            choose = hold_out if groups else hold_out_by_class
            return choose(_keys(train, groups), strata, fraction, self.split_seed)
        if groups:
            return positional_splits.hold_out_groups(groups[1], strata, fraction, positional_seed)
        return positional_splits.hold_out(strata, fraction, positional_seed)


def _keys(train: Samples, groups: Groups | None) -> np.ndarray:
    return hash_texts(groups[0])[groups[1]] if groups else train.input_hashes


def _captured(match: re.Match[str]) -> str:
    return next((part for part in match.groups() if part is not None), match[0])
