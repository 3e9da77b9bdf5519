"""Argument parsing that all commands share."""

import argparse
from importlib import import_module
from typing import NoReturn

from trainctl.utils.errors import InputError, suggest

_RETURN_PARSER = ["\0"]  # the arguments that `parser_of` passes; no real one can hold this


class _ParserReady(Exception):
    """The exception that carries a command's parser out of its `run`."""


class Parser(argparse.ArgumentParser):
    """A command's parser. Flags may stand anywhere among the arguments, and a mistake is a short `InputError`."""

    def __init__(self, command: str, description: str, examples: str = "") -> None:
        epilog = f"examples:\n{examples}" if examples else None
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(
            f"trainctl {command}", None, description, epilog, formatter_class=formatter, allow_abbrev=False
        )
        self._takes_winner = False

    def add_overrides(self) -> None:
        """Accept any number of `key=value` arguments."""
        self.add_argument("overrides", nargs="*", metavar="key=value", help="config overrides, in Hydra's syntax")

    def add_run(self, whole_sweep: bool = False) -> None:
        """Add the argument RUN, and the flag that lets its config name any code.

        A sweep's folder stands for its winner, unless the command acts on a `whole_sweep`.
        """
        self._takes_winner = not whole_sweep
        sweep = "a sweep" if whole_sweep else "a sweep for its winner"
        self.add_argument("run", metavar="RUN", help=f"a run's folder, a checkpoint, {sweep}, or `last` for the newest")
        self.add_argument("--trust", action="store_true", help="let the run's config name any code")

    def parse(self, arguments: list[str]) -> argparse.Namespace:
        """Parse a command's arguments, refusing unknown flags and other trainers' keys."""
        if arguments == _RETURN_PARSER:
            raise _ParserReady(self)
        parsed, unknown = self.parse_known_intermixed_args(arguments)
        if "overrides" in parsed:
            from trainctl.config.migration import command_line_hints, refuse_foreign_keys

            refuse_foreign_keys(command_line_hints(arguments, [*parsed.overrides, *unknown]))
        if unknown and unknown[0].startswith("-"):
            flag = unknown[0].partition("=")[0]
            hint = suggest(flag, [name for name in self._option_string_actions if name.startswith("--")])
            if "overrides" in parsed and not hint.startswith("Did"):
                hint += f" Config keys take no dashes: {flag.lstrip('-').replace('-', '_')}=VALUE."
            raise InputError(f"Unknown option '{flag}'. {hint}")
        if unknown:
            self.error(f"unexpected argument '{unknown[0]}'")
        self._resolve_runs(parsed)
        return parsed

    def _resolve_runs(self, parsed: argparse.Namespace) -> None:
        """Replace `last`, and a sweep that stands for its winner, by the folder that is meant."""
        if "run" not in parsed and "runs" not in parsed:
            return
        from trainctl.runner.history import expand_last
        from trainctl.storage.locate import winner_if_sweep

        if "runs" in parsed:
            parsed.runs = [expand_last(run) for run in parsed.runs]
            return
        parsed.run = expand_last(parsed.run)
        if self._takes_winner:
            parsed.run = winner_if_sweep(parsed.run)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parser_of(module: str) -> Parser:
    """Return the parser of the command in `trainctl.cli.MODULE`.

    This relies on each command's `run` parsing its arguments before it does anything else.
    """
    try:
        import_module(f"trainctl.cli.{module}").run(_RETURN_PARSER)
    except _ParserReady as ready:
        return ready.args[0]
    raise AssertionError(f"trainctl.cli.{module} did not parse its arguments")
