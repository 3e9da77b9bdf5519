"""Finding what a `_target_` names."""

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
    """An error inside the user's module keeps its traceback."""
    parts = target.split(".") if isinstance(target, str) else []
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise InputError(f"'{key}' must be a dotted name, such as my_module.MyClass, not {target!r}.")
    found = _module(parts[0])
    if found is None:
        local = [module.name for module in pkgutil.iter_modules([str(Path.cwd())])]
        close = suggest(parts[0], [*local, "trainctl", "torch", "torchvision", "torchmetrics"])
        hint = close if close.startswith("Did") else f"It is looked for in {Path.cwd()} and among installed packages."
        raise InputError(f"'{key}': there is no module '{parts[0]}'. {hint}")
    for depth, part in enumerate(parts[1:], start=1):
        path = ".".join(parts[:depth])
        child = getattr(found, part, None)
        if child is None and isinstance(found, ModuleType) and hasattr(found, "__path__"):
            child = _module(f"{path}.{part}")
        if child is None:
            names = [name for name in getattr(found, "__all__", None) or dir(found) if not name.startswith("_")]
            names += [module.name for module in pkgutil.iter_modules(getattr(found, "__path__", []))] * (
                depth < len(parts) - 1
            )
            raise InputError(f"'{key}': {path} has no '{part}'. {suggest(part, names, f'{path}.')}")
        found = child
    if not callable(found):
        raise InputError(f"'{key}': {target} is a {type(found).__name__}, not a class or a function.")
    return found


def _module(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        return None
