"""The table of `eval --samples`, sorted on disk."""

import json
from array import array
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from trainctl.inference.destination import writing
from trainctl.inference.mistakes.findings import Finding
from trainctl.inference.predict.rows import to_json_types


class SampleTable:
    """Rows that wait in a temporary file. The memory holds 16 bytes for each, whatever the model's outputs are.

    Args:
        scratch: The file, which is empty and open for reading and writing.
    """

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._offsets = array("q")
        self._badness = array("d")

    def add(self, finding: Finding) -> None:
        """Append a sample's row."""
        self._offsets.append(self._scratch.tell())
        self._badness.append(finding.badness)
        with writing("a temporary file"):
            self._scratch.write(json.dumps(to_json_types(finding.row())).encode() + b"\n")

    def worst_first(self) -> Iterator[dict[str, Any]]:
        """Yield the rows by falling loss. Those of equal loss keep their order."""
        for index in np.argsort(-np.array(self._badness), kind="stable"):
            self._scratch.seek(self._offsets[index])
            yield json.loads(self._scratch.readline())
