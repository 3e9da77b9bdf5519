"""Merging the files that Hydra picks for a job, in its order and by trainctl's rules."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.object_type import ObjectType
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import OmegaConf

from trainctl.config.groups import LIST_GROUPS, SINGLE_GROUPS, TARGET, Config, bundled
from trainctl.config.migration import describe_hint, find_hint
from trainctl.config.search import LISTS, PRIMARY, ProjectSource, TorchvisionSource, make_hydra
from trainctl.utils.errors import InputError, suggest


@dataclass
class Layer:
    """One config file's contribution to a job."""

    path: str  # such as "model/resnet20" or "recipe/quickstart"
    content: Config  # placed under its package
    overlay: bool  # it may set any key, as a recipe does


class Library:
    """The configs on the search path."""

    def __init__(self) -> None:
        self.hydra = make_hydra()
        self._loader = self.hydra.config_loader

    def is_group(self, key: str) -> bool:
        """Return whether `key`, less any `@package`, names a config group."""
        return any(source.is_group(key.partition("@")[0]) for source in self._loader.get_sources())

    def options(self, group: str) -> list[str]:
        """Return the names of a group's options."""
        return self._loader.get_group_options(group, ObjectType.CONFIG)

    def source(self, path: str) -> Any:
        """Return the first source on the search path that has the config `path`, such as `model/resnet20`."""
        source = next((source for source in self._loader.get_sources() if source.is_config(path)), None)
        if source is None:
            raise self._unknown(path)
        return source

    def description(self, path: str) -> str:
        """Return the comment on a config's first line, marked if the config is the project's own."""
        source = self.source(path)
        file = source.file(path) if isinstance(source, ProjectSource) else None
        lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines() if file else []
        first = next((line for line in lines if "@package" not in line), "")
        comment = first.lstrip("# ") if first.startswith("#") else ""
        is_users = source.provider == "project" and Path.cwd() != bundled()
        return f"(yours) {comment}" if is_users else comment

    def job(self, choices: list[str], notes: list[str]) -> Config:
        """Return the primary config merged with the files that `choices` select.

        Args:
            choices: Hydra's overrides of groups, as `hydra_choices` returns them.
            notes: A list that gains a message wherever a recipe's keys are dropped.
        """
        layers, final = self._layers(PRIMARY, choices)
        typed_groups = {choice.lstrip("+").partition("=")[0] for choice in choices}
        config: Config = {}
        # Options come before overlays, whatever Hydra's order, so that choosing one never resets its tuning.
        for layer in sorted(layers, key=lambda layer: (layer.path != PRIMARY, layer.overlay)):
            for choice in layer.content.pop(LISTS, []):
                self.choose(config, **choice)
            if layer.overlay and any(group in layer.content for group in SINGLE_GROUPS):
                owner, _, name = layer.path.partition("/")
                # The options that the overlay was written for are those that it gets by itself.
                intended = self._defaults(PRIMARY, [f"+{owner}='{name}'"]).overrides.known_choices if name else final
                for group in SINGLE_GROUPS:
                    tuning = layer.content.get(group)
                    if not isinstance(tuning, dict):
                        continue
                    if intended[group] != final[group] or (group in typed_groups and TARGET in tuning):
                        _drop_stale(tuning, config.get(group, {}), group, f"{group}={final[group]}", layer.path, notes)
            merge(config, layer.content)
        return config

    def option(self, group: str, name: str) -> Config:
        """Return what choosing `group=name` sets, by itself."""
        path = f"{group}/{name}"
        loaded = self.source(path).load_config(path)
        if "defaults" in loaded.config:
            layers = self._layers(None, [f"+{group}='{name}'"])[0]
        else:
            package = (loaded.header["package"] or group).replace("_global_", "")
            layers = [Layer(path, _under(package, OmegaConf.to_container(loaded.config)), overlay=False)]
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
        """Return Hydra's defaults list, with its errors as `InputError`s."""
        try:
            return self._loader.compute_defaults_list(primary, choices, RunMode.RUN)
        except MissingConfigException as error:
            raise self._unknown(error.missing_cfg_file or "") from None
        except RecursionError:
            raise InputError("The configs' defaults lists include each other in a circle.") from None
        except (HydraException, ValueError) as error:
            raise InputError(" ".join(str(error).split())) from None

    def _layers(self, primary: str | None, choices: list[str]) -> tuple[list[Layer], dict[str, str]]:
        """Return the layers in Hydra's order, and the option that each group ends up with."""
        defaults = self._defaults(primary, choices)
        layers = []
        for entry in defaults.defaults:
            path = entry.config_path
            package = entry.package or ""
            if not path.startswith(("hydra/", "_dummy")):
                content: Any = OmegaConf.to_container(self.source(path).load_config(path).config)
                content.pop("defaults", None)
                is_option = path == PRIMARY or path.partition("/")[0] in (*SINGLE_GROUPS, *LIST_GROUPS)
                layers.append(Layer(path, _under(package, content), overlay=not package and not is_option))
        return layers, defaults.overrides.known_choices

    def _unknown(self, path: str) -> InputError:
        """Return the error for a config that does not exist."""
        group, _, name = path.rpartition("/")
        options = self.options(group)
        hint = suggest(name, options)
        if group == "model" and not hint.startswith("Did"):
            close = suggest(name, TorchvisionSource.names())
            hint = close if close.startswith("Did") else f"{hint} Any torchvision classifier's name will do too."
        if group in LIST_GROUPS and (of_class := find_hint(name[:1].upper() + name[1:], None)):  # another trainer's
            hint = describe_hint(of_class)
        return InputError(f"Unknown {group or 'config'} '{name}'. {hint}")


def merge(base: Config, overlay: Config) -> Config:
    """Merge `overlay` into `base`, in place, and return `base`.

    A node that gets another `_target_` starts afresh, since its keys were the old target's arguments.
    """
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
    """Remove the keys of `tuning`, which was written for another option, that do not suit `option`.

    Only keys that the new option has are kept, and never an optimizer's rates or a model's name.
    """
    never_kept = {"optimizer": ("lr", "weight_decay"), "model": ("name",)}.get(group, ())
    stale = [key for key in tuning if TARGET in tuning or key not in option or key in never_kept]
    for key in stale:
        del tuning[key]
    if stale:
        replacements = [f"{key}={option[key]}" for key in stale if key in option and key != TARGET]
        instead = f", and takes its own {', '.join(replacements)}" if replacements else ""
        notes.append(f"{choice} drops {source.replace('/', ' ', 1)}'s {', '.join(stale)}{instead}.")


def _under(package: str, content: Any) -> Config:
    """Return `content` nested under the dotted key `package`."""
    if package:
        for part in reversed(package.split(".")):
            content = {part: content}
    return content
