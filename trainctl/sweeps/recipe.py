"""A trial's config as a recipe that repeats it."""

import copy
from typing import Any

from trainctl.config.compose import compose
from trainctl.config.groups import LIST_GROUPS, SINGLE_GROUPS, Config
from trainctl.config.interpolation import secrets_in
from trainctl.storage.files import to_yaml

_OMITTED_KEYS = ("output_dir", "project_dir", "sweep", "tags", "note")


def recipe_text(config: Config, comment: str) -> str:
    """Return a recipe's YAML, with the config's groups in full and its other keys where they are not the defaults."""
    config = copy.deepcopy(config)
    defaults = compose([], resolve=False).config
    config["checkpoint"]["dir"] = None  # it holds the sweep's checkpoints
    recipe: Config = {"defaults": [{f"override /{group}": []} for group in LIST_GROUPS]}
    for key, value in config.items():
        if key in (*SINGLE_GROUPS, *LIST_GROUPS):
            if value:
                recipe[key] = value
        elif key not in _OMITTED_KEYS:
            recipe |= _without_defaults({key: value}, defaults)
    return f"# {comment}\n{to_yaml(_escape_interpolations(recipe))}"


def _without_defaults(node: Config, defaults: Config) -> Config:
    changed = {}
    for key, value in node.items():
        if key in defaults and value == defaults[key]:
            continue
        if isinstance(value, dict) and isinstance(defaults.get(key), dict):
            value = _without_defaults(value, defaults[key])
        changed[key] = value
    return changed


def _escape_interpolations(node: Any) -> Any:
    """Escape each `${`. The config is resolved, so these are literal text, except where one stands for a secret."""
    if isinstance(node, dict):
        return {key: _escape_interpolations(value) for key, value in node.items()}
    if isinstance(node, list):
        return [_escape_interpolations(value) for value in node]
    return node.replace("${", "\\${") if isinstance(node, str) and not secrets_in(node) else node
