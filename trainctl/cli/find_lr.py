"""The `trainctl find-lr` command."""

import json
import math
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainctl.cli.arguments import Parser
from trainctl.utils.errors import InputError, RunError
from trainctl.utils.messages import log

if TYPE_CHECKING:
    from trainctl.optim.range_test import RangeTest

_MIN_STEPS = 20
_MAX_STEPS = 10_000
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_EXAMPLES = """  trainctl find-lr +recipe=cifar10_resnet50
  trainctl fit optimizer=sgd $(trainctl find-lr optimizer=sgd)"""


def run(arguments: list[str]) -> int:
    """Run a learning-rate range test and print the suggested overrides, and return the exit status."""
    options = _parse(arguments)

    from trainctl.cli.jobs import checked_config

    config = checked_config(options.overrides)
    rate = config["optimizer"].get("lr")
    if not isinstance(rate, int | float) or rate <= 0:
        raise InputError("find-lr varies 'optimizer.lr', so set that to any rate above 0.")

    from trainctl.inference.protected import refuse_overwriting
    from trainctl.runner.find_lr import find_lr

    refuse_overwriting(options.plot, [config])
    test = find_lr(config, options.start, options.end, options.steps)
    suggestion = test.suggestion()
    if test.losses:
        _plot(test, suggestion, options.plot)
    if suggestion is None:
        raise RunError(_failure_reason(test))
    log.info(f"The loss fell fastest near {suggestion:g}, and was lowest near {test.rates[test.lowest()]:.2g}.")
    if test.lowest() == options.steps - 1:
        log.warning("The loss was still falling at the end, so a higher rate may be better. Raise --end.")
    overrides = _suggested_overrides(config, suggestion)
    if options.json:
        print(json.dumps({"suggestion": overrides, "rates": test.rates, "losses": test.losses}))
    else:
        print("\n".join(f"{key}={value:g}" for key, value in overrides.items()))
    return 0


def _parse(arguments: list[str]) -> Namespace:
    parser = Parser("find-lr", "Train a job briefly at a rising rate, and suggest one. It saves no run.", _EXAMPLES)
    parser.add_overrides()
    parser.add_argument("--start", type=float, default=1e-6, metavar="LR", help="the first rate (default: 1e-6)")
    parser.add_argument("--end", type=float, default=10.0, metavar="LR", help="the last rate (default: 10)")
    parser.add_argument("--steps", type=int, default=100, metavar="N", help="how many rates to try (default: 100)")
    parser.add_argument(
        "--plot",
        type=Path,
        default="find-lr.png",
        metavar="FILE",
        help="where to draw the curve, as .png, .svg or .pdf (default: find-lr.png)",
    )
    parser.add_argument("--json", action="store_true", help="print the suggestion and the curve as JSON")
    options = parser.parse(arguments)
    if not 0 < options.start < options.end < math.inf:
        parser.error(f"--start ({options.start:g}) must be above 0 and below --end ({options.end:g})")
    if not _MIN_STEPS <= options.steps <= _MAX_STEPS:
        parser.error(f"--steps must be from {_MIN_STEPS} to {_MAX_STEPS:,}")

    from trainctl.storage.files import reachable

    options.plot = reachable(options.plot)
    if options.plot.suffix.lower() not in _PLOT_SUFFIXES or options.plot.is_dir() or not options.plot.parent.is_dir():
        parser.error(f"--plot must be a file ending in {', '.join(_PLOT_SUFFIXES)}, in a folder that exists")
    return options


def _plot(test: "RangeTest", suggestion: float | None, path: Path) -> None:
    """Write the plot. A failure is only logged, since the suggestion is useful without it."""
    from trainctl.runner.find_lr import plot

    try:
        plot(test, suggestion, path)
        log.info(f"Wrote {path}")
    except InputError as missing:
        log.info(f"No plot was written. {missing}")
    except OSError as error:
        log.warning(f"Cannot write {path}: {error.strerror}.")


def _failure_reason(test: "RangeTest") -> str:
    """Return the reason that a range test gave no suggestion, and what to try."""
    if not test.losses:
        return "The loss is not finite at the first step, before any update. Look at the data with `trainctl check`."
    first = test.losses[0]
    early = test.losses[: _MIN_STEPS // 2]
    if max(early) > first + abs(first) or (test.diverged and early == test.losses):
        return f"The loss rose from the first rate on ({test.rates[0]:g}). Lower --start."
    return "The loss did not fall by more than its noise at any rate. Try more --steps, or a larger batch_size."


def _suggested_overrides(config: dict[str, Any], suggestion: float) -> dict[str, float]:
    """Return the suggested rates by config key.

    Groups with a rate of their own were tested at their ratio to the optimizer's, so they keep that ratio.
    """
    factor = suggestion / config["optimizer"]["lr"]
    rates = {"optimizer.lr": suggestion}
    for name, group in (config.get("param_groups") or {}).items():
        if group and group.get("lr"):
            rates[f"param_groups.{name}.lr"] = float(f"{group['lr'] * factor:.2g}")
    return rates
