"""Every algorithm under DDP, and those that can be sharded under FSDP."""

import pytest

from tests.algorithms.cases import CASES, POINTS
from tests.support import runs
from tests.support.commands import cli, refused, sabotage

# The stack goes under FSDP as a whole. Only its few absentees need a run of their own there.
STACKED = " ".join(CASES["stack"])
SHARDED = [name for name in CASES if name not in STACKED and name != "channels_last"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "strategy"), [(name, "ddp") for name in CASES] + [(name, "fsdp") for name in SHARDED])
def test_it_trains_and_resumes_exactly(name, strategy):
    if name == "distillation":
        cli("fit", *POINTS, "seed=1", "output_dir=teacher")
    overrides = [*CASES[name], "devices=2", f"strategy={strategy}", *sabotage("SIGTERM", 4, rank=1)]
    cli("fit", *overrides, "output_dir=broken", status=143)
    cli("resume", "broken")
    cli("fit", *overrides, "output_dir=whole")
    runs.assert_same_ending("broken", "whole")


def test_one_that_cannot_be_sharded_is_refused():
    assert "does not work with strategy=fsdp" in refused("fit", *CASES["channels_last"], "devices=2", "strategy=fsdp")
