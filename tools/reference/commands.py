"""The page on commands and their options."""

import argparse
from collections.abc import Iterator

from tools.reference.markdown import code, fenced, inline, table
from trainctl.cli.arguments import parser_of
from trainctl.cli.main import COMMANDS


def page() -> Iterator[str]:
    """Yield the page's blocks."""
    yield "# Commands"
    yield "`trainctl --help` lists the commands, and each has its own `--help`. Options may go anywhere on the line."
    yield table(
        ["Command", "Purpose"], ([f"[`{name}`](#{name})", inline(text)] for name, (_, text) in COMMANDS.items())
    )
    yield (
        "The exit status is 0 on success, 1 if a run failed, 2 for a bad config or input, 124 at `time_limit`, "
        "and 128 + N after signal N."
    )
    for name, (module, _) in COMMANDS.items():
        parser = parser_of(module)
        actions = [action for action in parser._actions if action.dest != "help"]
        actions.sort(key=lambda action: bool(action.option_strings))
        yield f"## {code(name)}"
        yield inline(parser.description or "")
        yield table(["Argument", "Meaning"], ([_spelling(action), _meaning(action)] for action in actions))
        if parser.epilog:
            yield fenced("sh", _examples(parser.epilog))


def _spelling(action: argparse.Action) -> str:
    """Return an argument as it is typed, such as `-o`, `--output FILE`."""
    value = str(action.metavar or action.dest.upper()).replace("|", "/")  # a bar would end the table's cell
    if not action.option_strings:
        return code(f"{value} ..." if action.nargs == "*" else value)
    *short, long = action.option_strings
    if action.nargs != 0:
        long += f" [{value}]" if action.nargs == "?" else f" {value}"
    return ", ".join(map(code, [*short, long]))


def _meaning(action: argparse.Action) -> str:
    text = inline(action.help or "")
    if action.choices and not action.metavar:  # with a metavar, the help lists the choices itself
        return f"{', '.join(map(code, action.choices))}: {text}"
    return text


def _examples(epilog: str) -> str:
    """Return the examples of a help text as shell, with each remark as a comment."""
    lines = []
    for line in epilog.splitlines()[1:]:
        command, _, remark = line.strip().partition("  ")
        lines.append(f"{command}  # {remark.strip()}" if remark else command)
    return "\n".join(lines)
