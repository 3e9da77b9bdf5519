"""Where Hydra looks for configs: the working directory's `configs/` and `recipes/`, then the bundled ones."""

import importlib.util
import re
from functools import cache
from pathlib import Path
from typing import Any

from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.version import setbase
from omegaconf import OmegaConf

from trainctl.config.groups import LIST_GROUPS, SINGLE_GROUPS, TARGET, bundled
from trainctl.config.hydra_internals import Hydra, hydra_with_search_path
from trainctl.config.yaml_file import read_yaml
from trainctl.utils.errors import InputError

PRIMARY = "trainctl"
LISTS = "_lists_"
"""The key that a config's choices in the list groups are moved to, as Hydra cannot add to a list twice."""

_SUFFIXES = (".yaml", ".yml")
_REGISTERED = re.compile(r"^@register_model\(\)$.*?^def (\w+)", re.MULTILINE | re.DOTALL)


def make_hydra() -> Hydra:
    """Return a `Hydra` with trainctl's search path."""
    setbase("1.3")
    Plugins.instance().register(ProjectSource)
    Plugins.instance().register(TorchvisionSource)
    return hydra_with_search_path(
        [
            ("project", f"trainctl://{Path.cwd()}"),
            ("trainctl", f"trainctl://{bundled()}"),
            ("hydra", "pkg://hydra.conf"),
            ("torchvision", "torchvision://"),
            ("schema", "structured://"),
        ]
    )


class ProjectSource(ConfigSource):
    """A config source with `configs/` as Hydra's groups, and `recipes/` as the group `recipe`, merged at the root."""

    @staticmethod
    def scheme() -> str:
        return "trainctl"

    def available(self) -> bool:
        return True

    def file(self, config_path: str) -> Path | None:
        """Return a config's `.yaml` or `.yml` file, or None if it has neither."""
        stem = self._location(config_path.removesuffix(".yaml").removesuffix(".yml"))
        candidates = (Path(f"{stem}{suffix}") for suffix in _SUFFIXES)
        return next((path for path in candidates if path.is_file()), None)

    def is_config(self, config_path: str) -> bool:
        return self.file(config_path) is not None

    def is_group(self, config_path: str) -> bool:
        return self._location(config_path).is_dir()

    def load_config(self, config_path: str) -> ConfigResult:
        """Read a config, and rewrite its package and defaults list into what Hydra expects."""
        path = self.file(config_path)
        assert path is not None
        config, text = read_yaml(path)
        header = self._get_header_dict(text)
        group = config_path.partition("/")[0]
        if group == "recipe":
            header["package"] = "_global_"
            _groups_as_defaults(config)
        if group in LIST_GROUPS and TARGET in config and header["package"] is None:
            header["package"] = f"{group}.{path.stem}"
        if "defaults" in config and (header["package"] == "_global_" or config_path.startswith(PRIMARY)):
            _rewrite_defaults(config, path, primary=config_path.startswith(PRIMARY))
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(config), header)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        """Return the names of the groups and configs in a group, or those of one kind."""
        paths = [path for path in self._location(config_path).iterdir() if not path.name.startswith((".", "_"))]
        names: set[str] = set()
        if results_filter != ObjectType.CONFIG:
            names.update(path.name for path in paths if path.is_dir())
            if not config_path:
                names.add("recipe")
        if results_filter != ObjectType.GROUP:
            names.update(path.stem for path in paths if path.suffix in _SUFFIXES)
        return sorted(names)

    def _location(self, config_path: str) -> Path:
        group, _, rest = config_path.partition("/")
        return Path(self.path, "recipes", rest) if group == "recipe" else Path(self.path, "configs", config_path)


class TorchvisionSource(ConfigSource):
    """A config source that makes each of torchvision's classifiers an option of `model`.

    It is asked only for a name that no file has.
    """

    @staticmethod
    def scheme() -> str:
        return "torchvision"

    @staticmethod
    @cache
    def names() -> list[str]:
        """Return the names of torchvision's classifiers.

        They are read from its source, since importing it would cost a Tab or a typo several seconds.
        """
        spec = importlib.util.find_spec("torchvision")
        files = Path(spec.origin).with_name("models").glob("*.py") if spec and spec.origin else ()
        if names := sorted(name for file in files for name in _REGISTERED.findall(file.read_text(encoding="utf-8"))):
            return names
        import torchvision

        return torchvision.models.list_models(torchvision.models)

    def available(self) -> bool:
        return True

    def is_config(self, config_path: str) -> bool:
        return config_path.startswith("model/") and config_path.removeprefix("model/") in self.names()

    def is_group(self, config_path: str) -> bool:
        return False

    def load_config(self, config_path: str) -> ConfigResult:
        config, _ = read_yaml(bundled() / "configs/model/torchvision.yaml")
        name = config_path.removeprefix("model/")
        config["name"] = name
        if "resne" not in name:
            del config["stem"]
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(config), {"package": None})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return []


def _groups_as_defaults(config: dict[str, Any]) -> None:
    """Move a recipe's `model: resnet20` or `algorithm: [mixup]` to its defaults list, to act as in the shell."""
    for group in (*SINGLE_GROUPS, *LIST_GROUPS):
        if isinstance(config.get(group), str) or (group in LIST_GROUPS and isinstance(config.get(group), list)):
            config["defaults"] = [*config.get("defaults", []), {f"override /{group}": config.pop(group)}]


def _rewrite_defaults(config: dict[str, Any], path: Path, primary: bool) -> None:
    """Rewrite a defaults list for Hydra, in place.

    Choices in list groups move to `LISTS`. Outside the primary config, choices in single groups become overrides.
    Overrides go last, as Hydra requires.
    """
    if not isinstance(config["defaults"], list):
        raise InputError(f"{path}: 'defaults' must be a list, with a '-' before each item.")
    plain = []
    overrides = []
    for item in config["defaults"]:
        key, choice = next(iter(item.items())) if isinstance(item, dict) and len(item) == 1 else ("", None)
        group = key.removeprefix("override ").strip().lstrip("/")
        if group in LIST_GROUPS:
            names = [choice] if isinstance(choice, str) else choice or []
            config.setdefault(LISTS, []).append(
                {"group": group, "names": names, "replace": key.startswith("override ")}
            )
        elif group in SINGLE_GROUPS and not primary:
            overrides.append({f"override /{group}": choice})
        elif group == "recipe":
            plain.append(f"/recipe/{choice}")
        elif key.startswith("override "):
            overrides.append(item)
        else:
            plain.append(item)
    config["defaults"] = plain + overrides
