"""One training job, described so that every side does the same work."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.harness import Bench

LOG_STEPS = 20  # trainctl's default

Batches = Iterable[Sequence[torch.Tensor]]


@dataclass(frozen=True)
class Setup:
    """How a peer is written."""

    tuned: bool = False
    """Channels-last, a fused optimizer, lasting workers, pinned memory, and no progress bar."""
    workers: int = 0
    compile: str | None = None

    def __str__(self) -> str:
        return f"{self.workers} worker{'s' * (self.workers != 1)}"

    def loader(self, dataset: Dataset, batch: int, shuffle: bool, cuda: bool) -> DataLoader:
        extras = {"persistent_workers": self.workers > 0, "pin_memory": cuda} if self.tuned else {}
        return DataLoader(dataset, batch, shuffle, num_workers=self.workers, **extras)


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    optimizer: Callable[..., torch.optim.Optimizer]
    train: Callable[[Setup], Batches]
    overrides: Sequence[str]
    """The same model, optimizer and data, for trainctl."""
    batch: int
    warmup: int
    steps: int
    """Those that are timed, after the warm-up."""
    val: Callable[[Setup], Batches] | None = None
    """Scored after each epoch, and followed by a checkpoint."""

    def rates(self, seconds: dict[str, list[float]]) -> dict[str, list[float]]:
        """Samples a second."""
        return {side: [self.batch * self.steps / each for each in found] for side, found in seconds.items()}

    def build(self, bench: Bench, setup: Setup) -> tuple[nn.Module, torch.optim.Optimizer]:
        """For a peer. On CUDA it gets the switches that trainctl turns on by default."""
        if bench.cuda:
            torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = True
            torch.backends.cuda.matmul.allow_tf32 = True
        torch.manual_seed(0)
        model = self.model().to(bench.device)
        if setup.tuned:
            model.to(memory_format=torch.channels_last)
        if setup.compile:
            model.compile(mode=setup.compile)
        return model, self.optimizer(model.parameters(), **({"fused": True} if setup.tuned else {}))


def half_precision(bench: Bench) -> torch.dtype | None:
    """What the bench asks for, or else what trainctl's `precision=auto` chooses."""
    if not bench.cuda:
        return None
    if bench.precision != "auto":
        return {"amp_bf16": torch.bfloat16, "amp_fp16": torch.float16}[bench.precision]
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
