"""Which shards a key names, which samples they hold, and what is said of bad ones."""

import io
import tarfile
from pathlib import Path

import pytest
import yaml

from tests.shards.support import SHARDS, epochs, load, picture, write_shard, write_shards
from trainctl.config import overrides
from trainctl.config.groups import bundled, flatten
from trainctl.data import ImageFolder
from trainctl.data.shards.locations import expand_braces, find_shards
from trainctl.utils.errors import InputError

webdataset = pytest.importorskip("webdataset")


def plain_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))


def contents(data):
    samples = data.datasets["train"].samples
    labels = list(samples.labels.values)
    return [(samples.names[n], samples.files[n], labels[code]) for n, code in enumerate(samples.labels.codes)]


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        *((text, text) for text in (SHARDS, "{0..9}.tar", "{a,b}-{0..9}.tar", "s3://b/{a,b}.tar", "x/*-[0-3].tar")),
        ("[a-{0..9}.tar, s3://b/{c,d}/é-{0..9}.tar,e.tar]", ["a-{0..9}.tar", "s3://b/{c,d}/é-{0..9}.tar", "e.tar"]),
        ("['a,{0..9}.tar',b-{0..9}.tar]", ["a,{0..9}.tar", "b-{0..9}.tar"]),
        ("{x:a-{0..9}.tar,y:[s3://b/{0..9}.tar]}", {"x": "a-{0..9}.tar", "y": ["s3://b/{0..9}.tar"]}),
    ],
)
def test_braces_survive_the_command_line(typed, value):
    assert overrides.parse(f"data.val={typed}").value == value


@pytest.mark.parametrize("pattern", ["a-{000..012}.tar", "{8..11}-{a,,c}", "{10..08}", "{0..10}", "a{b}c", "plain"])
def test_braces_expand_as_in_the_library(pattern):
    assert expand_braces(pattern) == webdataset.shardlists.expand_urls(pattern)


def test_ranges_globs_folders_and_lists_name_the_same_shards():
    write_shards([1] * 11, "set [1]/part-{}.tar")
    for stray in ("._part-0.tar", "sizes.json"):
        Path("set [1]", stray).write_text("x")
    expected = [str(Path(f"set [1]/part-{n}.tar").absolute()) for n in range(11)]
    spellings = ["set [1]/part-{0..10}.tar", "set [1]", "set [1]/*", "**/part-*.tar", f"file://{Path.cwd()}/set [1]/"]
    for locations in [*spellings, ["set [1]/part-?.tar", Path("set [1]/part-10.tar")]]:
        assert [shard.path for shard in find_shards(locations, "data.train")] == expected


@pytest.mark.parametrize(
    ("locations", "message"),
    [
        ("shards/train-{000..006}.tar", "train-006.tar: it does not exist"),
        ("shards/other-*.tar", "has no shards"),
        ("shards", r"has shards of train and val\. Name one split's, as in '.*/shards/\*train\*'"),
        (["shards/train-000.tar", "shards/train-*"], "train-000.tar 2 times"),
        ("x-{0..99999999999}.tar", "limit of 100,000 shards"),
        ("pipe:curl -s http://127.0.0.1:9/a.tar", "no pipe: commands"),
        ("a.tar::b.tar", "Write several as a list"),
        ("nothing://bucket/a.tar", "Cannot open nothing://bucket/a.tar"),
        ([], "empty list"),
    ],
)
def test_a_mistake_in_naming_shards_is_explained(locations, message):
    write_shards([1] * 6)
    write_shards([1], "shards/val-{}.tar")
    with pytest.raises(InputError, match=message):
        find_shards(locations, "data.train")


@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "tar.bz2", "tar.xz"])
def test_the_samples_are_those_that_the_library_reads(suffix):
    write_shards((5, 0, 9), f"shards/{{}}.{suffix}", key="jpg")
    pattern = f"shards/{{0..2}}.{suffix}"
    expected = [
        (f"{Path(sample['__url__']).name}/{sample['__key__']}.jpg", sample["jpg"], sample["cls"].decode())
        for sample in webdataset.WebDataset(pattern, shardshuffle=False)
    ]
    assert len(expected) == 14 and contents(load(pattern)) == expected


def test_a_tar_packed_by_hand_reads_like_a_clean_one():
    long = "x" * 120
    members = [("./README.md", b"text"), ("./b.cls", b"\xef\xbb\xbf1\r\n"), ("./._a.JPG", b"junk")]
    members += [("./a.JPG", picture(0)), (f"./{long}/a.png", picture(2)), ("./b.png", picture(1)), ("./a.CLS", b"0")]
    members += [(f"./{long}/a.cls", b"10"), ("./b.png", picture(3)), ("./b.cls", b"2"), ("./b.txt", b"a caption")]
    plain_tar("s.tar", members)
    data = load("s.tar")
    expected = [("a.JPG", 0, "0"), (f"{long}/a.png", 2, "10"), ("b.png", 1, "1"), ("b.png", 3, "2")]
    assert contents(data) == [(f"s.tar/{name}", picture(number), label) for name, number, label in expected]
    assert data.info.classes == ["0", "1", "2", "10"]


def test_other_members_and_class_names_are_chosen_by_keys():
    samples = [{"jpg": picture(n), "mask.png": picture(9), "json": {"id": n, "label": n % 2}} for n in range(4)]
    write_shard("s.tar", [sample | {"__key__": str(n)} for n, sample in enumerate(samples)])
    Path("names.txt").write_bytes(b"\xef\xbb\xbfzebra\r\nant\r\n\r\n")
    options = {}
    for message, more in [
        ("data.image_key=mask.png", {"image_key": "jpg"}),
        ("extensions, from the first dot, are: jpg, json, mask.png", {"label_key": "json"}),
        ("has the fields id, label", {"label_field": "label", "classes": Path("names.txt")}),
    ]:
        with pytest.raises(InputError, match=message):
            load("s.tar", **options)
        options |= more
    data = load("s.tar", **options)
    assert data.info.classes == ["zebra", "ant"]
    assert sorted(epochs(data)[0]) == [(0, "zebra"), (1, "ant"), (2, "zebra"), (3, "ant")]
    with pytest.raises(InputError, match=r"label 2, but 'data\.classes' names only those from 0 to 1"):
        load("s.tar", **options | {"label_field": "id"})


def test_shards_and_class_folders_of_the_same_images_hold_out_the_same():
    write_shards()
    for number in range(120):
        Path(f"photos/{number % 3}").mkdir(parents=True, exist_ok=True)
        Path(f"photos/{number % 3}/{number:05}.png").write_bytes(picture(number))
    folders = ImageFolder(root="photos")
    folders.setup(0)
    shards = load(val_fraction=0.1)
    assert shards.info.fingerprints["val"] == folders.info.fingerprints["val"]
    held = {int(row["input"][-9:-4]) for row in shards.holdout_rows()}
    assert len(held) == 12 and sorted(number for number, _ in epochs(shards)[0]) == sorted(set(range(120)) - held)


def test_every_key_of_class_folders_is_a_key_of_shards():
    """A recipe for class folders loses, with data=webdataset, each key that the file lacks."""
    folders, shards = (
        flatten(yaml.safe_load((bundled() / f"configs/data/{name}.yaml").read_text()))
        for name in ("image_folder", "webdataset")
    )
    assert {key for key, value in folders.items() if shards.get(key, "absent") != value} == {"_target_", "root"}


DAMAGE = {
    "cut in an image": (lambda tar: tar[:3900], "cut short"),
    "cut between samples": (lambda tar: tar[:4608], "cut short"),
    "a header overwritten": (lambda tar: tar[:4608] + b"x" * 512 + tar[5120:], "header at byte 4,608 is unreadable"),
    "a hole": (lambda tar: tar[:4608] + bytes(2048) + tar[6656:], "goes on after an end mark at byte 4,608"),
    "a web page": (lambda tar: b"<html>" * 200, "not a tar file"),
    "empty": (lambda tar: b"", "empty"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_shard_is_named_or_skipped(kind):
    spoil, reason = DAMAGE[kind]
    write_shards((4, 5, 6))
    path = Path("shards/train-001.tar")
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(InputError, match=rf"Damaged shards \(1\):\n  {path.absolute()}: .*{reason}"):
        load("shards")
    (seen,) = epochs(load("shards", skip_damaged=True))
    assert sorted(number for number, _ in seen) == [*range(4), *range(9, 15)]


def test_a_compressed_shard_must_pass_its_checksum():
    write_shards((6,), "{}.tgz")
    data = bytearray(Path("0.tgz").read_bytes())
    data[-6] ^= 1
    Path("0.tgz").write_bytes(data)
    with pytest.raises(InputError, match=r"0\.tgz: it cannot be decompressed \(CRC"):
        load("0.tgz")


def test_incomplete_samples_are_named_or_skipped():
    members = [(f"{n}.png", picture(n)) for n in range(4)] + [(f"{n}.cls", str(n).encode()) for n in (0, 2, 3, 4)]
    plain_tar("s.tar", members)
    with pytest.raises(InputError, match=r"s\.tar: no label in a \.cls for 1\.png\n.*s\.tar: no image for 4\.cls"):
        load("s.tar")
    plain_tar("test.tar", members[:4])
    data = load("s.tar", skip_damaged=True, test="test.tar")
    assert contents(data) == [(f"s.tar/{n}.png", picture(n), str(n)) for n in (0, 2, 3)]
    assert list(data.datasets) == ["train"]


def test_a_shard_that_changes_during_a_run_is_named():
    write_shards()
    data = load()
    path = Path("shards/train-002.tar")
    path.write_bytes(path.read_bytes().replace(picture(30), picture(31)[: len(picture(30))]))
    with pytest.raises(InputError, match=r"train-002\.tar has been changed or damaged"):
        epochs(data)
