"""Files of any kind in one folder per class, read by a preprocessor of the user's own."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainctl.core.batch import Batch
from trainctl.core.data import KeyRoles
from trainctl.core.info import DataInfo
from trainctl.core.preprocessor import Preprocessor
from trainctl.data.datasets.folder_layout import FolderOptions
from trainctl.data.labelled.inputs import SKIP_ADVICE, FieldReader, LabelledInput
from trainctl.data.labelled.module import LabelledData
from trainctl.data.labelled.samples import Samples, Source
from trainctl.utils.errors import InputError, describe


@dataclass(kw_only=True, eq=False)
class ClassFolders(FolderOptions, LabelledData):
    """Brings splits, a hold-out, folds and checks to files that trainctl cannot read by itself.

    Args:
        preprocessor: A `trainctl.Preprocessor` with one field of the kind `file`, whose suffixes choose the files.
        skip_damaged: Read every file at the start, and leave out those that fail.
    """

    preprocessor: Any
    skip_damaged: bool = False
    key_roles = KeyRoles(fixed=("preprocessor",))

    def __post_init__(self) -> None:
        if not isinstance(self.preprocessor, Preprocessor):
            raise InputError("'data.preprocessor' needs the _target_ of a trainctl.Preprocessor.")
        fields = self.preprocessor.fields
        if len(fields) != 1 or fields[0].kind != "file" or not fields[0].suffixes:
            raise InputError(
                f"{type(self.preprocessor).__name__}.fields must be one file with its suffixes, such as "
                '(trainctl.InputField("scan", suffixes=(".nii",)),).'
            )
        self._field = fields[0]

    def input_fields(self) -> list[LabelledInput]:
        return [_FileInput(self.preprocessor, self.skip_damaged)]

    def sources(self, evaluating: bool) -> dict[str, Source]:
        return self.folder_sources(evaluating, self._field.name, self._field.suffixes, "file")

    def build_preprocessor(self, preprocessing: dict[str, Any]) -> Preprocessor:
        """It is always the config's own, which has passed the trust check. A checkpoint's is only compared with it."""
        if preprocessing.get("arguments") != self.preprocessor.describe()["arguments"]:
            raise InputError("'data.preprocessor' is not the one that the model was trained with.")
        return self.preprocessor

    def collate(self, samples: list[Any]) -> Batch:
        inputs = [fields[self._field.name] for fields, _ in samples]
        return self.preprocessor.collate(inputs), torch.from_numpy(np.array([target for _, target in samples]))


class _FileInput(LabelledInput):
    """A file that a user's preprocessor reads."""

    def __init__(self, preprocessor: Preprocessor, skips_damaged: bool) -> None:
        self._preprocessor = preprocessor
        self.name = preprocessor.fields[0].name
        self.skips_damaged = skips_damaged

    def describe(self, info: DataInfo, samples: Samples, indices: np.ndarray, resumed: DataInfo | None) -> None:
        info.preprocessing = self._preprocessor.describe()

    def reader(self, samples: Samples, preprocessor: Any, augments: bool) -> FieldReader:
        return _FileReader(samples, preprocessor)

    def find_damaged(self, samples: Samples, indices: np.ndarray) -> Iterator[tuple[int, str]]:
        reader = _FileReader(samples, self._preprocessor)
        for index in indices.tolist():
            try:
                reader.encode(index)
            except Exception as error:  # whatever the user's library raises for a bad file
                yield index, f"{samples.place(index)}: {describe(error)}"


class _FileReader(FieldReader):
    """Names the file that a user's preprocessor fails on."""

    def __init__(self, samples: Samples, preprocessor: Preprocessor) -> None:
        self._samples = samples
        self._preprocessor = preprocessor

    def __call__(self, index: int) -> Any:
        try:
            return self.encode(index)
        except InputError as error:
            place = self._samples.place(index)
            raise InputError(f"{place}: {error}\n`trainctl check` lists all such files. {SKIP_ADVICE}") from None
        except Exception as error:
            error.add_note(f"It was reading {self._samples.place(index)}.")
            raise

    def encode(self, index: int) -> Any:
        """Read a sample, and leave any error as it is."""
        assert self._samples.files is not None
        path = Path(str(self._samples.files[index]))
        return self._preprocessor.encode(**{self._preprocessor.fields[0].name: path})
