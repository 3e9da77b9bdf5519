"""Keeping parts of a model unchanged, for the whole run or for its beginning."""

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
    """What the top-level key `freeze` stands for: a pattern, a list, or a mapping from each pattern to its end.

    Which parts are frozen follows from the clock, so there is nothing to save.
    """

    rank = 990  # after all surgery, so that the layers which it adds are frozen with their surroundings

    def __init__(self, what: Pattern | list[Pattern] | Mapping[Any, Any]) -> None:
        self.until = dict(_entries(what)) if isinstance(what, Mapping) else dict.fromkeys(patterns(what))
        self.shardable = not any(self.until.values())
        self._stopped: set[nn.Parameter] = set()  # not those that the model itself has frozen
        self._matched: dict[str, set[Any]] = {}
        self._active: list[str] | None = None
        self._still: list[nn.Module] = []
        self._switched: set[nn.Module] = set()  # not those that the task itself holds in evaluation mode

    def modify_model(self, model: nn.Module) -> None:
        """What is frozen for good stays out of the optimizer, and FSDP must know before it shards."""
        names = {parameter: name for name, parameter in model.named_parameters()}
        for pattern in (pattern for pattern, until in self.until.items() if until is None):
            for parameter in matching(pattern, names, model):
                self._stop(parameter)

    def start(self, state: State) -> None:
        task = state.task
        names: dict[Any, str] = dict(task.parameter_names())
        names |= {
            module: name.removeprefix("model.") if name.startswith("model.") else f"task.{name}"
            for name, module in task.named_modules()
            if _keeps_statistics(module) and not _own(module)
        }
        for pattern, until in self.until.items():
            if until and (why := state.cannot_count(until)):
                raise InputError(f"'freeze.{pattern}' is {until}, but {why}.")
            self._matched[pattern] = require_matching(pattern, names, task.model, "freeze")
        self._active = None
        self._apply(state)
        for name, module in task.parameter_sets().items():
            if not any(parameter.requires_grad for parameter in module.parameters()):
                raise InputError(f"'freeze' leaves the {name or 'model'} nothing to train at the start.")
        for pattern in self._active or ():
            found = [item for item in names if item in self._matched[pattern] and isinstance(item, nn.Parameter)]
            parts = list(dict.fromkeys(names[parameter].partition(".")[0] for parameter in found))
            where = f" in {abridge(parts)}" if parts and parts != [pattern.partition(".")[0]] else ""
            end = f" until {self.until[pattern]}" if self.until[pattern] else ""
            log.info(f"Frozen{end}: {pattern}, {sum(parameter.numel() for parameter in found):,} parameters{where}.")

    def before_step(self, state: State) -> None:
        self._apply(state)
        for module in self._still:
            if module.training:
                module.training = False
                self._switched.add(module)

    def release(self) -> None:
        """Make everything trainable again, for a caller in Python who goes on using the model."""
        for parameter in self._stopped:
            parameter.requires_grad = True
        self._stopped, self._switched, self._active = set(), set(), None

    def _apply(self, state: State) -> None:
        active = [pattern for pattern, until in self.until.items() if not (until and state.clock.reached(until))]
        if active == self._active:
            return
        for pattern in self._active or ():
            if pattern not in active:
                log.info(f"Training {pattern} too, since {self.until[pattern]} has passed.")
        frozen = {item for pattern in active for item in self._matched[pattern]}
        for parameter in self._stopped - frozen:
            parameter.requires_grad = True
        self._stopped &= frozen
        for item in frozen:
            if isinstance(item, nn.Parameter):
                self._stop(item)
        while self._switched:
            self._switched.pop().training = True
        self._still = [
            module
            for module in state.task.modules()
            if _keeps_statistics(module) and frozen.issuperset(_own(module) or [module])
        ]
        self._active = active

    def _stop(self, parameter: nn.Parameter) -> None:
        if parameter.requires_grad:
            parameter.requires_grad = False  # a lazy parameter refuses the method of that name
            self._stopped.add(parameter)


def _entries(node: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Duration | None]]:
    """On the command line, the dots of `freeze.layer1.0=2ep` make nested mappings."""
    for name, value in node.items():
        pattern = f"{prefix}{name}"
        if isinstance(value, Mapping):
            yield from _entries(value, f"{pattern}.")
        else:
            until = coerce(value, Duration | None, f"freeze.{pattern}")
            yield pattern, None if until == _WHOLE_RUN else until


def _own(module: nn.Module) -> list[nn.Parameter]:
    return list(module.parameters(recurse=False))


def _keeps_statistics(module: nn.Module) -> bool:
    """Whether a forward pass in training mode may change it, as it does BatchNorm and spectral norm."""
    saved = (
        buffer for name, buffer in module.named_buffers(recurse=False) if name not in module._non_persistent_buffers_set
    )
    return any(buffer.is_floating_point() for buffer in saved)
