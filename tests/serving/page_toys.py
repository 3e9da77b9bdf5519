"""The user's code in these tests. Each test's project folder has a copy."""

import json
import random
import time
from collections import deque
from pathlib import Path

import numpy as np
import torch
from torch import nn

import trainctl
from trainctl.data.preprocessors import preprocessor_for
from trainctl.serving import Serve
from trainctl.serving.messages import Request, Response


class Fussy(nn.Linear):
    """It raises for a picture of one flat colour, from within a block that FSDP has gathered."""

    def forward(self, features, flat):
        outputs = super().forward(features)
        if flat:
            raise ZeroDivisionError("/secret/path")
        return outputs


class Net(nn.Module):
    """Dropout, BatchNorm, and draws in every mode."""

    def __init__(self, num_classes):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.3)
        )
        self.head = Fussy(4, num_classes)

    def forward(self, images):
        torch.rand(1), np.random.rand(), random.random()
        flat = not self.training and len(images) == 1 and images.flatten(2).std(2).max() < 1e-5
        return self.head(self.body(images), flat)


class Counter:
    """Stands in for the page's process."""

    failure = None

    def __init__(self):
        self.questions, self.replies, self.statuses = deque(), [], []

    def send(self, reply: Response):
        self.replies.append(vars(reply))

    def show(self, status):
        self.statuses.append(vars(status))

    def close(self, reason):
        Path("replies.json").write_text(json.dumps({"replies": self.replies, "statuses": self.statuses}))


class Asked(Serve):
    """The real callback, asked about each of `questions.json` after every step and every batch of an evaluation."""

    def _open(self, state, answers):
        self.count, self.text = 0, answers.form.kind == "text"
        return Counter()

    def ask(self, state):
        for raw in json.loads(Path("questions.json").read_text()) if self._site else ():
            if self.text:
                question = Request(self.count, state.task.codec.encode(raw.pop("text")), raw)
            else:
                question = Request(self.count, preprocessor_for(state.info).encode(**raw))
            self._site.questions.append(question)
            self.count += 1
        self._allowance.open, self._next_poll = lambda now: 1e9, 0.0  # the same replies however busy the machine

    def on_step_end(self, state):
        self.ask(state)
        before = torch.get_rng_state(), np.random.get_state()[1:3], random.getstate()
        super().on_step_end(state)
        after = np.random.get_state()
        assert before[0].equal(torch.get_rng_state()) and before[2] == random.getstate()
        assert (before[1][0] == after[1]).all() and before[1][1] == after[2]

    def on_eval_batch(self, state, split, batch, outputs):
        if not state.ranks.sharded:
            self.ask(state)
        super().on_eval_batch(state, split, batch, outputs)


class Dawdle(trainctl.Callback):
    """A run of tiny steps that lasts, and leaves the cores to others. While the file `hold` exists, it stands."""

    def on_step_end(self, state):
        time.sleep(0.05)
        while Path("hold").exists():
            Path("held").touch()
            time.sleep(0.05)


class NeedsLabels(trainctl.Task):
    def forward(self, batch):
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1], reduction="none")

    def loss(self, outputs, batch):
        return trainctl.Loss(outputs.sum(), len(outputs))


class Hesitant(Serve):
    """The real page. While the file `deaf` exists no question is taken, and `questions` lists those that wait.

    The file `idle` exists while the model has nothing to answer.
    """

    def _answer(self, state):
        if not Path("deaf").exists():
            super()._answer(state)
        news = ["withdrawn" if each.sample is None else "asked" for each in list(self._site.questions)]
        Path("questions.part").write_text(" ".join(news))
        Path("questions.part").replace("questions")
        Path("idle").touch() if self._scheduler.idle else Path("idle").unlink(missing_ok=True)
