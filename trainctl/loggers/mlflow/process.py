"""The process that uploads a run's journal while it trains, and the run's handle on it.

The run writes a byte to its standard input when it has ended. It writes lines back, each starting with its kind.
"""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from trainctl.loggers.mlflow.upload import Uploader
from trainctl.loggers.remote import URGENT_SECONDS
from trainctl.runtime import signals
from trainctl.storage.files import cause
from trainctl.utils.messages import FILE_ONLY, log
from trainctl.utils.secrets import redact
from trainctl.utils.text import printable

_START = (
    "import sys; sys.path.append(sys.argv[1]); from trainctl.loggers.mlflow.process import follow; follow(sys.argv[2])"
)
_LOCATION = "trainctl-location"
_WARNING = "trainctl-warning"
_POLL_SECONDS = 1
_RETRY_SECONDS = 10
_LAST_ATTEMPTS = 3  # once the run has ended
_MAX_MESSAGE = 400


class UploadProcess:
    """A process that uploads the journal of the run in `folder` to the store `uri`. It starts at once."""

    def __init__(self, folder: Path, uri: str) -> None:
        self._location: str | None = None
        with signals.blocked():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(Path(__file__).parents[3]), str(folder)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,  # it must not write across the progress bar, or write a secret
                stderr=subprocess.STDOUT,
                env=os.environ | {"MLFLOW_TRACKING_URI": uri, "PYTHONIOENCODING": "utf-8:backslashreplace"},
                process_group=0,
            )
        self._reader = threading.Thread(target=self._relay, daemon=True, name="trainctl-mlflow")
        self._reader.start()

    def finish(self, seconds: float, urgent: bool) -> str | None:
        """Give the upload up to `seconds`, and end it. Return where the run is in MLflow, if all has arrived."""
        process = self._process
        assert process.stdin is not None
        with suppress(OSError):
            os.write(process.stdin.fileno(), b"\n")
        started = time.monotonic()
        try:
            while process.poll() is None and time.monotonic() - started < seconds:
                if urgent or signals.received():
                    seconds = min(seconds, URGENT_SECONDS)
                time.sleep(0.02)
        finally:
            process.kill()
            process.wait()
            process.stdin.close()
        self._reader.join(URGENT_SECONDS)
        return self._location if process.returncode == 0 else None

    def _relay(self) -> None:
        """Log what the process says. The library's own output goes only to `train.log`."""
        assert self._process.stdout is not None
        warnings = set()
        with self._process.stdout as output:
            for line in output:
                text = printable(redact(line.decode(errors="replace").rstrip()))
                kind, _, message = text.partition(" ")
                if kind == _LOCATION:
                    self._location = message
                    log.info(f"MLflow: {message}")
                elif kind == _WARNING and message[:40] not in warnings:
                    warnings.add(message[:40])
                    log.warning(message if len(message) <= _MAX_MESSAGE else f"{message[:_MAX_MESSAGE]} ...")
                else:
                    log.info(text, extra=FILE_ONLY)


def follow(folder: str) -> None:
    """Upload the journal as it grows, retrying through any outage. Exit with 0 once all of the run has arrived."""
    signals.ignore()  # a scheduler signals every process of the job, and this one has the run's ending to send
    ended = threading.Event()
    threading.Thread(target=_watch_run, args=(ended,), daemon=True).start()
    uploader = None
    is_failing = False
    attempts_left = _LAST_ATTEMPTS
    while attempts_left:
        is_last = ended.is_set()
        try:
            if uploader is None:
                uploader = Uploader(Path(folder), os.environ["MLFLOW_TRACKING_URI"], lambda text: _say(_WARNING, text))
                _say(_LOCATION, uploader.location)
            uploader.upload()
        except Exception as error:
            if not is_failing:
                _say(_WARNING, f"MLflow failed. Training is not affected, and the upload is retried: {cause(error)}.")
            is_failing = True
            if is_last:
                attempts_left -= 1
                time.sleep(_POLL_SECONDS / 2)
            ended.wait(_RETRY_SECONDS)
            continue
        if is_last:
            return
        is_failing = False
        ended.wait(_POLL_SECONDS)
    sys.exit(1)


def _watch_run(ended: threading.Event) -> None:
    """Note when the run has ended, and exit if its process is gone."""
    while os.read(0, 1):
        ended.set()
    os._exit(1)


def _say(kind: str, message: str) -> None:
    print(kind, " ".join(message.splitlines()), flush=True)
