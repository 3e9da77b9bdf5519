"""Checking that a new run's starting weights were trained for the model as its algorithms change it."""

from collections.abc import Mapping

from trainctl.config.changes import modifies_model
from trainctl.config.groups import TARGET, Config
from trainctl.core.hooks import Algorithm
from trainctl.models.starting_weights import LoadWeights
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log


def check_starting_weights(
    config: Config, algorithms: Mapping[str, Algorithm], load_weights: LoadWeights | None
) -> None:
    """Refuse surgery that would spoil trained weights, and warn of surgery that they had and now lack.

    Args:
        config: The config of a run that starts at step 0.
        algorithms: Its algorithms, by name.
        load_weights: The loader of its starting weights, if it has one.
    """
    saved = (load_weights.open().config.get("algorithm") or {}) if load_weights else {}
    trained_with = {name: node for name, node in saved.items() if isinstance(node, dict) and TARGET in node}
    targets = {name: node.get(TARGET) for name, node in config["algorithm"].items()}
    for name, node in trained_with.items():
        if modifies_model(node) and node[TARGET] not in targets.values():
            log.warning(f"'load_weights': they were trained with {name}, and compute something else without it.")

    if load_weights:
        problem = f"nothing shows that {load_weights.path} was trained with it"
        remedy = "Leave out 'load_weights'"
    elif key := next((key for key in ("pretrained", "weights") if config["model"].get(key)), None):
        problem = "the pretrained weights were trained without it"
        remedy = f"Set model.{key}={'false' if config['model'][key] is True else 'null'}"
    else:
        return
    for name, algorithm in algorithms.items():
        if algorithm.spoils_pretrained and targets.get(name) not in [node[TARGET] for node in trained_with.values()]:
            raise InputError(
                f"{name} {algorithm.spoils_pretrained}, and {problem}. {remedy} to start from random weights, or set "
                f"algorithm.{name}.allow_pretrained=true to train these on all the same."
            )
