"""Shards on a web server and on S3 (moto's server), both on loopback: the cache, retries and secrets."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.durability.test_s3 import SECRET, s3  # noqa: F401
from tests.shards.support import JOB, SHARDS, WINDOW_GB, cached_pieces, epochs, load, write_shards
from tests.support import runs
from tests.support.commands import cli, refused, sabotage
from trainctl.data.shards.cache import ShardCache
from trainctl.utils.errors import InputError, RunError


@pytest.fixture
def expected():
    write_shards()
    return epochs(load())


@pytest.fixture
def small_cache(monkeypatch):
    """Twice the window, and under a third of the images. Returns its bytes."""
    monkeypatch.setenv("TRAINCTL_SHARD_CACHE_GB", str(2.001 * WINDOW_GB))
    return 2.001e9 * WINDOW_GB


@pytest.mark.parametrize("ranges", [True, False], ids=["ranges", "no ranges"])
def test_shards_that_fit_the_cache_are_downloaded_once(web, expected, ranges):
    web.ranges = ranges
    assert epochs(load(f"{web.url}/{SHARDS}")) == epochs(load(f"{web.url}/shards/")) == expected
    assert sum(web.sent) == sum(path.stat().st_size for path in Path("shards").iterdir())
    for piece in cached_pieces():
        piece.unlink()
    web.sent.clear()
    assert epochs(load(f"{web.url}/shards/*.tar")) == expected
    assert len(web.sent) < 40


def test_a_small_cache_stays_in_its_limit_and_an_epoch_fetches_nothing_twice(web, expected, small_cache):
    data = load(f"{web.url}/{SHARDS}")
    web.sent.clear()
    assert epochs(data) == expected
    assert len(web.sent) == len(data.datasets["train"].samples.places.units()[0]) < 40
    assert epochs(data, num_workers=2) == expected
    assert 0 < sum(piece.stat().st_size for piece in cached_pieces()) <= small_cache


def test_workers_do_not_fetch_the_same_piece(web):
    write_shards()
    data = load(f"{web.url}/{SHARDS}", shuffle_gb=1)
    for piece in cached_pieces():
        piece.unlink()
    web.sent.clear()
    assert epochs(data, num_workers=2) == epochs(load(shuffle_gb=1))
    assert len(web.sent) <= 5 + 8  # a request for each shard, and a few images that size the batches


def test_a_resume_fetches_only_the_rest_of_the_epoch(web, expected, small_cache):
    data = load(f"{web.url}/{SHARDS}")
    web.sent.clear()
    assert epochs(data, offset=96) == [expected[0][96:]]
    places = data.datasets["train"].samples.places
    assert len(web.sent) == len({places.piece_of(number) for number, _ in expected[0][96:]}) < 16


def test_writers_together_never_pass_the_limit(monkeypatch):
    monkeypatch.setenv("TRAINCTL_SHARD_CACHE_GB", "10e-6")

    def write(writer):
        cache, most = ShardCache(), 0
        for number in range(40):
            cache.add(f"{writer}-{number}", [bytes(900), bytes(100)])
            with cache._locked_file(cache.folder / "ledger"):
                most = max(most, sum(piece.stat().st_size for piece in cached_pieces()))
        return most

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(write, range(4))) == 10_000


def test_the_cache_changes_no_result_when_it_is_spoilt_removed_or_off(web, expected, monkeypatch):
    data = load(f"{web.url}/{SHARDS}")
    for piece in cached_pieces():
        piece.write_bytes(piece.read_bytes()[::-1])
    assert epochs(data) == expected
    shutil.rmtree(os.environ["TRAINCTL_CACHE"])
    assert epochs(data) == expected and data.describe_sample("train", 30) == {"input": "train-002.tar/00030.png"}
    shutil.rmtree(os.environ["TRAINCTL_CACHE"])
    monkeypatch.setenv("TRAINCTL_SHARD_CACHE_GB", "0")
    assert epochs(load(f"{web.url}/{SHARDS}")) == expected and not cached_pieces()


def test_compressed_shards_go_through_a_bounded_cache(monkeypatch):
    write_shards([4] * 30, "shards/{}.tar.gz")
    monkeypatch.setenv("TRAINCTL_SHARD_CACHE_GB", "40e-6")
    (seen,) = epochs(load("shards"), num_workers=2)
    assert sorted(number for number, _ in seen) == list(range(120))
    assert sum(piece.stat().st_size for piece in cached_pieces()) <= 40_000
    monkeypatch.setenv("TRAINCTL_SHARD_CACHE_GB", "10e-6")
    with pytest.raises(InputError, match="Raise TRAINCTL_SHARD_CACHE_GB"):
        load("shards")


def test_a_new_machine_takes_the_indexes_from_a_shared_folder(web, expected, small_cache, monkeypatch):
    monkeypatch.setenv("TRAINCTL_SHARD_INDEXES", "indexes")
    load(f"{web.url}/{SHARDS}")
    shutil.rmtree(os.environ["TRAINCTL_CACHE"])
    web.sent.clear()
    data = load(f"{web.url}/{SHARDS}")
    assert not web.sent and epochs(data) == expected


def test_a_server_that_gives_no_dates_cannot_hide_a_change(web):
    web.dates = False
    write_shards()
    before = load(f"{web.url}/{SHARDS}").info.fingerprints
    write_shards(label=lambda number: number % 2)
    assert load(f"{web.url}/{SHARDS}").info.fingerprints != before


def test_passing_errors_are_retried_and_lasting_ones_name_the_shard(web, expected, small_cache):
    web.failures += [503, 503]
    data = load([f"{web.url}/shards/train-000.tar", f"{web.url}/shards/train-{{001..005}}.tar"])
    web.failures += ["cut", 429, "flip", 500, "cut"]
    assert epochs(data) == expected and not web.failures
    web.failures += [503] * 1000
    with pytest.raises(RunError, match=rf"Cannot read {web.url}/shards/train-00\d\.tar: 503"):
        epochs(data)


@pytest.mark.parametrize("form", ["http://me:hunter2@{}/{}", "http://{}/{}?X-Amz-Signature=hunter2&v=1"])
def test_a_secret_in_a_url_is_neither_shown_nor_stored(web, form):
    write_shards((8, 8))
    url = form.format(web.url.removeprefix("http://"), "shards/train-{000..001}.tar")
    command = ["fit", *JOB, f"data.train={url}", "max_duration=1ba"]
    web.failures += [403] * 4
    said = refused(*command)
    assert "403" in said
    web.failures[:] = [503] * 4
    said += cli(*command, "output_dir=run").err
    assert "Trying again" in said and "hunter2" not in said
    files = [path for folder in ("run", os.environ["TRAINCTL_CACHE"]) for path in Path(folder).rglob("*")]
    assert not any(b"hunter2" in path.read_bytes() for path in files if path.is_file())


@pytest.mark.slow
def test_a_run_on_s3_ends_as_on_disk_after_an_outage_and_a_stop(s3, small_cache, monkeypatch):  # noqa: F811
    monkeypatch.setattr("trainctl.data.shards.indexes.THREADS", 1)  # so that one request meets all of the outage
    write_shards((9, 1, 20, 0, 7, 11), key="jpg")
    write_shards((5, 3), "shards/val-{}.tar", first=500, key="jpg")
    for path in Path("shards").iterdir():
        s3.direct.put_file(str(path), f"bucket/{path}")
    job = [*JOB, "data.augment.crop=true", "data.augment.flip=true"]
    cli("fit", *job, f"data.train={SHARDS}", "data.val=shards/val-*", "output_dir=disk")

    s3.trigger, s3.outage = b"GET /bucket/shards/train-002.tar", 6
    data = [f"data.train=s3://bucket/{SHARDS}", "data.val=s3://bucket/shards/val-*"]
    err = cli("fit", *job, *data, *sabotage("SIGTERM", 4), "output_dir=run", status=143).err
    assert s3.dropped == 6 and "Trying again" in err
    for piece in cached_pieces():
        piece.unlink()
    assert "Indexing" not in cli("resume", "run", "loader.num_workers=2").err
    runs.assert_same_ending("run", "disk")
    assert not any(SECRET.encode() in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())

    assert "has shards of train and val" in refused("check", *job, "data.train=s3://bucket/shards")
    s3.direct.pipe_file("bucket/shards/train-004.tar", Path("shards/train-004.tar").read_bytes()[:9000])
    assert "s3://bucket/shards/train-004.tar: it is cut short" in refused("check", *job, *data)
