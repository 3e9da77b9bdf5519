"""`data.cache`, and decoding in threads: neither may change a sample."""

import errno
import os
import pickle
import shutil
import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from tests.data.making import COLOURS, QUICK, batch_of, class_folders, picture, ready, table
from tests.support import runs
from tests.support.commands import cli, sabotage
from tests.support.processes import Process, spawn
from trainctl.core.draws import seed_cpu
from trainctl.data import CIFAR10, ImageFolder, ImageTable, ImageTextTable
from trainctl.data.image import cache, decode, reader
from trainctl.data.image.cache import LIMIT_VARIABLE, ImageCache
from trainctl.data.image.decode import UnreadableImage
from trainctl.data.image.options import PhotoAugment
from trainctl.loading.readers import SampleReader, Workers
from trainctl.loading.sampler import evaluation_indices
from trainctl.utils.errors import InputError

CROP = PhotoAugment(crop=True)
JOB = ["data=image_folder", "data.root=photos", "data.image_size=8", "data.augment.crop=true", *QUICK]


@pytest.fixture
def opened(monkeypatch):
    """The files that are decoded from here on."""
    found, real = [], decode._open
    monkeypatch.setattr(decode, "_open", lambda source: found.append(source) or real(source))
    return found


def photos():
    for number, (size, suffix) in enumerate([((90, 60), "jpg"), ((40, 70), "png"), ((7, 9), "png")] * 2):
        picture(f"photos/{'ab'[number % 2]}/{number}.{suffix}", seed=number, size=size)


def folder(**options):
    return ready(ImageFolder(**{"root": Path("photos").absolute(), "image_size": 8, "val_fraction": 0, **options}))


def epoch(data, seed=0):
    seed_cpu(seed)
    return batch_of(data, "train")[0]


def entries():
    return sorted(Path(os.environ["TRAINCTL_CACHE"]).glob("images/*/*/*"))


def shift(image):
    return image.add_(int(torch.randint(9, ())))  # in place, which must not reach the cache


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("augment", [None, CROP, shift])
def test_a_second_epoch_decodes_nothing_and_gives_the_same_pixels(augment, channels, opened):
    photos()
    plain, cached = (folder(augment=augment, channels=channels, cache=cache) for cache in (False, True))
    first, second = epoch(plain, 0), epoch(plain, 1)
    assert not entries()
    assert torch.equal(epoch(cached, 0), first)
    opened.clear()
    assert torch.equal(epoch(cached, 1), second)
    assert torch.equal(epoch(pickle.loads(pickle.dumps(cached)), 1), second)  # as a spawned worker gets it
    assert not opened


def test_each_way_of_decoding_has_its_own_entries():
    photos()
    ways = [{}, {"image_size": 6}, {"channels": 1}, {"augment": CROP}, {"augment": PhotoAugment(True, False, 0.25)}]
    for options in [*ways, {"augment": shift}]:
        assert torch.equal(epoch(folder(cache=True, **options)), epoch(folder(**options))), options
    trained = folder().info  # as a run on CIFAR with another image_size leaves it
    trained.preprocessing["stored_size"], root = [4, 4], Path("photos").absolute()
    scored = (ready(ImageFolder(root=root, val=root, cache=on), trained=trained) for on in (False, True))
    assert torch.equal(*(batch_of(data, "val")[0] for data in scored))


def test_a_large_image_is_kept_no_larger_than_its_crops_need():
    picture("photos/a/0.png", size=(600, 400)), picture("photos/b/0.png", size=(600, 400))
    epoch(folder(image_size=20, augment=PhotoAugment(crop=True, min_area=0.25), cache=True))
    assert [entry.stat().st_size // 100 for entry in entries()] == [60 * 40 * 3 // 100] * 2


def test_images_inside_a_table_are_known_by_their_bytes(opened):
    import pyarrow
    from pyarrow import parquet

    for seed in (0, 1):
        images = [picture("x.png", colour, seed).read_bytes() for colour in COLOURS.values()]
        parquet.write_table(pyarrow.table({"image": images, "label": list(COLOURS)}), "train.parquet")
        plain, cached = (ready(ImageTable(train="train.parquet", val_fraction=0, cache=on)) for on in (False, True))
        expected = epoch(plain)
        assert torch.equal(epoch(cached), expected)
        opened.clear()
        assert torch.equal(epoch(cached), expected)
        assert not opened


def test_a_file_replaced_with_its_size_and_time_kept_is_noticed():
    for name in "ab":
        path = picture(f"photos/{name}/0.bmp")
    cached, before = folder(cache=True), path.stat()
    old = epoch(cached)
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(picture(path, COLOURS["red"]), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_mtime_ns) == (before.st_size, before.st_mtime_ns)
    assert torch.equal(epoch(cached), epoch(folder()))
    assert not torch.equal(epoch(cached), old)
    assert len(entries()) == 2
    path.unlink()
    with pytest.raises(UnreadableImage, match=r"b/0\.bmp"):
        epoch(cached)


@pytest.mark.parametrize(
    "harm",
    [
        lambda data: b"",
        lambda data: data[:10],
        lambda data: data[:-1],
        lambda data: data + b"x",
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data[:20] + b"\xff" * 16 + data[36:],
    ],
    ids=["empty", "half a header", "cut", "longer", "flipped bit", "huge shape"],
)
def test_a_torn_entry_is_made_again(harm):
    photos()
    expected, sound = epoch(folder(cache=True)), entries()[0].read_bytes()
    entries()[0].write_bytes(harm(sound))
    assert torch.equal(epoch(folder(cache=True)), expected)
    assert entries()[0].read_bytes() == sound


def full_disk(monkeypatch):
    real = os.open

    def refusing(path, flags, *arguments, **named):
        if flags & os.O_CREAT:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(path, flags, *arguments, **named)

    monkeypatch.setattr(cache.os, "open", refusing)


@pytest.mark.parametrize(
    ("trouble", "why"),
    [
        (full_disk, "No space left"),
        (lambda patch: patch.setenv("TRAINCTL_CACHE", "photos/a/0.jpg"), "Not a directory"),
        (lambda patch: patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1e12, free=9e9)), "9.0 GB"),
        (lambda patch: patch.setenv(LIMIT_VARIABLE, "1e-6"), LIMIT_VARIABLE),
    ],
    ids=["full", "unwritable", "nearly full", "limit"],
)
def test_a_cache_that_cannot_grow_costs_one_warning(trouble, why, monkeypatch, capsys):
    photos()
    trouble(monkeypatch)
    assert torch.equal(epoch(folder(cache=True)), epoch(folder()))
    said = capsys.readouterr().err
    assert said.count("No more images are added") == 1
    assert why in said


def fill(cache, count):
    """Entries of one block each. Returns how many had to be decoded."""
    decoded = []
    for number in range(count):
        cache.get(str(number), (), lambda: decoded.append(1) or np.ones((30, 30, 3), np.uint8))
    return len(decoded)


def test_the_limit_holds_and_evicts_only_what_no_run_uses(monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, str(10.5 * 4096 / 1e9))
    for age, name in enumerate(["older", "newer"]):
        before = set(entries())
        fill(ImageCache(name), 3)
        os.utime((set(entries()) - before).pop().parents[1] / "ledger", (age, age))
    busy = ImageCache("busy")
    fill(busy, 3)
    assert fill(ImageCache("next"), 3) == 3
    assert (len(entries()), fill(ImageCache("newer"), 3)) == (9, 0)

    greedy = ImageCache("greedy")
    assert (fill(greedy, 20), fill(greedy, 20)) == (20, 13)
    assert (len(entries()), fill(busy, 3)) == (10, 0)


def test_a_limit_of_zero_turns_it_off_and_a_word_is_refused(monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "0")
    assert (fill(ImageCache(), 2), fill(ImageCache(), 2)) == (2, 2)
    assert not Path(os.environ["TRAINCTL_CACHE"]).exists()
    monkeypatch.setenv(LIMIT_VARIABLE, "50GB")
    with pytest.raises(InputError, match=f"{LIMIT_VARIABLE} must be a number"):
        ImageCache()


def test_cifars_class_folders_are_decoded_once_until_they_change(opened):
    for split in ("train", "test"):
        for name, colour in COLOURS.items():
            picture(f"root/{split}/{name}/0.png", colour, size=(32, 32))
    (first, _), _, _ = CIFAR10("root").read()
    opened.clear()
    assert np.array_equal(CIFAR10("root").read()[0][0], first)
    assert not opened
    picture("root/train/red/0.png", (5, 5, 5), size=(32, 32))
    Path("root/test/blue/0.png").rename("root/test/red/1.png")
    train, test, _ = CIFAR10("root").read()
    assert np.array_equal(train[0][2], Image.open("root/train/red/0.png"))
    assert np.array_equal(test[0][2], Image.open("root/test/red/1.png"))


def read_with(threads, data):
    """The training split through the engine's reader, which decodes on as many threads as torch has."""
    dataset, before = data.datasets["train"], torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        reader = SampleReader(dataset, data.collate, (0,), Workers())
        return [share.batch for share in reader.read(evaluation_indices(len(dataset), 16, 0, 1))]
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("pairs", [False, True])
def test_threads_change_no_sample_and_end_with_the_batch(pairs, monkeypatch):
    monkeypatch.setattr(reader, "_WORTH_THREADS", 0)
    files = sorted(class_folders("photos").glob("*/*"))
    rows = [("" if number % 4 == 1 else path, "a text", path.parent.name) for number, path in enumerate(files)]
    listed = table("pairs.csv", [("image", "text", "label"), *rows])
    data = ready(ImageTextTable(train=listed, augment=CROP)) if pairs else folder(augment=CROP, val_fraction=0.2)
    alone, names, real = read_with(1, data), set(), decode._open
    monkeypatch.setattr(decode, "_open", lambda source: names.add(threading.current_thread().name) or real(source))
    runs.assert_close(read_with(3, data), alone)
    assert names
    assert all(name.startswith("trainctl-decode") for name in names)

    for path in files[8:12]:
        path.write_bytes(b"damaged")
    with pytest.raises(UnreadableImage, match=rf"{files[8].stem}|{files[10].stem}|{files[9].stem}"):
        read_with(3, data)
    assert not [thread for thread in threading.enumerate() if thread.name in names]


def test_a_run_may_take_up_the_cache_as_it_resumes():
    class_folders("photos", each=6)
    cli("fit", *JOB, "output_dir=plain")
    cli("fit", *JOB, "output_dir=cached", *sabotage("SIGTERM", 1), status=143)
    cli("resume", "cached", "data.cache=true")
    assert entries()
    runs.assert_close(runs.tensors("cached"), runs.tensors("plain"))


@pytest.mark.slow
def test_runs_with_workers_share_the_cache_with_one_that_is_killed():
    class_folders("photos", each=60)
    cli("fit", *JOB, "output_dir=plain")
    shared = ["fit", *JOB, "data.cache=true", "loader.num_workers=2"]
    doomed, other = (Process(*shared, "max_duration=1000ep", "output_dir=doomed"), Process(*shared, "output_dir=other"))
    doomed.until(entries)
    doomed.send(signal.SIGKILL, group=True)
    other.wait()
    spawn(*shared, "output_dir=later")
    for run in ("other", "later"):
        runs.assert_close(runs.tensors(run), runs.tensors("plain"))
    assert len(entries()) == 180
