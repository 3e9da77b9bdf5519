"""The layout of `trainctl list`."""

from tests.reports.terminal import in_terminal
from tests.support.commands import cli

NAME = "a_recipe_with_quite_a_long_name"


def test_descriptions_start_in_one_column_after_the_longest_name(project):
    (project / "recipes").mkdir()
    (project / f"recipes/{NAME}.yaml").write_text("# Mine.\nseed: 1\n")
    lines = cli("list", "recipes").out.strip().splitlines()[1:]
    assert f"  {NAME}  (yours) Mine." in lines
    assert {line.index(line.split(maxsplit=1)[1], 2 + len(line.split()[0])) for line in lines} == {len(NAME) + 4}


def test_a_terminal_gets_every_word_within_its_width():
    text = in_terminal(80, "list")
    assert max(map(len, text.splitlines())) <= 80
    assert text.split() == cli("list").out.split()
