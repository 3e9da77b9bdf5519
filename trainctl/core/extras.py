"""Optional dependencies, imported only when used."""

import json
import shlex
from importlib import import_module
from types import ModuleType
from urllib.parse import unquote, urlparse

from trainctl.core.errors import InputError


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say how to install the extra that holds it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != module.partition(".")[0]:
            raise
        raise InputError(f"This needs {error.name}, from the '{extra}' extra:\n  {install_command(extra)}") from None


def install_command(extra: str) -> str:
    """The name `trainctl` on PyPI is another project's, so the command points at where this copy came from."""
    from importlib import metadata

    try:
        origin = json.loads(metadata.distribution("trainctl").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        origin = {}
    if "vcs_info" in origin:
        source = f"{origin['vcs_info']['vcs']}+{origin['url']}@{origin['vcs_info']['commit_id']}"
        return "pip install " + shlex.quote(f"trainctl[{extra}] @ {source}")
    if origin.get("url", "").startswith("file:"):
        editable = "-e " if origin.get("dir_info", {}).get("editable") else ""
        return f"pip install {editable}" + shlex.quote(f"{unquote(urlparse(origin['url']).path)}[{extra}]")
    return f"pip install '.[{extra}]'    # in a clone of trainctl"
