"""A command imports no large library that its job does not need. Each of these would cost up to seconds."""

import json
import subprocess
import sys

import pytest

from tests.tabular.samples import customers

pytestmark = pytest.mark.slow

NEVER_NEEDED = {
    *("torchvision", "torchmetrics", "transformers", "timm", "scipy", "sklearn", "pandas", "pyarrow", "matplotlib"),
    *("wandb", "mlflow", "gradio", "optuna", "chardet", "boto3", "tensorboard.summary"),
}
REPORT = """
import json, sys
from trainctl.cli import main
assert main(sys.argv[1:]) == 0
print(json.dumps(list(sys.modules)))
"""


def imported_by(*arguments):
    done = subprocess.run([sys.executable, "-c", REPORT, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(json.loads(done.stdout.splitlines()[-1]))


def test_the_quickstart_from_start_to_end():
    modules = imported_by("fit", "max_duration=2ba", "debug.limit_val_batches=1", "accelerator=cpu")
    assert "trainctl.loggers.tensorboard.logger" in modules
    assert not modules & NEVER_NEEDED


def test_checking_a_table_needs_no_compiler():
    customers(count=40)
    modules = imported_by("check", "+recipe=table", "data.train=customers.csv", "data.label_column=left")
    assert "trainctl.optim.checks" in modules
    assert not modules & {*NEVER_NEEDED, "torch._dynamo", "sympy", "trainctl.engine.loop"}
