"""The only module that imports `hydra._internal`.

Hydra has no public way to build these objects, and may change them in any release. The dependency therefore stops
short of 1.4.
"""

from collections.abc import Iterable

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.hydra import Hydra
from hydra.types import HydraContext

__all__ = ["Hydra", "hydra_with_search_path", "launcher_context"]


def hydra_with_search_path(entries: Iterable[tuple[str, str]]) -> Hydra:
    """Return a `Hydra` that looks for configs in `entries`, in order. Each is a provider's name and a URL."""
    search_path = ConfigSearchPathImpl()
    for provider, url in entries:
        search_path.append(provider, url)
    return Hydra("trainctl", ConfigLoaderImpl(search_path))


def launcher_context(hydra: Hydra) -> HydraContext:
    """Return the context that a launcher plugin is set up with. It has no callbacks."""
    return HydraContext(hydra.config_loader, Callbacks())
