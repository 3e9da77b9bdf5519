"""Losses that are not a sum over samples, and batches that cannot be split."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import trainctl
from tests.support import batch_forms, runs, toys
from tests.support.commands import SGD, cli, job
from trainctl.algorithms import SAM, MultiSampleDropout
from trainctl.optim import ConstantSchedule


def fit(task, data=None, **options):
    defaults = {"max_duration": "2ba", "batch_size": 12, "accelerator": "cpu", "display": "none", "loggers": []}
    if isinstance(data, DataLoader):
        del defaults["batch_size"]
    optimizer = partial(torch.optim.SGD, lr=0.1)
    data = toys.points(24) if data is None else data
    return trainctl.Trainer(task, data, optimizer=optimizer, scheduler=ConstantSchedule(), **defaults | options).fit()


def assert_split_changes_nothing(task, data=None, tolerance=1e-5, **options):
    split = copy.deepcopy(task)
    fit(task, data, **options)
    fit(split, data, microbatch_size=4, **options)
    runs.assert_close(split.state_dict(), task.state_dict(), tolerance)


def model(**options):
    torch.manual_seed(0)
    return toys.mlp(**options)


class Contrastive(trainctl.Task):
    def forward(self, batch):
        return self.model(batch[0]), self.model(batch[0].flip(1))

    def loss(self, outputs, batch):
        logits = outputs[0] @ outputs[1].T
        return trainctl.Loss(F.cross_entropy(logits, torch.arange(len(logits)), reduction="sum"), len(logits))


class Summed(trainctl.Task):
    def forward(self, batch):
        return self.model(batch[0])

    def loss(self, outputs, batch):
        return trainctl.Loss(F.cross_entropy(outputs, batch[1], reduction="sum"), len(outputs))


class Passes(trainctl.Callback):
    """Records the size of each pass of the model in a step, and whether it keeps a graph."""

    def on_fit_start(self, state):
        self.seen = []
        state.model.register_forward_hook(lambda _, __, out: self.seen.append((len(out), out.requires_grad)))


def test_an_ordinary_loss_makes_one_pass_for_each_microbatch():
    fit(Summed(model()), microbatch_size=4, max_duration="1ba", callbacks=[passes := Passes()])
    assert passes.seen == [(4, True)] * 3


class Averaged(Summed):
    def __init__(self, model, returned):
        super().__init__(model)
        self.returned = returned

    def loss(self, outputs, batch):
        return self.returned(F.cross_entropy(outputs, batch[1]), len(outputs))


@pytest.mark.parametrize("options", [{"eval_data": toys.points(9)}, {"microbatch_size": 4}])
def test_a_mean_in_place_of_the_sum_is_refused(options):
    with pytest.raises(trainctl.InputError, match=r"Averaged\.loss gives a mean"):
        fit(Averaged(model(), trainctl.Loss), **options)


@pytest.mark.parametrize("options", [{"eval_data": toys.points(9)}, {}])
def test_a_bare_mean_is_refused_with_what_to_return(options):
    with pytest.raises(trainctl.InputError, match=r"Loss\(mean \* len"):
        fit(Averaged(model(), lambda mean, count: mean), **options)


@pytest.mark.parametrize("returned", [lambda mean, count: (mean * count, count), lambda mean, count: (mean, 1)])
def test_a_mean_that_is_counted_rightly_trains_as_the_sum_does(returned):
    summed, averaged = Summed(model()), Averaged(model(), returned)
    fit(summed)
    fit(averaged, microbatch_size=5, eval_data=toys.points(9))
    runs.assert_close(averaged.state_dict(), summed.state_dict(), 1e-5)


def test_a_task_may_declare_its_loss_coupled_and_only_a_microbatch_has_a_graph_at_a_time():
    task = Summed(model())
    task.loss_decomposes = False
    fit(task, microbatch_size=4, max_duration="1ba", callbacks=[passes := Passes()])
    assert passes.seen == [(4, False)] * 2 + [(4, True)] * 3


def test_the_second_pass_has_the_first_ones_dropout_and_batchnorm_counts_each_sample_once():
    task, outputs = Contrastive(model(dropout=0.5, batchnorm=True)), []

    class Record(trainctl.Callback):
        def on_fit_start(self, state):
            state.model.register_forward_hook(lambda _, __, out: outputs.append(out.detach()))

    fit(task, microbatch_size=4, max_duration="1ba", callbacks=[Record()])
    assert len(outputs) == 10
    runs.assert_close(outputs[6:], outputs[:4])
    assert task.model[1].num_batches_tracked == 6


@pytest.mark.parametrize("options", [{"algorithms": [SAM()]}, {"grad_clip": {"threshold": 0.1}}])
def test_with_what_acts_on_the_gradient(options):
    assert_split_changes_nothing(Contrastive(model()), **options)


@pytest.mark.parametrize("precision", ["amp_fp16", "amp_bf16"])
def test_in_mixed_precision(precision):
    task = Contrastive(model())
    before = copy.deepcopy(task.state_dict())
    assert_split_changes_nothing(task, tolerance=2e-3, precision=precision, max_duration="4ba")
    assert (task.state_dict()["model.0.weight"] - before["model.0.weight"]).abs().max() > 0.02


def test_a_queue_that_the_loss_fills_gets_each_step_once():
    class Queued(Contrastive):
        def __init__(self, model):
            super().__init__(model)
            self.register_buffer("centre", torch.zeros(3))

        def forward(self, batch):
            return tuple(each - self.centre for each in super().forward(batch))

        def loss(self, outputs, batch):
            self.centre = 0.5 * self.centre + outputs[0].detach().mean(0)
            return super().loss(outputs, batch)

    assert_split_changes_nothing(Queued(model()))


def test_a_class_too_rare_for_the_test_to_meet_is_still_found_to_weigh_more():
    inputs, labels = toys.points(5000).tensors[0], torch.zeros(5000, dtype=torch.int64)
    labels[1] = 2
    weights = torch.tensor([1.0, 1.0, 50.0])
    task = trainctl.tasks.Classification(model(), lambda logits, targets: F.cross_entropy(logits, targets, weights))
    assert_split_changes_nothing(task, TensorDataset(inputs, labels), loader={"shuffle": False})


def test_a_term_that_an_algorithm_adds():
    class Spread(trainctl.Algorithm):
        def loss(self, compute, outputs, batch):
            total, count = compute(outputs, batch)
            return trainctl.Loss(total - count * outputs.std(0).sum(), count)

    assert_split_changes_nothing(trainctl.tasks.Classification(model()), algorithms=[Spread()])


def test_a_loss_that_differentiates_by_the_inputs_or_reads_the_latest_pass_is_left_as_it_is():
    class Slope(trainctl.Task):
        def forward(self, batch):
            self.inputs = batch[0].detach().requires_grad_()
            return self.model(self.inputs)

        def loss(self, outputs, batch):
            (slope,) = torch.autograd.grad(outputs.sum(), self.inputs, create_graph=True)
            return trainctl.Loss((slope - 1).square().sum() + outputs.square().sum(), len(outputs))

    assert_split_changes_nothing(Slope(model()))


class InForward(Contrastive):
    def forward(self, batch):
        return Contrastive.loss(self, super().forward(batch), batch).sum

    def loss(self, outputs, batch):
        return trainctl.Loss(outputs, len(batch[0]))


def test_a_forward_that_compares_the_samples_is_refused_only_a_split():
    assert fit(InForward(model()))["status"] == "finished"
    with pytest.raises(trainctl.InputError, match="Return values for each sample from `forward`"):
        fit(InForward(model()), microbatch_size=4)


def test_a_coupled_loss_of_a_train_steps_own_is_refused_a_split():
    class OwnStep(Summed):
        def train_step(self, step, batch):
            step.optimize(batch, lambda part: trainctl.Loss(self(part).std() * len(part[0]), len(part[0])))

    with pytest.raises(trainctl.InputError, match=r"train_step gives to step\.optimize depends on which samples"):
        fit(OwnStep(model()), microbatch_size=4)


def test_a_train_step_that_makes_a_flat_table_is_refused_a_split():
    class OwnStep(Summed):
        def train_step(self, step, batch):
            step.optimize((*batch, batch[0].flatten()))

    with pytest.raises(trainctl.InputError, match="do not all have one row for each sample"):
        fit(OwnStep(model()), microbatch_size=4)


def test_an_algorithm_that_needs_each_passs_loss_is_refused():
    task = trainctl.tasks.Supervised(model(), lambda outputs, labels: outputs.std())
    with pytest.raises(trainctl.InputError, match="must be taken on the whole step"):
        fit(task, microbatch_size=4, algorithms=[MultiSampleDropout()])


def test_a_collate_that_draws_and_pads_gives_the_same_batch_to_any_split():
    class Mixing(trainctl.DataModule):
        def setup(self, seed, trained=None):
            self.datasets, self.info = {"train": batch_forms.samples(24, 0, 4)}, trainctl.DataInfo()

        def collate(self, samples):
            boxes = pad_sequence([sample[1] for sample in samples], batch_first=True)
            return boxes + torch.randn_like(boxes), [{"label": sample[2]} for sample in samples], float(torch.rand(()))

    class Unmasked(trainctl.Task):
        def forward(self, batch):
            return self.model(batch[0].mean(1) * batch[2])

        def loss(self, outputs, batch):
            labels = torch.tensor([target["label"] for target in batch[1]])
            return trainctl.Loss(F.cross_entropy(outputs, labels, reduction="sum"), len(labels))

    assert_split_changes_nothing(Unmasked(model(features=4)), Mixing())


def test_a_collate_that_changes_its_samples_gets_fresh_ones_each_time():
    class InPlace(batch_forms.Data):
        def setup(self, seed, trained=None):
            super().setup(seed)
            self.datasets = {"train": [(x, F.pad(boxes, (1, 0)), y) for x, boxes, y in self.datasets["train"]]}

        def collate(self, samples):
            for place, sample in enumerate(samples):
                sample[1][:, 0] += place
            features, tables, labels = zip(*samples, strict=True)
            return torch.stack(features), torch.cat(tables), torch.tensor(labels)

    case = batch_forms.Case("flat", "cross-entropy", 0, 24, 12, 4, None)
    fit(task := batch_forms.Task(case), InPlace(case), microbatch_size=4, loader={"shuffle": False})
    runs.assert_close(task.state_dict(), batch_forms.by_hand(case)[0], 1e-5)


@pytest.mark.parametrize("form", ["ragged", "flat", "flat, one box each", "time-major"])
def test_a_ready_loader_that_cannot_be_cut_trains_whole_and_is_refused_a_split(form):
    case, shape = batch_forms.Case(form, "cross-entropy", 0, 20, 12, None, None), batch_forms.FORMS[form]
    loader = DataLoader(batch_forms.samples(20, 0, shape.most_boxes), 12, collate_fn=shape.collate)
    summary = fit(task := batch_forms.Task(case), loader, max_duration="1ep")
    assert (summary["step"], summary["epoch"]) == (2, 1)
    runs.assert_close(task.state_dict(), batch_forms.by_hand(case)[0], 1e-5)
    with pytest.raises(trainctl.InputError, match="DataLoader's batches cannot be split"):
        fit(batch_forms.Task(case), loader, microbatch_size=4)


def test_a_ready_loader_that_pads_or_is_declared_is_cut():
    case = batch_forms.Case("padded", "rmse", 0, 24, 12, None, None)
    samples = batch_forms.samples(24, 0, 3)
    assert_split_changes_nothing(batch_forms.Task(case), DataLoader(samples, 12, collate_fn=batch_forms.padded))
    batches = [batch_forms.padded(samples[:12]), batch_forms.padded(samples[12:])]
    with pytest.raises(trainctl.InputError, match="one_row_per_sample"):
        fit(batch_forms.Task(case), DataLoader(batches, None), microbatch_size=4)
    declared = DataLoader(batches, None, collate_fn=trainctl.one_row_per_sample(lambda batch: batch))
    assert_split_changes_nothing(batch_forms.Task(case), declared)


COUPLED = """
import torch, trainctl

class Reconstruction(trainctl.Task):
    def forward(self, batch):
        return self.model(batch[0])

    def loss(self, outputs, batch):
        error = (outputs - batch[0].mean((2, 3))).square().mean().sqrt()
        return trainctl.Loss(error * len(outputs), len(outputs))
"""


@pytest.mark.parametrize(
    "layout",
    [
        "devices=3 distributed.sync_batchnorm=true",
        pytest.param("devices=2 distributed.sync_batchnorm=true strategy=fsdp", marks=pytest.mark.slow),
    ],
)
def test_ranks_gather_the_inputs_that_a_loss_reads_even_if_one_has_no_samples(layout, project):
    (project / "coupled.py").write_text(COUPLED)
    command = ["fit", *job("pictures", "convnet", train=34), *SGD, "+model.batchnorm=true"]
    cli(*command, "task._target_=coupled.Reconstruction", "output_dir=one")
    cli(*command, "task._target_=coupled.Reconstruction", *layout.split(), "output_dir=many")
    runs.assert_close(runs.tensors("many"), runs.tensors("one"), 1e-5)
    assert runs.column("many", "val/loss") == pytest.approx(runs.column("one", "val/loss"), abs=1e-5)
