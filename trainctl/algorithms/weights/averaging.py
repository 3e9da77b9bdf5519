"""A running average of a model's weights, for EMA and SWA."""

from collections.abc import Callable
from functools import partial

import torch

from trainctl.core.state import State
from trainctl.distributed.shards import like, local
from trainctl.utils.errors import InputError


def trained_parameters(state: State) -> list[torch.Tensor]:
    """Return every parameter that an optimizer holds, even if it is frozen for now."""
    groups = [group for optimizer in state.optimizers.values() for group in optimizer.param_groups]
    return list(dict.fromkeys(parameter for group in groups for parameter in group["params"]))


class WeightAverage:
    """A running average, kept beside the weights, sharded as they are, and in at least fp32.

    torch's `AveragedModel` would copy the whole model, frozen parts too, which a sharded one does not allow.

    Args:
        state: The run.
        name: The algorithm's name, for error messages.
        buffers: Average the floating-point buffers too.
    """

    def __init__(self, state: State, name: str, buffers: bool) -> None:
        getters = _tensor_getters(state, buffers)
        ids = {key: id(value) for key, value in state.model.state_dict(keep_vars=True).items()}
        # A tied weight has several keys, and is averaged once, under the first of them.
        first_keys = {tensor_id: key for key, tensor_id in reversed(ids.items()) if tensor_id in getters}
        self._stored_as = {key: first_keys[tensor_id] for key, tensor_id in ids.items() if tensor_id in first_keys}
        self._sources = {key: getters[ids[key]] for key in self._stored_as.values()}
        self.values: dict[str, torch.Tensor] = {}
        if not self._sources:
            raise InputError(f"{name} finds no trainable weights in {type(state.model).__name__}.")

    @torch.no_grad()
    def add(self, fraction: float) -> None:
        """Move the average by `fraction` of the way to the current weights. The first call copies them."""
        if not self.values:
            self.values = {key: _at_least_fp32(source()).clone() for key, source in self._sources.items()}
            return
        current = [_at_least_fp32(local(source())) for source in self._sources.values()]
        torch._foreach_lerp_([local(value) for value in self.values.values()], current, fraction)

    @torch.no_grad()
    def put_in_model(self) -> None:
        """Overwrite the model's weights with the average."""
        for key, value in self.values.items():
            local(self._sources[key]()).copy_(local(value))

    def weights(self) -> dict[str, torch.Tensor] | None:
        """Return the average as entries of the model's state dict, or None before the first update."""
        if not self.values:
            return None
        return {key: self.values[stored].to(self._sources[stored]().dtype) for key, stored in self._stored_as.items()}

    @torch.no_grad()
    def load(self, saved: dict[str, torch.Tensor]) -> None:
        """Restore the average. A weight that was frozen when `saved` was made starts from its current value."""
        if not saved:
            self.values = {}
            return
        self.values = {
            key: like(source(), saved[key]) if key in saved else _at_least_fp32(source()).clone()
            for key, source in self._sources.items()
        }


def _tensor_getters(state: State, buffers: bool) -> dict[int, Callable[[], torch.Tensor]]:
    """Map the `id` of each tensor to average to a function that returns its current value."""
    getters: dict[int, Callable[[], torch.Tensor]] = {
        id(parameter): parameter.detach for parameter in trained_parameters(state)
    }
    if not buffers:
        return getters
    # A module may replace a buffer with a new tensor, so buffers are looked up each time.
    for module in state.model.modules():
        for key, buffer in module.named_buffers(recurse=False):
            # A mask may hold infinity, whose average with itself is NaN.
            if buffer.is_floating_point() and (buffer.is_meta or buffer.isfinite().all()):
                getters[id(buffer)] = partial(getattr, module, key)
    return getters


def _at_least_fp32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor
