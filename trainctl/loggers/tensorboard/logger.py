"""TensorBoard event files in which each step appears once, however often the run was resumed."""

import os
import struct
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from PIL.Image import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary

from trainctl.core.hooks import Logger
from trainctl.loggers.tensorboard import summaries
from trainctl.loggers.tensorboard.records import FOOTER, HEADER, framed
from trainctl.storage.files import append, cause, retrying, sync
from trainctl.storage.run import read_summary
from trainctl.utils.messages import log

# TensorBoard keeps the first hyper-parameters that it reads, so they have a file that each resume replaces.
_HYPERPARAMETERS = "events.out.tfevents.0000000000.hparams"


class TensorBoardLogger(Logger):
    """A logger that writes event files to the run's `tensorboard/` folder.

    Each step appears once across resumes. The logger writes the records itself, since torch's `SummaryWriter` queues
    them in a thread, where a kill would lose some.

    The HParams tab has a row for each run, and a column for each key that is not null. That tab shows last values, so
    the best score is also written as a metric of its own, such as `best/val/accuracy`. Stopped runs have the status
    Unknown. Restart TensorBoard to see settings that a resume changed. Letters outside ASCII are percent-encoded, since
    the tab's filters would otherwise hide the run.
    """

    def start(self, folder: Path, config: dict[str, Any], step: int) -> None:
        self._run = folder
        folder = folder / "tensorboard"
        retrying(lambda: folder.mkdir(exist_ok=True), folder)
        earlier = sorted(path for path in folder.glob("events.out.tfevents.*") if path.name != _HYPERPARAMETERS)
        self._step = step
        self._tags = {tag for path in earlier for tag in _truncate_after(path, step)}  # already written for `_step`
        if config:
            values = [summaries.hyperparameters_value(config)]
            records = _record(Event(file_version="brain.Event:2")) + _record(Event(summary=Summary(value=values)))
            retrying(lambda: (folder / _HYPERPARAMETERS).write_bytes(records), folder / _HYPERPARAMETERS)
        # TensorBoard reads the files in the order of their names, and the next machine's clock may be behind.
        stamps = [path.name.split(".")[3] for path in earlier]
        timestamp = max([int(time.time()), *(int(stamp) for stamp in stamps if stamp.isdecimal())])
        self._path = folder / f"events.out.tfevents.{timestamp}.{len(earlier):04}"
        self._write(Event(file_version="brain.Event:2"))
        # From its second time on, this tells a TensorBoard that is already open to forget the steps that were cut.
        self._write(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))

    def log(self, metrics: dict[str, float], step: int) -> None:
        self._add([Summary.Value(tag=tag, simple_value=float(metrics[tag])) for tag in metrics], step)

    def log_images(self, name: str, images: Sequence[Image], captions: Sequence[str], step: int) -> None:
        if images:
            self._add([summaries.images_value(name, images, captions)], step)

    def log_text(self, name: str, text: str, step: int) -> None:
        self._add([summaries.text_value(f"{name}/text", text)], step)  # a tag belongs to one tab

    def flush(self) -> None:
        retrying(lambda: sync(self._path), self._path)

    def close(self, status: str) -> None:
        if values := summaries.ending_values(status, (read_summary(self._run) or {}).get("best")):
            try:
                append(self._path, _record(Event(step=self._step, summary=Summary(value=values))))
            except OSError as error:  # a full disk may be why the run is ending
                log.warning(f"Could not write {self._path}: {cause(error)}.")

    def _add(self, values: list[Summary.Value], step: int) -> None:
        if step != self._step:
            self._step = step
            self._tags = set()
        if values := [value for value in values if value.tag not in self._tags]:
            self._write(Event(step=step, summary=Summary(value=values)))
            self._tags.update(value.tag for value in values)

    def _write(self, event: Event) -> None:
        record = _record(event)
        retrying(lambda: append(self._path, record), self._path)


def _record(event: Event) -> bytes:
    event.wall_time = time.time()
    return framed(event.SerializeToString())


def _truncate_after(path: Path, step: int) -> set[str]:
    """Drop the events after `step`, the ending, and a record cut by a kill. Return the tags that `step` has."""
    size = path.stat().st_size
    end = 0
    tags: set[str] = set()
    with path.open("rb") as file:  # with images it can be too large to read whole
        while end + HEADER <= size:
            length = struct.unpack_from("<Q", file.read(HEADER))[0]
            if not length or end + HEADER + length + FOOTER > size:
                break
            try:
                event = Event.FromString(file.read(length + FOOTER)[:length])
            except DecodeError:
                break
            # The test split's scores may follow a session log.
            if (event.step > step and not event.HasField("session_log")) or summaries.is_ending(event.summary):
                break
            if event.step == step:
                tags |= {value.tag for value in event.summary.value}
            end += HEADER + length + FOOTER
    if end < size:
        os.truncate(path, end)
    return tags
