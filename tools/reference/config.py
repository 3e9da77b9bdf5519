"""The pages on config keys: the top-level ones, each group's options, and the recipes."""

import pkgutil
from collections.abc import Iterator
from pathlib import Path

from tools.reference.docstrings import Docstring
from tools.reference.markdown import code, inline, table
from tools.reference.yaml_keys import ConfigFile
from trainctl.config.groups import LIST_GROUPS, SINGLE_GROUPS, TARGET

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "configs"
TOP_LEVEL = {"Training": "trainctl.yaml", "Fine-tuning": "finetuning.yaml", "Sweeps": "sweep.yaml"}
TITLES = {
    "task": "Tasks",
    "model": "Models",
    "data": "Data",
    "optimizer": "Optimizers",
    "scheduler": "Schedulers",
    "algorithm": "Algorithms",
    "callback": "Callbacks",
    "logger": "Loggers",
}
_SYNTAX = "[Configure a job](../../guides/configuration.md) explains the syntax."


def pages() -> dict[str, list[str]]:
    """Return each page's blocks, by the page's name."""
    groups = {group: list(_group_page(group)) for group in (*SINGLE_GROUPS, *LIST_GROUPS)}
    return {"keys": list(_top_level_page()), "recipes": list(_recipes_page()), "launcher": list(_launchers())} | groups


def _top_level_page() -> Iterator[str]:
    yield "# Top-level keys"
    yield f"Every job has these keys. {_SYNTAX}"
    for title, name in TOP_LEVEL.items():
        file = ConfigFile(CONFIGS / name)
        yield f"## {title}"
        yield inline(file.notes)
        yield _chosen_options(file, "Default")
        yield _key_table(file)


def _recipes_page() -> Iterator[str]:
    files = _files_in(ROOT / "recipes")
    yield "# Recipes"
    yield f"Choose one with `+recipe=NAME`. Keys that a recipe does not set keep their defaults. {_SYNTAX}"
    yield table(["Recipe", "Description"], ([_link(file), inline(file.summary)] for file in files))
    for file in files:
        yield from _heading(file)
        yield _chosen_options(file, "Option")
        yield _key_table(file, value_heading="Value")


def _group_page(group: str) -> Iterator[str]:
    files = _files_in(CONFIGS / group)
    is_list = group in LIST_GROUPS
    usage = f"Add any number with `'+{group}=[NAME,NAME]'`." if is_list else f"Choose one with `{group}=NAME`."
    yield f"# {TITLES[group]}"
    yield f"{usage} {_SYNTAX}"
    if group == "algorithm":
        yield "They run in the order of their rank, whatever order you list them in. All work under DDP."
        yield _algorithm_table(files)
    else:
        yield table(["Option", "Description"], ([_link(file), inline(file.summary)] for file in files))
    for file in files:
        yield from _heading(file)
        if is_list:  # the docstrings of these classes are written for users
            yield from Docstring.parse(_target_of(file).__doc__).paragraphs[1:]
        yield f"Builds {code(file.content[TARGET])}."
        yield _key_table(file, f"{group}.{file.path.stem}." if is_list else f"{group}.")


def _launchers() -> Iterator[str]:
    yield "# Launchers"
    yield (
        "Choose one with `hydra/launcher=NAME`. The other keys of Hydra's submitit plugin work too. "
        "See [Run sweeps on Slurm](../../guides/sweeps.md#slurm-and-other-launchers)."
    )
    for file in _files_in(CONFIGS / "hydra" / "launcher"):
        yield from _heading(file)
        yield _key_table(file, "hydra.launcher.")


def _algorithm_table(files: list[ConfigFile]) -> str:
    rows = []
    for file in sorted(files, key=lambda file: _target_of(file).rank):
        algorithm = _target_of(file)
        rows.append([_link(file), inline(file.summary), str(algorithm.rank), "yes" if algorithm.shardable else "no"])
    return table(["Option", "Description", "Rank", "FSDP"], rows)


def _chosen_options(file: ConfigFile, heading: str) -> str:
    """Return the options that a file's `defaults` list selects, and any recipe that it extends."""
    rows = []
    for entry in file.content.get("defaults", []):
        if isinstance(entry, str) and file.path.parent.name == "recipes" and entry != "_self_":
            rows.append(["extends", f"[{code(entry)}](#{entry})"])
        elif isinstance(entry, dict):
            ((key, chosen),) = entry.items()
            group = key.rpartition("/")[2]
            names = chosen if isinstance(chosen, list) else [chosen]
            rows.append([f"[{code(group)}]({group}.md)", ", ".join(map(code, names)) or "none"])
    return table(["Group", heading], rows)


def _key_table(file: ConfigFile, prefix: str = "", value_heading: str = "Default") -> str:
    rows = []
    for key in file.read_keys():
        if key.value is None and not key.comment:
            continue
        value = {None: "", "???": "required"}.get(key.value, code(key.value))
        rows.append([code(prefix + key.name), value, inline(key.comment)])
    return table(["Key", value_heading, "Meaning"], rows)


def _heading(file: ConfigFile) -> list[str]:
    return [f"## {code(file.path.stem)}", inline(f"{file.summary} {file.notes}")]


def _link(file: ConfigFile) -> str:
    return f"[{code(file.path.stem)}](#{file.path.stem})"


def _target_of(file: ConfigFile) -> type:
    return pkgutil.resolve_name(file.content[TARGET])


def _files_in(folder: Path) -> list[ConfigFile]:
    return [ConfigFile(path) for path in sorted(folder.glob("*.yaml"))]
