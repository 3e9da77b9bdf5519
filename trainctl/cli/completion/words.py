"""The words that can follow on a command line: commands and flags, from the commands' own parsers."""

import argparse
import re
from itertools import pairwise

from trainctl.cli.arguments import parser_of
from trainctl.cli.main import COMMANDS
from trainctl.utils.errors import TrainctlError


def candidates(before: list[str], word: str) -> list[str]:
    """What `word` can become after the arguments `before`. Where a path belongs there is none."""
    try:
        found = _options(before, word)
    except (TrainctlError, OSError):  # a Tab is no time for a message
        found = []
    return sorted({each for each in found if each.startswith(word)})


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

    if takes_value(before[-1]):
        return _choices(flags[before[-1]])
    pairs = pairwise(before)
    given = [each for previous, each in pairs if not each.startswith("-") and not takes_value(previous)]
    return _positional([action.dest for action in actions if not action.option_strings], given, word)


def _positional(names: list[str], given: list[str], word: str) -> list[str]:
    if not (names == ["overrides"] or (names == ["run", "overrides"] and given) or (names == ["group"] and not given)):
        return []
    from trainctl.cli.completion import keys  # Hydra takes longer to load than all the rest

    if names == ["group"]:
        return keys.groups()
    return keys.overrides(given[1:], word, run=given[0]) if "run" in names else keys.overrides(given, word)


def _choices(action: argparse.Action) -> list[str]:
    words = isinstance(action.metavar, str) and re.fullmatch(r"[a-z-]+(\|[a-z-]+)+", action.metavar)
    return [str(choice) for choice in action.choices or (words[0].split("|") if words else ())]
