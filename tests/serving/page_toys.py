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
    """Dropout, BatchNorm, and random numbers in every mode."""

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


class FakeServer:
    """Stands in for the server process."""

    failure = None

    def __init__(self):
        self.requests = deque()
        self.responses = []
        self.statuses = []

    def send(self, response: Response):
        self.responses.append(vars(response))

    def send_status(self, status):
        self.statuses.append(vars(status))

    def close(self, reason):
        Path("responses.json").write_text(json.dumps({"responses": self.responses, "statuses": self.statuses}))


class ScriptedServe(Serve):
    """The real callback, sent each of `requests.json` after every step and every batch of an evaluation."""

    def _start_server(self, state, handler):
        self.count = 0
        self.text = handler.form.outputs.kind == "text"
        return FakeServer()

    def submit(self, state):
        inputs = json.loads(Path("requests.json").read_text()) if self._server else []
        for raw in inputs:
            if self.text:
                request = Request(self.count, state.task.codec.encode(raw.pop("text")), raw)
            else:
                request = Request(self.count, preprocessor_for(state.info).encode(**raw))
            self._server.requests.append(request)
            self.count += 1
        self._budget.refill = lambda now: 1e9  # the same responses however busy the machine
        self._next_poll = 0.0

    def on_step_end(self, state):
        self.submit(state)
        before = torch.get_rng_state(), np.random.get_state()[1:3], random.getstate()
        super().on_step_end(state)
        after = np.random.get_state()
        assert before[0].equal(torch.get_rng_state()) and before[2] == random.getstate()
        assert (before[1][0] == after[1]).all() and before[1][1] == after[2]

    def on_eval_batch(self, state, split, batch, outputs):
        if not state.ranks.sharded:
            self.submit(state)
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


class PausableServe(Serve):
    """The real page. While the file `paused` exists no request is taken, and `requests` lists those that wait.

    The file `idle` exists while the model has no request to run. While `slow` exists, tokens come one by one.
    """

    def _run_requests(self, state):
        paused = Path("paused").exists()
        if not paused and Path("slow").exists():
            self._scheduler.run(state.clock.step, 0.001)
            time.sleep(0.3)
        elif not paused:
            super()._run_requests(state)
        waiting = ["cancelled" if request.sample is None else "submitted" for request in list(self._server.requests)]
        Path("requests.part").write_text(" ".join(waiting))
        Path("requests.part").replace("requests")
        Path("idle").touch() if self._scheduler.idle else Path("idle").unlink(missing_ok=True)
