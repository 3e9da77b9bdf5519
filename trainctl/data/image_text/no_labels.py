"""The label encoder of pairs that are their own labels."""

import numpy as np

from trainctl.core.info import DataInfo
from trainctl.data.labelled.labels import Labels
from trainctl.data.labelled.samples import Samples


class NoLabels(Labels):
    """Puts every sample in one stratum.

    Args:
        label_type: What the data's description calls its labels, by which a task knows that the data suits it.
    """

    def __init__(self, label_type: str = "none") -> None:
        self._label_type = label_type

    def encode(self, samples: Samples) -> np.ndarray:
        return np.zeros(len(samples), dtype=np.int64)

    def strata(self, encoded: np.ndarray) -> np.ndarray:
        return encoded

    def describe(self, train: np.ndarray) -> DataInfo:
        return DataInfo(extra={"label_type": self._label_type})

    def report(self, encoded: dict[str, np.ndarray]) -> list[str]:
        return [f"{name}: {len(rows):,} pairs, without labels" for name, rows in encoded.items()]
