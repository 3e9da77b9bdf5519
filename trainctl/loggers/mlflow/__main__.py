"""`python -m trainctl.loggers.mlflow RUN...`: uploading what MLflow lacks of some runs, as after an outage."""

import argparse
import sys
from pathlib import Path

from trainctl.loggers.mlflow.store import tracking_uri_of
from trainctl.loggers.mlflow.upload import Uploader
from trainctl.storage.files import cause
from trainctl.utils.messages import log
from trainctl.utils.secrets import redact
from trainctl.utils.text import printable


def main(arguments: list[str] | None = None) -> int:
    """Upload each run's journal, and return the exit status."""
    description = "Upload what MLflow lacks of some runs, to MLFLOW_TRACKING_URI or else to ./mlflow.db."
    parser = argparse.ArgumentParser("python -m trainctl.loggers.mlflow", description=description)
    parser.add_argument("folders", nargs="+", type=Path, metavar="RUN", help="the folder of a run with this logger")
    folders = parser.parse_args(arguments).folders
    uri = tracking_uri_of(None, Path.cwd())
    status = 0
    for folder in folders:
        try:
            uploader = Uploader(folder, uri, log.warning)
            uploader.upload()
        except Exception as error:  # each kind of store has errors of its own
            log.error(printable(redact(f"Error: Could not upload {folder}: {cause(error)}.")))
            status = 1
        else:
            print(printable(redact(f"{folder}: {uploader.location}")))
    return status


if __name__ == "__main__":
    sys.exit(main())
