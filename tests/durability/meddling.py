"""A user's code that disturbs a run from within. Each test's project folder has a copy."""

import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import toys

import trainctl


class InSave(trainctl.Callback):
    """With MEDDLE=SIGNAL,STEP,N, sends the signal just before the Nth file operation of that step's save."""

    def on_save(self, state):
        name, step, left = os.environ.get("MEDDLE", ",0,0").split(",")
        if state.clock.step != int(step):
            return
        left, begun, marker = int(left), False, f"step-{int(step):06}"

        def count(event, arguments):
            nonlocal left, begun
            if event.startswith(("open", "os.")) and threading.current_thread() is not threading.main_thread():
                begun = begun or marker in str(arguments)
                left -= begun and event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")
                if left == 0:
                    left = -1
                    os.kill(os.getpid(), signal.Signals[name])

        sys.addaudithook(count)


class Quota(trainctl.Callback):
    """With QUOTA=STEP,BYTES, no file can grow past that size once the checkpoint of that step is safe."""

    def on_save(self, state):
        step, size = map(int, os.environ.get("QUOTA", "0,0").split(","))
        if size and state.clock.step > step:
            while not any(state.folder.glob(f"checkpoints/step-{step:06}")):
                time.sleep(0.01)
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


class Slow(trainctl.Callback):
    def on_step_start(self, state):
        time.sleep(0.05)


class Scripted(trainctl.Task):
    """Its `val/score` is the next of `scores` at each step."""

    monitor = ("val/score", "max")

    def __init__(self, model, scores):
        super().__init__(model)
        self.scores = [float(score) for score in scores]

    def forward(self, batch):
        return self.model(batch[0])

    def loss(self, outputs, batch):
        return trainctl.Loss(outputs.square().sum(), len(outputs))

    def measure(self, outputs, batch, metrics):
        self.log("score", self.scores[Clocked.step - 1])


class Clocked(trainctl.Callback):
    step = 1

    def on_eval_start(self, state):
        Clocked.step = state.clock.step


class Waiting(toys.Noisy):
    """While the file `hold` exists, it waits when it is made or, with `at`, when that sample is read."""

    def __init__(self, size=40, seed=0, at=None):
        super().__init__(size, seed)
        self.at = at
        if at is None:
            _wait()

    def __getitem__(self, index):
        if index == self.at and torch.utils.data.get_worker_info():
            _wait()
        return super().__getitem__(index)


class Poisoned(toys.Noisy):
    def __getitem__(self, index):
        inputs, label = self.points[index]
        return inputs * (float("nan") if index == 20 else 1), label


def _wait():
    if Path("hold").exists():
        Path("waiting").touch()
    while Path("hold").exists():
        time.sleep(0.01)
