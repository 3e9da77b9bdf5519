"""The job that these tests interrupt, and what they look for afterwards."""

from pathlib import Path

from tests.support.commands import callback, job

NOISY = [
    *job("Noisy"),
    *("+model.dropout=0.3", "+model.batchnorm=true", "data.test._target_=toys.Noisy", "data.test.seed=2"),
    *("optimizer.lr=0.05", "monitor.metric=val/loss", "max_duration=3ep", "log_interval=2ba"),
    "checkpoint.interval=2ba",
]
"""Nine steps, three to an epoch. Its dataset draws from torch, NumPy and `random`."""

IN_SAVE = callback("in_save", "meddling.InSave")


def scripted(*scores):
    """A job that is evaluated at every step, and gets these scores."""
    listed = ",".join(f"'{score}'" for score in scores)
    task = ["task._target_=meddling.Scripted", f"task.scores=[{listed}]", *callback("clocked", "meddling.Clocked")]
    return [*job(), *task, "eval_interval=1ba", f"max_duration={len(scores)}ba"]


def damage(checkpoint, name="model.safetensors"):
    """Flip the last bit, which leaves the file's size and header as they were."""
    data = bytearray(Path(checkpoint, name).read_bytes())
    data[-1] ^= 1
    Path(checkpoint, name).write_bytes(data)


def contents(folder):
    """All that a run's folder holds, but for its log and the marks of who has it."""
    paths = [path for path in Path(folder).rglob("*") if path.is_file() and path.name != "train.log"]
    return {path.relative_to(folder): path.read_bytes() for path in paths if not path.name.startswith(".trainctl")}


def litter(folder):
    return [str(path) for path in Path(folder).rglob("*") if "partial" in path.name or path.name.startswith(".tmp")]
