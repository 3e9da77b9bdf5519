"""Images in one folder per class."""

from dataclasses import dataclass

from trainctl.core.data import KeyRoles
from trainctl.data.datasets.folder_layout import FolderOptions
from trainctl.data.image.input import ImageInput
from trainctl.data.image.options import ImageOptions
from trainctl.data.io.folders import IMAGE_SUFFIXES
from trainctl.data.labelled.inputs import LabelledInput
from trainctl.data.labelled.module import LabelledData
from trainctl.data.labelled.samples import Source


@dataclass(kw_only=True, eq=False)
class ImageFolder(FolderOptions, ImageOptions, LabelledData):
    """Images in class folders. Its keys are those of its three bases."""

    key_roles = KeyRoles(media_folders=True)

    def input_fields(self) -> list[LabelledInput]:
        return [ImageInput(self)]

    def sources(self, evaluating: bool) -> dict[str, Source]:
        return self.folder_sources(evaluating, "image", IMAGE_SUFFIXES, "image")
