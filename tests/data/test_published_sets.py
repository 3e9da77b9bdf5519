"""CIFAR, Fashion-MNIST and Food-101, on small files in their official layouts."""

import gzip
import hashlib
import json
import os
import pickle
import shutil
import struct
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch import nn

from tests.data.making import COLOURS, batch_of, labels_in, picture, ready
from trainctl.data import CIFAR10, CIFAR100, FashionMNIST, FashionSample, Food101
from trainctl.data.preprocessors import bundled_preprocessor
from trainctl.utils.errors import InputError

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 4, 3072), dtype=np.uint8)  # file, image, planes of rows
LABELS = [0, 1, 2, 1]
NAMES = ["plane", "car", "bird"]


@pytest.fixture(autouse=True)
def served(monkeypatch):
    """A folder that stands in for every published address."""
    folder = Path("served").absolute()
    folder.mkdir()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address, sets = f"http://127.0.0.1:{server.server_port}/", torchvision.datasets
        monkeypatch.setattr(sets.CIFAR10, "url", f"{address}cifar-10-python.tar.gz")
        monkeypatch.setattr(sets.CIFAR100, "url", f"{address}cifar-100-python.tar.gz")
        monkeypatch.setattr(sets.FashionMNIST, "mirrors", [address])
        monkeypatch.setattr(sets.Food101, "_URL", f"{address}food-101.tar.gz")
        yield folder
        server.shutdown()


def md5(path):
    return hashlib.md5(Path(path).read_bytes()).hexdigest()


def packed(folder, archive):
    with tarfile.open(archive, "w:gz") as file:
        file.add(folder, folder.name)
    shutil.rmtree(folder)
    return archive


def cifar(root, hundred=False, binary=False):
    stem = ("cifar-100-{}", "binary", "python") if hundred else ("cifar-10-batches-{}", "bin", "py")
    folder = Path(root, stem[0].format(stem[1] if binary else stem[2]))
    folder.mkdir(parents=True)
    files = ["train", "test"] if hundred else [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    for name, pixels in zip(files, PIXELS[-len(files) :], strict=True):
        if binary:
            rows = (bytes([9] * hundred + [label]) + row.tobytes() for label, row in zip(LABELS, pixels, strict=True))
            (folder / f"{name}.bin").write_bytes(b"".join(rows))
        else:
            batch = {"data": pixels, "fine_labels" if hundred else "labels": LABELS}
            (folder / name).write_bytes(pickle.dumps(batch, protocol=2))
    if binary:
        (folder / ("fine_label_names.txt" if hundred else "batches.meta.txt")).write_text("\n".join(NAMES) + "\n\n")
    else:
        meta = {"fine_label_names" if hundred else "label_names": NAMES}
        (folder / ("meta" if hundred else "batches.meta")).write_bytes(pickle.dumps(meta, protocol=2))
    return folder


def assert_is_test_batch(data):
    images, labels = data.datasets["val"].tensors
    assert (data.info.classes, labels.tolist()) == (NAMES, LABELS)
    assert np.array_equal(images, PIXELS[-1].reshape(4, 3, 32, 32))


@pytest.mark.parametrize("pack", [False, True], ids=["unpacked", "packed"])
@pytest.mark.parametrize("binary", [False, True], ids=["python", "binary"])
@pytest.mark.parametrize("module", [CIFAR10, CIFAR100])
def test_the_official_archives(module, binary, pack):
    folder = cifar("root", module is CIFAR100, binary)
    if pack:
        packed(folder, f"root/{folder.name}.tar.gz")
    data = ready(module("root"))
    assert_is_test_batch(data)
    assert data.info.sizes["train"] == (4 if module is CIFAR100 else 20)


def test_cifar_as_class_folders():
    for split, classes in (("train", COLOURS), ("test", ["red"])):
        for name in classes:
            picture(f"root/{split}/{name}/0.png", COLOURS[name], size=(32, 32))
    images, labels = ready(CIFAR10("root")).datasets["val"].tensors
    assert labels.tolist() == [2]
    assert np.array_equal(images[0].permute(1, 2, 0), Image.open("root/test/red/0.png"))


def test_a_hold_out_turns_the_official_split_into_test():
    cifar("root")
    assert ready(CIFAR10("root", val_fraction=0.2)).info.sizes == {"train": 16, "val": 4, "test": 4}


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_faulty_archives_are_named_and_run_nothing():
    folder = cifar("root")
    (folder / "data_batch_2").write_bytes(pickle.dumps(MakesFolder()))
    with pytest.raises(InputError, match="asks to run"):
        ready(CIFAR10("root"))
    assert not Path("made").exists()
    (folder / "data_batch_2").unlink()
    with pytest.raises(InputError, match="has no data_batch_2"):
        ready(CIFAR10("root"))


def test_a_download_happens_once(served, monkeypatch):
    archive = packed(cifar("made"), served / "cifar-10-python.tar.gz")
    monkeypatch.setattr(torchvision.datasets.CIFAR10, "tgz_md5", md5(archive))
    assert_is_test_batch(ready(CIFAR10()))
    archive.unlink()
    assert_is_test_batch(ready(CIFAR10()))


@pytest.mark.parametrize(("content", "cause"), [(None, "not found"), (b"half", "checksum")])
def test_a_failed_download_says_what_to_do_and_leaves_nothing(served, content, cause):
    if content:
        (served / "cifar-10-python.tar.gz").write_bytes(content)
    with pytest.raises(InputError, match=rf"{cause}[\s\S]*put it at root/cifar-10-python.tar.gz"):
        ready(CIFAR10("root"))
    assert not list(Path().glob("root/*"))


def test_fashion_mnist_is_downloaded_and_read(served, monkeypatch):
    images = PIXELS[0, :, :784].reshape(4, 28, 28)
    for split in ("train", "t10k"):
        for kind, values in (("images-idx3", images), ("labels-idx1", np.array(LABELS, np.uint8))):
            head = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape)
            (served / f"{split}-{kind}-ubyte.gz").write_bytes(gzip.compress(head + values.tobytes()))
    monkeypatch.setattr(torchvision.datasets.FashionMNIST, "resources", [(p.name, md5(p)) for p in served.iterdir()])
    inputs, labels = batch_of(ready(FashionMNIST("root")), "val")
    assert labels.tolist() == LABELS
    np.testing.assert_allclose(inputs[:, 0], (images / 255 - 0.2860) / 0.3530, atol=1e-5)
    Path("root/t10k-images-idx3-ubyte.gz").write_bytes(b"cut")
    with pytest.raises(InputError, match=r"t10k-images-idx3-ubyte.gz is damaged"):
        ready(FashionMNIST("root"))


def test_small_images_take_a_pretrained_models_preprocessing_and_prediction_follows():
    model = nn.Identity()
    model.preprocessing = {"size": [40, 40], "crop_ratio": 0.9, "mean": [0.2, 0.4, 0.6], "std": [0.5] * 3}
    data, sized = ready(FashionSample()), ready(FashionSample(image_size=20))
    assert data.info.sizes == {"train": 4000, "val": 1000}
    for each, side in ((data, 40), (sized, 20)):
        each.adapt(model)
        assert (each.info.input_shape, each.info.preprocessing["mean"]) == ([1, side, side], [pytest.approx(0.4)])
        images, labels = each.datasets["val"][:2]
        rebuilt = bundled_preprocessor(each.info.preprocessing)
        samples = [rebuilt.encode(image=Image.fromarray(image[0].numpy())) for image in images]
        assert torch.equal(rebuilt.to_model(rebuilt.collate(samples)), each.transform((images, labels), None)[0])


def test_food101_agrees_with_torchvision(served, monkeypatch):
    folder = Path("made/food-101")
    (folder / "meta").mkdir(parents=True)
    for split, numbers in (("train", range(10)), ("test", [10])):
        listing = {name: [f"{name}/{number}" for number in numbers] for name in ("red", "blue")}
        (folder / "meta" / f"{split}.json").write_text(json.dumps(listing))
        for name, stems in listing.items():
            for stem, number in zip(stems, numbers, strict=True):
                picture(folder / "images" / f"{stem}.jpg", COLOURS[name], number)
    monkeypatch.setattr(torchvision.datasets.Food101, "_MD5", md5(packed(folder, served / "food-101.tar.gz")))
    data = ready(Food101(root="root"))
    assert data.info.classes == torchvision.datasets.Food101("root").classes
    assert (data.info.sizes, labels_in(data, "test")) == ({"train": 18, "val": 2, "test": 2}, ["blue", "red"])
    assert ready(Food101(root="root/food-101")).info.fingerprint == data.info.fingerprint
