"""The generated reference is current, and has every key with its default and its comment."""

import pytest
import yaml

import trainctl
from tests.support import manual, tutorial
from tests.support.tables import rows, section
from tools import reference
from tools.reference.markdown import inline
from tools.reference.python_api import SECTIONS
from tools.reference.yaml_keys import ConfigFile
from trainctl.config.groups import LIST_GROUPS, SINGLE_GROUPS, flatten

CONFIGS = manual.ROOT / "configs"


def leaves(config):
    return flatten(config) if config else {}


def test_the_generated_pages_are_current():
    pages = reference.pages()
    stale = [path.name for path, text in pages.items() if not path.exists() or path.read_text("utf-8") != text]
    assert stale == [], "Run `make reference`."
    assert set((reference.FOLDER / "config").iterdir()) <= set(pages)


def test_every_file_has_a_summary_and_every_key_a_comment():
    faults = []
    for file in map(ConfigFile, [*CONFIGS.rglob("*.yaml"), *manual.ROOT.glob("recipes/*.yaml")]):
        if not file.summary:
            faults.append(f"{file.path}: the first line")
        values = [key for key in file.read_keys() if key.value is not None and not key.name.endswith("_target_")]
        faults += [f"{file.path}: {key.name}" for key in values if not key.comment]
    assert faults == []


def test_no_group_is_overlooked():
    groups = {file.parent.relative_to(CONFIGS).as_posix() for file in CONFIGS.glob("*/**/*.yaml")}
    assert groups == {*SINGLE_GROUPS, *LIST_GROUPS, "hydra/launcher"}
    assert {file.name for file in CONFIGS.glob("*.yaml")} == set(reference.config.TOP_LEVEL.values())


@pytest.mark.parametrize("group", [*SINGLE_GROUPS, *LIST_GROUPS])
def test_the_page_has_the_defaults_that_yaml_reads(group):
    for file in (CONFIGS / group).glob("*.yaml"):
        prefix = f"{group}.{file.stem}." if group in LIST_GROUPS else f"{group}."
        table = rows(section(f"docs/reference/config/{group}.md", file.stem), "Key")
        shown = {key.strip("`"): yaml.safe_load(value.strip("`")) for key, value, _ in table if value}
        defaults = yaml.safe_load(file.read_text().replace("???", "required"))
        del defaults["_target_"]
        assert leaves(shown) == {prefix + key: value for key, value in leaves(defaults).items()}, file


def test_the_python_page_has_every_exported_name():
    assert {name for names in SECTIONS.values() for name in names if ":" not in name} == set(trainctl.__all__)


def test_a_hash_in_a_value_is_no_comment(project):
    (project / "a.yaml").write_text("# Summary.\nmark: 'a # b' # such as '####'\nlist: # two\n  - x\n  - y\n")
    keys = ConfigFile(project / "a.yaml").read_keys()
    assert [(key.value, key.comment) for key in keys] == [("'a # b'", "such as '####'"), ("[x, y]", "two")]


def test_a_comment_cannot_break_its_table():
    text = "a | b, by _target_; '*.bias' or <answer>, `x_*`"
    assert inline(text) == r"a \| b, by `_target_`; '\*.bias' or &lt;answer>, `x_*`"


def test_the_tutorials_output_is_compared_by_its_words():
    printed = "finished  step 12 in 1m 03s\nResuming from /a/runs/second\n"
    assert tutorial.missing_lines(["finished    step 456 in 9s", "...", "Resuming from .../second"], printed) == []
    assert tutorial.missing_lines(["ended step 456 in 9s"], printed) == ["ended step 456 in 9s"]
