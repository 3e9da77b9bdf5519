"""The config keys that `Trainer` takes by name."""

import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, TypedDict

from trainctl.api.object_config import plain
from trainctl.config.finetuning import Finetuning
from trainctl.config.foreign.translate import in_config
from trainctl.config.foreign.wording import refuse
from trainctl.config.groups import Config
from trainctl.core.duration import Duration
from trainctl.core.settings import Settings
from trainctl.utils.errors import InputError, suggest

Auto = Literal["auto"]


class Options(TypedDict, total=False):
    """`configs/trainctl.yaml` explains each. A group of keys is a dict, as in `grad_clip={"threshold": 1.0}`."""

    name: str
    seed: int
    output_dir: str | os.PathLike[str] | None
    project_dir: str | os.PathLike[str] | None
    max_duration: Duration | str
    min_duration: Duration | str | None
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
    strategy: Literal["auto", "ddp", "fsdp"]
    max_restarts: int
    precision: Literal["auto", "fp32", "amp_bf16", "amp_fp16"]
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
_ELSEWHERE = {
    **{name: f"Did you mean '{ours}'?" for ours, names in _ARGUMENTS.items() for name in names},
    **dict.fromkeys(
        ("ckpt_path", "resume_from_checkpoint", "load_path"),
        "fit(resume_from=PATH) goes on from a run, and load_weights=PATH starts from any trainer's weights.",
    ),
    "momentum": "Give it to the optimizer, as in optimizer=functools.partial(torch.optim.SGD, momentum=0.9).",
    "task": "Pass the task as the model: Trainer(MyTask(model), ...).",
}
"""What has another answer in Python than in the shell, which is config/foreign's."""


def defaults() -> Config:
    return plain(Settings()) | plain(Finetuning())


def with_options(config: Config, given: Mapping[str, Any], others: Sequence[str] = ()) -> Config:
    """A copy of `config` with `given` in it. `others` are the caller's own arguments, to suggest."""
    known = defaults()
    values = {key: value if isinstance(value, timedelta) else plain(value) for key, value in given.items()}
    refuse(in_config({key: value for key, value in values.items() if key not in _ELSEWHERE}), python=True)
    for key in given:
        if key not in known:
            nested = [f'Use {group}={{"{key}": ...}}.' for group, keys in known.items() if _holds(keys, key)]
            hint = _ELSEWHERE.get(key) or (nested[0] if nested else suggest(key, [*known, *others]))
            raise InputError(f"Unknown argument '{key}'. {hint}")
    return overlaid(config, values)


def overlaid(config: Config, changes: Config) -> Config:
    """A group of keys, such as `checkpoint`, keeps those that `changes` does not name."""
    known, merged = defaults(), plain(config)
    for key, value in changes.items():
        grouped = isinstance(known.get(key), dict) and known[key] and isinstance(value, dict)
        merged[key] = merged[key] | value if grouped and isinstance(merged.get(key), dict) else value
    return merged


def _holds(group: Any, key: str) -> bool:
    return isinstance(group, dict) and key in group
