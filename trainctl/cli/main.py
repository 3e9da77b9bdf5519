"""The entry point: it runs the command that argv names, and turns its errors into an exit status."""

import os
import sys

from trainctl import __version__

# Each command's module, which has `run(arguments: list[str]) -> int`, and its line in the help.
COMMANDS = {
    "fit": ("fit", "Train a job, or with -m a sweep"),
    "resume": ("resume", "Continue a run or a sweep from its folder"),
    "eval": ("evaluate", "Evaluate a run on its own or other data"),
    "predict": ("predict", "Label files, folders, tables or text"),
    "export": ("export", "Write a model that runs without trainctl"),
    "serve": ("serve", "Try a run's model on a web page"),
    "check": ("check", "Validate a job's config and scan its data"),
    "list": ("listing", "Show the recipes and the options of each group"),
    "init": ("init", "Write a starter project"),
    "tune": ("tune", "Search for hyper-parameters with Optuna"),
    "find-lr": ("find_lr", "Suggest a learning rate by a range test"),
    "compare": ("compare", "Compare runs side by side"),
    "runs": ("runs", "List runs, newest first"),
}

_USAGE = """usage: trainctl COMMAND [arguments]

Train PyTorch models from YAML, with runs that resume bit for bit.

commands:
{commands}

examples:
  trainctl fit
  trainctl fit +recipe=cifar10_resnet50 max_duration=90ep
  trainctl fit -m optimizer.lr=0.001,0.01 seed=0,1
  trainctl eval last

`trainctl COMMAND --help` says more, and `trainctl --version` gives the version.
For Tab completion: eval "$(trainctl -sc install=bash)". `trainctl -sc` has the lines for zsh and fish."""


def main(argv: list[str] | None = None) -> int:
    """Run a command.

    Args:
        argv: The arguments after `trainctl`. By default, those of the process.

    Returns:
        The exit status: 0 done, 1 the run failed, 2 bad config or input, 124 stopped at `time_limit`,
        128 + N stopped by signal N.
    """
    if argv is None:
        return _main(sys.argv[1:])
    original_argv = sys.argv
    sys.argv = ["trainctl", *argv]  # a run records it
    try:
        return _main(argv)
    finally:
        sys.argv = original_argv


def _main(arguments: list[str]) -> int:
    """Handle the help and the version, which import nothing more, or run a command."""
    if len(arguments) == 2 and arguments[0] == "help":
        arguments = [arguments[1], "--help"]
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        print(_USAGE.format(commands="\n".join(f"  {name:<10}{text}" for name, (_, text) in COMMANDS.items())))
        return 0
    if arguments[0] in ("-V", "--version"):
        print(f"trainctl {__version__}")
        return 0
    if arguments[0] in ("-sc", "--shell-completion"):
        return _run("fit", arguments)
    return _run(arguments[0], arguments[1:])


def _run(command: str, arguments: list[str]) -> int:
    """Import and run a command, and turn its errors into an exit status."""
    from importlib import import_module

    from trainctl.utils.errors import InputError, Stopped, TrainctlError, suggest

    try:
        if command not in COMMANDS:
            means_fit = "=" in command or command == "train"
            hint = "Did you mean `trainctl fit ...`?" if means_fit else suggest(command, COMMANDS)
            raise InputError(f"Unknown command '{command}'. {hint}")
        status = import_module(f"trainctl.cli.{COMMANDS[command][0]}").run(arguments)
        sys.stdout.flush()
        return status
    except TrainctlError as error:
        print(f"Error: {str(error).strip()}", file=sys.stderr)
        return error.status
    except Stopped as stop:
        return stop.status
    except KeyboardInterrupt:
        return 130
    except SystemExit as exit:
        if not isinstance(exit.code, int):
            raise
        return exit.code
    except BrokenPipeError:  # as in `trainctl list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
