"""The base of the data modules for images with questions, statements or captions."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import nn

from trainctl.core.data import KeyRoles
from trainctl.core.info import DataInfo
from trainctl.core.schema import PositiveInt
from trainctl.data.datasets.table import ImageColumnRules, TableOptions
from trainctl.data.image.options import ImageOptions
from trainctl.data.image_text.annotated_samples import AnnotatedSamples, SharedImageInput
from trainctl.data.image_text.module import ImageTextData, require_pixel_mask
from trainctl.data.io.tables import Column
from trainctl.data.labelled.inputs import LabelledInput
from trainctl.data.labelled.module import LabelledData
from trainctl.data.labelled.samples import Samples, Source
from trainctl.data.splits.options import Groups
from trainctl.data.text.options import TextInput, TextOptions
from trainctl.utils.errors import InputError


@dataclass(kw_only=True, eq=False)
class AnnotatedImages(TableOptions, ImageOptions, TextOptions, LabelledData):
    """Images with texts, from a published set under `root` or from the user's tables. No sample may lack either.

    The samples of one image stay on one side of a hold-out, unless other groups are given.
    It also takes the keys of `TableOptions`, `ImageOptions`, `TextOptions` and `LabelledData`.

    Args:
        root: The published set's folder. With `train`, the folder that the tables' paths start from.
        train: A table to train on, in place of the published set.
        image_column: The column of the images' paths. In a Parquet file it may hold the images themselves.
        text_column: The column of the texts.
        keep_aspect: Keep each image's aspect ratio, and pad the batch. `image_size` is then the short side.
    """

    root: Path | str | None = None
    train: Path | str | None = None
    image_column: Column = "image"
    text_column: Column = "text"
    image_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = 384
    keep_aspect: bool = True
    tokenizer: str | None = "google-bert/bert-base-uncased"
    max_length: PositiveInt = 40
    _trained_on_tables: bool = field(default=False, init=False, repr=False)
    key_roles = KeyRoles(fixed=("keep_aspect",))
    preprocessor_type: ClassVar[str]
    """The `type` of the preprocessing, among the bundled ones."""
    published_layout: ClassVar[str]
    """The published set's name and files, for messages."""

    @staticmethod
    def check_config(**options: Any) -> None:
        """Refuse options that are invalid or inconsistent, without reading any data."""
        TableOptions.check_config(**options)
        ImageTextData.check_config(**options)

    def published_sources(self, root: Path) -> dict[str, Source]:
        """Find the published set's splits under `root`, without reading them. There are none if it is not there."""
        raise NotImplementedError

    def input_fields(self) -> list[LabelledInput]:
        return [SharedImageInput(self), TextInput(self)]

    def columns(self) -> dict[str, Any]:
        return {"image": self.image_column, "text": self.text_column}

    def sources(self, evaluating: bool) -> dict[str, Source]:
        has_tables = self.train or (self._trained_on_tables and (self.val or self.test))
        if has_tables or (evaluating and self.root is None):
            return self.complete_tables(self.root)
        if self.root is None:
            raise InputError(f"Set data.root to a folder with {self.published_layout}, or data.train to a table.")
        tables = self.complete_tables(None)
        root = Path(self.root)
        if evaluating and tables and not root.exists():
            return tables
        if not root.is_dir():
            raise InputError(f"'data.root': there is no folder {root}. A table goes in data.train.")
        published = self.published_sources(root)
        if not published:
            raise InputError(f"'data.root': {root} does not hold {self.published_layout}. A table goes in data.train.")
        replaced = {name.partition("_")[0] for name in tables}
        return {name: source for name, source in published.items() if name not in replaced} | tables

    def complete_tables(self, image_root: Path | str | None) -> dict[str, Source]:
        """Return a reader for each table that is named. Its paths start from `image_root`, or else from its folder."""
        tables = self.table_sources(None, ImageColumnRules(image_root, self.skip_damaged))
        return {name: partial(_with_every_text, source) for name, source in tables.items()}

    def groups(self, samples: Samples) -> Groups | None:
        given = super().groups(samples)
        if given is not None:
            return given
        assert isinstance(samples, AnnotatedSamples)
        hashes, codes = np.unique(samples.image_hashes, return_inverse=True)
        return ([f"{value:016x}" for value in hashes.tolist()], codes) if len(hashes) > 1 else None

    def setup(self, seed: int, trained: DataInfo | None = None) -> None:
        self._trained_on_tables = bool(trained and trained.extra.get("from_tables"))
        super().setup(seed, trained)
        if trained is None:
            self.info.extra["from_tables"] = bool(self.train)

    def describe_images(self, train: Samples) -> dict[str, Any]:
        own = {"type": self.preprocessor_type, "keep_aspect": self.keep_aspect, "missing": False}
        return super().describe_images(train) | own

    def build_preprocessor(self, preprocessing: dict[str, Any]) -> Any:
        if preprocessing.get("type") != self.preprocessor_type:
            raise InputError(f"The run was trained on another kind of data than {type(self).__name__}.")
        return super().build_preprocessor(preprocessing)

    def adapt(self, model: nn.Module) -> None:
        super().adapt(model)
        if self.keep_aspect:
            require_pixel_mask(model)


def _with_every_text(read: Source) -> AnnotatedSamples | None:
    samples = read()
    if samples is None:
        return None
    for index, text in enumerate(samples.texts or ()):
        if not text.strip():
            raise InputError(f"{samples.place(index)} has no text. Give it one, or remove the row.")
    return AnnotatedSamples(samples)
