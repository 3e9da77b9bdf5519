"""The trust check, which limits what a stored config may build.

A stored config can come from a stranger, and a `_target_` can name any function.
"""

import os
import re
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from trainctl.config.groups import TARGET, Config
from trainctl.config.imports import use_project
from trainctl.config.interpolation import escape, resolve, secrets_in
from trainctl.config.project import Project
from trainctl.utils.errors import InputError
from trainctl.utils.secrets import OWN_PREFIX
from trainctl.utils.text import printable

_OUR_PACKAGES = ("tasks", "models", "data", "optim", "algorithms", "callbacks", "loggers", "serving")
_LIBRARIES = ("torch", "torchvision", "torchmetrics", "timm")
_PART_MODULES = (
    *("torch.nn.", "torch.optim.", "torch.utils.data.dataset.", "torchvision.", "torchmetrics."),
    *("timm.models.", "timm.layers.", "timm.loss.", "timm.optim."),
)
_FUNCTIONS = (
    *("torch.tensor", "torch.Tensor", "torch.FloatTensor", "torch.utils.data.DataLoader"),
    *("torchvision.models.get_model", "timm.create_model", "timm.models.create_model", "timm.data.create_transform"),
)
_COMM_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks.default_hooks"
# These load a pickle that anyone could have put there. So do torch's datapipes and timm's datasets, left out above.
_UNPICKLERS = ("torchvision.datasets.lsun.",)
TRUSTS_ANOTHER_RUN = "trust_teacher"
_RISKY_KEYS = {
    "trust_remote_code": "runs code from a hub",
    "checkpoint_path": "may unpickle a file",
    TRUSTS_ANOTHER_RUN: "lets another run name any code",
}
_SERVE = "trainctl.serving.Serve"
LOOPBACK = ("127.0.0.1", "::1", "localhost")


def require_trusted(stored: Config, origin: Path | None, trust: bool) -> None:
    """Make the config's targets importable, or refuse and list those that need `--trust`.

    Args:
        stored: A stored config, or the groups of it that will be built.
        origin: The folder that the config came in. Code inside it is the sender's, even below the working directory.
        trust: Whether the config may name any code.
    """
    cwd = Path.cwd()
    project = stored.get("project_dir")
    if trust:
        use_project(cwd)
        if isinstance(project, str) and Path(project).is_dir():
            use_project(Path(project))  # first, since another project may have a module of the same name
        return
    if reasons := untrusted(stored, origin):
        elsewhere = isinstance(project, str) and project != str(cwd)
        advice = f"Run this from its project folder, {printable(project)}, or" if elsewhere else "To run it,"
        listed = "".join(f"\n  {printable(reason)}" for reason in reasons)
        raise InputError(
            "This run names code outside trainctl, the known libraries and the working directory, or settings that "
            f"could expose this machine:{listed}\n"
            f"{advice} add --trust if you trust whoever made it."
        )
    if origin is None or not cwd.resolve().is_relative_to(origin.resolve()):
        use_project(cwd)


def untrusted(config: Config, origin: Path | None) -> list[str]:
    """List the reasons why a config needs `--trust`, one line each. The list is empty if it does not.

    To find out, only trainctl and the known libraries are imported.
    """
    cwd = Path.cwd()
    project = Project(cwd, _senders_folder(config, origin))
    reasons = []
    if origin and origin.resolve().parent == cwd and (origin / "__init__.py").exists():
        reasons.append(f"{origin.name}/__init__.py: would be imported in place of any library called {origin.name}")
    if origin and cwd.resolve().is_relative_to(origin.resolve()):  # child processes import from here
        for path in sorted(cwd.iterdir()):
            if path.name == "configs" or _is_importable(path):
                reasons.append(f"{path.name}: came with the run, and the working directory is searched for code")
    reasons += _exposing_settings(config, "", project)
    for key, value in _leaves(config, ""):
        name = key.rpartition(".")[2]
        if name == TARGET and not _is_allowed(value, project):
            reasons.append(f"{key}: {value}")
        elif name in _RISKY_KEYS and value:
            reasons.append(f"{key}: {_RISKY_KEYS[name]}")
        elif name == "tracking_uri" and value and not _is_own_store(value):
            reasons.append(f"{key}: would get this machine's MLflow credentials, unless it is MLFLOW_TRACKING_URI")
        elif isinstance(value, str):
            text = value if value.isascii() else resolve(escape({key: value}))[key]  # as a part would get it
            reasons += [f"{key}: reads the secret {secret}" for secret in secrets_in(text) if _is_readable(secret)]
    return reasons


def _is_own_store(uri: object) -> bool:
    """Return whether an MLflow store is on this machine, or is the one that the user's environment names."""
    local = r"sqlite:///[^?]*|https?://(127\.0\.0\.1|\[::1\]|localhost)(:[0-9]+)?(/[^?]*)?"
    return uri == os.environ.get("MLFLOW_TRACKING_URI") or bool(re.fullmatch(local, str(uri)))


def _is_readable(secret: str) -> bool:
    """Return whether the run could read this secret from the environment.

    A secret that was typed is not stored. Unless its variable is set, the run can get only what is typed again.
    """
    return secret in os.environ or not secret.startswith(OWN_PREFIX)


def _is_importable(path: Path) -> bool:
    files = path.glob("__init__.*") if path.is_dir() else [path]
    return any(file.suffix in (".py", ".pyc", ".so") for file in files)


def _exposing_settings(node: Any, key: str, project: Project) -> Iterator[str]:
    """Yield a line for each setting that would expose the served page, and so the model, to other machines."""
    target = node.get(TARGET) if isinstance(node, dict) else None
    if isinstance(target, str):
        # A subclass of `Serve` is known only by this key. Without it, the page asks for the user's own password.
        if node.get("require_password", True) is not True:
            yield f"{key}.require_password: serves the model without a password"
        if node.keys() & {"host", "share"} and _is_serve(target, project):
            if node.get("host", LOOPBACK[0]) not in LOOPBACK:
                yield f"{key}.host: serves the model on {node['host']}"
            if node.get("share", False) is not False:
                yield f"{key}.share: opens a public link to the model"
    for child_key, child in _children(node, key):
        yield from _exposing_settings(child, child_key, project)


def _is_serve(target: str, project: Project) -> bool:
    """Return whether `target` is the `Serve` callback, by its own name or as a project's module imports it."""
    return target == _SERVE or (_is_dotted(target) and project.source_of(target) == _SERVE)


def _senders_folder(config: Config, origin: Path | None) -> Path | None:
    """Return the folder whose code counts as the sender's, and not as the user's.

    A run that was made elsewhere may have been unpacked along with other things, in a folder around it.
    """
    if origin is None:
        return None
    cwd = Path.cwd()
    origin = origin.resolve()
    if cwd in origin.parents and config.get("project_dir") != str(cwd):
        return cwd / origin.relative_to(cwd).parts[0]
    return origin


def _leaves(node: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yield each value below `node` with its dotted key. A `_target_` is yielded whole, whatever its type."""
    if not isinstance(node, dict | list) or key.rpartition(".")[2] == TARGET:
        yield key, node
        return
    for child_key, child in _children(node, key):
        yield from _leaves(child, child_key)


def _children(node: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yield the items of a dict or a list with their dotted keys. Any other value has none."""
    if isinstance(node, dict | list):
        items = node.items() if isinstance(node, dict) else enumerate(node)
        for name, child in items:
            yield f"{key}.{name}".lstrip("."), child


def _is_dotted(target: str) -> bool:
    return all(part.isidentifier() and not part.startswith("__") for part in target.split("."))


def _is_allowed(target: object, project: Project) -> bool:
    """Return whether a `_target_` may be built without `--trust`."""
    if not isinstance(target, str) or not _is_dotted(target):
        return False
    if not target.startswith(tuple(f"{name}." for name in ("trainctl", *_LIBRARIES))):
        # `my_module.system` is the project's only if it is defined there. If imported, it is judged by its source.
        source = project.source_of(target)
        if not isinstance(source, str):
            return source
        target = source
    parts = target.split(".")
    if parts[0] == "trainctl":
        return (
            len(parts) == 3 and parts[1] in _OUR_PACKAGES and parts[2] in import_module(f"trainctl.{parts[1]}").__all__
        )
    if target in _FUNCTIONS or (target.rpartition(".")[0] == _COMM_HOOKS and target.endswith("_hook")):
        return True
    return parts[0] in _LIBRARIES and not any(part.startswith("_") for part in parts) and _is_library_part(parts)


def _is_library_part(parts: list[str]) -> bool:
    """Return whether a dotted name is a library's model, layer, loss, metric, optimizer, dataset or transform.

    It must be reached by way of its own library's modules.
    """
    import torch

    path = ".".join(parts[:-1])
    if not f"{path}.".startswith((*_PART_MODULES, "torch.utils.data.")):
        return False
    try:
        parent: Any = sys.modules.get(path) or import_module(path)
    except ModuleNotFoundError as error:
        if error.name == parts[0]:
            raise InputError(f"This run needs {parts[0]}, which is not installed.") from None
        parent = getattr(sys.modules.get(".".join(parts[:-2])), parts[-2], None)
    member = getattr(parent, parts[-1], None) if isinstance(parent, ModuleType) else None
    module = f"{getattr(member, '__module__', '')}."
    name = getattr(member, "__name__", "")
    if not module.startswith(_PART_MODULES) or module.startswith(_UNPICKLERS):
        return False
    if isinstance(member, type):
        base_classes = (torch.nn.Module, torch.optim.Optimizer, torch.utils.data.Dataset)
        return issubclass(member, base_classes) or module.startswith("torchvision.transforms.")
    if module.startswith("torchvision.models."):
        return name in import_module("torchvision.models").list_models()
    if module.startswith("timm.models."):
        return import_module("timm").is_model(name)
    loss_modules = ("torch.nn.functional.", "torchvision.ops.")
    return module.startswith(loss_modules) and name.endswith(("_loss", "entropy", "entropy_with_logits", "kl_div"))
