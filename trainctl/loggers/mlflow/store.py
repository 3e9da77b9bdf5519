"""Choosing and opening an MLflow tracking store."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainctl.utils import secrets
from trainctl.utils.extras import require

_SQLITE = "sqlite:///"


def tracking_uri_of(configured: str | None, project: Path) -> str:
    """Return the URI of the store to log to, and have its credentials redacted from now on.

    A relative SQLite path is taken from `project`, so that a resume from another folder finds the same file.
    """
    for name, value in os.environ.items():
        if name.startswith(("MLFLOW_", "DATABRICKS_")) and secrets.is_secret_variable(name):
            secrets.remember(name, value)
    uri = configured or os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}mlflow.db"
    if secrets.redact(uri) == uri and secrets.without_secrets([uri]) != [uri]:  # it was passed in Python
        secrets.remember("MLFLOW_TRACKING_URI", uri)
    if not uri.startswith(_SQLITE):
        return uri
    return f"{_SQLITE}{project.absolute() / Path(uri.removeprefix(_SQLITE)).expanduser()}"


def open_client(uri: str) -> Any:
    """Return an `MlflowClient`. This sets variables of the environment, so only an uploading process may call it."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # the caller retries, and says that it does
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
    os.environ["MLFLOW_ENABLE_ASYNC_LOGGING"] = "false"  # what counts as uploaded must have arrived
    os.environ["MLFLOW_TRACKING_URI"] = uri  # a server's artifacts are found by it
    mlflow = require("mlflow", "experiments")
    database = sqlite_file(uri)
    if database and not database.exists():
        # Creating the tables takes seconds, and a kill in that time would leave a database that nothing can open.
        database.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".mlflow-", dir=database.parent) as scratch:
            mlflow.MlflowClient(f"{_SQLITE}{scratch}/new.db").search_experiments()
            with suppress(OSError):  # another run was faster, or the file system has no hard links
                database.hardlink_to(f"{scratch}/new.db")
    return mlflow.MlflowClient(uri)


def sqlite_file(uri: str) -> Path | None:
    """Return the file of a SQLite store, and None for any other store."""
    return Path(uri.removeprefix(_SQLITE).partition("?")[0]) if uri.startswith(_SQLITE) else None
