"""`trainctl fit -m`."""


def fit_sweep(overrides: list[str], multirun: bool = True) -> int:
    """Without `multirun` the only thing swept is `data.fold=all`."""
    from trainctl.cli.jobs import exit_on_signals
    from trainctl.sweeps.grid import run_grid

    with exit_on_signals():
        return run_grid(overrides, with_space=multirun)
