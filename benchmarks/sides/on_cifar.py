"""The convolutional workloads, and every side's rate on one of them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from benchmarks import cifar
from benchmarks.harness import Bench, Workers
from benchmarks.sides import by_hand, with_trainctl
from benchmarks.sides.workload import Setup, Workload
from benchmarks.table import Line, compare
from trainctl.models import SmallCNN, torchvision_model


def workload(
    bench: Bench, folder: Path, model: Callable[[], nn.Module], names: list[str], batch: int, warmup: int, steps: int
) -> Workload:
    """SGD with momentum, with crop, flip and normalisation, and no validation. `names` is `model` as overrides."""
    train = cifar.PillowCifar(folder, "train")
    optimizer = ["optimizer=sgd", "optimizer.lr=0.01", "optimizer.momentum=0.9", "optimizer.weight_decay=5e-4"]
    data = ["data=cifar10", f"data.root={folder}", f"batch_size={batch}", "debug.limit_val_batches=0"]
    return Workload(
        model=model,
        optimizer=partial(torch.optim.SGD, lr=0.01, momentum=0.9, weight_decay=5e-4),
        train=lambda setup: setup.loader(train, batch, True, bench.cuda),
        overrides=[*names, *optimizer, *data],
        batch=batch,
        warmup=warmup,
        steps=steps,
    )


def small_cnn(bench: Bench, validates: bool = True) -> Workload:
    """The timed steps are as many as an epoch's, so they span one validation and one checkpoint."""
    batch, warmup, steps = bench.size((128, 8, 100), quick=(8, 1, 5), cuda=(128, 10, 200))
    folder = cifar.write(bench, batch * steps, batch * steps // 5)
    work = workload(bench, folder, partial(SmallCNN, 10), ["model=small_cnn"], batch, warmup, steps)
    if not validates:
        return work
    test = cifar.PillowCifar(folder, "test")
    overrides = [each for each in work.overrides if not each.startswith("debug.")]
    return replace(work, overrides=overrides, val=lambda setup: setup.loader(test, batch, False, bench.cuda))


def resnet50(bench: Bench, cpu_batch: int = 16, cuda_steps: int = 20) -> Workload:
    on_cpu = (cpu_batch, 1, max(1, 48 // cpu_batch))
    batch, warmup, steps = bench.size(on_cpu, quick=(2, 1, 1), cuda=(256, 8, cuda_steps))
    name = bench.size("resnet50", quick="resnet18")
    model, names = partial(torchvision_model, name, 10, stem="cifar"), [f"model={name}", "model.stem=cifar"]
    return workload(bench, cifar.write(bench, batch * (warmup + steps + 5), 10), model, names, batch, warmup, steps)


def workers_for(bench: Bench, work: Workload) -> Workers:
    from benchmarks.sides import with_lightning  # the workloads serve without Lightning too

    trial = replace(work, steps=max(2, work.steps // 2), val=None)
    return bench.workers(lambda count: with_lightning.seconds(bench, trial, Setup(True, count)))


def against_peers(bench: Bench, work: Workload, workers: Workers | None = None, label: str = "") -> list[Line]:
    from benchmarks.sides import with_lightning

    workers = workers or workers_for(bench, work)
    plain, tuned = Setup(False, workers.tutorial), Setup(True, workers.best)
    peers = {
        "tutorial Lightning": (with_lightning, plain),
        "tuned Lightning": (with_lightning, tuned),
        "hand-written": (by_hand, plain),
        "tuned hand-written": (by_hand, tuned),
    }
    sides = {name: partial(side.seconds, bench, work, setup) for name, (side, setup) in peers.items()}
    rates = work.rates(bench.alternate(sides | {"trainctl": partial(with_trainctl.seconds, bench, work)}, 5))
    return [
        compare(f"{label}trainctl / {name} ({setup})", rates["trainctl"], rates[name], "images/s")
        for name, (_, setup) in peers.items()
    ]
