"""Iterable datasets, ready loaders, `refresh` and `order`, against loops written by hand and real kills."""

import copy
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import trainctl
from tests.api.support import Crash, mlp, trainer
from tests.support import runs, toys
from tests.support.commands import SGD, cli, job, refused, sabotage
from tests.support.processes import spawn


class Plain(IterableDataset):
    """`toys.points` in order, with `noise` from the global generator. It counts what it is asked for."""

    def __init__(self, size=40, noise=0.0):
        self.points, self.noise, self.reads = toys.points(size), noise, 0

    def read(self, index):
        self.reads += 1
        inputs, label = self.points[index]
        return inputs + self.noise * torch.randn(6), label

    def __iter__(self):
        return map(self.read, range(len(self.points)))


class Sized(Plain):
    def __len__(self):
        return len(self.points)


class Cursor(Plain):
    """Its position is an attribute, which goes back to 0 at the end."""

    position, rewinds = 0, True

    def __iter__(self):
        while self.position < len(self.points):
            self.position += 1
            yield self.read(self.position - 1)
        self.position *= not self.rewinds

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Stuck(Cursor):
    rewinds = False


class Bookmark(Cursor):
    """As torchdata has it: a loaded state serves the next pass only, and `state_dict` gives the place last read."""

    start = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        while self.position < len(self.points):
            self.position += 1
            yield self.read(self.position - 1)

    def load_state_dict(self, state):
        self.start = state["position"]


def train(data, folder="run", crash=None, val=None, net=None, **options):
    options = {"max_duration": "8ba", "checkpoint": {"interval": f"{crash or 100}ba"}} | options
    trainer(net, data, val, callbacks=[Crash(crash)], output_dir=folder, **options).fit()


def by_hand(batches, **arguments):
    net = mlp(**arguments)
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    for inputs, labels in batches:
        optimizer.zero_grad()
        F.cross_entropy(net(inputs), labels).backward()
        optimizer.step()
    return dict(net.state_dict())


def assert_resumes(make, step, **options):
    """Returns the data as the second attempt left it."""
    train(make(), "whole", **options)
    with pytest.raises(ZeroDivisionError):
        train(make(), "parts", crash=step, **options)
    train(data := make(), "parts", **options)
    runs.assert_same_ending("whole", "parts")
    return data


@pytest.mark.parametrize("kind", [Plain, Sized, Cursor, Stuck, Bookmark])
@pytest.mark.parametrize("size", [40, 32])
def test_a_stream_gives_the_weights_of_a_hand_written_loop(kind, size):
    train(kind(size))
    epoch = list(DataLoader(toys.points(size), 16))
    runs.assert_close(runs.tensors("run"), by_hand((epoch * 4)[:8]), 1e-6)
    assert runs.summary("run")["epoch"] == 8 // len(epoch)


@pytest.mark.parametrize("kind", [Plain, Cursor, Stuck, Bookmark])
@pytest.mark.parametrize("step", [3, 4], ids=["at the edge of an epoch", "within one"])
def test_a_stream_resumes_exactly(kind, step):
    assert_resumes(partial(kind, noise=0.3), step)


def test_only_a_stream_without_state_is_read_again(capsys):
    stateful = assert_resumes(partial(Cursor, 400), 6)
    assert stateful.reads <= 2 * 16 + 24  # the last two steps, and the samples that every start inspects
    assert "read again" not in capsys.readouterr().err


def test_the_replay_of_a_stream_without_state_is_announced(capsys):
    assert assert_resumes(partial(Plain, 400), 6).reads > 8 * 16
    err = capsys.readouterr().err
    assert "its first 96 samples are read again" in err and "Warning" not in err


def test_a_stream_that_has_changed_is_refused():
    with pytest.raises(ZeroDivisionError):
        train(Plain(), crash=1)
    with pytest.raises(trainctl.InputError, match="the training split has other samples"):
        train(Plain(noise=1.0))


def test_a_stream_that_differs_on_every_pass_resumes_with_a_warning(capsys):
    class Unrepeatable(Plain):
        def __iter__(self):
            entropy = np.random.default_rng()
            return ((inputs + entropy.random(), label) for inputs, label in super().__iter__())

    with pytest.raises(ZeroDivisionError):
        train(Unrepeatable(), crash=1)
    train(Unrepeatable())
    assert "gave other samples this time" in capsys.readouterr().err


def test_a_stream_that_has_become_too_short_is_refused():
    with pytest.raises(ZeroDivisionError):
        train(Plain(), crash=2)
    with pytest.raises(trainctl.InputError, match="now ends before sample 33"):
        train(Plain(20))


@pytest.mark.parametrize("kind", [Cursor, Bookmark])
def test_an_epoch_cut_short_loses_no_sample_of_a_stream_with_state(kind):
    assert_resumes(partial(kind, 400), 4, debug={"limit_train_batches": 2})
    runs.assert_close(runs.tensors("whole"), by_hand(list(DataLoader(toys.points(400), 16))[:8]), 1e-6)


def test_drop_last_holds_for_a_stream_of_unknown_length():
    train(Cursor(), loader={"drop_last": True})
    runs.assert_close(runs.tensors("run"), by_hand(list(DataLoader(toys.points(), 16, drop_last=True)) * 4), 1e-6)


def test_a_lone_last_sample_of_a_stream_is_kept_from_batchnorm():
    train(Plain(33), net=mlp(batchnorm=True))
    expected = by_hand(list(DataLoader(toys.points(33), 16, drop_last=True)) * 4, batchnorm=True)
    runs.assert_close(runs.tensors("run"), expected, 1e-5)


@pytest.mark.parametrize("kind", [Plain, Cursor, Stuck, Bookmark, lambda size: DataLoader(Cursor(size), 5)])
def test_every_evaluation_scores_the_whole_stream(kind):
    train(toys.points(), "streamed", val=kind(21), eval_interval="2ba")
    train(toys.points(), "indexed", val=toys.points(21), eval_interval="2ba")
    assert runs.column("streamed", "val/loss") == pytest.approx(runs.column("indexed", "val/loss"), abs=1e-6)


def test_epochs_need_a_length_and_data_must_be_readable_twice():
    with pytest.raises(trainctl.InputError, match=r"has no length\. Use ba"):
        train(Plain(), max_duration="2ep")
    with pytest.raises(trainctl.InputError, match="generator, which can be read only once"):
        train(sample for sample in toys.points())
    with pytest.raises(trainctl.InputError, match="Drop the loader's DistributedSampler"):
        train(DataLoader(toys.points(), 8, sampler=DistributedSampler(toys.points(), 2, 0)))
    assert not Path("run").exists()


def shuffled(**arguments):
    return DataLoader(toys.Noisy(), 16, shuffle=True, **arguments)


def test_a_ready_loader_gives_its_own_batches():
    def make():
        return DataLoader(toys.points(), 12, shuffle=True, generator=torch.Generator().manual_seed(5))

    train(make(), max_duration="2ep")
    loader = make()
    runs.assert_close(runs.tensors("run"), by_hand([*loader, *loader]), 1e-6)
    assert runs.summary("run")["step"] == 8


def test_a_batch_sampler_is_counted_in_epochs():
    batches = [[0, 1, 2], [3, 4, 5, 6, 7, 8, 9], [10, 11]]
    train(DataLoader(toys.points(), batch_sampler=batches), max_duration="2ep")
    runs.assert_close(runs.tensors("run"), by_hand(list(DataLoader(toys.points(), batch_sampler=batches)) * 2), 1e-6)


@pytest.mark.parametrize("step", [3, 4])
@pytest.mark.parametrize(
    "make",
    [
        shuffled,
        lambda: shuffled(generator=torch.Generator().manual_seed(5)),
        lambda: DataLoader(Cursor(noise=0.3), 16),
        lambda: DataLoader(toys.points(), 16, sampler=DistributedSampler(toys.points(), 1, 0)),
        pytest.param(lambda: shuffled(num_workers=1), marks=pytest.mark.slow),
    ],
    ids=["shuffled", "own generator", "dataset with state", "set_epoch", "a worker"],
)
def test_a_ready_loader_resumes_exactly(make, step, capsys):
    assert_resumes(make, step)
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize("option", [{"batch_size": 8}, {"loader": {"shuffle": False}}, {"batch_schedule": {"2ba": 8}}])
def test_settings_that_a_ready_loader_would_ignore_are_refused(option):
    with pytest.raises(trainctl.InputError, match="would do nothing, since the DataLoader makes the batches"):
        train(shuffled(), **option)


@pytest.mark.slow
@pytest.mark.parametrize("step", [3, 4])
def test_a_hugging_face_stream_resumes_exactly(step):
    datasets = pytest.importorskip("datasets")
    inputs, labels = toys.points().tensors

    class Named(trainctl.Task):
        def forward(self, batch):
            return self.model(batch["x"])

        def loss(self, outputs, batch):
            self.log("samples", batch["x"].sum())
            return trainctl.Loss(F.cross_entropy(outputs, batch["y"], reduction="sum"), len(outputs))

    def make():
        table = datasets.Dataset.from_dict({"x": inputs.tolist(), "y": labels.tolist()})
        return table.to_iterable_dataset().with_format("torch")

    train(make(), "whole", net=Named(mlp()))
    with pytest.raises(ZeroDivisionError):
        train(make(), "parts", crash=step, net=Named(mlp()))
    train(make(), "parts", net=Named(mlp()))
    runs.assert_same_ending("whole", "parts")
    runs.assert_close(runs.tensors("whole"), by_hand((list(DataLoader(toys.points(), 16)) * 3)[:8]), 1e-6)


class Module(trainctl.DataModule):
    def setup(self, seed, trained=None):
        self.datasets, self.info = {"train": toys.points()}, trainctl.DataInfo()


class Refreshed(Module):
    def __init__(self, stream=False):
        self.stream, self.epochs = stream, {}

    def setup(self, seed, trained=None):
        super().setup(seed)
        self.datasets["train"] = Cursor() if self.stream else toys.points()

    def refresh(self, epoch):
        self.epochs[epoch] = fresh = TensorDataset(torch.randn(40, 6), torch.randint(3, (40,)))
        self.datasets["train"] = copy.copy(self.datasets["train"]) if self.stream else fresh
        self.datasets["train"].points = fresh


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("step", [3, 4])
def test_refreshed_data_is_trained_on_and_resumes_exactly(stream, step):
    assert_resumes(partial(Refreshed, stream), step, loader={"shuffle": False})
    train(data := Refreshed(stream), loader={"shuffle": False})
    assert not torch.equal(data.epochs[0].tensors[0], data.epochs[1].tensors[0])
    batches = [batch for epoch in range(3) for batch in DataLoader(data.epochs[epoch], 16)]
    runs.assert_close(runs.tensors("run"), by_hand(batches[:8]), 1e-6)


class Sampled(Module):
    def __init__(self):
        self.orders = {}

    def order(self, epoch, rng):
        self.orders[epoch] = rng.choice(40, 24)
        return self.orders[epoch]


def test_a_data_modules_own_order_is_followed_and_resumes_exactly():
    data = assert_resumes(Sampled, 3)
    orders = [data.orders[epoch].tolist() for epoch in range(4)]
    assert orders[0] != orders[1]
    batches = [batch for order in orders for batch in DataLoader(toys.points(), 16, sampler=order)]
    runs.assert_close(runs.tensors("parts"), by_hand(batches), 1e-6)


STREAMS = """
import torch, toys

class Endless(torch.utils.data.IterableDataset):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(3)

    def __iter__(self):
        while True:
            inputs = torch.randn(6, generator=self.generator)
            yield inputs, inputs[:3].argmax()

    def state_dict(self):
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])
"""
ENDLESS = [*(each for each in job() if not each.startswith("data.train")), "data.train._target_=streams.Endless", *SGD]


def test_an_endless_stream_survives_a_kill(project):
    (project / "streams.py").write_text(STREAMS)
    command = ["fit", *ENDLESS, "max_duration=9ba", "checkpoint.interval=2ba", *sabotage("SIGKILL", 6)]
    spawn(*command, "output_dir=parts", status=-signal.SIGKILL)
    assert "Resuming from" in cli(*command, "output_dir=parts").err
    cli(*command, "output_dir=whole")
    runs.assert_same_ending("whole", "parts")
    assert "has no length" in refused("fit", *ENDLESS)


@pytest.mark.slow
def test_a_stream_gives_the_same_update_on_two_ranks(project):
    (project / "streams.py").write_text(STREAMS)
    cli("fit", *ENDLESS, "max_duration=5ba", "output_dir=one")
    spawn("fit", *ENDLESS, "max_duration=5ba", "output_dir=two", "devices=2")
    runs.assert_close(runs.tensors("two"), runs.tensors("one"), 1e-6)
