"""Uploading a run's journal to MLflow.

The MLflow run has a tag that names the last record it got, so an upload goes on where any earlier one ended. A record
that is sent twice changes nothing, since its metrics carry the journal's own time.
"""

import base64
import getpass
import json
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainctl.loggers.mlflow.journal import Journal, Record
from trainctl.loggers.mlflow.store import open_client, sqlite_file
from trainctl.loggers.remote import path_safe
from trainctl.storage.files import cause
from trainctl.utils.dotted_keys import flatten
from trainctl.utils.errors import InputError

_ID = "trainctl.run_id"
_UPLOADED = "trainctl.uploaded"
_OWN_TAGS = "trainctl.own_tags"  # those that a resume may remove, unlike the ones that a user added in MLflow
_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
_RESERVED = re.compile(r"^(mlflow|trainctl|changed)\.")
_MAX_METRICS = 900  # in one request
_MAX_KEY = 250
_MAX_VALUE = 5000


class Uploader:
    """The connection of one journal to its MLflow run, which is created if the store has none.

    Args:
        folder: The run's folder.
        uri: The tracking store.
        warn: Gets a message about an artifact that the store refused.
    """

    def __init__(self, folder: Path, uri: str, warn: Callable[[str], None]) -> None:
        self._journal = Journal(folder)
        self._uri = uri
        self._warn = warn
        identity = self._journal.read_identity()
        if not (re.fullmatch(r"\w+", identity.get("id", "")) and identity.get("experiment")):
            raise InputError(f"{folder} is not a run with the mlflow logger.")
        self._client = open_client(uri)
        self._experiment_id = self._find_experiment(identity["experiment"])
        run = self._find_run(identity["id"])
        self._run_id = run.info.run_id
        uploaded = run.data.tags.get(_UPLOADED)
        self._offset = next((record.end for record in self._journal.records() if record.digest == uploaded), 0)

    @property
    def location(self) -> str:
        """The run's page on a server, or its id and its store."""
        if self._uri.startswith(("http://", "https://")):
            server = re.sub(r"://[^/]*@", "://", self._uri).rstrip("/")
            return f"{server}/#/experiments/{self._experiment_id}/runs/{self._run_id}"
        return f"run {self._run_id} in {self._uri}"

    def upload(self) -> None:
        """Send the records that the store lacks. After an error, another call goes on from there."""
        from mlflow.entities import Metric

        handlers = {"start": self._start, "artifact": self._artifact, "end": self._end}
        metrics: list[Any] = []
        record = None
        for record in self._journal.records(self._offset):
            fields = record.fields
            if fields["kind"] == "metrics":
                values = fields["values"].items()
                metrics += [Metric(_key(name), value, fields["time"], fields["step"]) for name, value in values]
            elif handler := handlers.get(fields["kind"]):
                handler(fields)
            if fields["kind"] != "metrics" or len(metrics) >= _MAX_METRICS:
                self._commit(metrics, record)
                metrics = []
        if record and metrics:
            self._commit(metrics, record)

    def _commit(self, metrics: list[Any], last: Record) -> None:
        """Send the metrics, and then mark the journal as uploaded up to the record `last`."""
        if metrics:
            self._client.log_batch(self._run_id, metrics)
        self._client.set_tag(self._run_id, _UPLOADED, last.digest)
        self._offset = last.end

    def _find_experiment(self, name: str) -> str:
        from mlflow.exceptions import MlflowException

        if experiment := self._client.get_experiment_by_name(name):
            return experiment.experiment_id
        database = sqlite_file(self._uri)
        artifacts = str(database.with_name("mlartifacts")) if database else None  # not wherever this process runs
        try:
            return self._client.create_experiment(name, artifacts)
        except MlflowException:
            if experiment := self._client.get_experiment_by_name(name):  # another trial of the sweep was faster
                return experiment.experiment_id
            raise

    def _find_run(self, identifier: str) -> Any:
        if runs := self._client.search_runs([self._experiment_id], f"tags.`{_ID}` = '{identifier}'"):
            return runs[0]
        tags = {_ID: identifier, "mlflow.source.name": "trainctl"}
        with suppress(KeyError, OSError):  # a container's user may have no name
            tags["mlflow.user"] = getpass.getuser()
        start_time = next((record.fields["time"] for record in self._journal.records()), None)
        return self._client.create_run(self._experiment_id, start_time, tags)

    def _start(self, fields: dict[str, Any]) -> None:
        """Mark the run as running, with this start's config, tags and note."""
        from mlflow.entities import Param, RunTag

        config = dict(fields["config"])
        tags = {_RESERVED.sub(r"\1_", _key(tag)): "true" for tag in config.pop("tags", None) or ()}
        tags["mlflow.note.content"] = config.pop("note", None)
        values = {_key(key): _text(value) for key, value in flatten(config).items() if value != {}}
        stored = self._client.get_run(self._run_id).data
        params = [Param(key, value) for key, value in values.items() if key not in stored.params]
        # A parameter cannot change in MLflow.
        changed = {key: value for key, value in values.items() if stored.params.get(key, value) != value}
        tags |= {_key(f"changed.{key}"): value for key, value in changed.items()}
        tags = {key: _text(value) for key, value in (tags | fields["tags"]).items() if value}
        for key in stored.tags.get(_OWN_TAGS, "").split(","):
            if key in stored.tags and key not in tags:
                self._client.delete_tag(self._run_id, key)
        tags[_OWN_TAGS] = _text(",".join(tags))
        self._client.log_batch(self._run_id, params=params, tags=[RunTag(key, tags[key]) for key in tags])
        self._client.update_run(self._run_id, "RUNNING", _text(fields["name"])[:_MAX_KEY])

    def _artifact(self, fields: dict[str, Any]) -> None:
        """Upload a file. Artifacts often have a store of their own, whose refusal must not hold the metrics back."""
        parent, _, name = _key(fields["path"]).rpartition("/")
        with tempfile.TemporaryDirectory(prefix="trainctl-") as scratch:
            file = Path(scratch, name)
            file.write_bytes(base64.b64decode(fields["content"]))
            for attempts_left in (1, 0):
                try:
                    self._client.log_artifact(self._run_id, str(file), parent or None)
                    return
                except Exception as error:
                    self._client.get_run(self._run_id)  # this raises if the whole server is down
                    if not attempts_left:
                        self._warn(f"MLflow takes the metrics, but not the images, texts or config: {cause(error)}.")

    def _end(self, fields: dict[str, Any]) -> None:
        self._client.set_terminated(self._run_id, _STATUSES[fields["status"]], fields["time"])


def _key(name: str) -> str:
    """Return a name that MLflow takes for a metric, a parameter, a tag or an artifact."""
    parts = path_safe(name)[:_MAX_KEY].split("/")
    return "/".join("_" if part in ("", ".") else part for part in parts)[:_MAX_KEY]


def _text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()[:_MAX_VALUE]
