"""Lazy exports, and faster imports of large libraries."""

import gc
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

_has_frozen = False


def exports(package: str, modules: Mapping[str, str]) -> tuple[Callable[[str], Any], list[str]]:
    """Return a package's `__getattr__` and `__all__`, given the module of each public name.

    `_target_`s are saved in runs, so they name the package, never the file. A job imports only what it names.
    """

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(_import_preserving_rng(f"{package}.{modules[name]}"), name)

    return find, sorted(modules)


def _import_preserving_rng(module: str) -> ModuleType:
    """Import `module` and leave the state of `random` as it was. Rich consumes that RNG when it is imported."""
    # Restoring the state from another thread would rewind the RNG under the main one.
    if module in sys.modules or threading.current_thread() is not threading.main_thread():
        return import_module(module)
    import random

    rng_state = random.getstate()
    try:
        return import_module(module)
    finally:
        random.setstate(rng_state)


@contextmanager
def importing(module: str, freeze: bool = False) -> Iterator[None]:
    """Disable garbage collection during the first import of a large library, which saves about 14% of start-up.

    With `freeze`, later collections skip every object that exists so far, and later imports here are frozen too. Use
    that only in trainctl's own processes.
    """
    global _has_frozen
    if module in sys.modules or not gc.isenabled():
        yield
        return
    if _has_frozen:
        gc.collect()  # what is garbage by now would be kept for ever
    gc.disable()
    try:
        yield
    finally:
        if (freeze or _has_frozen) and module in sys.modules:
            gc.freeze()
            _has_frozen = True
        gc.enable()
