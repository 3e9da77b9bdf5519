"""What a stored config may build. It can come from a stranger, and a `_target_` can name any function."""

from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trainctl.config.groups import TARGET, Config
from trainctl.config.imports import locate, use_project
from trainctl.config.interpolation import secrets_in
from trainctl.core.errors import InputError

_OUR_PACKAGES = ("tasks", "models", "data", "optim", "algorithms", "callbacks", "loggers")
_LIBRARIES = ("torch.nn.", "torch.optim.", "torch.utils.data.", "torchvision.", "torchmetrics.", "timm.models.")
_COMM_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks.default_hooks."
_UNPICKLERS = ("LSUN", "LSUNClass")  # they load a cache file that anyone could have put there


def admit(stored: Config, origin: Path | None, trust: bool) -> None:
    """Make the config's targets importable, or refuse and list those that need `--trust`.

    `origin` is the folder that the config came in. Code inside it is the sender's, even below the working directory.
    """
    if trust and (project := stored.get("project_dir")) and Path(project).is_dir():
        use_project(Path(project))
    if trust or not _inside(Path.cwd(), origin):
        use_project(Path.cwd())
    if not trust and (needs := untrusted(stored, origin)):
        project = stored.get("project_dir")
        elsewhere = f"Run this from its project folder, {project}, or" if project != str(Path.cwd()) else "To run it,"
        listed = "".join(f"\n  {need}" for need in needs)
        raise InputError(
            f"This run names code outside trainctl, the known libraries and the working directory:{listed}\n"
            f"{elsewhere} add --trust if you trust whoever made it."
        )


def untrusted(config: Config, origin: Path | None) -> list[str]:
    needs = []
    for key, value in _leaves(config, ""):
        if key.rpartition(".")[2] == TARGET and not _allowed(value, key, origin):
            needs.append(f"{key}: {value}")
        elif key.endswith("trust_remote_code") and value:
            needs.append(f"{key}: runs code from a hub")
        elif isinstance(value, str):
            needs += [f"{key}: reads the secret {name}" for name in secrets_in(value)]
    return needs


def _leaves(node: Any, key: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(node, dict | list):
        yield key, node
        return
    for name, item in node.items() if isinstance(node, dict) else enumerate(node):
        yield from _leaves(item, f"{key}.{name}".lstrip("."))


def _allowed(target: object, key: str, origin: Path | None) -> bool:
    if not isinstance(target, str):
        return False
    parts = target.split(".")
    if not all(part.isidentifier() and not part.startswith("__") for part in parts):
        return False
    if parts[0] == "trainctl":
        return (
            len(parts) == 3 and parts[1] in _OUR_PACKAGES and parts[2] in import_module(f"trainctl.{parts[1]}").__all__
        )
    if target.startswith(_COMM_HOOKS):
        return target.removeprefix(_COMM_HOOKS).endswith("_hook") and "." not in target.removeprefix(_COMM_HOOKS)
    if target.startswith(_LIBRARIES):
        return parts[-1] not in _UNPICKLERS and _is_library_part(locate(target, key))
    # The name must lead into the project, and so must the object: `my_module.os.system` does only the first.
    if not _in_project(parts, origin):
        return False
    found = locate(target, key)
    return _in_project(str(getattr(found, "__module__", "")).split("."), origin)


def _is_library_part(found: Any) -> bool:
    import torch

    module = f"{getattr(found, '__module__', '')}."
    if not module.startswith(_LIBRARIES):
        return False
    if isinstance(found, type):
        kinds = (torch.nn.Module, torch.optim.Optimizer, torch.utils.data.Dataset)
        return issubclass(found, kinds) or module.startswith("torchvision.transforms.")
    if module.startswith("torchvision.models."):
        return found.__name__ in import_module("torchvision.models").list_models()
    return module == "torch.nn.functional." and found.__name__.endswith(("_loss", "entropy", "entropy_with_logits"))


def _in_project(parts: list[str], origin: Path | None) -> bool:
    """Whether the dotted name leads to a source file below the working directory. Nothing is imported to find out."""
    for path in (Path.cwd(), Path.cwd() / "src"):
        package = False
        for part in parts:
            if _inside(path, origin):
                return False
            if (path / f"{part}.py").is_file():
                return _resolves_here(parts[0])
            if not part or not (path / part).is_dir():
                break
            path /= part
            package = (path / "__init__.py").is_file()
        if package and not _inside(path, origin):
            return _resolves_here(parts[0])
    return False


def _resolves_here(name: str) -> bool:
    """A folder called `os` does not make `os` the project's."""
    spec = find_spec(name)
    places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    roots = (Path.cwd().resolve(), Path.cwd().resolve() / "src")
    return any(place and Path(place).parent.resolve() in roots for place in places)


def _inside(path: Path, origin: Path | None) -> bool:
    return origin is not None and path.resolve().is_relative_to(origin.resolve())
