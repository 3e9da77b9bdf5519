"""Jobs whose batches have every form that a collate function may give them, with losses of every kind.

A sample is a vector of features, a few boxes and a label. Each form collates these in its own way, and reads them back
as one row for each sample. Run as a script under torchrun, this trains the drawn cases and saves their weights.
"""

import os
import random
import sys
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import trainctl
from trainctl.optim import ConstantSchedule

RATE = 0.1


def samples(count, seed, most_boxes):
    generator = torch.Generator().manual_seed(seed)
    boxes = torch.randint(0 if most_boxes == 2 else 1, most_boxes + 1, (count,), generator=generator)
    return [
        (torch.randn(3, generator=generator), torch.randn(int(boxes[index]), 4, generator=generator), index % 3 // 2)
        for index in range(count)
    ]


def stacked(items):
    features, boxes, labels = zip(*items, strict=True)
    return torch.stack(features), torch.stack([each.sum(0) for each in boxes]), torch.tensor(labels)


def nested(items):
    features, boxes, labels = stacked(items)
    return {"inputs": [features, {"boxes": boxes}], "labels": labels, "names": ["x"] * len(items), "version": 2}


def padded(items):
    features, boxes, labels = zip(*items, strict=True)
    return torch.stack(features), pad_sequence(list(boxes), batch_first=True), torch.tensor(labels)


def time_major(items):
    features, boxes, labels = zip(*items, strict=True)
    return pad_sequence(list(boxes)), torch.stack(features), torch.tensor(labels)


def ragged(items):
    return [item[0] for item in items], [{"boxes": boxes, "label": label} for _, boxes, label in items]


def flat(items):
    """One table of all boxes, whose first column is the sample's place in the batch."""
    features, _, labels = stacked(items)
    table = torch.cat([F.pad(item[1], (1, 0), value=place) for place, item in enumerate(items)])
    return features, table, labels


def flat_with_counts(items):
    features, _, labels = stacked(items)
    return features, torch.cat([item[1] for item in items]), torch.tensor([len(item[1]) for item in items]), labels


@dataclass
class Record:
    features: torch.Tensor
    boxes: list
    labels: torch.Tensor


def record(items):
    features, _, labels = stacked(items)
    return Record(features, [item[1] for item in items], labels)


def flatten_on_device(batch):
    features, boxes, labels = batch
    places = torch.arange(len(boxes)).repeat_interleave(boxes.shape[1])
    return features, torch.cat([places[:, None], boxes.flatten(0, 1)], dim=1), labels


def read_flat(batch):
    features, table, labels = batch
    return features, torch.zeros(len(features), 4).index_add(0, table[:, 0].long(), table[:, 1:]), labels


def read_ragged(batch):
    features, targets = batch
    boxes = torch.stack([target["boxes"].sum(0) for target in targets])
    return torch.stack(features), boxes, torch.tensor([target["label"] for target in targets])


def sums(boxes):
    return torch.stack([each.sum(0) for each in boxes])


class Form(NamedTuple):
    collate: object
    read: object
    most_boxes: int = 3
    transform: object = None


FORMS = {
    "stacked": Form(stacked, tuple),
    "nested": Form(nested, lambda b: (b["inputs"][0], b["inputs"][1]["boxes"], b["labels"])),
    "padded": Form(padded, lambda b: (b[0], b[1].sum(1), b[2])),
    "time-major": Form(time_major, lambda b: (b[1], b[0].sum(0), b[2])),
    "ragged": Form(ragged, read_ragged),
    "flat": Form(flat, read_flat),
    "flat, one box each": Form(flat, read_flat, most_boxes=1),
    # With none to two boxes each, the table often has as many rows as the batch.
    "flat with counts": Form(flat_with_counts, lambda b: (b[0], sums(b[1].split(b[2].tolist())), b[3]), most_boxes=2),
    "dataclass": Form(record, lambda b: (b.features, sums(b.boxes), b.labels)),
    "flattened on the device": Form(padded, read_flat, transform=flatten_on_device),
}


def pearson(outputs, boxes, labels, temperature):
    first = outputs[:, 0] - outputs[:, 0].mean()
    second = boxes[:, 0] - boxes[:, 0].mean()
    return 1 - (first * second).sum() / (first.square().sum() * second.square().sum() + 1).sqrt()


def dice(outputs, boxes, labels, temperature):
    chances = outputs[:, 0].sigmoid()
    return 1 - (2 * (chances * labels).sum() + 1) / (chances.sum() + labels.sum() + 1)


LOSSES = {
    "cross-entropy": lambda outputs, boxes, labels, temperature: F.cross_entropy(outputs, labels),
    "weighted mean": lambda o, boxes, labels, t: F.cross_entropy(o, labels, torch.tensor([1.0, 9.0, 1.0, 1.0])),
    "rmse": lambda outputs, boxes, labels, temperature: F.mse_loss(outputs, boxes).sqrt(),
    "pearson": pearson,
    "dice": dice,
    "contrastive": lambda o, boxes, labels, t: F.cross_entropy(o @ boxes.T * t.exp(), torch.arange(len(o))),
}


class Data(trainctl.DataModule):
    def __init__(self, case):
        self.case, self.form = case, FORMS[case.form]

    def setup(self, seed, trained=None):
        made = partial(samples, most_boxes=self.form.most_boxes)
        self.datasets = {"train": made(self.case.samples, self.case.seed), "val": made(13, self.case.seed + 1)}
        self.info = trainctl.DataInfo()

    def collate(self, items):
        return self.form.collate(items)

    def transform(self, batch, draws):
        return self.form.transform(batch) if self.form.transform else batch


class Task(trainctl.Task):
    def __init__(self, case):
        torch.manual_seed(case.seed)
        super().__init__(nn.Sequential(nn.Linear(7, 8), nn.Tanh(), nn.Linear(8, 4)))
        self.read, self.criterion = FORMS[case.form].read, LOSSES[case.loss]
        self.temperature = nn.Parameter(torch.zeros(1)) if case.loss == "contrastive" else None

    def forward(self, batch):
        features, boxes, _ = self.read(batch)
        return {"rows": self.model(torch.cat([features, boxes], dim=1))}

    def loss(self, outputs, batch):
        _, boxes, labels = self.read(batch)
        return trainctl.Loss(
            self.criterion(outputs["rows"], boxes, labels, self.temperature) * len(labels), len(labels)
        )


class Case(NamedTuple):
    form: str
    loss: str
    seed: int
    samples: int
    batch_size: int
    microbatch_size: int | None
    eval_batch_size: int | None


def drawn_cases(seed=0):
    """Each form with each loss, at sizes that are drawn."""
    draw, cases = random.Random(seed), []
    for form in FORMS:
        for loss in LOSSES:
            batch_size = draw.randint(3, 9)
            microbatch_size = draw.choice([None, *range(1, batch_size)])
            count, eval_batch_size = draw.randint(batch_size + 1, 3 * batch_size), draw.choice([None, 2, 5, 20])
            cases.append(Case(form, loss, draw.randrange(999), count, batch_size, microbatch_size, eval_batch_size))
    return cases


def by_hand(case):
    """The weights after an epoch of plain SGD, and the validation loss over runs of `batch_size` samples."""
    task, data = Task(case), Data(case)
    data.setup(0)

    def losses(split):
        for start in range(0, len(data.datasets[split]), case.batch_size):
            batch = data.transform(data.collate(data.datasets[split][start : start + case.batch_size]), None)
            yield task.loss(task(batch), batch)

    optimizer = torch.optim.SGD(task.parameters(), RATE)
    for total, count in losses("train"):
        optimizer.zero_grad()
        (total / count).backward()
        optimizer.step()
    return dict(task.state_dict()), sum(total.item() for total, _ in losses("val")) / 13


def by_trainctl(case, **options):
    trainer = trainctl.Trainer(
        Task(case),
        Data(case),
        optimizer=partial(torch.optim.SGD, lr=RATE),
        scheduler=ConstantSchedule(),
        loggers=[],
        **{"max_duration": "1ep", "batch_size": case.batch_size, "microbatch_size": case.microbatch_size}
        | {"eval_batch_size": case.eval_batch_size, "loader": {"shuffle": False, "num_workers": 0}}
        | {"accelerator": "cpu", "display": "none"}
        | options,
    )
    score = trainer.fit()["metrics"]["val/loss"]
    return dict(trainctl.load(trainer.output_dir, model=Task(case)).task.state_dict()), score


if __name__ == "__main__":
    strategy, stride = sys.argv[1], int(sys.argv[2])
    results = [by_trainctl(case, strategy=strategy) for case in drawn_cases()[::stride]]
    if os.environ["RANK"] == "0":
        torch.save(results, "results.pt")
