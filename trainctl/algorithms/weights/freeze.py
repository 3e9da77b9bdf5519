"""Freezing parts of a model, for the whole run or for its beginning."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from trainctl.core.duration import Duration
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import coerce
from trainctl.core.state import State
from trainctl.models.parts import matching, require_matching
from trainctl.optim.param_group import Pattern, patterns
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.messages import log

_WHOLE_RUN = Duration.parse("1dur")


class Freeze(Algorithm):
    """The algorithm behind the top-level key `freeze`.

    Which parts are frozen follows from the clock, so there is nothing to save.

    Args:
        what: A pattern, a list of patterns, or a mapping from each pattern to the time at which it thaws. None as a
            time means the whole run.
    """

    rank = 990  # after all surgery, so that the layers which it adds are frozen with their surroundings

    def __init__(self, what: Pattern | list[Pattern] | Mapping[Any, Any]) -> None:
        self.until = dict(_flatten(what)) if isinstance(what, Mapping) else dict.fromkeys(patterns(what))
        self.shardable = not any(self.until.values())
        self._frozen_parameters: set[nn.Parameter] = set()  # not those that the model itself has frozen
        self._matched: dict[str, set[Any]] = {}
        self._active: list[str] | None = None  # the patterns that are frozen now
        self._eval_modules: list[nn.Module] = []  # frozen modules whose statistics must not update
        self._switched_modules: set[nn.Module] = set()  # not those that the task itself holds in evaluation mode

    def modify_model(self, model: nn.Module) -> None:
        """Freeze what never thaws, so that it stays out of the optimizer and FSDP knows before it shards."""
        names = {parameter: name for name, parameter in model.named_parameters()}
        for pattern, until in self.until.items():
            if until is None:
                for parameter in matching(pattern, names, model):
                    self._freeze(parameter)

    def start(self, state: State) -> None:
        task = state.task
        names: dict[Any, str] = dict(task.parameter_names())
        for name, module in task.named_modules():
            if _keeps_statistics(module) and not _own_parameters(module):
                names[module] = name.removeprefix("model.") if name.startswith("model.") else f"task.{name}"
        for pattern, until in self.until.items():
            reason = state.cannot_count(until) if until else None
            if reason:
                raise InputError(f"'freeze.{pattern}' is {until}, but {reason}.")
            self._matched[pattern] = require_matching(pattern, names, task.model, "freeze")
        self._active = None
        self._apply(state)
        for name, module in task.parameter_sets().items():
            if not any(parameter.requires_grad for parameter in module.parameters()):
                raise InputError(f"'freeze' leaves the {name or 'model'} nothing to train at the start.")
        for pattern in self._active or ():
            self._report(pattern, names)

    def before_step(self, state: State) -> None:
        self._apply(state)
        for module in self._eval_modules:
            if module.training:
                module.training = False
                self._switched_modules.add(module)

    def release(self) -> None:
        """Make everything trainable again, for a caller in Python who goes on using the model."""
        for parameter in self._frozen_parameters:
            parameter.requires_grad = True
        self._frozen_parameters = set()
        self._switched_modules = set()
        self._active = None

    def _report(self, pattern: str, names: Mapping[Any, str]) -> None:
        parameters = [item for item in names if item in self._matched[pattern] and isinstance(item, nn.Parameter)]
        count = sum(parameter.numel() for parameter in parameters)
        parts = list(dict.fromkeys(names[parameter].partition(".")[0] for parameter in parameters))
        where = f" in {abridge(parts)}" if parts and parts != [pattern.partition(".")[0]] else ""
        end = f" until {self.until[pattern]}" if self.until[pattern] else ""
        log.info(f"Frozen{end}: {pattern}, {count:,} parameters{where}.")

    def _apply(self, state: State) -> None:
        """Freeze and thaw parameters to match the clock."""
        active = [pattern for pattern, until in self.until.items() if not (until and state.clock.reached(until))]
        if active == self._active:
            return
        for pattern in self._active or ():
            if pattern not in active:
                log.info(f"Training {pattern} too, since {self.until[pattern]} has passed.")
        frozen = {item for pattern in active for item in self._matched[pattern]}
        for parameter in self._frozen_parameters - frozen:
            parameter.requires_grad = True
        self._frozen_parameters &= frozen
        for item in frozen:
            if isinstance(item, nn.Parameter):
                self._freeze(item)
        while self._switched_modules:
            self._switched_modules.pop().training = True
        self._eval_modules = [
            module
            for module in state.task.modules()
            if _keeps_statistics(module) and frozen.issuperset(_own_parameters(module) or [module])
        ]
        self._active = active

    def _freeze(self, parameter: nn.Parameter) -> None:
        if parameter.requires_grad:
            parameter.requires_grad = False  # a lazy parameter rejects `requires_grad_()`
            self._frozen_parameters.add(parameter)


def _flatten(node: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Duration | None]]:
    """Yield each pattern with the time at which it thaws, or None for never.

    On the command line, the dots of `freeze.layer1.0=2ep` make nested mappings, which are joined again here.
    """
    for name, value in node.items():
        pattern = f"{prefix}{name}"
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{pattern}.")
        else:
            until = coerce(value, Duration | None, f"freeze.{pattern}")
            yield pattern, None if until == _WHOLE_RUN else until


def _own_parameters(module: nn.Module) -> list[nn.Parameter]:
    return list(module.parameters(recurse=False))


def _keeps_statistics(module: nn.Module) -> bool:
    """Return whether a forward pass in training mode may change the module, as with BatchNorm and spectral norm."""
    saved = (
        buffer for name, buffer in module.named_buffers(recurse=False) if name not in module._non_persistent_buffers_set
    )
    return any(buffer.is_floating_point() for buffer in saved)
