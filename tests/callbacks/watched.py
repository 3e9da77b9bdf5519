"""A user's code for the monitors to watch. Its parts take stated times, on a clock that only they move."""

import json
import math
from pathlib import Path

import torch
import toys
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import trainctl

_now = [1000.0]


def now():
    return _now[0]


def spend(seconds):
    _now[0] += seconds


class Slow(Dataset):
    """Each sample takes `seconds`, from the read numbered `after` on."""

    def __init__(self, size=40, seed=0, seconds=0.0, after=0):
        self.points, self.seconds, self.after, self.reads = toys.points(size, seed), seconds, after, 0

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        self.reads += 1
        spend(self.seconds * (self.reads > self.after))
        return self.points[index]


class SlowStream(IterableDataset):
    def __init__(self, size, seconds):
        self.samples = Slow(size, seconds=seconds)

    def __iter__(self):
        return (self.samples[index] for index in range(len(self.samples)))


def slow_loader(size, seconds):
    return DataLoader(Slow(size, seconds=seconds), batch_size=16)


class Costly(nn.Module):
    """`first` is what the first training pass takes on top, as compiling would."""

    def __init__(self, forward=0.0, backward=0.0, scoring=0.0, first=0.0):
        super().__init__()
        self.net, self.times, self.first = toys.mlp(), (forward, backward, scoring), first

    def forward(self, inputs):
        outputs = self.net(inputs)
        if not self.training:
            spend(self.times[2])
            return outputs
        spend(self.times[0] + self.first)
        self.first = 0
        outputs.register_hook(lambda gradient: spend(self.times[1]))
        return outputs


class Dawdler(trainctl.Callback):
    """Takes the given seconds in each of these places."""

    def __init__(self, step=0.0, optimizer=0.0, log=0.0, save=0.0, eval_end=0.0):
        self.step, self.optimizer, self.log, self.save, self.eval_end = step, optimizer, log, save, eval_end

    def on_step_end(self, state):
        spend(self.step)

    def on_gradients(self, state):
        spend(self.optimizer)

    def on_log(self, state, metrics):
        spend(self.log)

    def on_save(self, state):
        spend(self.save)

    def on_eval_end(self, state, metrics):
        spend(self.eval_end)


class Gradients(trainctl.Callback):
    """Writes down the whole gradient of each update, by parameter."""

    def on_gradients(self, state):
        named = {name: each.grad for name, each in state.model.named_parameters() if each.grad is not None}
        with Path("gradients.jsonl").open("a") as file:
            print(json.dumps({name: each.to_dense().flatten().tolist() for name, each in named.items()}), file=file)


class Overflow(trainctl.Callback):
    def __init__(self, step):
        self.step = step

    def on_fit_start(self, state):
        next(state.model.parameters()).register_hook(lambda g: g * math.inf if state.clock.step == self.step else g)


class Heard(trainctl.Logger):
    def log_images(self, name, images, captions, step):
        for number, image in enumerate(images):
            image.save(f"heard-{name}-{step}-{number}.png")
        Path(f"heard-{name}-{step}.json").write_text(json.dumps(list(captions)))

    def log_text(self, name, text, step):
        Path(f"heard-{name}-{step}.txt").write_text(text)


def blocks():
    """FSDP leaves the second of two ranks nothing of the layer with one output."""
    return nn.Sequential(toys.mlp(6, 8, 6), toys.mlp(6, 1, 3))


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.spare = nn.Embedding(5, 5, sparse=True), nn.Linear(2, 2)

    def forward(self, tokens):
        return self.embed(tokens).transpose(1, 2)


class Rooted(nn.Linear):
    """Its loss is finite, and its gradient is not: the square root has no slope at 0."""

    def __init__(self):
        super().__init__(6, 3)

    def forward(self, inputs):
        outputs = super().forward(inputs)
        return outputs + torch.sqrt(outputs * 0) * 0


class Batches(trainctl.Algorithm):
    """Notes the first feature of each sample that is trained on."""

    def transform_batch(self, state, batch, draws):
        note("train", state, batch)
        return batch


class Scored(trainctl.Callback):
    def on_eval_batch(self, state, split, batch, outputs):
        note(split, state, batch)


def note(split, state, batch):
    with Path("batches.jsonl").open("a") as file:
        print(json.dumps([split, state.clock.step, batch[0][:, 0].tolist()]), file=file)
