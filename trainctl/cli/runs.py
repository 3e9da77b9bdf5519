"""The `trainctl runs` command."""

import re
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from trainctl.cli.arguments import Parser
from trainctl.utils.errors import InputError

if TYPE_CHECKING:
    from trainctl.storage.catalog import CatalogEntry

_EXAMPLES = """\
  trainctl runs                                     this project's runs, newest first
  trainctl runs --tag baseline --sort best -n 5
  trainctl runs --status killed --status failed --since 2d
  trainctl runs /scratch/experiments --json"""

_STATUSES = ("running", "finished", "stopped", "killed", "failed", "pending", "pruned", "diverged", "unreadable")
_UNITS = {"min": "minutes", "h": "hours", "hr": "hours", "d": "days", "w": "weeks"}


def run(arguments: list[str]) -> int:
    """List runs, and return the exit status."""
    parser = Parser("runs", "List runs with their status, length, best score, size and tags.", _EXAMPLES)
    add = parser.add_argument
    add("folder", nargs="?", metavar="DIR", help="where to look (default: runs/, and other runs started from here)")
    statuses = f"only these: {', '.join(_STATUSES)}"
    add("--status", action="append", default=[], choices=_STATUSES, metavar="STATUS", help=statuses)
    add("--tag", action="append", default=[], help="only runs with this tag; repeat it to ask for several at once")
    add("--match", default="", metavar="TEXT", help="only runs with this in their folder, name or note")
    add("--since", metavar="WHEN", help="only runs started since a date (2026-01-31) or within a time (12hr, 3d, 2w)")
    add(
        "--sort",
        choices=("started", "name", "best", "length", "size"),
        default="started",
        help="the order, with the newest, best, longest or largest first (default: started)",
    )
    add("--reverse", action="store_true", help="put the oldest, worst, shortest or smallest first")
    add("-n", "--limit", type=int, metavar="N", help="only the first N")
    add("--json", action="store_true", help="print a JSON list in place of the table")
    options = parser.parse(arguments)
    if options.limit is not None and options.limit < 1:
        raise InputError("--limit must be at least 1.")

    from trainctl.reports.run_list import ListedRun, RunFilter, runs_json, runs_text, sorted_runs
    from trainctl.reports.terminal import output_width
    from trainctl.utils.messages import log
    from trainctl.utils.text import plural

    wanted = RunFilter(options.status, options.tag, options.match, _parse_since(options.since))
    found = [ListedRun(entry) for entry in _entries(options.folder)]
    runs = sorted_runs([listed for listed in found if wanted.accepts(listed)], options.sort)
    if options.reverse:
        runs.reverse()
    runs = runs[: options.limit]
    if options.json:
        print(runs_json(runs), end="")
    elif runs:
        print(runs_text(runs, output_width()))
    elif found:
        log.info(f"No run matches, of {plural(len(found), 'run')} in all.")
    else:
        log.info(f"There are no runs in {options.folder or 'this project'}. `trainctl fit` makes one.")
    return 0


def _entries(folder: str | None) -> list["CatalogEntry"]:
    from trainctl.core.schema import absolute
    from trainctl.runner.history import SEARCH_DEPTH, expand_last, project_runs
    from trainctl.storage.catalog import find_runs, newest_first
    from trainctl.storage.files import reachable

    if folder is None:
        return project_runs()
    path = reachable(expand_last(folder))
    if not path.is_dir():
        raise InputError(f"{folder} is not a folder. Give one that holds runs, or none for this project's.")
    return newest_first(find_runs(absolute(path), SEARCH_DEPTH))


def _parse_since(text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        if age := re.fullmatch(rf"([0-9.]+)({'|'.join(_UNITS)})", text):
            return datetime.now().astimezone() - timedelta(**{_UNITS[age[2]]: float(age[1])})
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        examples = "a date such as 2026-01-31, or a time such as 12hr, 3d or 2w"
        raise InputError(f"--since takes {examples}, not '{text}'.") from None
