"""The names that users rely on, one to a line. `python -m tests.surface` writes them to `surface.txt`."""

import dataclasses
import inspect
import re
import tomllib
from importlib import import_module
from pathlib import Path

import trainctl
from tests.support import manual
from trainctl.cli.arguments import parser_of
from trainctl.cli.main import COMMANDS
from trainctl.config.groups import LIST_GROUPS, SINGLE_GROUPS, TARGET, flatten
from trainctl.config.layers import Library
from trainctl.inference.model import TrainedModel
from trainctl.utils.calling import parameters

LIST = Path(__file__).with_name("surface.txt")
ROOT = Path(__file__).parents[1]
GROUPS = (*SINGLE_GROUPS, *LIST_GROUPS)
PACKAGES = ("algorithms", "callbacks", "data", "loggers", "models", "optim", "serving", "tasks")
PYTHON_PAGES = ["docs/reference/python.md"]
# Of `State`, which the engine also uses for its own bookkeeping, only what that page lists.
STATE = (
    *("model", "task", "optimizers", "clock", "metrics", "loss", "best", "info", "example", "settings", "device"),
    *("folder", "status", "ranks", "autocast", "try_forward", "request_save", "request_stop", "log_images", "log_text"),
)


def surface():
    return sorted({*_commands(), *_configs(), *_targets(), *_python(), *_extras()})


def _commands():
    for name, (module, _) in COMMANDS.items():
        yield f"command {name}"
        for action in parser_of(module)._actions:
            for flag in set(action.option_strings) - {"-h", "--help"}:
                yield f"command {name} {flag}"
                yield from (f"command {name} {flag} {choice}" for choice in action.choices or ())


def _configs():
    library = Library()
    yield from (f"key {key}" for key in flatten(library.job([], [])) if key.partition(".")[0] not in GROUPS)
    yield from (f"recipe {path.stem}" for path in (ROOT / "recipes").glob("*.yaml"))
    yield from (f"launcher {path.stem}" for path in (ROOT / "configs/hydra/launcher").glob("*.yaml"))
    for group in GROUPS:
        for path in (ROOT / "configs" / group).glob("*.yaml"):
            yield f"option {group}={path.stem}"
            keys = (key for key in flatten(library.option(group, path.stem)) if not key.endswith(TARGET))
            yield from (f"option {group}={path.stem} {key}" for key in keys)


def _targets():
    """With their arguments, which a stored config may set even where no bundled option does."""
    for package in (import_module(f"trainctl.{name}") for name in PACKAGES):
        for name in package.__all__:
            yield from _callable(f"target {package.__name__}.{name}", getattr(package, name))


def _python():
    """A class's members and arguments count only where the manual names them."""
    taught = taught_names()
    names = set()
    for name in trainctl.__all__:
        label, found = f"python trainctl.{name}", getattr(trainctl, name)
        yield label
        is_class = isinstance(found, type)
        if name != "State":  # only the engine makes one
            names |= set(_callable(label, found))
        if is_class:
            fields = [field.name for field in dataclasses.fields(found)] if dataclasses.is_dataclass(found) else []
            members = [each for each in (*vars(found), *fields) if each in (STATE if name == "State" else taught)]
            yield from _members(label, found, members)
    yield from (each for each in names if re.findall(r"\w+", each)[-1] in taught)
    yield from _members("python trainctl.load()", TrainedModel, ["predict", "model", "classes", "preprocessor"])


def taught_names():
    """The identifiers in the code of the pages that teach Python."""
    code = []
    for page in PYTHON_PAGES:
        code += [*manual.blocks(page, "python"), *re.findall(r"`([^`]+)`", manual.prose(page))]
    return set(re.findall(r"\w+", " ".join(code)))


def _members(label, kind, names):
    for name in (name for name in names if not name.startswith("_")):
        member = getattr(kind, name, None)
        yield from _callable(f"{label}.{name}", member) if inspect.isroutine(member) else [f"{label}.{name}"]


def _callable(label, target):
    yield label
    for name, parameter in parameters(target).items():
        if name != "self" and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{label}({name})"


def _extras():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    return (f"extra {name}" for name in extras)


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in surface()))
