"""A user's code for the tests with several ranks."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import safetensors.torch
import torch
import toys
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import trainctl
from trainctl.data import TorchDataset


def note(name, text):
    with Path(name).open("a") as file:
        file.write(f"{text}\n")


def counting_hook(state, bucket):
    if bucket.is_last() and torch.distributed.get_rank() == 0:
        note("exchanges", "x")
    return allreduce_hook(state, bucket)


def blocks(batchnorm=False, dropout=0.0):
    return nn.Sequential(*(toys.mlp(6, 8, outputs, dropout, batchnorm) for outputs in (6, 6, 3)))


class Cramped(nn.Module):
    """Runs out of memory on more than 3 samples, on rank 1 alone, from its third pass on."""

    def __init__(self):
        super().__init__()
        self.net, self.passes = toys.mlp(), 0

    def forward(self, inputs):
        self.passes += self.training
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        if rank == 1 and self.training and self.passes > 2 and len(inputs) > 3:
            raise torch.OutOfMemoryError("out of memory")
        return self.net(inputs)


class SpareHead(nn.Module):
    def __init__(self, from_pass=0):
        super().__init__()
        self.net, self.spare, self.passes, self.from_pass = toys.mlp(), nn.Linear(3, 3), 0, from_pass

    def forward(self, inputs):
        self.passes += 1
        return self.net(inputs) if self.passes > self.from_pass else self.spare(self.net(inputs))


class Prepared(TorchDataset):
    def prepare(self):
        note("prepared", os.getpid())


class Witness(trainctl.Callback):
    """Notes each rank's process."""

    def on_fit_start(self, state):
        note("pids", os.getpid())


class Seen(trainctl.Algorithm):
    """Notes the epoch and the first feature of every sample that is trained on."""

    def transform_batch(self, state, batch, draws):
        if draws.start or state.ranks.rank == 0:
            note("seen", "\n".join(f"{state.clock.epoch} {value}" for value in batch[0][:, 0].tolist()))
        return batch


class StopsAlone(trainctl.Callback):
    def on_step_end(self, state):
        if state.ranks.rank == 1 and state.clock.step == 2:
            state.request_stop("rank 1 has had enough")


class CrampedInBackward(nn.Module):
    """Rank 1 runs out of memory in the middle of its third backward pass, after the wide layers' buckets have left."""

    def __init__(self):
        super().__init__()
        self.first, self.passes = nn.Linear(6, 600), 0
        self.rest = nn.Sequential(nn.Tanh(), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 3))

    def forward(self, inputs):
        self.passes += self.training
        features = self.first(inputs)
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        if rank == 1 and self.training and self.passes > 2 and len(inputs) > 4:
            features.register_hook(self.fail)
        return self.rest(features)

    def fail(self, gradient):
        raise RuntimeError("FIND was unable to find an engine to execute this computation")


class Exchanges(trainctl.Callback):
    """Notes whether each of rank 0's passes through DDP exchanges gradients."""

    def on_step_end(self, state):
        if state.clock.step == 1 and state.ranks.rank == 0:
            wrapper = state.ranks._wrapper
            wrapper.register_forward_pre_hook(lambda *_: note("passes", wrapper.require_backward_grad_sync))


def wide():
    """Blocks with a megabyte of weights each, and an initialisation that `reset_parameters` knows nothing of."""
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(size, 512), nn.Tanh()) for size in (6, 512, 512)), nn.Linear(512, 3)
    )
    model[1][0].weight.data.mul_(0.5)
    return model


class HeldWeights(trainctl.Algorithm):
    """Notes how many values a large weight holds just before the model is sharded, as another thread sees it."""

    def modify_model(self, model):
        with ThreadPoolExecutor(1) as pool:
            note("held", pool.submit(lambda: model[1][0].weight.count_nonzero().item()).result())


class Rows(trainctl.Callback):
    """Notes how many rows of the first weight each rank holds."""

    def on_fit_start(self, state):
        note("rows", len(next(state.model.parameters()).to_local()))


class FullDiskOnce(trainctl.Callback):
    """Makes rank 1's first write of shards fail."""

    def on_fit_start(self, state):
        save = safetensors.torch.save

        def fail(*arguments, **named):
            safetensors.torch.save = save
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        if state.ranks.rank == 1:
            safetensors.torch.save = fail


def tied():
    layers = [nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3)]
    layers[2].weight = layers[0].weight
    return nn.Sequential(*layers)
