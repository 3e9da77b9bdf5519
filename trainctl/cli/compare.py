"""The `trainctl compare` command."""

from typing import TYPE_CHECKING

from trainctl.cli.arguments import Parser

if TYPE_CHECKING:
    from trainctl.reports.comparison import Comparison

_EXAMPLES = """\
  trainctl compare RUN_A RUN_B                      also tests whether they differ by more than chance
  trainctl compare runs/quickstart                  every run and sweep inside
  trainctl compare SWEEP --html curves.html
  trainctl compare SWEEP --csv > scores.csv"""

_STDOUT = "-"
_DEFAULTS = {"json": _STDOUT, "csv": _STDOUT, "html": "compare.html"}


def run(arguments: list[str]) -> int:
    """Print or write a comparison of runs, and return the exit status."""
    parser = Parser("compare", "Rank runs, and show the config keys in which they differ.", _EXAMPLES)
    parser.add_argument("runs", nargs="*", metavar="RUN_OR_SWEEP", help="runs, sweeps, or folders that hold them")
    helps = {
        "json": "print JSON instead of the table, or write it to FILE",
        "csv": "print CSV instead of the table, or write it to FILE",
        "html": "write one self-contained page with learning curves (default: compare.html)",
    }
    for kind, text in helps.items():
        parser.add_argument(f"--{kind}", nargs="?", const=_DEFAULTS[kind], metavar="FILE", help=text)
    parser.add_argument("--no-test", action="store_true", help="do not score two runs to test their difference")
    parser.add_argument("--trust", action="store_true", help="let that test run any code that the runs' configs name")
    options = parser.parse(arguments)

    from trainctl.inference.protected import refuse_overwriting
    from trainctl.reports.comparison import compare
    from trainctl.reports.page import page
    from trainctl.reports.terminal import comparison_text, output_width
    from trainctl.runner.history import expand_last
    from trainctl.storage.files import reachable

    targets = {kind: getattr(options, kind) for kind in _DEFAULTS if getattr(options, kind)}
    for kind, target in targets.items():
        if target == _STDOUT:
            continue
        path = reachable(target)
        if path.is_dir() or (target == "last" and not path.exists()):  # a run that followed the flag
            options.runs.append(expand_last(target))
            targets[kind] = _DEFAULTS[kind]
        elif not (path.suffix or path.exists()):  # or a mistyped one
            parser.error(f"there is no folder '{target}'. If that is the file to write, call it {target}.{kind}")
    if not options.runs:
        parser.error("name the runs or sweeps to compare")
    if len(set(targets.values())) < len(targets):
        parser.error("two formats cannot go to one place, so give each its own FILE")

    comparison = compare(options.runs)
    for target in set(targets.values()) - {_STDOUT}:
        refuse_overwriting(reachable(target), comparison.configs)
    is_only_csv = targets.get("csv") == _STDOUT and len(targets) == 1
    if len(options.runs) == 2 == len(comparison.results) and not (options.no_test or is_only_csv):
        _test_difference(comparison, options.trust)
    formats = {"json": comparison.as_json, "csv": comparison.as_csv, "html": lambda: page(comparison)}
    if _STDOUT not in targets.values():
        print(comparison_text(comparison, output_width()))
    for kind, target in targets.items():
        _write(target, formats[kind]())
    return 0


def _test_difference(comparison: "Comparison", trust: bool) -> None:
    """Add the test of two runs to their comparison, or say why there is none."""
    from trainctl.reports.difference import paired_difference
    from trainctl.utils.errors import InputError
    from trainctl.utils.messages import log

    first, second = comparison.results
    try:
        comparison.difference = paired_difference(first, second, trust)
    except InputError as reason:
        log.info(f"Whether the two runs differ by more than chance is not tested: {reason}")


def _write(target: str, text: str) -> None:
    from trainctl.core.schema import absolute
    from trainctl.inference.destination import opened, writing
    from trainctl.utils.messages import log

    with opened(None if target == _STDOUT else absolute(target)) as file, writing(target):
        file.write(text)
    if target != _STDOUT:
        log.info(f"Wrote {target}")
