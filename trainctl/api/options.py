"""The config keys that `Trainer` takes by name."""

import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, TypedDict

from trainctl.api.object_config import plain
from trainctl.config.finetuning import Finetuning
from trainctl.config.groups import Config
from trainctl.config.migration import config_hints, refuse_foreign_keys
from trainctl.config.migration_table import Hint
from trainctl.core.duration import Duration
from trainctl.core.settings import Settings
from trainctl.utils.errors import InputError, suggest

Auto = Literal["auto"]


class Options(TypedDict, total=False):
    """The keyword arguments of `Trainer` that are config keys.

    `configs/trainctl.yaml` explains each. A group of keys is a dict, as in `grad_clip={"threshold": 1.0}`.
    """

    name: str
    tags: Sequence[str]
    note: str | None
    seed: int
    output_dir: str | os.PathLike[str] | None
    project_dir: str | os.PathLike[str] | None
    max_duration: Duration | str
    min_duration: Duration | str | None
    time_limit: Duration | str | None
    batch_size: int
    batch_schedule: Mapping[str, int] | None
    microbatch_size: int | Auto | None
    eval_interval: Duration | str | None
    eval_batch_size: int | None
    log_interval: Duration | str
    monitor: Mapping[str, Any]
    on_nonfinite: Literal["stop", "skip"]
    display: Literal["auto", "plain", "none"]
    accelerator: Literal["auto", "cpu", "cuda", "mps"]
    devices: int | Sequence[int] | Auto
    num_nodes: int
    strategy: Literal["auto", "ddp", "fsdp", "hsdp"]
    max_restarts: int
    precision: Literal["auto", "amp_auto", "fp32", "amp_bf16", "amp_fp16"]
    compile: bool | str
    deterministic: bool
    channels_last: bool | Auto
    cudnn_benchmark: bool
    tf32: bool
    grad_clip: Mapping[str, Any]
    checkpoint: Mapping[str, Any]
    loader: Mapping[str, Any]
    distributed: Mapping[str, Any]
    debug: Mapping[str, Any]
    load_weights: Any
    freeze: Any
    param_groups: Mapping[str, Any] | None
    layer_decay: float | None
    decay_norm_and_bias: bool


_ARGUMENTS = {
    "train_data": ("train_dataloader", "train_dataloaders", "train_dataset", "datamodule"),
    "eval_data": ("val_data", "val_dataloaders", "eval_dataloader", "eval_dataset"),
    "metrics": ("compute_metrics",),
    "optimizer": ("optimizers",),
    "scheduler": ("schedulers",),
    "loggers": ("logger",),
}
_PYTHON_HINTS = {
    **{name: f"Did you mean '{ours}'?" for ours, names in _ARGUMENTS.items() for name in names},
    **dict.fromkeys(
        ("ckpt_path", "resume_from_checkpoint", "load_path"),
        "fit(resume_from=PATH) continues a run, and load_weights=PATH starts from any trainer's weights.",
    ),
    "momentum": "Give it to the optimizer, as in optimizer=functools.partial(torch.optim.SGD, momentum=0.9).",
    "task": "Pass the task as the model: Trainer(MyTask(model), ...).",
}
"""The arguments whose hint in Python is not the one that `config/migration_table.py` gives for the shell."""

_PYTHON_SYNTAX = """\
Examples are in the shell's syntax. In Python, text is quoted, a.b=1 is a={"b": 1}, and a part is an object:
  max_duration="10ep", grad_clip={"threshold": 1}, optimizer=functools.partial(torch.optim.AdamW, lr=0.001),
  scheduler=trainctl.optim.CosineSchedule(warmup="1ep"), callbacks=[trainctl.callbacks.Profiler()]"""


def defaults() -> Config:
    """Return the default value of every option. `inherit` is none, since a Python job's parts are already built."""
    return plain(Settings()) | {key: value for key, value in plain(Finetuning()).items() if key != "inherit"}


def with_options(config: Config, given: Mapping[str, Any], others: Sequence[str] = ()) -> Config:
    """Return a copy of `config` with the user's options in it, refusing unknown ones.

    Args:
        config: The config to start from.
        given: The options that the user passed.
        others: The names of the caller's own arguments, to suggest for a mistyped one.
    """
    # A timedelta is kept as it is, so that the message which refuses it can show it.
    values = {key: value if isinstance(value, timedelta) else plain(value) for key, value in given.items()}
    hints = config_hints(values)
    hints |= {key: Hint(note=_PYTHON_HINTS[key]) for key in given if key in _PYTHON_HINTS}
    shows_overrides = any("=" in hint.example for hint in hints.values())
    refuse_foreign_keys(hints, "argument", _PYTHON_SYNTAX if shows_overrides else "")
    known = defaults()
    for key in given:
        if key not in known:
            groups = [group for group, keys in known.items() if isinstance(keys, dict) and key in keys]
            advice = f'Use {groups[0]}={{"{key}": ...}}.' if groups else suggest(key, [*known, *others])
            raise InputError(f"Unknown argument '{key}'. {advice}")
    return overlaid(config, values)


def overlaid(config: Config, changes: Config) -> Config:
    """Return a copy of `config` with `changes` applied.

    A group of keys, such as `checkpoint`, keeps those that `changes` does not name.
    """
    known = defaults()
    merged = plain(config)
    for key, value in changes.items():
        is_group = isinstance(known.get(key), dict) and bool(known[key])
        if is_group and isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = merged[key] | value
        else:
            merged[key] = value
    return merged
