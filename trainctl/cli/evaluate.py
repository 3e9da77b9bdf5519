"""`trainctl eval`."""

import json
import math

from trainctl.cli.arguments import Parser

_EXAMPLES = """\
  trainctl eval RUN
  trainctl eval RUN --split test --json
  trainctl eval RUN data.root=other_photos          other data, with the run's classes and preprocessing
  trainctl eval RUN data.test=reviews.csv
  trainctl eval RUN 'task.metrics=[f1,auroc]'       metrics that training did not compute"""


def run(arguments: list[str]) -> int:
    parser = Parser("eval", "Score a run's best checkpoint, on its own data or on other data.", _EXAMPLES)
    parser.add_run()
    parser.add_overrides()
    parser.add_argument("--split", metavar="val|test", help="what to score, or one set by name (default: val)")
    parser.add_argument("--json", action="store_true", help="print the metrics as one flat JSON object")
    options = parser.parse(arguments)

    from trainctl.runner.evaluate import score

    scores = score(options.run, options.overrides, options.split, options.trust)
    if options.json:
        print(json.dumps({name: value if math.isfinite(value) else None for name, value in scores.metrics.items()}))
    else:
        for name, value in scores.metrics.items():
            print(f"{name}  {value:.4f}")
    return 0
