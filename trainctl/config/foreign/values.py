"""Carrying a foreign key's value over to our keys."""

import math
import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

from trainctl.config.groups import Config
from trainctl.core.settings import Settings

Spelling = dict[str, Any]
"""Overrides by dotted key. An empty one means that the setting can be left out."""

Carry = Callable[[Any, Config], Spelling]
"""From the value and the job's other top-level keys. It raises `ValueError` for a value that it cannot carry."""

ACCELERATORS = {"gpu|cuda": "cuda", "cpu": "cpu", "mps": "mps"}
PASSES = ("accumulate_grad_batches", "gradient_accumulation_steps", "grad_accum")
_PER_PASS = ("per_device_train_batch_size", "microbatch_size", "batch_size")
_DEVICES = ("gpus", "num_gpus", "num_processes", "nproc_per_node", "devices")


class Swept(NamedTuple):
    """A sweep as typed, and its values if they can be listed."""

    text: str
    values: list[Any] | None


def always(spelling: Spelling) -> Carry:
    return lambda value, job: spelling


def switch(on: Spelling, off: Spelling | None = None) -> Carry:
    """For true or false, and for a key that any other value turns on."""
    return lambda value, job: on if value else off or {}


def among(key: str, names: Mapping[str, Any]) -> Carry:
    """`names` maps a regular expression for their values to our value, or to a whole spelling."""

    def carry(value: Any, job: Config) -> Spelling:
        for pattern, ours in names.items():
            if re.fullmatch(pattern, str(value), re.IGNORECASE):
                return ours if isinstance(ours, dict) else {key: ours}
        raise ValueError(value)

    return carry


def limit(key: str) -> Carry:
    """Elsewhere, 0 or -1 turns a limit off."""
    return lambda value, job: {key: value if _number(value) > 0 else None}


def span(key: str, unit: str, unset: int | None = None) -> Carry:
    """A bare number in `unit`. As in Hugging Face's trainer, less than one step is a share of the run."""

    def carry(value: Any, job: Config) -> Spelling:
        if value == unset:
            return {}
        if isinstance(value, str):  # Composer's have their unit
            return {key: value}
        if _number(value) < 0 or (value == 0 and key != "scheduler.warmup"):
            raise ValueError(value)
        share = unit == "ba" and 0 < value < 1 and key != "max_duration"
        return {key: f"{value:.12g}{'dur' if share else unit}"}

    return carry


def wall_clock(key: str) -> Carry:
    """Lightning's DD:HH:MM:SS, timedelta or its arguments."""

    def carry(value: Any, job: Config) -> Spelling:
        if isinstance(value, str) and value.count(":") == 3:
            value = dict(zip(("days", "hours", "minutes", "seconds"), map(int, value.split(":")), strict=True))
        if isinstance(value, dict):
            value = timedelta(**value)
        if not isinstance(value, timedelta):
            return {key: value}
        hours, seconds = divmod(round(value.total_seconds()), 3600)
        terms = {"h": hours, "min": seconds // 60, "sec": seconds % 60}
        return {key: "".join(f"{count}{unit}" for unit, count in terms.items() if count)}

    return carry


def check_interval(value: Any, job: Config) -> Spelling:
    """In Lightning a whole number counts batches, and a float is a share of the epoch."""
    if isinstance(value, int | float):
        return span("eval_interval", "ep" if isinstance(value, float) else "ba")(value, job)
    return wall_clock("eval_interval")(value, job)


def strategy(key: str, steps: str) -> Carry:
    """Hugging Face's choice of epoch, steps or no, beside which the key `steps` says how many."""

    def carry(value: Any, job: Config) -> Spelling:
        by_steps = {} if job.get(steps) else "500ba"
        return among(key, {"epoch": "1ep", "steps": by_steps, "no|false|best": None})(value, job)

    return carry


def device(value: Any, job: Config) -> Spelling:
    kind, _, index = str(value).partition(":")
    return among("accelerator", ACCELERATORS)(kind, job) | ({"devices": [int(index)]} if index else {})


def devices(value: Any, job: Config) -> Spelling:
    if isinstance(value, str) and value != "auto":  # "2" is a count, and "0,1" or "1," a list
        value = [int(index) for index in value.split(",") if index.strip()] if "," in value else int(value)
    return {"devices": "auto" if value == -1 else value}


def gpus(value: Any, job: Config) -> Spelling:
    return {"accelerator": "cpu"} if value in (0, "0", []) else devices(value, job)


def accumulation(value: Any, job: Config) -> Spelling:
    return _whole_batch(_first_count(job, _PER_PASS, Settings.batch_size), _count(value), job)


def per_device(value: Any, job: Config) -> Spelling:
    return _whole_batch(_count(value), _first_count(job, PASSES, 1), job)


def betas(value: Any, job: Config) -> Spelling:
    return {"optimizer.betas": [_number(job.get("adam_beta1", 0.9)), _number(job.get("adam_beta2", 0.999))]}


def smoothing(value: Any, job: Config) -> Spelling:
    if not _number(value):
        return {}
    return {"+algorithm": ["label_smoothing"], "algorithm.label_smoothing.smoothing": value}


def grad_norm(value: Any, job: Config) -> Spelling:
    if value not in ("inf", math.inf) and _number(value) <= 0:
        return {}
    return {"+callback": ["grad_norm"], "callback.grad_norm.p": "inf" if value == math.inf else value}


def compiled(value: Any, job: Config) -> Spelling:
    mode = value.get("mode", "default") if isinstance(value, dict) else value
    return {"compile": True if mode == "default" else mode}


def metric(value: Any, job: Config) -> Spelling:
    """`val_loss` and `eval_loss` are `val/loss`."""
    if not isinstance(value, str) or not value:
        raise ValueError(value)
    split, _, name = value.replace("/", "_", 1).partition("_")
    if split not in ("train", "val", "eval") or not name:
        split, name = "val", value
    return {"monitor.metric": f"{'train' if split == 'train' else 'val'}/{'accuracy' if name == 'acc' else name}"}


def entries(group: str, known: tuple[str, ...]) -> Carry:
    def carry(value: Any, job: Config) -> Spelling:
        names = [name for name in (value if isinstance(value, list) else [value]) if name != "none"]
        if not set(names) <= set(known):
            raise ValueError(value)
        return {f"+{group}": names} if names else {}

    return carry


def _whole_batch(per_pass: int, passes: int, job: Config) -> Spelling:
    """Elsewhere the batch is one pass on one device, and the step is what devices and accumulation make of it."""
    if any(isinstance(job.get(key), Swept) for key in (*_PER_PASS, *PASSES, *_DEVICES)):
        raise ValueError(job)
    chosen = next((devices(job[name], job).get("devices") for name in _DEVICES if job.get(name)), 1)
    ranks = len(chosen) if isinstance(chosen, list) else chosen if isinstance(chosen, int) else 1
    total = per_pass * passes * ranks * _first_count(job, ("num_nodes",), 1)
    return {"batch_size": total} | ({"microbatch_size": per_pass} if passes > 1 else {})


def _number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(value)
    return value


def _count(value: Any) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(value)
    return value


def _first_count(job: Config, keys: tuple[str, ...], default: int) -> int:
    return next((job[key] for key in keys if type(job.get(key)) is int and job[key] > 0), default)
