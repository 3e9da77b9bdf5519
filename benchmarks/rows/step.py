"""Time per step of an MLP 16-32-4 at batch 32: nearly all of it is the framework's own.

Every side takes shuffled batches from two tensors on the device, with no `DataLoader`, and logs the loss.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.harness import Bench
from benchmarks.sides import by_hand, with_lightning, with_trainctl
from benchmarks.sides.workload import Setup, Workload
from benchmarks.table import Line, compare

BATCH = 32


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))


def points(size: int) -> TensorDataset:
    inputs = torch.randn(size, 16, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs[:, :4].argmax(1))


class Shuffled:
    def __init__(self, dataset: TensorDataset, device: str) -> None:
        self.inputs, self.labels = (tensor.to(device) for tensor in dataset.tensors)

    def __len__(self) -> int:
        return len(self.labels) // BATCH

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for indices in torch.randperm(len(self.labels), device=self.labels.device).split(BATCH):
            yield self.inputs[indices], self.labels[indices]


def workload(bench: Bench) -> Workload:
    warmup, steps = bench.size((100, 1000), quick=(2, 20), cuda=(100, 400))
    size = BATCH * (warmup + steps)
    data = ["data=torch_dataset", f"data.train._target_={__name__}.points", f"data.train.size={size}"]
    return Workload(
        model=mlp,
        optimizer=partial(torch.optim.AdamW, lr=0.003),
        train=lambda setup: Shuffled(points(size), bench.device),
        overrides=[*data, f"model._target_={__name__}.mlp", "optimizer.lr=0.003", f"batch_size={BATCH}"],
        batch=BATCH,
        warmup=warmup,
        steps=steps,
    )


def measure(bench: Bench) -> Iterator[Line]:
    work = workload(bench)
    sides = {
        "hand-written": partial(by_hand.seconds, bench, work, Setup()),
        "trainctl": partial(with_trainctl.seconds, bench, work),
        "tuned hand-written": partial(by_hand.seconds, bench, work, Setup(tuned=True)),
        "tutorial Lightning": partial(with_lightning.seconds, bench, work, Setup()),
        "tuned Lightning": partial(with_lightning.seconds, bench, work, Setup(tuned=True)),
    }
    times = {name: [1e6 * each / work.steps for each in found] for name, found in bench.alternate(sides, 7).items()}
    for peer in ("hand-written", "tuned hand-written", "tutorial Lightning", "tuned Lightning"):
        yield compare(f"trainctl / {peer}", times["trainctl"], times[peer], "µs a step")
