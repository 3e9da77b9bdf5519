"""docs/configuration.md has every key of configs/, itself or behind a link, and no key that has gone."""

import re

import pytest
import yaml

from tests.support.manual import ROOT
from tests.support.tables import rows, section, spans
from trainctl.config.groups import LIST_GROUPS, SINGLE_GROUPS, flatten

PAGE = "docs/configuration.md"
CONFIGS = ROOT / "configs"
GROUPS = sorted({file.parent.relative_to(CONFIGS).as_posix() for file in CONFIGS.glob("*/**/*.yaml")})


def keys_of(file):
    content = yaml.safe_load(file.read_text())
    inherited = [file.with_name(f"{name}.yaml") for name in content.pop("defaults", []) if isinstance(name, str)]
    keys = {key for key in flatten(content) if not key.endswith("_target_")}
    return keys.union(*(keys_of(each) for each in inherited if each.exists()))


def words(texts):
    """`missing.ratio=0.5` names both `missing` and `ratio`."""
    return {word for text in texts for span in spans(text) for word in re.findall(r"\w+", span.partition("=")[0])}


def test_every_top_level_key_has_a_row():
    listed = [key for first, *_ in rows(section(PAGE, "top-level-keys"), "Key") for key in spans(first)]
    assert sorted(listed) == sorted(keys_of(CONFIGS / "trainctl.yaml"))


def test_no_group_is_overlooked():
    assert set(GROUPS) == {*SINGLE_GROUPS, *LIST_GROUPS, "hydra/launcher"}


@pytest.mark.parametrize("group", GROUPS)
def test_every_option_is_listed_with_its_keys(group):
    text = section(PAGE, group.replace("/", ""))
    options = {name: cell for first, cell in rows(text, "Option") for name in spans(first)}
    assert sorted(options) == sorted(file.stem for file in (CONFIGS / group).glob("*.yaml"))

    sets, explained = dict(rows(text, "Set")), words(first for first, _ in rows(text, "Key"))
    used, faults = set(), {}
    for name, cell in options.items():
        keys = keys_of(CONFIGS / group / f"{name}.yaml")
        needed = {word for key in keys for word in key.split(".")}
        used |= needed
        if link := re.search(r"\]\(([\w.]+)#?([\w-]*)\)", cell):
            missing = (needed | {name}) - words([section(f"docs/{link[1]}", link[2]).replace("=", ".")])
        else:
            listed = {key for part in cell.split("; ") for key in spans(sets.get(part, part))}
            missing = listed ^ {key.partition(".")[0] for key in keys}
            missing |= needed - explained - words([text.partition("|")[0]])
        if missing:
            faults[name] = missing
    assert faults == {}
    assert explained <= used
