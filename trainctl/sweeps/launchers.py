"""Choosing and building one of Hydra's launcher plugins."""

import re
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from trainctl.config import overrides
from trainctl.config.compose import hydra_choices
from trainctl.config.groups import TARGET, Config, flatten
from trainctl.config.hydra_internals import launcher_context
from trainctl.config.layers import Library
from trainctl.config.search import PRIMARY
from trainctl.sweeps.axes import spelled
from trainctl.utils.errors import InputError, suggest
from trainctl.utils.extras import require

_GROUP = "hydra/launcher"
SUBMITIT = "hydra_plugins.hydra_submitit_launcher"
_HYDRA_KEY_HINTS = {
    "sweep.dir": "Did you mean 'output_dir'?",
    "run.dir": "Did you mean 'output_dir'?",
    "sweep.subdir": "Trials are numbered, and results.csv says which is which.",
}
# The trials have folders and logs of their own, so Hydra's are turned off.
_QUIET = ["hydra/hydra_logging=none", "hydra/job_logging=none", "hydra.output_subdir=null", "hydra.sweep.subdir=."]


def chosen_launcher(library: Library, arguments: list[str], hydra: Config) -> dict[str, Any]:
    """Return the launcher that a sweep's arguments or recipe choose, as `launcher_named` does.

    `hydra` is what the files and the arguments set under that key.
    """
    keys = list(flatten(hydra)) if hydra else []
    for key in keys:
        if not key.startswith(("launcher.", "sweeper.params")):
            general = "Of Hydra's own keys, a sweep takes hydra.launcher.* and hydra.sweeper.params."
            raise InputError(f"Unknown key 'hydra.{key}'. {_HYDRA_KEY_HINTS.get(key, general)}")
    typed = [overrides.parse(argument) for argument in arguments]
    name = typed_launcher(typed)
    if name is None:  # a recipe may choose one
        choices = hydra_choices(library, typed)
        defaults = library.hydra.config_loader.compute_defaults_list(PRIMARY, choices, RunMode.RUN)
        name = defaults.overrides.known_choices[_GROUP]
    return launcher_named(str(name), hydra.get("launcher") or {})


def typed_launcher(typed: list[overrides.Override]) -> str | None:
    """Return the last launcher that the overrides name, if any. Refuse a choice in any other of Hydra's groups."""
    name = None
    for override in typed:
        if override.key == _GROUP:
            name = str(override.value)
        elif override.key.startswith("hydra/"):
            hint = "To search with Optuna, use `trainctl tune`." if "sweeper" in override.key else f"Only {_GROUP} is."
            raise InputError(f"'{override.key}' is not used. {hint}")
    return name


def launcher_named(name: str, settings: Config) -> dict[str, Any]:
    """Return a launcher's name and settings as a sweep stores them, or an empty dict for trainctl's own."""
    if name == "basic" and settings:
        raise InputError(f"'hydra.launcher.{next(iter(settings))}' needs a launcher, such as {_GROUP}=slurm.")
    return {} if name == "basic" else {"name": name, "settings": settings}


def make_launcher(launcher: dict[str, Any], jobs: list[Config], scratch: Path, task: Any = None) -> Any:
    """Return the launcher plugin, set up to call `task` with each job's config and keep its files in `scratch`."""
    library = Library()
    name = launcher["name"]
    if name.startswith(("slurm", "submitit")):
        require("submitit", "experiments")
        require(SUBMITIT, "experiments")
    if name == "joblib":
        require("hydra_plugins.hydra_joblib_launcher", "experiments")
    if name not in library.options(_GROUP):
        raise InputError(f"Unknown launcher '{name}'. {suggest(name, library.options(_GROUP))}")
    sweep_dir = spelled(str(scratch).replace("${", "\\${"))
    try:
        config = library.hydra.compose_config(
            None, [f"{_GROUP}={spelled(name)}", f"hydra.sweep.dir={sweep_dir}", *_QUIET], RunMode.MULTIRUN
        )
        with open_dict(config):  # a preset may refer to these
            config.name = re.sub(r"[^\w.-]", "_", jobs[0]["name"])
            config.num_nodes = jobs[0]["num_nodes"]
            config.gpus = _gpus_per_node(jobs, launcher["settings"])
        _apply(config.hydra.launcher, launcher["settings"])
        context = launcher_context(library.hydra)
        plugin = Plugins.instance().instantiate_launcher(hydra_context=context, task_function=task, config=config)
    except (HydraException, OmegaConfBaseException, ImportError, RuntimeError) as error:
        key = f"'{error.full_key}'" if getattr(error, "full_key", None) else f"{_GROUP}={name}"  # type: ignore[union-attr]
        raise InputError(f"{key}: {str(error).strip().splitlines()[0]}") from None
    if config.hydra.launcher[TARGET] == f"{SUBMITIT}.submitit_launcher.LocalLauncher":
        _drop_slurm_settings(plugin)
    return plugin


def untrusted_launcher(launcher: dict[str, Any], origin: Path) -> list[str]:
    """Return what in a stored launcher needs `--trust`, for a sweep whose folder is `origin`.

    A launcher's settings end up in a shell script, so stored ones pass only if they are plain words.
    """
    if launcher and Path.cwd().resolve().is_relative_to(origin.resolve()):
        return [f"{_GROUP}: {launcher.get('name')}, which this folder could define"]
    if not launcher.get("settings"):
        return []
    untrusted = []
    for key, value in flatten(launcher["settings"]).items():
        risky_key = re.search(r"_target_|setup|additional|folder|python|[^\w.]", key)
        plain_value = re.fullmatch(r"[\w.,:-]*", str(value))
        if risky_key or not plain_value:
            untrusted.append(f"hydra.launcher.{key}: {value}")
    return untrusted


def _apply(node: Any, settings: Config) -> None:
    """Write the user's settings into the launcher's config, refusing keys that it lacks."""
    for key, value in settings.items():
        if key not in node:
            raise InputError(f"Unknown key 'hydra.launcher.{key}'. {suggest(key, node, 'hydra.launcher.')}")
        OmegaConf.update(node, key, value, force_add=True)


def _gpus_per_node(jobs: list[Config], settings: Config) -> int | None:
    """Return the GPUs per node of the trial that needs most, or None if the user asks for them in another way."""
    requested = [job["devices"] for job in jobs if job["accelerator"] != "cpu"]
    if not requested or any(settings.get(key) for key in ("gres", "gpus_per_task")):
        return None
    return max(map(_gpus_needed, requested))


def _gpus_needed(devices: Any) -> int:
    if isinstance(devices, list):
        return max(devices) + 1
    return 1 if devices == "auto" else devices


def _drop_slurm_settings(plugin: Any) -> None:
    """Drop the settings that only Slurm knows, so that submitit's local executor can run a Slurm preset."""
    known = {*require(f"{SUBMITIT}.config", "experiments").BaseQueueConf.__annotations__, "max_num_timeout"}
    plugin.params = {key: value for key, value in plugin.params.items() if key in known}
