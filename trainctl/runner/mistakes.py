"""The work of `eval --samples` and `eval --report`."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trainctl.core.data import DataModule
from trainctl.engine.by_sample import ScoredBatch, evaluate_by_sample
from trainctl.engine.setup import PreparedJob
from trainctl.inference.destination import opened, writing
from trainctl.inference.mistakes.collector import SplitSummary
from trainctl.inference.mistakes.findings import Finding, findings_in
from trainctl.inference.mistakes.page import report_page
from trainctl.inference.mistakes.table import SampleTable
from trainctl.inference.predict.rows import choose_format, write_rows
from trainctl.utils.messages import log
from trainctl.utils.text import plural


@dataclass
class SampleFiles:
    """Where the results of single samples go.

    Attributes:
        table: The file with a row for each sample.
        page: The HTML file.
        title: The page's heading.
    """

    table: Path | None
    page: Path | None
    title: str

    def paths(self) -> list[Path]:
        """Return the files that are asked for."""
        return [path for path in (self.table, self.page) if path]


def evaluate_and_list(prepared: PreparedJob, splits: list[str], files: SampleFiles) -> dict[str, float]:
    """Return the metrics of the splits, and write their samples' results. The model must have its weights."""
    metrics: dict[str, float] = {}
    summaries = {split: SplitSummary(prepared.state) for split in splits if files.page}
    with tempfile.TemporaryFile(prefix="trainctl-samples-") as scratch:
        table = SampleTable(scratch)

        def visit(split: str, scored: ScoredBatch) -> None:
            findings = list(_findings(prepared.job.data, split, scored, names_split=len(splits) > 1))
            if files.table:
                for finding in findings:
                    table.add(finding)
            if files.page:
                summaries[split].add(scored, findings)

        for split in splits:
            metrics |= evaluate_by_sample(prepared, split, partial(visit, split))
        if files.table:
            count = write_rows(table.worst_first(), files.table, choose_format(files.table))
            log.info(f"Wrote {plural(count, 'sample')} to {files.table}, the worst first.")
    if files.page:
        with opened(files.page) as file, writing(files.page):
            file.write(report_page(files.title, summaries, metrics))
        log.info(f"Wrote {files.page}")
    return metrics


def _findings(data: DataModule, split: str, scored: ScoredBatch, names_split: bool) -> Iterable[Finding]:
    extra = {"split": split} if names_split else {}
    return findings_in(scored, [data.describe_sample(split, index) | extra for index in scored.indices])
