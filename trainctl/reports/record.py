"""A sweep's folder: `sweep.json`, a run folder per trial, and in `logs/` what each trial printed and how it ended."""

import copy
import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from trainctl import __version__
from trainctl.config.groups import Config
from trainctl.core import schema
from trainctl.core.info import SplitBy
from trainctl.storage.checkpoint import refuse_newer
from trainctl.storage.files import FORMAT, cause, retrying, write_atomically
from trainctl.storage.run import SWEEP, read_summary, sweep_split_by
from trainctl.utils.errors import InputError

LOGS = "logs"


@dataclass
class Trial:
    name: str  # of its run folder
    overrides: list[str]  # with which `trainctl fit` runs the same job alone
    config: dict[str, Any]  # validated; `job_of` adds where it goes
    values: dict[str, str] = field(default_factory=dict)  # what tells it from the others, as one would type it

    def __post_init__(self) -> None:
        if not re.fullmatch(r"trial-[0-9]+", self.name):
            raise InputError(f"'{self.name}' is not the name of a trial.")
        if not isinstance(self.config.get("checkpoint"), dict):
            raise InputError(f"{self.name} has no whole config.")


@dataclass
class Record:
    kind: Literal["grid", "tune"]
    project_dir: str
    settings: dict[str, Any] = field(default_factory=dict)  # the `sweep` keys
    launcher: dict[str, Any] = field(default_factory=dict)  # its Hydra `name` and `settings`; empty for our own
    trials: list[Trial] = field(default_factory=list)
    # Only a search has these.
    overrides: list[str] = field(default_factory=list)  # that all its trials share
    space: list[str] = field(default_factory=list)  # as overrides
    sample: dict[str, Any] = field(default_factory=dict)  # the config at the space's first corner
    seconds: float = 0.0
    split_by: SplitBy = "content"  # how its trials choose their hold-out

    def __post_init__(self) -> None:
        if self.launcher and (type(self.launcher.get("name")), type(self.launcher.get("settings"))) != (str, dict):
            raise InputError("'launcher' lacks its name or its settings.")

    def next_name(self) -> str:
        return f"trial-{len(self.trials):03}"

    def save(self, folder: Path) -> None:
        text = json.dumps({"format": FORMAT, "version": __version__, **_keyed(asdict(self))}, indent=1) + "\n"
        retrying(lambda: write_atomically(folder / SWEEP, text), folder / SWEEP)


def is_sweep(folder: Path) -> bool:
    return os.path.isfile(folder / SWEEP)  # noqa: PTH113  (it never raises)


def read_record(folder: Path) -> Record:
    try:
        stored = json.loads((folder / SWEEP).read_bytes(), object_hook=_unkeyed)
        if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
            raise ValueError("it is not trainctl's record of a sweep")
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"Cannot read {folder / SWEEP}: {cause(error)}.") from None
    refuse_newer(stored["format"], folder)
    stored["split_by"] = sweep_split_by(folder)
    try:
        return schema.load(Record, {key: value for key, value in stored.items() if key in Record.__annotations__})
    except InputError as error:
        raise InputError(f"{folder / SWEEP} is damaged: {error}") from None


def job_of(folder: Path, trial: Trial) -> Config:
    """The trial's config, with its own places."""
    config: Config = copy.deepcopy(trial.config) | {"output_dir": str(folder / trial.name)}
    if shared := config["checkpoint"]["dir"]:
        config["checkpoint"]["dir"] = f"{shared.rstrip('/')}/{trial.name}"
    return config


def log_file(folder: Path, name: str, suffix: str = "log") -> Path:
    return folder / LOGS / f"{name}.{suffix}"


def write_note(folder: Path, name: str, status: str, error: str | None = None) -> None:
    """Say what the trial's own summary cannot: that it died before it had one, or that it is to run again."""
    note = {"status": status, "error": error, "summary": _mark(read_summary(folder / name))}
    write_atomically(log_file(folder, name, "json"), json.dumps(note))


def read_note(folder: Path, name: str) -> dict[str, Any]:
    """Empty if there is none, or if the run has moved on since, as when it was resumed by itself."""
    try:
        note = json.loads(log_file(folder, name, "json").read_bytes())
    except (OSError, ValueError):
        return {}
    current = isinstance(note, dict) and note.get("summary") == _mark(read_summary(folder / name))
    return note if current else {}


def _keyed(node: Any) -> Any:
    """JSON would turn a config's keys into text, so a mapping with other keys is stored in pairs."""
    if isinstance(node, list):
        return [_keyed(item) for item in node]
    if not isinstance(node, dict):
        return node
    plain = all(isinstance(key, str) and key != "$dict" for key in node)
    pairs = [(key, _keyed(value)) for key, value in node.items()]
    return dict(pairs) if plain else {"$dict": pairs}


def _unkeyed(node: dict[str, Any]) -> dict[Any, Any]:
    return dict(node["$dict"]) if "$dict" in node else node


def _mark(summary: dict[str, Any] | None) -> list[Any] | None:
    return [summary["status"], summary.get("step")] if summary else None
