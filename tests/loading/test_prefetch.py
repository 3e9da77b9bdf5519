"""Reading ahead within the memory and the shared memory that there is."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import runs
from tests.support.commands import SGD, cli, job
from trainctl.loading import prefetch

MIB, GIB = 1 << 20, 1 << 30
VILT_BATCH = 256 * 3 * 608 * 608

WATCHING = """
import trainctl

class Sharing(trainctl.Algorithm):
    def transform_batch(self, state, batch, draws):
        print("shared" if batch[0].is_shared() else "private")
        return batch

class Large(__import__("torch").utils.data.Dataset):
    '''A batch of 16 has 48 MiB.'''
    def __len__(self):
        return 96
    def __getitem__(self, index):
        return __import__("torch").full((3, 512, 512), index / 96), index % 3
"""


@pytest.fixture(autouse=True)
def watching(project):
    (project / "watching.py").write_text(WATCHING)


@pytest.mark.parametrize(
    ("batch", "shared", "memory", "ranks", "expected"),
    [
        (20 * MIB, 64 * GIB, 128 * GIB, 1, (8, 2, True)),
        (20 * MIB, 600 * MIB, 128 * GIB, 1, (8, 1, True)),
        (VILT_BATCH, 64 * GIB, 128 * GIB, 1, (7, 1, True)),
        (VILT_BATCH, 64 * MIB, 128 * GIB, 1, (7, 1, False)),
        (VILT_BATCH, 64 * GIB, 16 * GIB, 1, (3, 1, True)),
        (VILT_BATCH, 64 * GIB, 16 * GIB, 8, (1, 1, True)),
    ],
)
def test_the_plan(monkeypatch, batch, shared, memory, ranks, expected):
    monkeypatch.setattr(prefetch, "free_shared_memory", lambda: shared)
    monkeypatch.setattr(prefetch, "_memory_limit", lambda: memory)
    plan = prefetch.plan_prefetch(batch, 8, True, ranks)
    assert (plan.workers, plan.batches_per_worker, batch <= plan.most_shared_bytes) == expected
    assert prefetch.plan_prefetch(batch, 8, False, ranks).workers == 8


def test_batches_that_do_not_fit_shared_memory_stay_out_of_it_and_are_the_same(monkeypatch):
    overrides = [*job("Noisy"), *SGD, "loader.num_workers=2", "+algorithm.sharing._target_=watching.Sharing"]
    assert set(cli("fit", *overrides, "output_dir=roomy").out.split()) & {"shared", "private"} == {"shared"}
    monkeypatch.setattr(prefetch, "free_shared_memory", lambda: 100)
    result = cli("fit", *overrides, "output_dir=cramped")
    assert set(result.out.split()) & {"shared", "private"} == {"private"}
    assert result.err.count("--shm-size") == 1
    runs.assert_same_ending("cramped", "roomy")


@pytest.mark.slow
def test_a_job_runs_in_dockers_64_mib():
    small_mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*small_mount, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace of its own")
    overrides = [*job(model="convnet", val=0), "~data.train.size", "data.train._target_=watching.Large"]
    command = [sys.executable, "-m", "trainctl", "fit", *overrides, "loader.num_workers=2", "max_duration=3ba"]
    done = subprocess.run([*small_mount, *command, "output_dir=run"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--shm-size" in Path("run/train.log").read_text() and runs.summary("run")["step"] == 3
