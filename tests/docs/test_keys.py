"""The config keys and Python names that the manual mentions exist."""

import dataclasses
import re

import pytest
import yaml

import trainctl
from tests.support import manual
from tests.support.tables import spans
from trainctl.config.groups import LIST_GROUPS, SINGLE_GROUPS, flatten
from trainctl.core.clock import Clock
from trainctl.core.state import Ranks

CONFIGS = manual.ROOT / "configs"
FILE_NAME = re.compile(r"\.(json|yaml|safetensors|onnx|pt2)$")
FREE_FORM = ("model.options.", "model._target_", "task.NAME", "task.loss.", "task.metrics.", "param_groups.", "freeze.")


def known_keys():
    """Every dotted key of the bundled configs, and every start of one."""
    keys = set()
    for file in CONFIGS.rglob("*.yaml"):
        group = file.parent.relative_to(CONFIGS).as_posix()
        prefix = {".": [], "hydra/launcher": ["hydra", "launcher"]}.get(group, [group])
        if group in LIST_GROUPS:
            prefix = [group, file.stem]
        for key in flatten(yaml.safe_load(file.read_text())):
            parts = [*prefix, *key.split(".")]
            keys |= {".".join(parts[:length]) for length in range(1, len(parts) + 1)}
    return keys


def unknown_keys(text, known):
    named = {match[0] for span in spans(text) for match in re.finditer(r"(?<![\w./-])[a-z_]+(\.\w+)+(?=[= ']|$)", span)}
    ours = {key.removesuffix("._target_") for key in named if key.partition(".")[0] in known - {"hydra", "name"}}
    return {key for key in ours - known if not FILE_NAME.search(key) and not key.startswith(FREE_FORM)}


def test_every_dotted_key_exists():
    known = known_keys()
    assert {*SINGLE_GROUPS, *LIST_GROUPS, "data.augment.flip", "algorithm.ema.half_life"} <= known
    assert unknown_keys("`data.root=x` and `'data.roots=[y]'`", known) == {"data.roots"}
    faults = {page: unknown_keys(manual.prose(page), known) for page in manual.PAGES}
    assert {page: keys for page, keys in faults.items() if keys} == {}


@pytest.fixture
def code_spans():
    return " ".join(span for page in manual.PAGES for span in spans(manual.prose(page)))


def test_every_python_name_exists(code_spans):
    owners = "Task|DataModule|Callback|Algorithm|Trainer|Preprocessor|trainctl"
    named = set(re.findall(rf"(?<![\w/])({owners})\.(\w+)", code_spans))
    no_python = {"json", "yaml", "run_id", "sweep", "branched_from"}  # files, and MLflow's tags
    for owner, name in named:
        if owner == "trainctl":
            is_package = (manual.ROOT / "trainctl" / name).is_dir()
            assert name in trainctl.__all__ or is_package or name in no_python, f"trainctl.{name}"
        else:
            kind = getattr(trainctl, owner)
            assert hasattr(kind, name) or name in kind.__annotations__, f"{owner}.{name}"
    assert len(named) > 100


def test_every_attribute_of_the_state_exists(code_spans):
    state = {*dir(trainctl.State), *(field.name for field in dataclasses.fields(trainctl.State))}
    parts = {"clock": dir(Clock(trainctl.Duration.parse("1ep"), 1, 1)), "ranks": [*dir(Ranks), *Ranks.__annotations__]}
    for name, inner in re.findall(r"\bstate\.(?!json|safetensors)(\w+)\.?(\w*)", code_spans):
        assert name in state
        assert not inner or name not in parts or inner in parts[name]


def test_the_architectures_files_and_names_exist():
    """A cell such as "`engine/loop.py`: `TrainLoop`" names a file, and something that it defines."""
    found = re.findall(r"`([\w/]+\.py)`(?:: `([\w.]+)`)?", manual.prose("docs/architecture.md"))
    for file, dotted_name in found:
        source = (manual.ROOT / "trainctl" / file).read_text(encoding="utf-8")
        for name in filter(None, dotted_name.split(".")):
            assert re.search(rf"(def|class) {name}\b", source), f"{file}: {dotted_name}"
    assert len(found) > 20
