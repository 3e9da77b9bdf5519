"""The `trainctl eval` command."""

import json
import math
import shutil

from trainctl.cli.arguments import Parser
from trainctl.utils.errors import InputError

_EXAMPLES = """\
  trainctl eval RUN
  trainctl eval RUN --split test --json
  trainctl eval RUN --split train --report r.html   the worst samples, among which are the wrong labels
  trainctl eval RUN data.root=other_photos          other data, with the run's classes and preprocessing
  trainctl eval RUN data.test=reviews.csv
  trainctl eval RUN 'task.metrics=[f1,auroc]'       metrics that training did not compute"""


def run(arguments: list[str]) -> int:
    """Evaluate a run's best checkpoint, print the results, and return the exit status."""
    parser = Parser("eval", "Evaluate a run's best checkpoint, on its own data or on other data.", _EXAMPLES)
    parser.add_run()
    parser.add_overrides()
    parser.add_argument("--split", metavar="train|val|test", help="what to evaluate, or one set by name (default: val)")
    parser.add_argument("--json", action="store_true", help="print the metrics as one flat JSON object")
    parser.add_argument("-o", "--output", metavar="FILE", help="write every class's scores and confusions as CSV")
    parser.add_argument(
        "--samples", metavar="FILE", help="write a row for each sample, the worst first: .csv or .jsonl"
    )
    parser.add_argument("--report", metavar="FILE", help="write an HTML page with the scores and the worst samples")
    options = parser.parse(arguments)

    from trainctl.inference.predict.rows import choose_format, write_rows
    from trainctl.storage.files import reachable
    from trainctl.utils.tables import aligned

    paths = [reachable(path) if path else None for path in (options.output, options.samples, options.report)]
    output, table, page = paths
    output_format = choose_format(output)
    choose_format(table, flag="--samples")
    if page and (page.is_dir() or page.suffix.lower() not in (".html", ".htm")):
        raise InputError(f"--report writes one page, so give it a name in .html, not {page}.")
    if output and table and output.resolve() == table.resolve():
        raise InputError("--output and --samples need a file each.")

    from trainctl.runner.evaluate import score
    from trainctl.runner.mistakes import SampleFiles
    from trainctl.runtime import signals

    samples = SampleFiles(table, page, title=options.run) if table or page else None
    with signals.watching(quiet=True):
        scores = score(options.run, options.overrides, options.split, options.trust, output, samples)
    if options.json:
        print(json.dumps({name: value if math.isfinite(value) else None for name, value in scores.metrics.items()}))
    else:
        print(*aligned([[name, f"{value:.4f}"] for name, value in scores.metrics.items()]), sep="\n")
        for split, report in scores.reports.items():
            print()
            if len(scores.reports) > 1:
                print(f"{split}:")
            print(*report.lines(shutil.get_terminal_size((160, 24)).columns), sep="\n")
    if output:
        if not scores.reports:
            raise InputError("--output writes scores by class, and this task has no classes.")
        rows = ({"split": split} | row for split, report in scores.reports.items() for row in report.rows())
        write_rows(rows, output, output_format)
    return 0
