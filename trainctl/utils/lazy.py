"""Paying for imports late, and as little as possible."""

import gc
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any


def exports(package: str, modules: Mapping[str, str]) -> tuple[Callable[[str], Any], list[str]]:
    """A package's `__getattr__` and `__all__`, from each public name's module.

    `_target_`s are saved in runs, so they name the package, never the file. A job pays only for what it names.
    """

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(_imported(f"{package}.{modules[name]}"), name)

    return find, sorted(modules)


def _imported(module: str) -> ModuleType:
    """Rich draws from `random` as it is imported, which a program that has seeded it must not notice."""
    # Another thread would undo the draws that the main one makes meanwhile.
    if module in sys.modules or threading.current_thread() is not threading.main_thread():
        return import_module(module)
    import random

    before = random.getstate()
    try:
        return import_module(module)
    finally:
        random.setstate(before)


@contextmanager
def importing(module: str, freeze: bool = False) -> Iterator[None]:
    """Around what may be the first import of a large library. Looking for garbage in it takes a seventh of a start.

    With `freeze`, later collections pass over all that exists so far. That is only for a process that is ours.
    """
    if module in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if freeze and module in sys.modules:
            gc.freeze()
        gc.enable()
