"""A trial's config as a recipe that repeats it."""

import copy
from typing import Any

from trainctl.config.compose import compose
from trainctl.config.groups import LIST_GROUPS, SINGLE_GROUPS, Config
from trainctl.config.interpolation import secrets_in
from trainctl.storage.files import to_yaml

_NOT_THE_JOBS = ("output_dir", "project_dir", "sweep")


def recipe_text(config: Config, comment: str) -> str:
    """The parts in full, and the other keys where they differ from the defaults."""
    config, defaults = copy.deepcopy(config), compose([], resolve=False).config
    config["checkpoint"]["dir"] = None  # it holds the sweep's checkpoints
    recipe: Config = {"defaults": [{f"override /{group}": []} for group in LIST_GROUPS]}
    for key, value in config.items():
        if key in (*SINGLE_GROUPS, *LIST_GROUPS):
            recipe |= {key: value} if value else {}
        elif key not in _NOT_THE_JOBS:
            recipe |= _changed({key: value}, defaults)
    return f"# {comment}\n{to_yaml(_literal(recipe))}"


def _changed(node: Config, defaults: Config) -> Config:
    return {
        key: _changed(value, old) if isinstance(value, dict) and isinstance(old := defaults.get(key), dict) else value
        for key, value in node.items()
        if key not in defaults or value != defaults[key]
    }


def _literal(node: Any) -> Any:
    """The config is resolved, so any `${` in it is text, except where it stands for a secret."""
    if isinstance(node, dict):
        return {key: _literal(value) for key, value in node.items()}
    if isinstance(node, list):
        return [_literal(value) for value in node]
    return node.replace("${", "\\${") if isinstance(node, str) and not secrets_in(node) else node
