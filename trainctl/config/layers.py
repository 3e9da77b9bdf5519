"""The files that Hydra picks for a job, merged in its order and by our rules."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.object_type import ObjectType
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import OmegaConf

from trainctl.config.groups import LIST_GROUPS, SINGLE_GROUPS, TARGET, Config, bundled
from trainctl.config.search import LISTS, PRIMARY, ProjectSource, TorchvisionSource, make_hydra
from trainctl.utils.errors import InputError, suggest


@dataclass
class Layer:
    path: str  # such as "model/resnet20" or "recipe/quickstart"
    content: Config  # placed under its package
    overlay: bool  # it may set any key, as a recipe does


class Library:
    """The configs on the search path."""

    def __init__(self) -> None:
        self.hydra = make_hydra()
        self._loader = self.hydra.config_loader

    def is_group(self, key: str) -> bool:
        return any(source.is_group(key.partition("@")[0]) for source in self._loader.get_sources())

    def options(self, group: str) -> list[str]:
        return self._loader.get_group_options(group, ObjectType.CONFIG)

    def source(self, path: str) -> Any:
        source = next((source for source in self._loader.get_sources() if source.is_config(path)), None)
        if source is None:
            raise self._unknown(path)
        return source

    def description(self, path: str) -> str:
        """The comment on a config's first line."""
        source = self.source(path)
        file = source.file(path) if isinstance(source, ProjectSource) else None
        lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines() if file else []
        first = next((line for line in lines if "@package" not in line), "")
        own = "(yours) " if source.provider == "project" and Path.cwd() != bundled() else ""
        return own + (first.lstrip("# ") if first.startswith("#") else "")

    def job(self, choices: list[str], notes: list[str]) -> Config:
        """The primary config with `choices`, which are Hydra's overrides of groups. `notes` gains what was dropped."""
        layers, final = self._layers(PRIMARY, choices)
        typed = {choice.lstrip("+").partition("=")[0] for choice in choices}
        config: Config = {}
        # Options come before overlays, whatever Hydra's order, so that choosing one never resets its tuning.
        for layer in sorted(layers, key=lambda layer: (layer.path != PRIMARY, layer.overlay)):
            for choice in layer.content.pop(LISTS, []):
                self.choose(config, **choice)
            if layer.overlay and any(group in layer.content for group in SINGLE_GROUPS):
                owner, _, name = layer.path.partition("/")
                intended = self._defaults(PRIMARY, [f"+{owner}='{name}'"]).overrides.known_choices if name else final
                for group in SINGLE_GROUPS:
                    tuning = layer.content.get(group)
                    if isinstance(tuning, dict) and (
                        intended[group] != final[group] or (group in typed and TARGET in tuning)
                    ):
                        _drop_stale(tuning, config.get(group, {}), group, f"{group}={final[group]}", layer.path, notes)
            merge(config, layer.content)
        return config

    def option(self, group: str, name: str) -> Config:
        """What choosing `group=name` sets, by itself."""
        path = f"{group}/{name}"
        loaded = self.source(path).load_config(path)
        if "defaults" in loaded.config:
            layers = self._layers(None, [f"+{group}='{name}'"])[0]
        else:
            package = (loaded.header["package"] or group).replace("_global_", "")
            layers = [Layer(path, _under(package, OmegaConf.to_container(loaded.config)), False)]
        config: Config = {}
        for layer in layers:
            for choice in layer.content.pop(LISTS, []):
                self.choose(config, **choice)
            merge(config, layer.content)
        return config

    def choose(self, config: Config, group: str, names: list[str], replace: bool) -> None:
        """Add entries to a list group, or make them its only ones. One that is there already keeps its tuning."""
        present = config.get(group) or {}
        entries = {} if replace else dict(present)
        for name in map(str, names):
            known = isinstance(present.get(name), dict) and TARGET in present[name]
            added = {name: {}} if known else self.option(group, name).get(group) or {}
            if not known and not any(isinstance(entry, dict) and TARGET in entry for entry in added.values()):
                raise InputError(
                    f"configs/{group}/{name}.yaml adds no {group}. It needs a line '{TARGET}: my_module.MyClass', "
                    "with an underscore on each side, and the arguments beside it."
                )
            for key, entry in added.items():
                entries[key] = merge(entry, present[key]) if isinstance(present.get(key), dict) else entry
        config[group] = entries

    def _defaults(self, primary: str | None, choices: list[str]) -> Any:
        try:
            return self._loader.compute_defaults_list(primary, choices, RunMode.RUN)
        except MissingConfigException as error:
            raise self._unknown(error.missing_cfg_file or "") from None
        except RecursionError:
            raise InputError("The configs' defaults lists include each other in a circle.") from None
        except (HydraException, ValueError) as error:
            raise InputError(" ".join(str(error).split())) from None

    def _layers(self, primary: str | None, choices: list[str]) -> tuple[list[Layer], dict[str, str]]:
        defaults, layers = self._defaults(primary, choices), []
        for entry in defaults.defaults:
            path, package = entry.config_path, entry.package or ""
            if not path.startswith(("hydra/", "_dummy")):
                content: Any = OmegaConf.to_container(self.source(path).load_config(path).config)
                content.pop("defaults", None)
                option = path == PRIMARY or path.partition("/")[0] in (*SINGLE_GROUPS, *LIST_GROUPS)
                layers.append(Layer(path, _under(package, content), overlay=not package and not option))
        return layers, defaults.overrides.known_choices

    def _unknown(self, path: str) -> InputError:
        group, _, name = path.rpartition("/")
        options = self.options(group)
        hint = suggest(name, options)
        if group == "model" and not hint.startswith("Did"):
            close = suggest(name, TorchvisionSource.names())
            hint = close if close.startswith("Did") else f"{hint} Any torchvision classifier's name will do too."
        return InputError(f"Unknown {group or 'config'} '{name}'. {hint}")


def merge(base: Config, overlay: Config) -> Config:
    """Merge into `base`. A node that gets another `_target_` starts afresh: its keys were the old one's."""
    for key, value in overlay.items():
        old = base.get(key)
        if (
            isinstance(old, dict)
            and isinstance(value, dict)
            and (TARGET not in value or value[TARGET] == old.get(TARGET))
        ):
            merge(old, value)
        elif value is not None or not isinstance(old, dict) or key not in (*SINGLE_GROUPS, *LIST_GROUPS):
            base[key] = copy.deepcopy(value)  # but `model:` with nothing under it leaves the model alone
    return base


def _drop_stale(tuning: Config, option: Config, group: str, choice: str, source: str, notes: list[str]) -> None:
    """`tuning` was written for another option. Keep only what the new one has, and never an optimizer's rates."""
    own = ("lr", "weight_decay") if group == "optimizer" else ("name",) if group == "model" else ()
    stale = [key for key in tuning if TARGET in tuning or key not in option or key in own]
    for key in stale:
        del tuning[key]
    if stale:
        taken = [f"{key}={option[key]}" for key in stale if key in option and key != TARGET]
        instead = f", and takes its own {', '.join(taken)}" if taken else ""
        notes.append(f"{choice} drops {source.replace('/', ' ', 1)}'s {', '.join(stale)}{instead}.")


def _under(package: str, content: Any) -> Config:
    for part in reversed(package.split(".") if package else []):
        content = {part: content}
    return content
