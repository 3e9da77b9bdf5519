"""Reading run folders as a user would, with safetensors, json, csv and TensorBoard."""

import csv
import hashlib
import json
from pathlib import Path

import torch
from safetensors.torch import load_file


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def rows(run):
    with Path(run, "metrics.csv").open(newline="") as file:
        return [{name: float(cell) for name, cell in row.items() if cell} for row in csv.DictReader(file)]


def column(run, name):
    """Values by step."""
    return {int(row["step"]): row[name] for row in rows(run) if name in row}


def checkpoints(run):
    return sorted(path.name for path in Path(run, "checkpoints").glob("step-*"))


def tensors(run, stem="model", which="last"):
    folder = Path(run, summary(run)[f"{which}_checkpoint"])
    pieces = {}
    for path in sorted(folder.glob(f"{stem}*.safetensors")):  # shard files sort by rank
        for name, value in load_file(path).items():
            pieces.setdefault(name, []).append(value)
    return {name: values[0] if len(values) == 1 else torch.cat(values) for name, values in pieces.items()}


def events(run):
    """Every scalar in the event files, as (step, tag, value), with nothing purged."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    found = (
        event
        for path in sorted(Path(run, "tensorboard").iterdir())
        for event in LegacyEventFileLoader(str(path)).Load()
    )
    values = ((event.step, value) for event in found for value in event.summary.value)
    return [(step, value.tag, value.simple_value) for step, value in values if value.HasField("simple_value")]


def assert_close(first, second, tolerance=0.0):
    torch.testing.assert_close(first, second, atol=tolerance, rtol=0)


def assert_same_ending(first, second):
    """Bit for bit: weights, training state, the best checkpoint, and all that was logged."""
    for stem, which in (("model", "last"), ("state", "last"), ("model", "best")):
        assert tensors(first, stem, which), f"{first} has no {stem} tensors"
        assert_close(tensors(first, stem, which), tensors(second, stem, which))
    for key in ("status", "step", "epoch", "best", "metrics", "stop_reason", "skipped_steps"):
        assert summary(first)[key] == summary(second)[key], key
    assert Path(summary(first)["best_checkpoint"]).name == Path(summary(second)["best_checkpoint"]).name
    assert Path(first, "metrics.csv").read_text() == Path(second, "metrics.csv").read_text()
    assert events(first) == events(second)


def edit_checkpoint(folder, name, change):
    """Change one of a checkpoint's text files as its sender could, with a manifest that vouches for it."""
    file, manifest = Path(folder, name), json.loads(Path(folder, "manifest.json").read_text())
    file.write_text(change(file.read_text()))
    manifest["files"][name] = {"bytes": file.stat().st_size, "sha256": hashlib.sha256(file.read_bytes()).hexdigest()}
    Path(folder, "manifest.json").write_text(json.dumps(manifest))
