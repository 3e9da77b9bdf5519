from pathlib import Path

import pytest

from tests.data.making import COLOURS, QUICK, batch_of, class_folders, labels_in, ready, reviews, table
from tests.support import runs
from tests.support.commands import cli
from trainctl.data import HFDataset, ImageFolder
from trainctl.utils.errors import InputError


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    """The library, with a cache of the test's own and no way to the hub."""
    library = pytest.importorskip("datasets")
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(library.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(library.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return library


def test_saved_splits_keep_their_class_order(datasets):
    features = datasets.Features(sentence=datasets.Value("string"), label=datasets.ClassLabel(names=["good", "bad"]))

    def split(labels):
        return datasets.Dataset.from_dict({"sentence": ["so so"] * len(labels), "label": labels}, features)

    datasets.DatasetDict(train=split([0, 1, 1]), validation=split([1]), test=split([-1, -1])).save_to_disk("saved")
    data = ready(HFDataset(path="saved"))
    assert (data.info.classes, data.info.sizes) == (["good", "bad"], {"train": 3, "val": 1})
    assert labels_in(data, "val") == ["bad"]
    assert list(ready(HFDataset(path="saved", val={"a": "validation"})).datasets) == ["train", "val_a"]
    for options, message in [({"val": "valid"}, "mean 'validation'"), ({"label_column": "labels"}, "mean 'label'")]:
        with pytest.raises(InputError, match=message):
            ready(HFDataset(path="saved", **options))


def test_embedded_images_equal_the_folder(datasets):
    root = class_folders("photos", 4)
    files = [(path, name) for name in COLOURS for path in sorted((root / name).iterdir())]
    rows = [{"img": {"bytes": path.read_bytes(), "path": None}, "label": name} for path, name in files]
    datasets.Dataset.from_list(rows).cast_column("img", datasets.Image()).to_parquet("set/train.parquet")
    runs.assert_close(batch_of(ready(HFDataset(path="set")), "train"), batch_of(ready(ImageFolder(root=root)), "train"))


def test_a_folder_of_images():
    class_folders("photos/train", 2)
    class_folders("photos/test", 1)
    data = ready(HFDataset(path=str(Path("photos").absolute()), val_fraction=0))
    runs.assert_close(batch_of(data, "test"), batch_of(ready(ImageFolder(root="photos")), "test"))


def test_a_local_csv_keeps_its_labels_and_trains():
    table("t.csv", [("text", "label"), *((text, {"bad": "NA", "good": "007"}[label]) for text, label in reviews())])
    cli("fit", "data=hf_dataset", "data.path=t.csv", "model=small_text", *QUICK, "output_dir=run")
    assert runs.summary("run")["classes"] == ["007", "NA"]


def test_a_missing_file_is_not_sought_on_the_hub():
    with pytest.raises(InputError, match="does not exist"):
        ready(HFDataset(path="typo.csv"))
