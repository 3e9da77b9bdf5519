"""Optional dependencies, imported only when used. `pyproject.toml` groups them into extras, one for each job."""

import json
import re
import shlex
import shutil
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import unquote, urlsplit

from trainctl.utils.errors import InputError


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say how to install the extra that holds it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != module.partition(".")[0]:
            raise
        raise _missing(error.name, extra) from None


def require_installed(package: str, extra: str) -> None:
    """Say how to install the extra that holds `package` if it is missing, without importing it."""
    spec = find_spec(package)
    if spec is None or spec.origin is None:  # a folder of that name in the project has no origin
        raise _missing(package, extra)


def _missing(module: str | None, extra: str) -> InputError:
    return InputError(f"This needs {module}, from the '{extra}' extra:\n  {install_command(extra)}")


def install_command(extra: str) -> str:
    """Return the command that installs an extra.

    The name `trainctl` on PyPI is another project's, so the command points at where this copy came from. If that place
    is gone, unknown or secret, it names the extra's own packages.
    """
    from importlib import metadata

    try:
        installed = metadata.distribution("trainctl")
    except metadata.PackageNotFoundError:  # a clone on PYTHONPATH
        return shlex.join([*_installer(""), "-e", f"{Path(__file__).parents[2]}[{extra}]"])
    origin = json.loads(installed.read_text("direct_url.json") or "{}")  # PEP 610
    marker = re.compile(rf"""; extra == ['"]{re.escape(extra)}['"]$""")
    packages = [marker.sub("", line) for line in installed.requires or () if marker.search(line)]
    return shlex.join([*_installer(installed.read_text("INSTALLER") or ""), *(_source(origin, extra) or packages)])


def _source(origin: dict[str, Any], extra: str) -> list[str]:
    """Return pip's arguments for this copy's origin with the extra, or none if the origin cannot be used."""
    url = urlsplit(origin.get("url", ""))
    path = Path(unquote(url.path))
    # Installers are meant to leave credentials out of this record. A user's name, or a query, may be a token.
    secret = url.query or url.password or url.username not in (None, "git")
    if not url.scheme or secret or (url.scheme == "file" and not path.exists()):
        return []
    subdirectory = origin.get("subdirectory", "")
    if url.scheme == "file" and "vcs_info" not in origin and (path.is_dir() or not subdirectory):
        editable = ["-e"] if origin.get("dir_info", {}).get("editable") else []
        return [*editable, f"{path / subdirectory}[{extra}]"]
    # The pip that comes with Python 3.11 refuses `NAME @ git+file:///...` for its lack of a host.
    address = re.sub("^file:///", "file://localhost/", origin["url"].partition("#")[0])
    if vcs := origin.get("vcs_info"):  # the same commit, so that adding an extra upgrades nothing
        address = f"{vcs['vcs']}+{address}@{vcs['commit_id']}"
    if subdirectory:
        address += f"#subdirectory={subdirectory}"
    return [f"trainctl[{extra}] @ {address}"]


def _installer(name: str) -> list[str]:
    """Return the start of a command that installs into this environment, whether or not it is activated."""
    if name.strip() == "uv":  # its environments have no pip
        return ["uv", "pip", "install", "--python", sys.executable]
    pip = shutil.which("pip")
    if pip and Path(pip).parent == Path(sys.executable).parent:
        return ["pip", "install"]
    return [sys.executable, "-m", "pip", "install"]
