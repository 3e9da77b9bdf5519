"""The loop of PyTorch's tutorials."""

from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.harness import Bench, Stopwatch
from benchmarks.sides.workload import LOG_STEPS, Batches, Setup, Workload, half_precision
from trainctl.runtime.allocator import keeping_memory


def seconds(bench: Bench, work: Workload, setup: Setup) -> float:
    """The tuned loop gets trainctl's malloc settings too, so that they are no part of the difference."""
    with keeping_memory() if setup.tuned and not bench.cuda else nullcontext():
        return _train(bench, work, setup)


def _train(bench: Bench, work: Workload, setup: Setup) -> float:
    model, optimizer = work.build(bench, setup)
    train, val = work.train(setup), work.val and work.val(setup)
    half, watch = half_precision(bench), Stopwatch(bench, work.warmup, work.steps)
    autocast = partial(torch.autocast, "cuda", half) if half else nullcontext
    scaler = torch.amp.GradScaler() if half is torch.float16 else None
    cuda = bench.cuda
    defers = cuda and setup.tuned  # reading a loss makes the host wait for a GPU, so the tuned loop does it seldom

    def placed(inputs: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if cuda:
            inputs, labels = inputs.cuda(non_blocking=setup.tuned), labels.cuda(non_blocking=setup.tuned)
        if setup.tuned and inputs.ndim == 4:
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        return inputs, labels

    step, total = 0, 0.0
    with bench.folder() as folder, (folder / "metrics.csv").open("w") as log:
        while True:
            model.train()
            for batch in train:
                inputs, labels = placed(*batch)
                optimizer.zero_grad()
                with autocast():
                    loss = F.cross_entropy(model(inputs), labels)
                if scaler:
                    scaler.scale(loss).backward()
                    scaler.step(optimizer)
                    scaler.update()
                else:
                    loss.backward()
                    optimizer.step()
                total += loss.detach() if defers else loss.item()
                step += 1
                if step % LOG_STEPS == 0:
                    log.write(f"{step},{float(total) / LOG_STEPS}\n")
                    total = 0.0
                watch.tick()
                if step == work.warmup + work.steps:
                    return watch.seconds
            if val:
                model.eval()
                lost = right = 0
                with torch.no_grad(), autocast():
                    for batch in val:
                        inputs, labels = placed(*batch)
                        logits = model(inputs)
                        lost += F.cross_entropy(logits, labels, reduction="sum")
                        right += (logits.argmax(1) == labels).sum()
                log.write(f"{step},,{float(lost)},{int(right)}\n")
                torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "last.pt")


def rate(bench: Bench, loader: Batches) -> float:
    """Images a second that an epoch of `loader` brings to the device, with the start of any workers."""
    began = bench.now()
    images = sum(len(inputs.to(bench.device, non_blocking=bench.cuda)) for inputs, _ in loader)
    return images / (bench.now() - began)
