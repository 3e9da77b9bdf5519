"""Data in one folder per class, with or without folders for its splits."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trainctl.core.data import KeyRoles
from trainctl.data.io.folders import NoClassFolders, class_files, split_folders, subfolders
from trainctl.data.io.table_paths import SplitPaths
from trainctl.data.labelled.samples import FolderFiles, Samples, Source
from trainctl.data.splits.names import named_splits
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.messages import log

_FEW_FOLDERS = 5  # with more, the root's folders are taken for classes without a look inside


@dataclass(kw_only=True, eq=False)
class FolderOptions:
    """The config keys of data in class folders.

    Args:
        root: Holds class folders, or `train/`, `val/` and `test/` folders of them.
        val: Class folders in another place, or several such by name.
        test: Likewise.
    """

    root: Path | str | None
    val: SplitPaths = None
    test: SplitPaths = None
    key_roles = KeyRoles(training_files="root")

    def folder_sources(self, evaluating: bool, field: str, suffixes: tuple[str, ...], noun: str) -> dict[str, Source]:
        """Find each split's folder.

        Args:
            evaluating: Whether a trained model is at hand, so that there need be no training split.
            field: The name of the input field that the files are.
            suffixes: The endings of those files.
            noun: What to call one in a message.
        """
        named = {name: Path(folder) for name, folder in named_splits(self.val, self.test).items()}
        has_root = bool(self.root and Path(self.root).is_dir())
        found: dict[str, Path] = {}
        if has_root or not (evaluating and named):
            if self.root is None:
                raise InputError("'data.root' is required. Set it with data.root=...")
            found = _splits_in(Path(self.root), evaluating)
        replaced = tuple({name.partition("_")[0] for name in named})
        folders = {name: folder for name, folder in found.items() if not name.startswith(replaced)} | named
        return {name: partial(self._read, name, folder, field, suffixes, noun) for name, folder in folders.items()}

    def _read(self, split: str, folder: Path, field: str, suffixes: tuple[str, ...], noun: str) -> Samples | None:
        samples = Samples(folder, field)
        prefix_length = len(str(folder / "x")) - 1
        try:
            for name, path in class_files(folder, suffixes, noun):
                samples.add(name, path[prefix_length:])
        except NoClassFolders:
            if split == "train" or split in named_splits(self.val, self.test):
                raise
            return None
        samples.files = FolderFiles(str(folder), samples.names)
        samples.only_for_training = folder != Path(self.root or "")
        return samples


def _splits_in(root: Path, evaluating: bool) -> dict[str, Path]:
    if not root.is_dir():
        what = "is a file. Unpack it, or use data=image_table for a table" if root.exists() else "does not exist"
        raise InputError(f"'data.root': {root} {what}.")
    splits = split_folders(root)
    folders = subfolders(root)
    if not splits:
        if len(folders) < _FEW_FOLDERS:
            _refuse_nested_splits(root, folders)
        return {"train": root}
    if "train" not in splits and not evaluating:
        names = abridge(f"{folder.name}/" for folder in splits.values())
        raise InputError(f"'data.root': {root} has {names} but no train/. Put the training classes in train/.")
    if strays := [f"{folder.name}/" for folder in folders if folder not in splits.values()]:
        log.warning(f"These folders of {root} are not splits, and are left out: {abridge(strays)}.")
    return splits


def _refuse_nested_splits(root: Path, folders: list[Path]) -> None:
    """An archive is often unpacked one folder deeper than the user thinks."""
    for folder in folders:
        inner = split_folders(folder)
        if "train" in inner and subfolders(inner["train"]):
            raise InputError(f"'data.root': {root} has no train/ folder, but {folder} has. Did you mean that?")
