"""TensorBoard event files in which each step stands once, however often the run was resumed."""

import io
import os
import struct
import time
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from trainctl.core.hooks import Logger
from trainctl.storage.files import append, retrying, sync

_HEADER, _FOOTER = 12, 4  # bytes around a record: its length and two checksums


class TensorBoardLogger(Logger):
    """Writes records itself: torch's `SummaryWriter` queues them in a thread, where a kill would lose some."""

    def start(self, folder: Path, config: dict[str, Any], step: int) -> None:
        folder = folder / "tensorboard"
        retrying(lambda: folder.mkdir(exist_ok=True), folder)
        earlier = sorted(folder.glob("events.out.tfevents.*"))
        self._written = {(step, tag) for path in earlier for tag in _cut_after(path, step)}
        # TensorBoard reads the files in the order of their names, and the next machine's clock may be behind.
        stamps = [int(stamp) for path in earlier if (stamp := path.name.split(".")[3]).isdecimal()]
        self._path = folder / f"events.out.tfevents.{max([int(time.time()), *stamps])}.{len(earlier):04}"
        self._write(Event(file_version="brain.Event:2"))
        if earlier:  # tells a TensorBoard that is already open to forget the steps that were cut
            self._write(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))

    def log(self, metrics: dict[str, float], step: int) -> None:
        values = [
            Summary.Value(tag=tag, simple_value=float(metrics[tag]))
            for tag in metrics
            if (step, tag) not in self._written
        ]
        if values:
            self._write(Event(step=step, summary=Summary(value=values)))

    def flush(self) -> None:
        retrying(lambda: sync(self._path), self._path)

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        record = io.BytesIO()
        RecordWriter(record).write(event.SerializeToString())
        retrying(lambda: append(self._path, record.getvalue()), self._path)


def _cut_after(path: Path, step: int) -> set[str]:
    """Drop the events after `step`, and half a record left by a kill. Returns the tags that `step` itself has."""
    data, end, tags = path.read_bytes(), 0, set()
    while end + _HEADER <= len(data):
        size = struct.unpack_from("<Q", data, end)[0]
        if not size or end + _HEADER + size + _FOOTER > len(data):
            break
        try:
            event = Event.FromString(data[end + _HEADER : end + _HEADER + size])
        except DecodeError:
            break
        if event.step > step and not event.HasField("session_log"):  # the test split's scores may follow that
            break
        if event.step == step:
            tags |= {value.tag for value in event.summary.value}
        end += _HEADER + size + _FOOTER
    if end < len(data):
        os.truncate(path, end)
    return tags
