"""Keys that act only together with another. One that is set and would do nothing is refused."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from trainctl.config.groups import LIST_GROUPS, TARGET, Config
from trainctl.utils.errors import InputError

_ABSENT = object()
_VARIES = object()  # the options' files give different defaults, so the key counts as set only when it is typed


@dataclass(frozen=True)
class _Rule:
    """Some keys, and the condition on other keys under which they have an effect."""

    group: str
    """Where the keys are: under a group, under each entry of a list group, or at the top if empty."""
    keys: dict[str, Any]
    """The dependent keys, with their defaults."""
    switches: tuple[str, ...]
    """The keys that they depend on."""
    has_effect: Callable[..., object]
    """From the switches' values, whether the keys have an effect."""
    needs: str
    """The condition in words, for the message. `{}` stands for the keys' prefix."""
    displaced: bool = False
    """Whether the switch takes the keys' place. Otherwise it turns them off, and typing it shows that this is meant."""


def _any_ratio(*ratios: float | None) -> bool:
    return any(ratios)


_RATIOS = ("missing.ratio", "missing.train.ratio", "missing.val.ratio", "missing.test.ratio")
_RULES = (
    _Rule("", {"grad_clip.type": "norm"}, ("grad_clip.threshold",), bool, "{}grad_clip.threshold"),
    _Rule(
        "",
        {"distributed.wrap": "auto"},
        ("strategy", "distributed.activation_checkpointing"),
        lambda strategy, checkpointing: strategy in ("fsdp", "hsdp") or checkpointing,
        "strategy=fsdp or distributed.activation_checkpointing=true",
    ),
    _Rule(
        "",
        {"distributed.deferred_init": True},
        ("strategy",),
        lambda strategy: strategy in ("fsdp", "hsdp"),
        "strategy=fsdp or hsdp",
    ),
    _Rule(
        "model",
        {"lora.alpha": None, "lora.dropout": 0, "lora.modules": None, "lora.base": "fp32"},
        ("lora.rank",),
        bool,
        "{}lora.rank",
    ),
    _Rule(
        "model",
        {"prompt_length": 16, "prompt_layers": 6},
        ("prompts",),
        lambda prompts: prompts in ("input", "attention"),
        "{}prompts=input or attention",
    ),
    _Rule(
        "data",
        {"augment.padding": _VARIES, "augment.padding_mode": "zeros", "augment.min_area": 0.35},
        ("augment.crop",),
        bool,
        "{}augment.crop=true",
    ),
    _Rule("data", {"folds": 5}, ("fold",), lambda fold: fold is not None, "{}fold, which is a fold's index or all"),
    _Rule("data", {"val_fraction": _VARIES}, ("val",), lambda val: not val, "to be without {}val", displaced=True),
    _Rule(
        "data", {"val_fraction": _VARIES}, ("fold",), lambda fold: fold is None, "to be without {}fold", displaced=True
    ),
    _Rule(
        "data",
        {"split_seed": 0},
        ("val_fraction", "val", "fold"),
        lambda fraction, val, fold: (fraction and not val) or fold is not None,
        "a hold-out, by {}val_fraction",
    ),
    _Rule("data", {"missing.type": "both", "missing.image_share": 0.5}, _RATIOS, _any_ratio, "{}missing.ratio"),
    _Rule(
        "data",
        {"prompt_column": "prompt", "response_column": "response", "prompt_separator": "\n", "split_seed": 0},
        ("tokenizer",),
        lambda tokenizer: tokenizer != "characters",
        "a Hugging Face tokenizer in {}tokenizer",
    ),
    _Rule("task", {"tta_below": None}, ("tta",), bool, "{}tta=mirror or mirror_shift"),
    _Rule(
        "task",
        {"generation.top_p": 0.95, "generation.seed": 0},
        ("generation.temperature",),
        lambda temperature: temperature != 0,
        "{}generation.temperature above 0",
        displaced=True,
    ),
    _Rule(
        "optimizer",
        {"betas": [0.9, 0.95], "eps": 1e-8},
        ("companion",),
        lambda companion: companion != "sgd",
        "{}companion=adamw",
    ),
    _Rule(
        "scheduler", {"base_momentum": 0.85, "max_momentum": 0.95}, ("cycle_momentum",), bool, "{}cycle_momentum=true"
    ),
    _Rule(
        "algorithm",
        {"anneal_strategy": "linear", "anneal_steps": 10},
        ("schedule_swa_lr",),
        bool,
        "{}schedule_swa_lr=true",
    ),
    _Rule(
        "algorithm",
        {"half_life": _VARIES},
        ("smoothing",),
        lambda smoothing: smoothing is None,
        "to be without {}smoothing",
        displaced=True,
    ),
    _Rule("algorithm", {"blur_first": True, "min_channels": 16}, ("replace_convs",), bool, "{}replace_convs=true"),
    _Rule("callback", {"trace_length": "5ba", "trace_details": False}, ("trace_start",), bool, "{}trace_start"),
)


def refuse_idle_keys(config: Config, typed: Collection[str], stored: bool) -> None:
    """Refuse a key of trainctl's own that has been given a value and would do nothing.

    Args:
        config: The job's config.
        typed: The keys that the command line sets, spelled out in full.
        stored: Whether the config is that of an existing run, in which only what is typed now is checked.
    """
    for rule in _RULES:
        for prefix, node in _nodes(config, rule.group):
            if not _is_inactive(rule, node, prefix, typed):
                continue
            for key, default in rule.keys.items():
                value = _value(node, key)
                if value is _ABSENT or value == default or (default is _VARIES and not value):
                    continue
                only_if_typed = stored or rule.displaced or default is _VARIES
                if prefix + key in typed or not only_if_typed:
                    raise InputError(f"'{prefix}{key}' would do nothing. It needs {rule.needs.format(prefix)}.")


def _is_inactive(rule: _Rule, node: Config, prefix: str, typed: Collection[str]) -> bool:
    """Return whether the rule's keys have no effect in `node`, other than by a switch typed to turn them off."""
    if not rule.displaced and any(prefix + switch in typed for switch in rule.switches):
        return False
    values = [_value(node, switch) for switch in rule.switches]
    if values[0] is _ABSENT:  # this part has no such switch
        return False
    return not rule.has_effect(*(None if value is _ABSENT else value for value in values))


def _nodes(config: Config, group: str) -> Iterator[tuple[str, Config]]:
    """Yield the prefix and the config node of each bundled part in a group."""
    if not group:
        yield "", config
        return
    node = config.get(group)
    parts = {group: node}
    if group in LIST_GROUPS and isinstance(node, dict):
        parts = {f"{group}.{name}": entry for name, entry in node.items()}
    for key, part in parts.items():
        if isinstance(part, dict) and str(part.get(TARGET)).startswith("trainctl."):
            yield f"{key}.", part


def _value(node: Any, key: str) -> Any:
    for name in key.split("."):
        node = node.get(name, _ABSENT) if isinstance(node, dict) else _ABSENT
    return node
