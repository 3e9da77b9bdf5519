"""The `trainctl fit` command."""

from trainctl.cli.arguments import Parser

_EXAMPLES = """\
  trainctl fit                                   the quickstart, on data that ships with trainctl
  trainctl fit +recipe=cifar10_resnet50 max_duration=90ep
  trainctl fit optimizer=sgd optimizer.lr=0.05 '+algorithm=[mixup]' algorithm.mixup.alpha=0.4
  trainctl fit -m optimizer.lr=0.001,0.01 seed=0,1
  trainctl fit +recipe=cifar10_resnet50 --cfg job  every key of that job"""


def run(arguments: list[str]) -> int:
    """Train a job or a sweep, or show its config, and return the exit status."""
    parser = Parser("fit", "Train a job. The same command with the same output_dir continues it.", _EXAMPLES)
    parser.add_overrides()
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over the values given as a,b,c")
    parser.add_argument("-c", "--cfg", choices=("job", "hydra", "all"), help="print the config and stop")
    parser.add_argument("-p", "--package", metavar="KEY", help="with --cfg, print only this part")
    parser.add_argument("--resolve", action="store_true", help="with --cfg, resolve ${...}")
    infos = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
    parser.add_argument(
        "-i", "--info", nargs="?", const="all", metavar="WHAT", help=f"Hydra's report: {', '.join(infos)}"
    )
    parser.add_argument(
        "-sc",
        "--shell-completion",
        action="store_true",
        help="with install=bash, zsh or fish, print the completion script",
    )
    options = parser.parse(arguments)

    if options.info and options.info not in infos:  # an override that followed the flag
        options.overrides.append(options.info)
        options.info = "all"
    if options.shell_completion:
        from trainctl.cli import completion

        return completion.run(options.overrides)
    if options.cfg or options.info:
        from trainctl.cli.inspection import show

        return show(options)
    return _sweep(options.overrides, multirun=True) if options.multirun else _fit(options.overrides)


def _sweep(overrides: list[str], multirun: bool) -> int:
    """Run a grid sweep. Without `multirun`, the only thing swept is `data.fold=all`."""
    from trainctl.cli.jobs import exit_on_signals
    from trainctl.sweeps.grid import run_grid

    with exit_on_signals():
        return run_grid(overrides, with_space=multirun)


def _fit(overrides: list[str]) -> int:
    """Train one job, or one per fold for `data.fold=all`."""
    from trainctl.cli.jobs import checked_config, exit_on_signals, train_and_report
    from trainctl.config.compose import compose

    with exit_on_signals():
        composed = compose(overrides)
        data = composed.config.get("data")
        if isinstance(data, dict) and data.get("fold") == "all":
            return _sweep(overrides, multirun=False)
        return train_and_report(checked_config(overrides, composed))
