"""The `trainctl tune` command."""

from trainctl.cli.arguments import Parser

_EXAMPLES = """\
  trainctl tune 'optimizer.lr=tag(log,interval(1e-4,0.1))' batch_size=32,64,128 sweep.trials=12
  trainctl tune 'optimizer.weight_decay=interval(0,0.1)' 'optimizer=choice(sgd,adamw)' sweep.timeout=2hr
  trainctl tune +recipe=mine sweep.parallel=4       the space is the recipe's sweep.space"""


def run(arguments: list[str]) -> int:
    """Run a hyper-parameter search, and return the exit status."""
    description = "Search for hyper-parameters with Optuna, prune poor trials, and write the best as a recipe."
    parser = Parser("tune", description, _EXAMPLES)
    parser.add_overrides()
    options = parser.parse(arguments)

    from trainctl.cli.jobs import exit_on_signals
    from trainctl.sweeps.tune import run_tune

    with exit_on_signals():
        return run_tune(options.overrides)
