"""Images in one folder per class."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trainctl.data.image.options import ImageOptions
from trainctl.data.io.folders import NoClassFolders, class_images, split_folders, subfolders
from trainctl.data.io.table_paths import SplitPaths
from trainctl.data.labelled.module import LabelledData
from trainctl.data.labelled.samples import Files, Samples, Source
from trainctl.data.splits.names import named_splits
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.messages import log


@dataclass(kw_only=True, eq=False)
class ImageFolder(ImageOptions, LabelledData):
    """`root` holds class folders, or `train/`, `val/` and `test/` folders of them. `val` and `test` name others."""

    root: Path | str | None
    val: SplitPaths = None
    test: SplitPaths = None

    def sources(self, scoring: bool) -> dict[str, Source]:
        given = {name: Path(folder) for name, folder in named_splits(self.val, self.test).items()}
        found: dict[str, Path] = {}
        if not (scoring and given and not (self.root and Path(self.root).is_dir())):
            if self.root is None:
                raise InputError("'data.root' is required. Set it with data.root=...")
            found = _layout(Path(self.root), scoring)
        replaced = tuple({name.partition("_")[0] for name in given})
        folders = {name: folder for name, folder in found.items() if not name.startswith(replaced)} | given
        return {name: partial(self._read, name, folder) for name, folder in folders.items()}

    def _read(self, split: str, folder: Path) -> Samples | None:
        samples, start = Samples(folder), len(str(folder / "x")) - 1
        try:
            for name, path in class_images(folder):
                samples.add(name, path[start:])
        except NoClassFolders:
            if split == "train" or split in named_splits(self.val, self.test):
                raise
            return None
        samples.images = Files(str(folder), samples.names)
        samples.only_for_training = folder != Path(self.root or "")
        return samples


def _layout(root: Path, scoring: bool) -> dict[str, Path]:
    if not root.is_dir():
        what = "is a file. Unpack it, or use data=image_table for a table" if root.exists() else "does not exist"
        raise InputError(f"'data.root': {root} {what}.")
    splits, folders = split_folders(root), subfolders(root)
    if not splits:
        for folder in folders if len(folders) < 5 else ():
            if "train" in (inner := split_folders(folder)) and subfolders(inner["train"]):
                raise InputError(f"'data.root': {root} has no train/ folder, but {folder} has. Did you mean that?")
        return {"train": root}
    if "train" not in splits and not scoring:
        names = abridge(f"{folder.name}/" for folder in splits.values())
        raise InputError(f"'data.root': {root} has {names} but no train/. Put the training classes in train/.")
    if strays := [f"{folder.name}/" for folder in folders if folder not in splits.values()]:
        log.warning(f"These folders of {root} are not splits, and are left out: {abridge(strays)}.")
    return splits
