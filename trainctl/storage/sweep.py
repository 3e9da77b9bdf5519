"""A sweep's folder: `sweep.json`, a run folder per trial, and in `logs/` what each trial printed and how it ended."""

import copy
import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from trainctl import __version__
from trainctl.core import schema
from trainctl.core.info import SplitBy
from trainctl.storage.checkpoint import refuse_newer
from trainctl.storage.files import FORMAT, cause, retrying, write_atomically
from trainctl.storage.run import SWEEP, read_summary, sweep_split_by
from trainctl.utils.errors import InputError

LOGS = "logs"


@dataclass
class Trial:
    """One job of a sweep."""

    name: str  # the name of its run folder
    overrides: list[str]  # the arguments with which `trainctl fit` runs the same job alone
    config: dict[str, Any]  # validated; `trial_config` adds the output paths
    values: dict[str, str] = field(default_factory=dict)  # what distinguishes it from the others, in override syntax

    def __post_init__(self) -> None:
        if not re.fullmatch(r"trial-[0-9]+", self.name):
            raise InputError(f"'{self.name}' is not the name of a trial.")
        if not isinstance(self.config.get("checkpoint"), dict):
            raise InputError(f"{self.name} has an incomplete config.")


@dataclass
class SweepRecord:
    """The contents of `sweep.json`: everything needed to resume a sweep from its folder."""

    kind: Literal["grid", "tune"]
    project_dir: str
    settings: dict[str, Any] = field(default_factory=dict)  # the `sweep` keys
    launcher: dict[str, Any] = field(default_factory=dict)  # its Hydra `name` and `settings`; empty for our own
    trials: list[Trial] = field(default_factory=list)
    # Only a search has these.
    overrides: list[str] = field(default_factory=list)  # shared by all trials
    space: list[str] = field(default_factory=list)  # the search space, as overrides
    sample: dict[str, Any] = field(default_factory=dict)  # the config at the space's first corner
    seconds: float = 0.0  # time spent so far, which counts towards `sweep.timeout`
    split_by: SplitBy = "content"  # how the trials choose their hold-out

    def __post_init__(self) -> None:
        if self.launcher and (type(self.launcher.get("name")), type(self.launcher.get("settings"))) != (str, dict):
            raise InputError("'launcher' lacks its name or its settings.")

    def next_name(self) -> str:
        """Return the name for the next trial."""
        return f"trial-{len(self.trials):03}"

    def save(self, folder: Path) -> None:
        """Write `sweep.json` atomically."""
        text = json.dumps({"format": FORMAT, "version": __version__, **_encode_keys(asdict(self))}, indent=1) + "\n"
        retrying(lambda: write_atomically(folder / SWEEP, text), folder / SWEEP)


def is_sweep(folder: Path) -> bool:
    return os.path.isfile(folder / SWEEP)  # noqa: PTH113  (it never raises)


def read_record(folder: Path) -> SweepRecord:
    """Read and validate the folder's `sweep.json`."""
    try:
        stored = json.loads((folder / SWEEP).read_bytes(), object_hook=_decode_keys)
        if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
            raise ValueError("it is not trainctl's record of a sweep")
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"Cannot read {folder / SWEEP}: {cause(error)}.") from None
    refuse_newer(stored["format"], folder)
    stored["split_by"] = sweep_split_by(folder)
    fields = {key: value for key, value in stored.items() if key in SweepRecord.__annotations__}
    try:
        return schema.load(SweepRecord, fields)
    except InputError as error:
        raise InputError(f"{folder / SWEEP} is damaged: {error}") from None


def trial_config(folder: Path, trial: Trial) -> dict[str, Any]:
    """Return a copy of the trial's config, with its own output and checkpoint folders."""
    config: dict[str, Any] = copy.deepcopy(trial.config) | {"output_dir": str(folder / trial.name)}
    if shared_dir := config["checkpoint"]["dir"]:
        config["checkpoint"]["dir"] = f"{shared_dir.rstrip('/')}/{trial.name}"
    return config


def log_file(folder: Path, name: str, suffix: str = "log") -> Path:
    return folder / LOGS / f"{name}.{suffix}"


def write_trial_status(folder: Path, name: str, status: str, error: str | None = None) -> None:
    """Write a trial's status file in `logs/`.

    It records what the run's own summary cannot: that the trial died before it had one, or that it is to run again.
    """
    contents = {"status": status, "error": error, "summary": _summary_stamp(read_summary(folder / name))}
    write_atomically(log_file(folder, name, "json"), json.dumps(contents))


def read_trial_status(folder: Path, name: str) -> dict[str, Any]:
    """Read a trial's status file.

    The result is empty if there is no file, or if the run's summary has changed since the file was written, as when
    the run was resumed outside the sweep.
    """
    try:
        contents = json.loads(log_file(folder, name, "json").read_bytes())
    except (OSError, ValueError):
        return {}
    is_current = isinstance(contents, dict) and contents.get("summary") == _summary_stamp(read_summary(folder / name))
    return contents if is_current else {}


def _encode_keys(node: Any) -> Any:
    """Store each mapping with non-string keys as a list of pairs, since JSON would turn its keys into strings."""
    if isinstance(node, list):
        return [_encode_keys(item) for item in node]
    if not isinstance(node, dict):
        return node
    json_safe = all(isinstance(key, str) and key != "$dict" for key in node)
    pairs = [(key, _encode_keys(value)) for key, value in node.items()]
    return dict(pairs) if json_safe else {"$dict": pairs}


def _decode_keys(node: dict[str, Any]) -> dict[Any, Any]:
    return dict(node["$dict"]) if "$dict" in node else node


def _summary_stamp(summary: dict[str, Any] | None) -> list[Any] | None:
    return [summary["status"], summary.get("step")] if summary else None
