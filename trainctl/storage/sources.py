"""The project's own modules that a job has imported: their copy in the run, and which of them have changed."""

import hashlib
import sys
import sysconfig
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import trainctl

CODE = "code"
_MAX_BYTES = 2_000_000  # of one module; a larger one is data


def imported_sources(project: Path) -> dict[str, bytes]:
    """Read the imported modules under `project`, by relative path. Installed packages and trainctl are left out."""
    installed = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    excluded = (*(f"{folder}/" for folder in installed), f"{Path(trainctl.__file__).parent}/", f"{sys.prefix}/bin/")
    sources = {}
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not file.endswith(".py") or file.startswith(excluded):
            continue
        with suppress(OSError, ValueError):  # it is gone, or lies elsewhere
            path = Path(file).absolute()
            name = path.relative_to(project)
            if ".." not in name.parts and "site-packages" not in name.parts and path.stat().st_size <= _MAX_BYTES:
                sources[name.as_posix()] = path.read_bytes()
    return dict(sorted(sources.items()))


def digests(sources: Mapping[str, bytes]) -> dict[str, str]:
    """Return a hash of each module. Line endings are ignored, since Git may change them."""
    return {name: hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest()[:16] for name, text in sources.items()}


def changed_sources(recorded: Mapping[str, str], project: Path) -> list[str]:
    """Return the names of the modules that no longer have their `recorded` digests."""
    current = {}
    for name in recorded:
        path = project / name
        with suppress(OSError, ValueError):
            if path.is_file() and path.stat().st_size <= _MAX_BYTES:
                current[name] = path.read_bytes()
    now = digests(current)
    return [name if name in now else f"{name} (gone)" for name, digest in recorded.items() if now.get(name) != digest]


def copy_sources(sources: Mapping[str, bytes], folder: Path) -> None:
    for name, text in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text)
