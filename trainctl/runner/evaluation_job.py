"""The job that evaluates a run's checkpoint, built from the stored config and a command's overrides."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainctl.config import overrides, targets
from trainctl.config.build import build_data, build_entries
from trainctl.config.compose import recompose
from trainctl.config.groups import TARGET, Config
from trainctl.config.imports import locate
from trainctl.config.validate import check_settings
from trainctl.core.data import DataModule, KeyRoles
from trainctl.core.hooks import Algorithm
from trainctl.core.info import DataInfo
from trainctl.core.schema import absolute
from trainctl.core.settings import Debug, Distributed, Settings
from trainctl.data.splits.dataset_contents import describe_contents
from trainctl.data.splits.names import copies_lines
from trainctl.distributed.strategy import Strategy
from trainctl.engine.job import Job
from trainctl.inference.protected import refuse_overwriting
from trainctl.loading.signatures import augments
from trainctl.loading.streams import size_of
from trainctl.runner.data_changes import same_split
from trainctl.runner.restore import made_in_python, rebuild_task, trusted_config
from trainctl.runtime.device import accelerator
from trainctl.storage.checkpoint import Checkpoint
from trainctl.storage.locate import best_checkpoint, origin_of
from trainctl.utils.errors import InputError, suggest
from trainctl.utils.messages import log

_LIMIT_KEYS = ("debug.limit_val_batches", "debug.limit_test_batches")
_EVAL_KEYS = (
    *("data", "task", "batch_size", "eval_batch_size", "microbatch_size", "accelerator", "devices", "precision"),
    *("compile", "deterministic", "channels_last", "cudnn_benchmark", "tf32", "loader.num_workers"),
    *("loader.pin_memory", *_LIMIT_KEYS),
)
_FIXED_KEYS = ("model", "algorithm")
_URL_OR_PATTERN = re.compile(r"://|[{\[*?]")
_TRAINING_ONLY_KEYS = ("task.train_metrics",)


@dataclass
class EvaluationPlan:
    """What every rank needs for an evaluation, besides the config. It is pickled."""

    settings: Settings
    checkpoint: Checkpoint
    split: str | None
    keys: list[str]
    """The keys that the command line overrides."""
    other_task: bool
    """Whether it has chosen another kind of task than the run's."""


def plan_evaluation(
    run: str, arguments: list[str], split: str | None, trust: bool, outputs: Sequence[Path]
) -> tuple[Config, EvaluationPlan]:
    """Apply a command's overrides to a run's stored config, and check them.

    Args:
        run: The run or checkpoint, as typed.
        arguments: Overrides, such as `data.val=...`.
        split: `train`, `val`, `test` or one set's name. By default it is the one that `arguments` name, else `val`.
        trust: Whether the run's config may name any code.
        outputs: The files that the caller means to write, and so must not be among the data.

    Returns:
        The config, and the plan to pass with it to `build_evaluation_job`.
    """
    keys = [overrides.parse(argument).key for argument in arguments]
    _refuse_ineffective(arguments, DataModule.key_roles)
    checkpoint = best_checkpoint(run)
    replaced = [group for group in ("data", "task") if group in keys or f"{group}.{TARGET}" in keys]
    groups = [group for group in ("data", "model", "task", "algorithm") if group not in replaced]
    stored = checkpoint.config | trusted_config(checkpoint, groups, origin_of(run), trust)
    if "data" not in replaced:
        _refuse_ineffective(arguments, _key_roles(stored))
    stored.update({group: {} for group in replaced})
    composed = recompose(stored, arguments)
    config = composed.config
    roles = _key_roles(config)
    _refuse_ineffective(arguments, roles)
    for key in roles.fixed:  # another kind of data may require one, and the command line cannot give it
        if config["data"].get(key) == "???":
            config["data"][key] = checkpoint.config["data"].get(key, "???")
    config["debug"] |= {"fast_dev_run": False}
    settings = _on_this_machine(check_settings(config), checkpoint, keys)
    settings = _with_limits(settings, keys)
    if lost := made_in_python(config["task"]):
        raise InputError(
            f"This run was made in Python, and its config cannot rebuild 'task.{lost[0]}'. Use Trainer.evaluate, or "
            f"evaluate without it: task.{lost[0]}=null."
        )
    if "data.root" in composed.invented and "data" not in replaced:
        raise InputError("The run's data has no 'data.root'. To evaluate on class folders, add data=image_folder.")
    _drop_unused_splits(config["data"], roles, keys, split)
    targets.check(config["task"], "task", None, composed.invented)
    targets.check(config["data"], "data", (), composed.invented)
    for output in outputs:
        refuse_overwriting(output, [checkpoint.config, config])
    other_task = config["task"].get(TARGET) != checkpoint.config["task"].get(TARGET)
    return config, EvaluationPlan(settings, checkpoint, split, keys, other_task)


def build_evaluation_job(config: Config, strategy: Strategy, plan: EvaluationPlan) -> tuple[Job, list[str]]:
    """Build the job, without the checkpoint's weights, and name the splits to evaluate."""
    seed = plan.settings.seed
    trained = plan.checkpoint.info
    data = build_data(config, seed, strategy, trained, evaluates_train=plan.split == "train")
    splits = _choose_splits(data, plan.split, _overridden_splits(plan.keys))
    describe_contents(data)
    _compare_with_training(trained, data.info, splits, plan.keys, _key_roles(config))
    if data.info.classes is None:
        data.info.classes = trained.classes
        data.info.num_classes = trained.num_classes
    _require_same_inputs(trained, data.info)
    data.info.extra = trained.extra | data.info.extra
    task = rebuild_task(config, seed, trained)
    algorithms = build_entries(config, "algorithm", Algorithm)
    return Job(plan.settings, task, data, algorithms=algorithms, config=config), splits


def _key_roles(config: Config) -> KeyRoles:
    return KeyRoles.of(locate(config["data"].get(TARGET), f"data.{TARGET}"))


def _in_data(keys: tuple[str, ...]) -> list[str]:
    return [f"data.{key}" for key in keys]


def _under(key: str, *parents: str) -> bool:
    return any(key == parent or key.startswith(f"{parent}.") for parent in parents)


def _overridden_splits(keys: list[str]) -> list[str]:
    return [kind for kind in ("val", "test") if any(_under(key, f"data.{kind}") for key in keys)]


def _compare_with_training(
    trained: DataInfo, current: DataInfo, splits: list[str], keys: list[str], roles: KeyRoles
) -> None:
    """Warn of splits that have changed since training, or that hold copies of training samples.

    Another hold-out of the run's own data is refused, since the model has been trained on some of it.
    """
    other_data = any(_under(key, "data") and key not in _in_data(roles.hold_out) for key in keys)
    unchanged = [split for split in splits if same_split(trained, current, split)]
    if "val" in splits and "val" not in unchanged and current.holds_out and not other_data:
        raise InputError(
            "The samples that were held out are not known, as the training data or the hold-out's settings have "
            "changed since training. Put them back, or name the data to evaluate with data.val=..."
        )
    for split in splits:
        if split not in unchanged and not other_data:
            log.warning(f"The {split} split has changed since training, so its scores are not those of the run.")
    known_copies = {split: count for split, count in trained.copies.items() if split in unchanged} | current.copies
    copies = {split: known_copies[split] for split in splits if split in known_copies}
    for line in copies_lines(replace(current, copies=copies)):
        log.warning(line)


def _refuse_ineffective(arguments: list[str], roles: KeyRoles) -> None:
    """Refuse an override that would change the trained model, or that has no effect on an evaluation."""
    for argument in arguments:
        key = overrides.parse(argument).key
        if _under(key, *_FIXED_KEYS, *_in_data(roles.fixed)):
            raise InputError(f"'{argument}' cannot change a trained model: it keeps its layers and its preprocessing.")
        if _under(key, *_TRAINING_ONLY_KEYS, *_in_data(roles.training_only)):
            raise InputError(f"'{argument}' has no effect on eval.")
        if not _under(key, *_EVAL_KEYS):
            closest = suggest(key, _EVAL_KEYS)
            hint = closest if closest.startswith("Did") else f"It takes keys under: {', '.join(_EVAL_KEYS)}."
            raise InputError(f"'{argument}' has no effect on eval. {hint}")


def _drop_unused_splits(node: Config, roles: KeyRoles, keys: list[str], split: str | None) -> None:
    """Unset the splits of a folder or table data module that are not evaluated, so that their files are not read.

    It also refuses overrides with which the run's own files would be evaluated in place of the ones meant.
    """
    train_key = roles.training_files
    if train_key is None or split == "train":
        return
    overridden = _overridden_splits(keys)
    evaluated = [split.partition("_")[0]] if split else overridden or ["val"]
    all_overridden = set(evaluated) <= set(overridden)
    if f"data.{train_key}" in keys:
        is_one_path = node[train_key] and not _URL_OR_PATTERN.search(str(node[train_key]))
        if is_one_path and not absolute(str(node[train_key])).exists():
            raise InputError(f"'data.{train_key}': {node[train_key]} does not exist.")
        first = evaluated[0]
        if not all_overridden and node.get(first):
            raise InputError(
                f"The run's {first} split is data.{first}, which data.{train_key} does not change. "
                f"Name the data to evaluate with data.{first}=..."
            )
    if all(node.get(name) for name in evaluated) and (all_overridden or node.get("fold") is None):
        node |= {key: None for key in (train_key, "val", "test") if key not in evaluated}


def _require_same_inputs(trained: DataInfo, current: DataInfo) -> None:
    """Refuse inputs with another number of dimensions or channels than in training.

    A user's dataset may give other sizes, since some models take them.
    """
    before = trained.input_shape
    after = current.input_shape
    if not before or not after:
        return
    if len(before) != len(after) or (trained.in_channels and before[0] != after[0]):
        raise InputError(f"The model was trained on inputs of shape {before}, but this data gives {after}.")


def _on_this_machine(settings: Settings, checkpoint: Checkpoint, keys: list[str]) -> Settings:
    """Adapt the run's settings to the local hardware, on one device unless `devices` is overridden.

    The run's accelerator and precision are kept where that accelerator is present, so that the metrics repeat.
    """
    layout = checkpoint.progress["layout"]
    changes: dict[str, Any] = {}
    try:
        device_type = accelerator(settings)
    except InputError:
        if "accelerator" in keys:
            raise
        device_type = accelerator(Settings())
    if device_type != layout["device"] and "precision" not in keys:
        changes["precision"] = "auto"
    if layout["ranks"] > 1 and settings.microbatch_size is None:  # a whole batch may not fit on one device
        changes["microbatch_size"] = math.ceil(settings.batch_size / layout["ranks"])
    changes["accelerator"] = device_type
    changes["devices"] = settings.devices if "devices" in keys else 1
    return replace(settings, num_nodes=1, strategy="auto", distributed=Distributed(), **changes)


def _with_limits(settings: Settings, keys: list[str]) -> Settings:
    """Drop the run's `debug` settings, and keep only the limits that this command line sets."""
    names = [key.removeprefix("debug.") for key in _LIMIT_KEYS if key in keys]
    return replace(settings, debug=Debug(**{name: getattr(settings.debug, name) for name in names}))


def _choose_splits(data: DataModule, requested: str | None, overridden: list[str]) -> list[str]:
    """Return the splits to evaluate: the requested ones, or else the overridden ones, `val` or `test`."""
    if requested == "train":
        _require_plain_training_split(data)
        return ["train"]
    names = [name for name, dataset in data.datasets.items() if name != "train" and size_of(dataset) != 0]
    preferences = [[requested]] if requested else [overridden, ["val"], ["test"]]
    for wanted in preferences:
        if matches := [name for name in names if name in wanted or name.partition("_")[0] in wanted]:
            return matches
    if names and not requested:  # a data module's own names, such as `validation`
        return names
    if names:
        raise InputError(f"The data has no split '{requested}' to evaluate. It has: {', '.join(names)}.")
    raise InputError("The data has no validation or test split. Name one, as with data.val=... or data.root=...")


def _require_plain_training_split(data: DataModule) -> None:
    if "train" not in data.datasets:
        raise InputError(
            "The data module gives no training split to a trained model. See `evaluates_train` in its base."
        )
    dataset = data.datasets["train"]
    if not hasattr(dataset, "fingerprint") and augments(dataset):  # the bundled datasets have one, and do not augment
        raise InputError(
            "The training set augments its samples, so their scores would be those of random views. Give it without "
            "that, as by overriding its transform under data.train."
        )
