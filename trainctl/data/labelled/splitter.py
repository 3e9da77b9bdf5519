"""Dividing labelled data into a training split and a hold-out, and recovering the hold-out of a trained run."""

from collections.abc import Callable

import numpy as np

from trainctl.core.info import DataInfo, SplitBy
from trainctl.data.io.hashing import split_fingerprint
from trainctl.data.labelled.dataset import LabelledDataset
from trainctl.data.labelled.label_text import cells_of
from trainctl.data.labelled.labels import Labels, RegressionEncoder
from trainctl.data.labelled.samples import Samples, Source
from trainctl.data.labelled.spellings import whole_number
from trainctl.data.splits.options import HoldOutOptions
from trainctl.data.splits.positional_splits import number_strata
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.messages import log
from trainctl.utils.secrets import redact

Splits = dict[str, LabelledDataset]


class Splitter:
    """The maker of a labelled data module's splits, for one call of its `setup`.

    Args:
        options: The settings of the hold-out and the folds.
        labels: The encoder of every split's labels.
        split_by: How the run chooses its hold-out.
        seed: The run's seed, which only a hold-out by position uses.
        drop_corrupt: Takes a split's name and dataset, and returns the dataset without the samples to skip.

    Attributes:
        holdout: The samples taken from the training data for validation, or None if none were.
    """

    def __init__(
        self,
        options: HoldOutOptions,
        labels: Labels,
        split_by: SplitBy,
        seed: int,
        drop_corrupt: Callable[[str, LabelledDataset], LabelledDataset],
    ) -> None:
        self._options = options
        self._labels = labels
        self._by_position = split_by == "position"
        self._seed = seed
        self._drop_corrupt = drop_corrupt
        self.holdout: LabelledDataset | None = None

    def training_splits(self, train: Samples, sources: dict[str, Source]) -> Splits:
        """Return the splits of a run that trains on `train`: its two parts, and the other `sources`."""
        return self._divide(LabelledDataset(train, self._labels), self._read_others(sources))

    def evaluation_splits(self, sources: dict[str, Source], trained: DataInfo, with_train: bool = False) -> Splits:
        """Return the splits to evaluate a trained model on.

        The run's training data gives its hold-out again. Other data in its place is evaluated whole. `with_train`
        divides it as training would now, even if it has been corrected since.
        """
        if with_train:
            return self.training_splits(read_training_split(sources), sources)
        others = self._read_others(sources)
        has_val = any(name.startswith("val") for name in others)
        if "train" not in sources or (self._options.fold is None and has_val):
            return others
        try:
            train = read_training_split(sources)
            splits = self._divide_as_trained(train, others, trained)
        except InputError as error:
            if len(sources) == 1:
                raise
            log.warning(f"{error}\nSo no samples are held out of the training split.")
            return others
        if splits is not None:
            return splits
        if has_val or (len(sources) > 1 and train.only_for_training):
            return others
        log.info(f"{train.source} is not the run's training data, so all {len(train):,} samples are evaluated.")
        return {"val": LabelledDataset(train, self._labels), **others}

    def _read_others(self, sources: dict[str, Source]) -> Splits:
        """Read the validation splits and then the test splits, skipping those without labels."""
        labelled: dict[str, Samples] = {}
        unlabelled = []
        for name, source in sources.items():
            if name == "train":
                continue
            samples = source()
            if samples is None or self._withholds_labels(name, samples):
                unlabelled.append(name)
            elif len(samples):
                labelled[name] = samples
        if unlabelled:
            log.warning(f"Skipping the {abridge(unlabelled)} split: it has no labels. `trainctl predict` can label it.")
        names = sorted(labelled, key=lambda name: name.startswith("test"))
        return {name: LabelledDataset(labelled[name], self._labels) for name in names}

    def _withholds_labels(self, split: str, samples: Samples) -> bool:
        """Return whether this is a test table with the label -1 throughout, as published test sets have."""
        if not split.startswith("test") or not samples.lines:
            return False
        cells = {whole_number(cell) for raw in samples.labels.values for cell in cells_of(raw)}
        return cells - {""} == {"-1"} and "-1" not in map(whole_number, self._labels.classes or ())

    def _divide(self, whole: LabelledDataset, others: Splits) -> Splits:
        """Take the hold-out from the training data, if the options ask for one, and return all the splits."""
        has_val = any(name.startswith("val") for name in others)
        strata = self._labels.strata(whole.encoded)
        if self._by_position and isinstance(self._labels, RegressionEncoder):
            strata = number_strata(whole.encoded)
        is_held = self._options.held_out(whole.samples, strata, has_val, self._seed if self._by_position else None)
        self._warn_of_shared_groups(whole.samples, others)
        if not is_held.any():
            return {"train": whole, **others}
        self.holdout = whole.only(is_held if self._by_position else _without_copies(whole, is_held))
        renamed = {"val_given" if name == "val" else name: split for name, split in others.items()}
        return {"train": whole.only(~is_held), "val": self.holdout, **renamed}

    def _divide_as_trained(self, train: Samples, others: Splits, trained: DataInfo) -> Splits | None:
        """Divide the run's training data as the run did. Return None for other data, and refuse what has changed."""
        same_samples = is_training_data(train, trained)
        if not same_samples and redact(str(train.source)) != trained.extra.get("train_source"):
            return None
        splits = self._divide(LabelledDataset(train, self._labels), others)
        if self.holdout is None and same_samples:
            return splits
        if self._matches_trained_holdout(trained, same_samples):
            return splits
        self.holdout = None
        if not trained.fingerprints and not same_samples and train.texts is not None:
            log.info("An earlier trainctl may have read it differently. To name its encoding, set data.encoding.")
        cause = "its groups or the hold-out's settings have" if same_samples else "it has"
        raise InputError(
            f"The samples that were held out of {train.source} are not known, as {cause} changed since training. "
            "Put it back, or name the data to evaluate with data.val=..."
        )

    def _matches_trained_holdout(self, trained: DataInfo, same_samples: bool) -> bool:
        """Return whether `holdout`, without its skipped samples, is the validation split of the trained run."""
        if not self.holdout:
            return False
        holdout = self._drop_corrupt("val", self.holdout)
        if trained.fingerprints:
            return holdout.fingerprint("val") == trained.fingerprints.get("val")
        return same_samples and len(holdout) == trained.sizes.get("val")  # format 1 recorded only the sizes

    def _warn_of_shared_groups(self, train: Samples, others: Splits) -> None:
        groups = self._options.groups(train) if others else None
        if groups is None:
            return
        group_names, _ = groups
        for name, split in others.items():
            if shared := sorted(set(group_names) & self._options.groups_among(split.samples)):
                log.warning(f"These groups are in both the train and the {name} split: {abridge(shared)}.")


def read_training_split(sources: dict[str, Source]) -> Samples:
    """Read the training data, and refuse it if it is absent or has no labels."""
    if "train" not in sources:
        raise InputError("'data.train' is required. Set it with data.train=...")
    train = sources["train"]()
    if train is None:
        raise InputError("The training split has no labels.")
    return train


def training_data_record(samples: Samples) -> dict[str, str]:
    """Return the entries of `DataInfo.extra` by which a run's training data is recognised later."""
    return {"train_source": redact(str(samples.source)), "train_contents": _contents_digest(samples)}


def is_training_data(samples: Samples, trained: DataInfo) -> bool:
    """Return whether these are the samples that a checkpoint's run divided into its training split and hold-out."""
    if trained.fingerprints:
        return _contents_digest(samples) == trained.extra.get("train_contents")
    # Half of the checksums must match, not all: one of those files may have been fixed since.
    checksums = zip(samples.image_checksums(), trained.extra.get("image_checksums", []), strict=False)
    matches = [new == old for new, old in checksums]
    same_images = matches.count(True) * 2 >= len(matches)
    return same_images and samples.format_1_fingerprint() == trained.fingerprint


def _contents_digest(samples: Samples) -> str:
    """Return a digest of all the samples that does not depend on their order."""
    return split_fingerprint("all", samples.hashes)


def _without_copies(whole: LabelledDataset, is_held: np.ndarray) -> np.ndarray:
    """Remove from the mask the samples whose input is trained on, unless that would leave none.

    That happens where one input occurs in several groups.
    """
    inputs = whole.input_hashes()
    copies = is_held & np.isin(inputs, inputs[~is_held])
    if not copies.any() or copies.sum() == is_held.sum():
        return is_held
    log.info(f"Leaving out {copies.sum():,} held-out samples whose inputs are in a training group too.")
    return is_held & ~copies
