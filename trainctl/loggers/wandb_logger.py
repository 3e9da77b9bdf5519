"""Weights & Biases. This side only writes files: `wandb` itself runs in `wandb_sender`'s process."""

import hashlib
import io
import json
import math
import os
import re
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image

from trainctl.core.duration import Duration
from trainctl.core.hooks import Logger
from trainctl.loggers.viewing import wandb_sync_command
from trainctl.loggers.wandb_spool import Line, Spool
from trainctl.runtime import signals
from trainctl.storage.files import append, cause, sync
from trainctl.storage.run import read_summary, same_folder
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log
from trainctl.utils.secrets import redact

HURRIED_SECONDS = 10
"""The wait for a run that was stopped or has failed, which a scheduler or its other ranks are about to kill."""

_SCORES = ("train/", "val", "test", "lr")


class WandbLogger(Logger):
    """One W&B run for a run's folder, however often it is resumed."""

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        group: str | None = None,
        name: str | None = None,
        tags: Sequence[str] = (),
        config: dict[str, Any] | None = None,
        offline: bool = False,
        checkpoints: bool = False,
        timeout: Duration | str = "1min",
    ) -> None:
        self.check_config(project=project, tags=tags, timeout=timeout)
        self.project, self.entity, self.group, self.name, self.tags = project, entity, group, name, list(tags)
        self.config, self.offline, self.checkpoints = config or {}, offline, checkpoints
        self.timeout = Duration.parse(timeout)

    @staticmethod
    def check_config(project: Any = None, tags: Any = (), timeout: Any = "1min", **_: Any) -> None:
        """W&B would refuse these too, but only once training had begun."""
        if project is not None and not re.fullmatch(r"[^/\\#?%:]{1,128}", str(project)):
            raise InputError(
                f"'logger.wandb.project' is '{project}', but takes 1 to 128 characters and none of / \\ # ? % :. "
                "A team goes in 'logger.wandb.entity'."
            )
        if isinstance(tags, str) or not all(0 < len(str(tag)) <= 64 for tag in tags):
            raise InputError(
                "'logger.wandb.tags' must be a list, such as [baseline,small], of 1 to 64 characters each."
            )
        if (wait := Duration.parse(timeout)).unit != "sec" or not 0 < wait.value <= 86_400:
            raise InputError(f"'logger.wandb.timeout' is {wait}, but must be a time up to 24hr, such as 30sec or 5min.")

    def start(self, folder: Path, config: dict[str, Any], step: int) -> None:
        self._spool, self._sender, self._broken = Spool(folder.absolute()), None, False
        self._pending: Line | None = None  # media wait for the metrics of their step, to share a row with them
        self._known: dict[int, Line] = {}  # what W&B has been given for the steps that may come again
        self._index, self._step = 0, step
        # The other ranks wait for this one at the end, and only so long.
        timeout = config.get("distributed", {}).get("timeout") if torch.distributed.is_initialized() else None
        self._patience = Duration.parse(timeout).value / 2 if timeout else math.inf
        if os.environ.get("WANDB_MODE") == "disabled":
            self._broken = True
            return
        with self._guarded():
            self._spool.media.mkdir(parents=True, exist_ok=True)
            self._path = self._spool.after(max(self._spool.attempts(), default=None))
            job = self._job(config, step)
            for row in self._spool.rows(self._path):
                self._index = row["index"] + 1
                if row["step"] >= step:
                    self._known.setdefault(row["step"], {}).update(row["values"])
            self._append({"job": job})
            self._sender = _start_sender(self._path)
            self._listener = threading.Thread(target=self._listen, daemon=True, name="trainctl-wandb")
            self._listener.start()

    def log(self, metrics: dict[str, float], step: int) -> None:
        values = {name: value if type(value) is int else float(value) for name, value in metrics.items()}
        known = self._known.get(step, {})
        # A step that a resume repeats exactly is not sent twice. One that comes out differently is, as W&B drops none.
        if all(
            repr(known.get(name, value)) == repr(value) for name, value in values.items() if name.startswith(_SCORES)
        ):
            values = {name: value for name, value in values.items() if name not in known}
        self._add(values, step)
        self._commit()

    def log_images(self, name: str, images: Sequence[Image], captions: Sequence[str], step: int) -> None:
        if images and not self._broken:
            with self._guarded():
                files = [self._store(image) for image in images]
                self._add_media(name, {"images": files, "captions": [redact(each) for each in captions]}, step)

    def log_text(self, name: str, text: str, step: int) -> None:
        self._add_media(f"{name}/text", {"text": redact(text)}, step)

    def flush(self) -> None:
        self._commit()
        if not self._broken:
            with self._guarded():
                sync(self._path)

    def close(self, status: str) -> None:
        if self._sender is None:
            return
        self._commit()
        summary = read_summary(self._spool.run) or {}
        ending = {key: summary.get(key) for key in ("best", "stop_reason", "best_checkpoint", "last_checkpoint")}
        self._append({"ending": ending | {"status": status}})
        # The sender keeps to `timeout` by itself, and needs nothing more from this process.
        began, hurried, told = time.monotonic(), None, False
        while not self._broken and self._listener.is_alive():
            self._listener.join(0.1)
            if hurried is None and (status != "finished" or signals.received()):
                hurried = time.monotonic()
            late = time.monotonic() - began > self._patience
            if late or (hurried is not None and time.monotonic() - hurried > HURRIED_SECONDS):
                log.info("W&B is slow, and is left to finish in the background.")
                return
            if not told and hurried is None and time.monotonic() - began > HURRIED_SECONDS:
                told = True
                log.info("Waiting for W&B to take the rest. The run is saved.")

    def _job(self, config: dict[str, Any], step: int) -> Line:
        folder, summary = self._spool.run, read_summary(self._spool.run) or {}
        run_id = summary.get("run_id") or uuid.uuid4().hex[:12]
        wandb_id, before = run_id, next(reversed(self._spool.jobs()), None)
        if before and not same_folder(home := Path(before["folder"]), folder) and _holds(home, run_id):
            wandb_id = uuid.uuid4().hex[:12]  # a copy, which must not write into the original's run
        elif before:
            wandb_id = before["id"]
        sweep = _label(folder.parent, config) if (folder.parent / "sweep.json").is_file() else None
        name = self.name or os.environ.get("WANDB_NAME")
        origin = {"branched_from": summary["branched_from"]} if summary.get("branched_from") else {}
        job = {
            "id": wandb_id,
            "project": self.project,
            "entity": self.entity,
            "group": self.group or os.environ.get("WANDB_RUN_GROUP") or sweep,
            "name": f"{name or sweep}/{folder.name}" if sweep else name or _label(folder, config),
            "tags": self.tags,
            "config": config | origin | self.config,
        }
        own = {"offline": self.offline, "checkpoints": self.checkpoints, "timeout": self.timeout.value}
        return _redacted(job) | own | {"folder": str(folder), "step": step, "pid": os.getpid()}

    def _add_media(self, name: str, media: Line, step: int) -> None:
        if self._known.get(step, {}).get(name) != media:
            self._add({name: media}, step)

    def _add(self, values: Line, step: int) -> None:
        if self._pending and self._pending["step"] != step:
            self._commit()
        if values:
            self._pending = self._pending or {"step": step, "values": {}}
            self._pending["values"] |= values

    def _commit(self) -> None:
        row, self._pending = self._pending, None
        if row:
            index = max(self._index, row["step"])
            self._append({"index": index, **row})
            self._index = index + 1
            if row["step"] != self._step:
                self._known.pop(self._step, None)
                self._step = row["step"]
            self._known.setdefault(row["step"], {}).update(row["values"])

    def _store(self, image: Image) -> str:
        (image if image.mode in ("L", "RGB", "RGBA") else image.convert("RGB")).save(png := io.BytesIO(), "PNG")
        name = f"{hashlib.sha256(png.getvalue()).hexdigest()[:20]}.png"
        if not (path := self._spool.media / name).exists() or path.stat().st_size != png.tell():
            path.write_bytes(png.getvalue())
        return name

    def _append(self, line: Line) -> None:
        if not self._broken:
            with self._guarded():
                append(self._path, json.dumps(line, default=str).encode() + b"\n")

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._broken = True
            log.warning(f"W&B gets no more of this run: {cause(error)}, in {self._spool.folder}.")

    def _listen(self) -> None:
        sender, warned = self._sender, False
        assert sender and sender.stdout
        with sender:
            for text in sender.stdout:
                kind, _, detail = text.strip().partition(" ")
                keep = f"To upload it:\n  {wandb_sync_command(self._spool.run)}"
                if kind == "online":
                    log.info(f"W&B: {detail}")
                elif kind == "offline" and not warned:
                    log.info(f"W&B records this run offline. {keep}")
                elif kind == "trouble":
                    warned = True
                    log.warning(f"W&B {detail} Training is not affected, and the run is recorded offline. {keep}")
                elif kind == "stop" and signals.deferring() and callable(signal.getsignal(signal.SIGTERM)):
                    log.info("The run was stopped from its W&B page.")
                    os.kill(os.getpid(), signal.SIGTERM)
        if sender.returncode:
            say = log.info if warned else log.warning
            say(f"W&B could not record the run offline. See {self._spool.folder / 'sender.log'}. A resume tries again.")


def _start_sender(attempt: Path) -> subprocess.Popen[str]:
    """With no terminal and none of our streams, so that it can neither prompt nor keep a pipe from closing."""
    root = str(Path(__file__).parents[2])
    code = f"import sys; sys.path.append({root!r}); from trainctl.loggers.wandb_sender import main; main()"
    with (attempt.parent / "sender.log").open("ab") as errors, signals.blocked():
        return subprocess.Popen(
            [sys.executable, "-P", "-c", code, str(attempt)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
            encoding="utf-8",
            errors="replace",
        )


def _holds(folder: Path, run_id: str) -> bool:
    with suppress(InputError):
        return (read_summary(folder) or {}).get("run_id") == run_id
    return False


def _label(folder: Path, config: dict[str, Any]) -> str:
    """A default folder is named only after the time."""
    return f"{folder.parent.name}-{folder.name}" if folder.parent.name == config.get("name") else folder.name


def _redacted(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _redacted(value) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [_redacted(value) for value in node]
    return redact(node) if isinstance(node, str) else node
