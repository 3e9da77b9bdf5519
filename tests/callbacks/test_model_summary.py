import re
from pathlib import Path

import pytest

from tests.callbacks.monitor_support import fit
from tests.support.commands import job

SUMMARY = ["+callback=[model_summary]", "max_duration=1ba", "logger=[csv]"]

ODD = """
import torch
from torch import nn

class Odd(nn.Module):
    '''Tied weights, a module that is never called, one that returns several things, and a scripted one.'''
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.head = nn.Embedding(5, 4), nn.LSTM(4, 4, batch_first=True), nn.Linear(4, 5)
        self.head.weight, self.spare, self.act = self.embed.weight, nn.Linear(2, 2), torch.jit.script(nn.Tanh())
    def forward(self, tokens):
        return self.head(input=self.act(self.lstm(self.embed(tokens))[0])).transpose(1, 2)
"""


def table(*overrides):
    shown = fit(*overrides).err
    lines = shown[shown.index("module ") : shown.index("B is the batch")].splitlines()
    assert "\n".join(lines) in Path("run/train.log").read_text()
    return {line.split()[0]: re.split(r"  +", line)[1:] for line in lines[1:-1]}, lines[-1]


def test_shapes_and_trainable_counts():
    rows, footer = table(*job("pictures", "convnet"), *SUMMARY, "freeze=['0']")
    assert rows["(model)"] == ["Sequential", "[B, 3, 16, 16]", "[B, 3]", "127", "15"]
    assert rows["0"] == ["Conv2d", "[B, 3, 16, 16]", "[B, 4, 14, 14]", str(4 * 3 * 9 + 4), "0"]
    assert rows["5"] == ["Linear", "[B, 4]", "[B, 3]", "15", "15"]
    assert footer.startswith("127 parameters, 15 trainable")


@pytest.mark.parametrize(("depth", "count"), [(1, 3), ("null", 13)])
@pytest.mark.slow
def test_depth(depth, count):
    rows, _ = table(
        *job(model=None), "model._target_=watched.blocks", *SUMMARY, f"callback.model_summary.depth={depth}"
    )
    assert len(rows) == count


@pytest.mark.slow
def test_a_compiled_model_has_its_shapes_too():
    rows, _ = table(*job(val=0), *SUMMARY, "compile=true")
    assert rows["0"][1:3] == ["[B, 6]", "[B, 8]"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.slow
def test_an_unusual_model(project):
    (project / "odd.py").write_text(ODD)
    rows, footer = table(*job("sequences", None), "model._target_=odd.Odd", "task._target_=toys.Tokens", *SUMMARY)
    assert rows["lstm"][1:3] == ["[B, 7, 4]", "[B, 7, 4], [1, 2, 4] and 1 more"]
    assert rows["head"][1:4] == ["[B, 7, 4]", "[B, 7, 5]", "25"]
    assert rows["spare"] == ["Linear", "6", "6"]
    assert footer.startswith(f"{20 + 160 + 5 + 6} parameters")
