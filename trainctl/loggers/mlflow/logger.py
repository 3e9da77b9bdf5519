"""Logging to MLflow, by way of a journal in the run's folder and a process that uploads it."""

import base64
import io
import os
import shlex
import sys
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL.Image import Image

from trainctl.core.duration import Duration
from trainctl.core.hooks import Logger
from trainctl.loggers.mlflow.journal import Journal
from trainctl.loggers.mlflow.process import UploadProcess
from trainctl.loggers.mlflow.store import tracking_uri_of
from trainctl.loggers.remote import check_timeout, is_copy, longest_wait, run_name, sweep_name
from trainctl.loggers.sample_files import one_picture
from trainctl.storage.files import retrying, to_yaml
from trainctl.storage.run import read_summary
from trainctl.utils.commands import display_path
from trainctl.utils.errors import RunError
from trainctl.utils.extras import require_installed
from trainctl.utils.messages import log
from trainctl.utils.secrets import redact
from trainctl.utils.text import printable
from trainctl.utils.tree import map_leaves


class MLflowLogger(Logger):
    """A logger that keeps one MLflow run for a run's folder, however often it is resumed.

    Training only appends to `mlflow/journal.jsonl`. Another process uploads that about once a second, and retries every
    10 seconds in an outage. The library is not imported in the run's process, where it could hang a step or draw from
    the global `random`. So `mlflow.active_run()` is None in your own code.

    - The config becomes parameters and the artifact `config.yaml`. A key that a resume changes becomes the tag
      `changed.KEY`, since a parameter keeps its first value.
    - Images and text become artifacts. Checkpoints are not uploaded. A SQLite store keeps its artifacts in
      `mlartifacts/` beside it.
    - The tags `trainctl.run_id`, `trainctl.sweep` and `trainctl.branched_from` identify a run. A copy that is resumed
      while the original is in place starts a new run, with the whole history.
    - The status is `FINISHED`, `FAILED`, or `KILLED` after a stop signal. After `kill -9` it stays `RUNNING`.
    - Values that a resume repeats exactly are not sent again. Others, such as timings, appear twice.
    - A character that MLflow refuses in a name becomes `_`, and a value is cut at 5,000 characters.

    `MLFLOW_DISABLE_TELEMETRY` is true unless you set it.

    Args:
        tracking_uri: A server or a database. By default `MLFLOW_TRACKING_URI`, else `mlflow.db` in the project.
        experiment: By default `MLFLOW_EXPERIMENT_NAME`, else the job's `name`.
        name: The run's name in MLflow. By default that of its folder.
        timeout: How long the end of the run waits for the upload.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        name: str | None = None,
        timeout: Duration | str = "1min",
    ) -> None:
        self.check_config(timeout=timeout)
        self.tracking_uri = tracking_uri
        self.experiment = experiment
        self.name = name
        self.timeout = Duration.parse(timeout)

    @staticmethod
    def check_config(timeout: Any = "1min", **_: Any) -> None:
        """Raise `InputError` if the library is missing, or for a `timeout` that is not a time."""
        require_installed("mlflow", "experiments")
        check_timeout(timeout, "logger.mlflow.timeout")

    def start(self, folder: Path, config: dict[str, Any], step: int) -> None:
        self._folder = folder.absolute()
        self._journal = Journal(self._folder)
        retrying(self._journal.prepare, self._journal.path)
        self._logged = self._logged_from(step)
        self._step = step
        self._seconds = min(self.timeout.value, longest_wait(config))
        self._uri = tracking_uri_of(self.tracking_uri, Path(config.get("project_dir") or Path.cwd()))

        summary = read_summary(self._folder) or {}
        identity = self._identity(config, summary.get("run_id") or uuid.uuid4().hex[:12])
        retrying(lambda: self._journal.update_identity(**identity), self._journal.path.parent)
        description = {
            "name": run_name(self._folder, config, self.name),
            "config": config,
            "tags": {
                "trainctl.folder": str(self._folder),
                "trainctl.sweep": sweep_name(self._folder, config),
                "trainctl.branched_from": summary.get("branched_from"),
                "mlflow.source.git.commit": summary.get("git_commit"),
            },
        }
        description = map_leaves(lambda leaf: redact(leaf) if isinstance(leaf, str) else leaf, description)
        self._journal.add("start", **description)
        self._add_text("config.yaml", to_yaml(description["config"]))
        self._upload = UploadProcess(self._folder, self._uri)

    def log(self, metrics: dict[str, float], step: int) -> None:
        # MLflow cannot take rows back, so what a resume repeats exactly is not sent again.
        values = {name: float(value) for name, value in metrics.items()}
        new = {name: value for name, value in values.items() if (step, name, repr(value)) not in self._logged}
        self._step = step
        if new:
            self._journal.add("metrics", step=step, values=new)

    def log_images(self, name: str, images: Sequence[Image], captions: Sequence[str], step: int) -> None:
        if images:
            png = io.BytesIO()
            one_picture(images, [redact(caption) for caption in captions]).save(png, "PNG")
            self._add_artifact(f"{name}/step-{step:06}.png", png.getvalue())

    def log_text(self, name: str, text: str, step: int) -> None:
        self._add_text(f"{name}/text/step-{step:06}.txt", text)

    def flush(self) -> None:
        self._journal.flush()

    def close(self, status: str) -> None:
        try:
            summary = read_summary(self._folder) or {}
            best = summary.get("best") or {}
            if best.get("value") is not None:
                values = {f"best/{best['metric']}": best["value"], "best/step": best["step"]}
                self._journal.add("metrics", retries=0, step=self._step, values=values)
            self._journal.add("end", retries=0, status=status)
        except RunError as error:  # a full disk may be why the run is ending
            log.warning(str(error))
        finally:
            pointer = self._upload.finish(self._seconds, urgent=status != "finished")
        if pointer is None:
            pointer = self._upload_command()
            log.warning(f"MLflow lacks some of this run. To upload it: {printable(pointer)}")
        with suppress(OSError):
            self._journal.update_identity(pointer=pointer)

    def _logged_from(self, step: int) -> set[tuple[int, str, str]]:
        """Return the step, name and value of each metric that an earlier start logged at `step` or later."""
        records = (record.fields for record in self._journal.records())
        rows = (row for row in records if row["kind"] == "metrics" and row["step"] >= step)
        return {(row["step"], name, repr(value)) for row in rows for name, value in row["values"].items()}

    def _identity(self, config: dict[str, Any], run_id: str) -> dict[str, str]:
        """Return what says which MLflow run this is. A moved run keeps it, and a copy gets its own."""
        previous = self._journal.read_identity()
        if is_copy(self._folder, Path(previous.get("folder", self._folder)), run_id):
            previous["id"] = uuid.uuid4().hex[:12]
        store = redact(self._uri)
        if previous.get("store", store) != store:
            change = printable(f"This run has logged to {previous['store']}, and now logs to {store}")
            log.warning(f"{change}, which gets its whole history. Set MLFLOW_TRACKING_URI to choose.")
        # A resume from a shell without MLFLOW_EXPERIMENT_NAME stays in its experiment.
        default = previous.get("experiment") or os.environ.get("MLFLOW_EXPERIMENT_NAME") or config.get("name")
        return {
            "id": previous.get("id", run_id),
            "experiment": redact(self.experiment or default or "trainctl"),
            "folder": str(self._folder),
            "store": store,
            "pointer": self._upload_command(),
        }

    def _add_text(self, path: str, text: str) -> None:
        self._add_artifact(path, redact(text).encode(errors="backslashreplace"))

    def _add_artifact(self, path: str, content: bytes) -> None:
        self._journal.add("artifact", path=path, content=base64.b64encode(content).decode())

    def _upload_command(self) -> str:
        """Return the command that uploads the journal. A URI that holds a secret is left to the environment."""
        program = shlex.join([sys.executable, "-m", "trainctl.loggers.mlflow", display_path(self._folder)])
        uri = shlex.quote(self._uri) if redact(self._uri) == self._uri else "..."
        return program if self._uri == os.environ.get("MLFLOW_TRACKING_URI") else f"MLFLOW_TRACKING_URI={uri} {program}"
