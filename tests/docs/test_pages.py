"""Every command and link in the manual, and every example in a `--help`, is one that works today."""

import ast
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from tests.support import manual
from tests.support.audio import EXAMPLE
from tests.support.commands import cli, refused
from trainctl.cli.arguments import parser_of
from trainctl.cli.jobs import checked_config
from trainctl.cli.main import COMMANDS
from trainctl.config.compose import compose
from trainctl.config.imports import use_project
from trainctl.sweeps.plan import CachingLibrary, read_request
from trainctl.utils.errors import InputError

HELP_PAGE = "docs/reference/commands.md"  # its examples are those of `--help`, which have a test of their own
MAX_GUIDE_WORDS = 1200


def is_placeholder(word):
    """With one of these a line is a pattern, of which only the flags can be checked."""
    key, equals, value = word.partition("=")
    return (
        not equals
        or word == "key=value"
        or key.startswith("[")
        or bool(re.search(r"NAME|SWEEP/|path/to/|\.\.\.", value))
    )


def check(command, library):
    name, *arguments = command.arguments
    if name.startswith("-") or name == "help":
        if "..." not in arguments and not any(word.endswith("SHELL") for word in arguments):
            cli(name, *arguments, status=0 if arguments or name != "-sc" else 2)
        return
    if name not in COMMANDS:
        raise InputError(f"There is no command '{name}'.")
    if command.refused:
        refused(name, *arguments)
        return
    parser = parser_of(COMMANDS[name][0])
    if not command.in_block or "--help" in arguments:  # a sentence may name a flag alone
        for flag in (word.partition("=")[0] for word in arguments if re.match(r"--?[a-z]", word)):
            if flag not in parser._option_string_actions:
                raise InputError(f"There is no option '{flag}'.")
        if name not in ("fit", "check", "tune", "find-lr") or not any("=" in word for word in arguments):
            return
    options = parser.parse(["RUN" if word.partition("/")[0] == "last" else word for word in arguments])
    if name not in ("fit", "check", "tune", "find-lr") or any(map(is_placeholder, options.overrides)):
        return
    if name == "tune" or getattr(options, "multirun", False):
        plan = read_request(options.overrides).plan
        for end in (0, -1):
            plan.trial(plan.corner(end))
    elif getattr(options, "cfg", None):
        cli(name, *arguments)
    else:
        try:
            checked_config(options.overrides, compose(options.overrides, library))
        except InputError as error:  # a sentence may name a recipe without the data that it asks for
            if command.in_block or "is required" not in str(error):
                raise


def failures(commands):
    use_project(Path.cwd())
    library, found = CachingLibrary(), []
    for command in {repr(each): each for each in commands}.values():
        try:
            check(command, library)
        except (InputError, AssertionError) as error:
            found.append(f"trainctl {shlex.join(command.arguments)}\n    {error}")
    return found


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in manual.PAGES if page != HELP_PAGE and list(manual.commands(page))])
def test_the_commands_compose_and_validate(page, project, monkeypatch):
    if "TRAINCTL_PASSWORD=" in manual.text(page):
        monkeypatch.setenv("TRAINCTL_PASSWORD", "a long enough password")
    cli("init", ".")
    manual.write_files(page, project)
    shutil.copytree(EXAMPLE, project, dirs_exist_ok=True)
    assert not (found := failures(manual.commands(page))), "\n".join(found)


@pytest.mark.slow
def test_the_examples_in_the_help(project):
    (project / "recipes").mkdir()
    (project / "recipes/mine.yaml").write_text("sweep: {space: {seed: [0, 1]}}")
    shown = [cli("--help").out, *(cli(name, "--help").out for name in COMMANDS)]
    lines = [line.strip().partition("  ")[0] for text in shown for line in re.findall(r"^  trainctl .*", text, re.M)]
    commands = [manual.Command(each, True) for line in lines for each in manual.in_line(line)]
    assert len(commands) > 20
    assert not (found := failures(commands)), "\n".join(found)


@pytest.mark.parametrize(
    "line",
    [
        "trainctl fit max_duraton=2ep",
        "srun trainctl fit optimizer=sgd $(trainctl find-lr optimizer.betas=1 optimizer=sgd)  # a comment",
        "trainctl fit -m max_duration=1ep,2",
        "trainctl export RUN --format tflite > log",
        "trainctl train",
    ],
)
def test_a_rotten_line_is_found(line):
    assert len(failures(manual.Command(each, True) for each in manual.in_line(line))) == 1


@pytest.mark.parametrize("page", manual.PAGES)
def test_the_links_lead_somewhere(page):
    def leads(link):
        name, _, anchor = link.partition("#")
        target = (manual.ROOT / page).parent / name if name else manual.ROOT / page
        return target.exists() and (not anchor or target.suffix != ".md" or anchor in manual.anchors(target))

    assert [link for link in manual.links(page) if not leads(link)] == []


def test_the_index_links_to_every_page():
    linked = {f"docs/{link.partition('#')[0]}" for link in manual.links("docs/index.md")}
    assert {page for page in manual.PAGES if page.startswith("docs/")} - linked == {"docs/index.md"}


@pytest.mark.parametrize("page", manual.GUIDES)
def test_a_guide_is_short_and_starts_with_a_command(page):
    words = [word for word in manual.text(page).split() if re.search(r"\w", word)]
    assert len(words) <= MAX_GUIDE_WORDS
    assert "```" in manual.text(page).partition("\n## ")[0]


@pytest.mark.parametrize("page", [page for page in manual.PAGES if page != "docs/reference/python.md"])
def test_the_code_samples_parse(page):
    for block in manual.blocks(page, "python"):
        ast.parse(block)
    for block in manual.blocks(page, "yaml"):
        assert isinstance(yaml.safe_load(block), dict)


def test_make_has_the_targets_that_the_manual_names():
    named = {
        name
        for page in manual.PAGES
        for name in re.findall(r"(?:^|`)make ([\w-]+)(?=`|$|  | #| [A-Z]+=)", manual.text(page), re.M)
    }
    assert {"demo", "test"} <= named <= set(re.findall(r"^([\w-]+):", manual.text("Makefile"), re.M))
