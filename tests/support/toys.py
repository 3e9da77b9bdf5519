"""A user's own code: tiny datasets, models and callbacks. Each test's project folder has a copy."""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import trainctl


def points(size=40, seed=0, features=6, classes=3):
    """Labels that a linear model can learn, the same rule for every seed."""
    rule = torch.randn(features, classes, generator=torch.Generator().manual_seed(99))
    inputs = torch.randn(size, features, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs @ rule).argmax(1))


def pictures(size=40, seed=0, side=16, classes=3):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (size,), generator=generator)
    return TensorDataset(torch.randn(size, 3, side, side, generator=generator) + labels.view(-1, 1, 1, 1) - 1, labels)


class Noisy(Dataset):
    """`points`, augmented from torch, NumPy and `random`. With `trace`, each index read is appended to that file."""

    def __init__(self, size=40, seed=0, trace=None):
        self.points, self.trace = points(size, seed), trace

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        if self.trace:
            with Path(self.trace).open("a") as file:
                file.write(f"{index}\n")
        inputs, label = self.points[index]
        return inputs + 0.1 * (torch.randn(6) + float(np.random.randn()) + random.random()), label


def sequences(size=40, seed=0, length=7, vocabulary=5):
    """Tokens and their successors. Each row has its own number of real targets; the rest are -100."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(vocabulary, (size, length), generator=generator)
    real = torch.arange(length) < torch.randint(1, length + 1, (size, 1), generator=generator)
    return TensorDataset(tokens, torch.where(real, (tokens + 1) % vocabulary, -100))


def mlp(features=6, hidden=8, outputs=3, dropout=0.0, batchnorm=False):
    norm = nn.BatchNorm1d(hidden) if batchnorm else nn.Identity()
    return nn.Sequential(nn.Linear(features, hidden), norm, nn.Tanh(), nn.Dropout(dropout), nn.Linear(hidden, outputs))


def convnet(outputs=3, batchnorm=False):
    norm = nn.BatchNorm2d(4) if batchnorm else nn.Identity()
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), norm, nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, outputs)
    )


class Tagger(nn.Module):
    def __init__(self, vocabulary=5):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocabulary, 8), nn.Linear(8, vocabulary)

    def forward(self, tokens):
        return self.head(self.embed(tokens)).transpose(1, 2)


def transformer(kind="gpt2", **options):
    """A Hugging Face language model for `sequences`."""
    import transformers

    sizes = {"vocab_size": 5, "hidden_size": 24, "num_attention_heads": 3, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(kind, **sizes | {"bos_token_id": 0, "eos_token_id": 0} | options)
    return transformers.AutoModelForCausalLM.from_config(config)


def normed(dropout=0.0):
    """For `pictures`, with a GroupNorm and a LayerNorm."""
    features = [nn.Conv2d(3, 4, 3, stride=4), nn.GroupNorm(2, 4), nn.Tanh(), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(64, 8), nn.LayerNorm(8), nn.Dropout(dropout), nn.Linear(8, 3))


class Tokens(trainctl.Task):
    def forward(self, batch):
        return self.model(batch[0])

    def loss(self, outputs, batch):
        return trainctl.Loss(nn.functional.cross_entropy(outputs, batch[1], reduction="sum"), (batch[1] != -100).sum())

    def count_tokens(self, batch):
        return int((batch[1] != -100).sum())


class Sabotage(trainctl.Callback):
    """Does `action` the first time that `hook` runs at `step`: a signal's name, "raise", "hang" or "nan".

    A file marks it as done, so the same config then runs undisturbed.
    """

    def __init__(self, action, step, hook="on_step_end", rank=0, group=False, mark="sabotaged"):
        self.action, self.step, self.hook, self.rank, self.group, self.mark = str(action), step, hook, rank, group, mark

    def act(self, hook, state):
        if (hook, state.clock.step, state.ranks.rank) != (self.hook, self.step, self.rank) or Path(self.mark).exists():
            return
        Path(self.mark).touch()
        if self.action == "raise":
            raise ZeroDivisionError("sabotage")
        if self.action == "hang":
            time.sleep(600)
        elif self.action == "nan":
            for parameter in state.model.parameters():
                parameter.grad.fill_(float("nan"))
        else:
            os.kill(0 if self.group else os.getpid(), signal.Signals[self.action])

    def on_fit_start(self, state):
        self.act("on_fit_start", state)

    def on_step_start(self, state):
        self.act("on_step_start", state)

    def on_gradients(self, state):
        self.act("on_gradients", state)

    def on_step_end(self, state):
        self.act("on_step_end", state)

    def on_eval_batch(self, state, split, batch, outputs):
        self.act(f"on_{split}_batch", state)

    def on_eval_end(self, state, metrics):
        self.act("on_eval_end", state)

    def on_save(self, state):
        self.act("on_save", state)

    def on_fit_end(self, state):
        self.act("on_fit_end", state)
