"""Checking that a run's data is still what its checkpoint was trained and evaluated on."""

import json
from collections.abc import Iterator
from typing import Any

from trainctl.config.build import build_data, build_model
from trainctl.config.groups import Config
from trainctl.core.data import DataModule
from trainctl.core.info import DataInfo
from trainctl.data.splits.dataset_contents import describe_contents
from trainctl.distributed.deferred import deferring, guarded
from trainctl.distributed.strategy import Strategy
from trainctl.loading.signatures import same_signature
from trainctl.utils.errors import InputError
from trainctl.utils.extras import require
from trainctl.utils.messages import log

_SPLIT_NAMES = {"train": "training", "val": "validation"}
_FORMAT_1_ADVICE = (
    "If its files are as they were, an earlier trainctl read them wrongly. Where that was their encoding, name the old "
    "one with data.encoding=NAME. Otherwise start a new run from its weights, with load_weights=RUN."
)


def require_same_data(before: DataInfo, now: DataInfo, finished: bool = False) -> None:
    """Raise `InputError` if a run's data has changed.

    Such a run cannot be resumed. If it is `finished`, its metrics no longer describe the data.
    """
    changes = list(_describe_changes(before, now))
    if not changes:
        return
    listed = "".join(f"  {change}\n" for change in changes)
    if finished:
        advice = "To train on the data as it is now, choose another 'output_dir'."
        raise InputError(f"The run is finished, but its data has changed since:\n{listed}{advice}")
    advice = "Put the data back, or start a new run. With load_weights=RUN it starts from these weights."
    if not before.fingerprints and now.preprocessing.get("type") != "tensor":
        advice = f"{advice}\n{_FORMAT_1_ADVICE}"
    raise InputError(f"The data has changed since the checkpoint, so the run cannot go on:\n{listed}{advice}")


def current_data(config: Config, seed: int, strategy: Strategy, resumed: DataInfo) -> DataInfo | None:
    """Describe a finished run's data as it is now. Return None, with a warning, if it cannot be read."""
    try:
        data = build_data(config, seed, strategy, resumed=resumed)
        if _needs_model(data):
            data.info.architecture = resumed.architecture
            with deferring(strategy.defers_init):
                model = build_model(config, seed, resumed, restored=True)
            with guarded():
                data.adapt(model)
    except (InputError, OSError) as error:
        log.warning(f"The run's data cannot be read, so it is not known whether it has changed. {error}")
        return None
    describe_contents(data)
    return data.info


def same_split(before: DataInfo, now: DataInfo, split: str) -> bool:
    """Return whether a split has the samples that it had, as far as that was recorded."""
    if before.sizes.get(split) != now.sizes.get(split):
        return False
    old = before.fingerprints.get(split)
    new = now.fingerprints.get(split)
    if isinstance(old, list) and isinstance(new, list):
        return same_signature(old, new)
    return old == new or type(old) is not type(new)


def _needs_model(data: DataModule) -> bool:
    """Return whether the data module needs the model in order to describe itself.

    The bundled ones do not: they take a resumed run's preprocessing from its checkpoint.
    """
    return not type(data).adapt.__module__.startswith("trainctl.")


def _describe_changes(before: DataInfo, now: DataInfo) -> Iterator[str]:
    """Yield a phrase for each difference in the classes, the samples or the preprocessing."""
    if now.classes is not None and before.classes != now.classes:
        yield "the classes have changed"
    split_changes = list(_describe_split_changes(before, now))
    if split_changes:
        yield from split_changes
        return  # a vocabulary changes along with the samples, which is not worth a line of its own
    # Bundled data modules have this one fingerprint only in format 1. A user's own may always set it.
    comparable = not before.fingerprints or None not in (before.fingerprint, now.fingerprint)
    if comparable and before.fingerprint != now.fingerprint:
        yield "the training samples have changed"
    for key, old in before.preprocessing.items():
        new = json.loads(json.dumps(now.preprocessing.get(key, old), default=str))  # as it would be stored
        same = _same_tokenizer(old, new) if key == "tokenizer" else old == new
        if not same:
            yield f"the preprocessing has another {key}"


def _describe_split_changes(before: DataInfo, now: DataInfo) -> Iterator[str]:
    """Yield a phrase for each changed split. A test split may come or go, and a first validation split be added."""
    old_splits = {**before.sizes, **before.fingerprints}
    new_splits = {**now.sizes, **now.fingerprints} if before.fingerprints else now.sizes
    had_validation = any(split.startswith("val") for split in old_splits)
    for split in {**old_splits, **new_splits}:
        name = f"the {_SPLIT_NAMES.get(split, split)} split"
        old_size = before.sizes.get(split)
        new_size = now.sizes.get(split)
        if split not in old_splits or split not in new_splits:
            if had_validation and split.startswith("val"):
                yield f"{name} is {'new' if split in new_splits else 'gone'}"
        elif old_size is not None and new_size is not None and old_size != new_size:
            yield f"{name} had {old_size:,} samples and now has {new_size:,}"
        elif not same_split(before, now, split):
            yield f"{name} has other samples" + (", or another order" if split == "train" else "")


def _same_tokenizer(old: Any, new: Any) -> bool:
    """Return whether two stored tokenizers are equivalent.

    A tokenizer's folder may have moved, and a newer library may write the same definition differently.
    """
    if not (isinstance(old, dict) and isinstance(new, dict) and "definition" in old and "definition" in new):
        return old == new
    if any(old[key] != new.get(key, old[key]) for key in old.keys() - {"name", "definition"}):
        return False
    tokenizer = require("tokenizers", "finetune").Tokenizer
    old_definition = json.loads(tokenizer.from_str(old["definition"]).to_str())
    new_definition = json.loads(tokenizer.from_str(new["definition"]).to_str())
    return old_definition == new_definition
