"""Completing commands and flags, from the commands' own parsers."""

import argparse
import re
from itertools import pairwise
from pathlib import Path

from trainctl.cli.arguments import parser_of
from trainctl.cli.main import COMMANDS
from trainctl.utils.errors import TrainctlError


def candidates(before: list[str], word: str) -> list[str]:
    """Return what `word` can become after the arguments `before`. Where a path belongs, that is nothing."""
    try:
        words = _options(before, word)
    except (TrainctlError, OSError):  # completion never prints an error
        words = []
    return sorted({candidate for candidate in words if candidate.startswith(word)})


def _options(before: list[str], word: str) -> list[str]:
    if not before:
        return ["--help", "--version", "--shell-completion"] if word.startswith("-") else list(COMMANDS)
    if before[0] in ("-sc", "--shell-completion"):
        return [f"install={shell}" for shell in ("bash", "zsh", "fish")]
    if before[0] not in COMMANDS:
        return []
    actions = parser_of(COMMANDS[before[0]][0])._actions
    flags = {name: action for action in actions for name in action.option_strings}
    if word.startswith("-"):
        flag, equals, _ = word.partition("=")
        if equals:
            return [f"{flag}={choice}" for choice in _choices(flags[flag])] if flag in flags else []
        return [name for name in flags if name.startswith("--")]

    def takes_value(argument: str) -> bool:
        return argument in flags and flags[argument].nargs != 0

    if before[0] == "runs" and before[-1] == "--tag":
        from trainctl.runner.history import project_runs

        return [tag for entry in project_runs() for tag in entry.tags]
    if takes_value(before[-1]):
        return _choices(flags[before[-1]])
    typed = [text for previous, text in pairwise(before) if not text.startswith("-") and not takes_value(previous)]
    return _positional([action.dest for action in actions if not action.option_strings], typed, word)


def _positional(names: list[str], typed: list[str], word: str) -> list[str]:
    """Return the candidates for a positional argument, given the parser's `names` and the values typed so far."""
    if word and ((names[:1] == ["run"] and not typed) or names == ["runs"]):
        return _last_or_folders(word)
    wants_group = names == ["group"] and not typed
    follows_run = names == ["run", "overrides"] and bool(typed)
    if not (wants_group or follows_run or names == ["overrides"]):
        return []
    from trainctl.cli.completion import keys  # Hydra takes longer to load than all the rest

    if wants_group:
        return keys.groups()
    if follows_run:
        return keys.overrides(typed[1:], word, run=typed[0])
    return keys.overrides(typed, word)


def _last_or_folders(word: str) -> list[str]:
    """Return `last` if `word` begins it. A reply turns the shell's own completion off, so folders are added."""
    if not "last".startswith(word):
        return []
    return ["last", *(f"{path}/" for path in Path().glob(f"{word}*") if path.is_dir())]


def _choices(action: argparse.Action) -> list[str]:
    """Return a flag's values, from its `choices` or from a metavar such as `best|last`."""
    if action.choices:
        return [str(choice) for choice in action.choices]
    if isinstance(action.metavar, str) and re.fullmatch(r"[a-z-]+(\|[a-z-]+)+", action.metavar):
        return action.metavar.split("|")
    return []
