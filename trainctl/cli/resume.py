"""The `trainctl resume` command."""

from trainctl.cli.arguments import Parser

_EXAMPLES = """\
  trainctl resume runs/quickstart/2026-01-31_12-00-00
  trainctl resume last                              the run or sweep that was started last
  trainctl resume RUN '+tags=[keep]' note=good     label a run, even a finished one
  trainctl resume RUN max_duration=20ep             train a finished run for longer
  trainctl resume RUN/checkpoints/step-000500       branch from an earlier step, into a new folder
  trainctl resume SWEEP sweep.parallel=2            continue a sweep's unfinished and failed trials"""


def run(arguments: list[str]) -> int:
    """Continue a run or a sweep, and return the exit status."""
    parser = Parser("resume", "Continue a run from its newest valid checkpoint, or a sweep.", _EXAMPLES)
    parser.add_run(whole_sweep=True)
    parser.add_overrides()
    options = parser.parse(arguments)

    from trainctl.cli.jobs import exit_on_signals, train_and_report
    from trainctl.core.schema import absolute
    from trainctl.storage.sweep import is_sweep

    with exit_on_signals():
        if is_sweep(absolute(options.run)):
            from trainctl.sweeps.resume import resume_sweep

            return resume_sweep(absolute(options.run), options.overrides, options.trust)

        from trainctl.runner.resume import resumed_config

        return train_and_report(*resumed_config(options.run, options.overrides, options.trust))
