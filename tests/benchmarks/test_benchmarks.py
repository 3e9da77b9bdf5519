"""That the benchmarks run, and are fair and add up. No time is asserted."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision import transforms

from benchmarks import cifar, harness
from benchmarks.harness import CHECKOUT, Bench, Stopwatch
from benchmarks.rows import ROWS
from benchmarks.sides.workload import Setup
from benchmarks.table import HEADER, Line, compare
from tests.chat.support import save_model, write_rows
from trainctl.data import CIFAR10


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path, budget=1e9)


def python(*arguments, status=0):
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == status, done.stderr[-4000:]
    return done


def table(printed):
    """Each row's lines, as lists of cells."""
    rows = {}
    for line in printed.removeprefix(HEADER).strip().partition("\n\n")[0].splitlines():
        title, *cells = (cell.strip() for cell in line.split("|")[1:-1])
        rows.setdefault(title or list(rows)[-1], []).append(Line(*cells))
    return rows


def test_sides_take_turns_in_an_order_that_turns_round(bench):
    order = []
    found = bench.alternate({name: lambda name=name: order.append(name) or len(order) for name in "abc"}, 3)
    assert "".join(order) == "abccbaabc"
    assert found["a"] == [1, 6, 7]


def test_no_round_begins_that_would_end_past_the_budget(bench, monkeypatch):
    taken = []
    monkeypatch.setattr(harness.time, "monotonic", lambda: 10 * len(taken))
    bench.started, bench.budget = 0, 35
    assert len(bench.alternate({"side": lambda: taken.append(1)}, 9)["side"]) == 3


def test_the_stopwatch_leaves_out_the_warm_up(bench):
    bench.now = lambda: step**2
    watch = Stopwatch(bench, warmup=2, steps=3)
    for step in range(1, 8):  # noqa: B007
        watch.tick()
    assert watch.seconds == 25 - 4


def test_the_peers_get_their_best_number_of_workers(bench, monkeypatch):
    monkeypatch.setattr(harness, "cores", lambda: 8)
    assert bench.workers({0: 5, 2: 1, 4: 3, 8: 2}.get) == (4, 2)


def test_a_ratio_is_the_median_over_rounds():
    line = compare("a / b", [2, 9, 30], [1, 3, 20], "s")
    assert line == ("a / b", "2.00×", "1.50–3.00, 3 rounds", "9.00 / 3.00 s")
    assert compare("", [1260], [1000], "s").figures == "1,260 / 1,000 s"


def test_the_manuals_table_has_the_printed_columns():
    assert f"{HEADER}\n" in (CHECKOUT / "docs/performance.md").read_text(encoding="utf-8")


def test_both_sides_read_the_same_cifar(bench):
    folder = cifar.write(bench, 23, 7)
    train, test, _ = CIFAR10(folder).read()
    for (images, labels), split in ((train, "train"), (test, "test")):
        theirs = cifar.PillowCifar(folder, split)
        assert np.array_equal(theirs.images, images)
        assert theirs.labels == labels.tolist()
    assert (CIFAR10.mean, CIFAR10.std) == (cifar.MEAN, cifar.STD)
    bench.cifar10 = folder  # real images go through unchanged
    assert np.array_equal(CIFAR10(cifar.write(bench, 99, 99)).read()[0][0], train[0])


@pytest.mark.slow
def test_every_side_makes_the_same_updates(bench, monkeypatch):
    """With the draws taken out, all must reach the same weights, or they are not doing the same work."""
    from benchmarks.sides import by_hand, on_cifar, with_lightning, with_trainctl
    from trainctl.models import SmallCNN

    class Weights(with_trainctl.Probe):
        def on_fit_start(self, state):
            state.model.load_state_dict(start)

        def on_fit_end(self, state):
            models.append(state.model)

    def model():
        models.append(SmallCNN(10, dropout=0))
        models[-1].load_state_dict(start)
        return models[-1]

    for name in ("RandomCrop", "RandomHorizontalFlip"):
        monkeypatch.setattr(transforms, name, lambda *_, **__: transforms.Compose([]))
    # Rounding can tip a ReLU or a max-pooling's choice, and with it a whole gradient. Smooth layers have no such ties.
    monkeypatch.setattr(torch.nn, "ReLU", torch.nn.SiLU)
    monkeypatch.setattr(torch.nn, "MaxPool2d", torch.nn.AvgPool2d)
    torch.manual_seed(0)
    models, start = [], SmallCNN(10).state_dict()
    work = on_cifar.workload(bench, cifar.write(bench, 10, 5), model, ["model.dropout=0"], 10, 1, 3)  # a batch is all
    for side in (by_hand, with_lightning):
        for tuned in (False, True):
            side.seconds(bench, work, Setup(tuned))
    plain = ["data.augment.crop=false", "data.augment.flip=false"]
    with_trainctl.fit(bench, [*with_trainctl.overrides(work), *plain], Weights())
    assert len(models) == 5
    assert not torch.allclose(models[0].head.weight, start["head.weight"], atol=1e-3)
    for other in models[1:]:
        torch.testing.assert_close(other.state_dict(), models[0].state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_every_row_runs(bench):
    save_model(bench.scratch / "tiny")
    questions = [{"question": f"{number} and 1?", "answer": f"#### {number + 1}"} for number in range(16)]
    inputs = ["--cifar10", cifar.write(bench, 300, 50), "--chat-model", bench.scratch / "tiny"]
    inputs += ["--gsm8k", write_rows(bench.scratch / "gsm8k.jsonl", questions)]
    printed = python("-m", "benchmarks", "--quick", "--in-process", *inputs).stdout
    rows = table(printed)
    assert list(rows) == [row.title for row in ROWS.values() if row.cpu_seconds]
    for lines in rows.values():
        assert all(float(line.ratio.rstrip("×").replace(",", "")) and line.figures for line in lines[:1]), printed
        assert not any(line.compared.startswith("Skipped") for line in lines), printed


@pytest.mark.slow
def test_a_row_that_fails_does_not_end_the_table(tmp_path):
    done = python("-m", "benchmarks", "cifar_input", "waits", "--quick", "--cifar10", Path.cwd(), status=1)
    assert [lines[0].compared.split()[0] for lines in table(done.stdout).values()] == ["**Failed.**", "Skipped."]
    assert "has neither CIFAR's archive" in done.stderr
    assert f"torch {torch.__version__.partition('+')[0]}" in done.stdout


@pytest.mark.slow
def test_the_single_scripts_run():
    assert "image_table" in python("benchmarks/file_list.py", "--files", 1200, 2400).stdout
    assert "speed-up" in python("benchmarks/vilt_padding.py", "--layers", 1, "--image", 32, 32, "--repeats", 1).stdout
    assert "--trials" in python("benchmarks/sweep_isolation.py", "--help").stdout
