"""`trainctl resume`."""

from trainctl.cli.arguments import Parser

_EXAMPLES = """\
  trainctl resume runs/quickstart/2026-01-31_12-00-00
  trainctl resume RUN max_duration=20ep             train a finished run for longer
  trainctl resume RUN/checkpoints/step-000500       branch from an earlier step, into a new folder"""


def run(arguments: list[str]) -> int:
    parser = Parser("resume", "Continue a run from its newest sound checkpoint.", _EXAMPLES)
    parser.add_run()
    parser.add_overrides()
    options = parser.parse(arguments)

    from trainctl.cli.jobs import exit_on_signals, train_and_report
    from trainctl.runner.resume import resumed_config

    with exit_on_signals():
        return train_and_report(*resumed_config(options.run, options.overrides, options.trust))
