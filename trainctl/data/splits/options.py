"""The options that choose which training samples are held out for validation."""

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
    """A data module's options for the hold-out and for cross-validation.

    Args:
        val_fraction: The fraction of the training samples to hold out, if there is no validation split and no `fold`.
        fold: The fold to validate on, from 0, or `all` for a run on each.
        folds: The number of folds, or `groups` for one fold per group.
        group_pattern: A regular expression that finds a sample's group in its group cell, or else in its image's path.
            The group is the first capture, or else the whole match. A group is never divided between splits.
        split_seed: The seed that chooses the hold-out and the folds. The run's `seed` does not affect them.
    """

    val_fraction: Annotated[float, Range(0, 0.9)] | None = 0.1
    fold: Count | Literal["all"] | None = None
    folds: Annotated[int, Range(2)] | Literal["groups"] = 5
    group_pattern: str | None = None
    split_seed: Count = 0

    @staticmethod
    def check_config(**options: Any) -> None:
        """Refuse options that are invalid or inconsistent, without reading any data."""
        fold = options.get("fold")
        folds = options.get("folds", 5)
        pattern = options.get("group_pattern")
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
        """Return the samples' groups, or None if they have none."""
        column = samples.groups if self.group_pattern is None else _match_groups(samples, self.group_pattern)
        if "" in column.values:
            raise InputError(f"{samples.place(column.first(''))} has no group.")
        names = sorted(column.values, key=natural_order)
        if not names:
            return None
        if len(names) == 1:
            raise InputError(f"All of {samples.source} is in the group '{names[0]}'. At least two groups are needed.")
        index_of_code = np.argsort([column.values[name] for name in names])
        return names, index_of_code[column.codes]

    def groups_among(self, samples: Samples) -> set[str]:
        """Return the groups found in a split that is not divided, whose samples therefore need not have one."""
        if self.group_pattern is None:
            return set(samples.groups.values)
        texts = samples.groups.values or samples.names
        matches = (re.search(self.group_pattern, text) for text in texts)
        return {_captured(match) for match in matches if match}

    def names_of_folds(self, train: Samples, groups: Groups | None) -> list[str]:
        """Return the folds' names: the groups' names with `folds=groups`, and otherwise their numbers."""
        if self.folds == "groups":
            if groups is None:
                raise InputError("data.folds=groups needs 'data.group_pattern' or 'data.group_column'.")
            return groups[0]
        max_folds = len(groups[0]) if groups else len(np.unique(train.split_keys))
        if max_folds < self.folds:
            what = "groups" if groups else "different samples"
            raise InputError(f"'data.folds' is {self.folds}, but {train.source} has only {max_folds} {what}.")
        return [str(index) for index in range(self.folds)]

    def held_out(self, train: Samples, strata: np.ndarray, has_val: bool, positional_seed: int | None) -> np.ndarray:
        """Choose the training samples to validate on.

        Args:
            train: The whole training split.
            strata: Each sample's stratum, of shape (samples,).
            has_val: Whether there is a validation split already. Then only `fold` holds samples out.
            positional_seed: The seed of a run in format 1, which splits by position. None splits by contents.

        Returns:
            A boolean mask of the held-out samples, of shape (samples,).
        """
        groups = self.groups(train)
        if self.fold is not None:
            names = self.names_of_folds(train, groups)
            if not isinstance(self.fold, int) or self.fold >= len(names):
                raise InputError(f"'data.fold' must be from 0 to {len(names) - 1}, not {self.fold}.")
            folds = self._assign_folds(train, strata, groups, len(names), by_position=positional_seed is not None)
            held = folds == self.fold
            group = f" (group {names[self.fold]})" if self.folds == "groups" else ""
            log.info(f"Fold {self.fold} of {len(names)}{group}: validating on {held.sum():,} of {len(held):,} samples.")
            return held
        if not self.val_fraction or has_val:
            return np.zeros(len(train), dtype=bool)
        held = self._hold_out_fraction(train, strata, groups, self.val_fraction, positional_seed)
        if held.any():
            how = "whole groups" if groups else "stratified"
            log.info(f"Holding out {held.sum():,} of the {len(held):,} training samples for validation ({how}).")
        else:
            log.warning("No class has two different samples, so there is no validation.")
        return held

    def _assign_folds(
        self, train: Samples, strata: np.ndarray, groups: Groups | None, count: int, by_position: bool
    ) -> np.ndarray:
        if groups and self.folds == "groups":
            return groups[1]
        if not by_position:
            return assign_folds(_keys(train, groups), strata, count, self.split_seed)
        if groups:
            return positional_splits.group_folds(groups[1], strata, count)
        return positional_splits.stratified_folds(strata, count)

    def _hold_out_fraction(
        self, train: Samples, strata: np.ndarray, groups: Groups | None, fraction: float, positional_seed: int | None
    ) -> np.ndarray:
        if positional_seed is None:
            choose = hold_out if groups else hold_out_by_class
            return choose(_keys(train, groups), strata, fraction, self.split_seed)
        if groups:
            return positional_splits.hold_out_groups(groups[1], strata, fraction, positional_seed)
        return positional_splits.hold_out(strata, fraction, positional_seed)


def _keys(train: Samples, groups: Groups | None) -> np.ndarray:
    """Return each sample's key: the hash of its group's name, or else of its input."""
    return hash_texts(groups[0])[groups[1]] if groups else train.split_keys


def _match_groups(samples: Samples, group_pattern: str) -> Coded[str]:
    """Find each sample's group by searching its group cell, or else its image's path."""
    cells = list(samples.groups.values)
    if not cells and not len(samples.names):
        raise InputError("'data.group_pattern' needs image paths or a 'data.group_column' to search in.")
    pattern = re.compile(group_pattern)
    codes = samples.groups.codes
    groups: Coded[str] = Coded()
    for index in range(len(samples)):
        text = cells[codes[index]] if cells else samples.names[index]
        match = pattern.search(text)
        if not match:
            raise InputError(f"{samples.place(index)}: 'data.group_pattern' finds nothing in '{text}'.")
        groups.append(_captured(match))
    return groups


def _captured(match: re.Match[str]) -> str:
    """Return the first capture that took part in the match, or else the whole match."""
    return next((part for part in match.groups() if part is not None), match[0])
