"""Importing what a `_target_` names."""

import pkgutil
import sys
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import Any

from trainctl.utils.errors import InputError, suggest


def use_project(folder: Path) -> None:
    """Let modules in `folder` be `_target_`s, as they would be importable from a script there."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    invalidate_caches()


def locate(target: object, key: str) -> Any:
    """Import and return the class or function that a dotted name refers to.

    An error inside the user's module keeps its traceback. `key` is the config key to name in messages.
    """
    parts = target.split(".") if isinstance(target, str) else []
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise InputError(f"'{key}' must be a dotted name, such as my_module.MyClass, not {target!r}.")
    current = _import_if_present(parts[0])
    if current is None:
        local = [module.name for module in pkgutil.iter_modules([str(Path.cwd())])]
        close = suggest(parts[0], [*local, "trainctl", "torch", "torchvision", "torchmetrics"])
        hint = close if close.startswith("Did") else f"It is looked for in {Path.cwd()} and among installed packages."
        raise InputError(f"'{key}': there is no module '{parts[0]}'. {hint}")
    for depth, part in enumerate(parts[1:], start=1):
        path = ".".join(parts[:depth])
        child = getattr(current, part, None)
        if child is None and isinstance(current, ModuleType) and hasattr(current, "__path__"):
            child = _import_if_present(f"{path}.{part}")
        if child is None:
            names = [name for name in getattr(current, "__all__", None) or dir(current) if not name.startswith("_")]
            if depth < len(parts) - 1:
                names += [module.name for module in pkgutil.iter_modules(getattr(current, "__path__", []))]
            else:  # the last part cannot be a module
                names = [name for name in names if not isinstance(vars(current).get(name), ModuleType)]
            raise InputError(f"'{key}': {path} has no '{part}'. {suggest(part, names, f'{path}.')}")
        current = child
    if not callable(current):
        raise InputError(f"'{key}': {target} is a {type(current).__name__}, not a class or a function.")
    return current


def _import_if_present(name: str) -> Any:
    """Import a module, or return None if there is none. An import that fails inside it still raises."""
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        return None
