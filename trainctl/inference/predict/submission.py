"""The streaming writer of the file that a benchmark's official scorer reads."""

import json
from collections.abc import Iterable
from pathlib import Path

from trainctl.core.outputs import Submission
from trainctl.inference.destination import opened, writing
from trainctl.inference.predict.rows import Row
from trainctl.utils.errors import InputError
from trainctl.utils.text import csv_line


def write_submission(rows: Iterable[Row], submission: Submission, output: Path | None) -> int:
    """Write the rows to `output`, or to standard output if it is None, and return their number."""
    count = 0
    with opened(output) as file:
        for count, row in enumerate(rows, start=1):
            if missing := [column for column in submission.columns.values() if column not in row]:
                raise InputError(f"A submission needs each input's {missing[0]}. Predict on {submission.source}.")
            entry = {field: row[column] for field, column in submission.columns.items()}
            with writing(output or "the output"):
                if submission.form == "json":
                    file.write(("[\n" if count == 1 else ",\n") + json.dumps(entry))
                else:
                    file.write(csv_line(entry.values()))
        if submission.form == "json":
            with writing(output or "the output"):
                file.write("\n]\n" if count else "[]\n")
    return count
