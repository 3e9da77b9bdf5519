"""The options that say which training samples are held out for validation."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np

from trainctl.core.errors import InputError
from trainctl.core.messages import log
from trainctl.core.schema import Count, Range
from trainctl.data.label_text import natural_order
from trainctl.data.samples import Coded, Samples
from trainctl.data.splits import group_folds, hold_out, hold_out_groups, stratified_folds


@dataclass(kw_only=True, eq=False)
class HoldOutOptions:
    val_fraction: Annotated[float, Range(0, 0.9)] | None = 0.1
    fold: Count | Literal["all"] | None = None
    folds: Annotated[int, Range(2)] | Literal["groups"] = 5
    group_pattern: str | None = None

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

    def groups(self, samples: Samples) -> tuple[list[str], np.ndarray] | None:
        """The groups' names in order, and each sample's index among them."""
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

    def names_of_folds(self, train: Samples, groups: tuple[list[str], np.ndarray] | None) -> list[str]:
        if self.folds == "groups":
            if groups is None:
                raise InputError("data.folds=groups needs 'data.group_pattern' or 'data.group_column'.")
            return groups[0]
        if (most := len(groups[0]) if groups else len(train)) < self.folds:
            what = "groups" if groups else "samples"
            raise InputError(f"'data.folds' is {self.folds}, but {train.source} has only {most} {what}.")
        return [str(index) for index in range(self.folds)]

    def held_out(self, train: Samples, strata: np.ndarray, seed: int, has_val: bool) -> np.ndarray:
        """Whether each sample of `train` is for validation."""
        groups, held = self.groups(train), np.zeros(len(train), dtype=bool)
        if self.fold is not None:
            names = self.names_of_folds(train, groups)
            if not isinstance(self.fold, int) or self.fold >= len(names):
                raise InputError(f"'data.fold' must be from 0 to {len(names) - 1}, not {self.fold}.")
            if groups is None:
                held = stratified_folds(strata, len(names)) == self.fold
            else:
                held = (
                    groups[1] if self.folds == "groups" else group_folds(groups[1], strata, len(names))
                ) == self.fold
            group = f" (group {names[self.fold]})" if self.folds == "groups" else ""
            log.info(f"Fold {self.fold} of {len(names)}{group}: validating on {held.sum():,} of {len(held):,} samples.")
        elif self.val_fraction and not has_val:
            if groups is None:
                held[hold_out(strata, self.val_fraction, seed)[1]] = True
            else:
                held = hold_out_groups(groups[1], strata, self.val_fraction, seed)
            how = "whole groups" if groups else "stratified"
            if held.any():
                log.info(f"Holding out {held.sum():,} of the {len(held):,} training samples for validation ({how}).")
            else:
                log.warning("No class has a second sample to hold out, so there is no validation.")
        return held


def _captured(match: re.Match[str]) -> str:
    return next((part for part in match.groups() if part is not None), match[0])
