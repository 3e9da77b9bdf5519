"""A running average of a model's weights, for EMA and SWA."""

from collections.abc import Callable
from functools import partial

import torch

from trainctl.core.state import State
from trainctl.distributed.shards import like, local
from trainctl.utils.errors import InputError


def trained_parameters(state: State) -> list[torch.Tensor]:
    """All that an optimizer holds, even if frozen for now."""
    groups = [group for optimizer in state.optimizers.values() for group in optimizer.param_groups]
    return list(dict.fromkeys(parameter for group in groups for parameter in group["params"]))


class WeightAverage:
    """Kept beside the weights, sharded as they are, and in at least fp32.

    torch's `AveragedModel` would copy the whole model, frozen parts too, which a sharded one does not allow.
    """

    def __init__(self, state: State, name: str, buffers: bool) -> None:
        sources: dict[int, Callable[[], torch.Tensor]] = {id(each): each.detach for each in trained_parameters(state)}
        # A module may put a new tensor in a buffer's place, so buffers are looked up each time.
        for module in state.model.modules() if buffers else ():
            for key, buffer in module.named_buffers(recurse=False):
                # A mask may hold infinity, whose average with itself is NaN.
                if buffer.is_floating_point() and (buffer.is_meta or buffer.isfinite().all()):
                    sources[id(buffer)] = partial(getattr, module, key)
        entries = {key: id(value) for key, value in state.model.state_dict(keep_vars=True).items()}
        first = {identity: key for key, identity in reversed(entries.items()) if identity in sources}
        self._stored_as = {key: first[identity] for key, identity in entries.items() if identity in first}  # ties
        self._sources = {key: sources[entries[key]] for key in self._stored_as.values()}
        self.values: dict[str, torch.Tensor] = {}
        if not self._sources:
            raise InputError(f"{name} finds no trainable weights in {type(state.model).__name__}.")

    @torch.no_grad()
    def add(self, share: float) -> None:
        """Move by `share` of the way to the current weights. The first call copies them."""
        if not self.values:
            self.values = {key: _widened(source()).clone() for key, source in self._sources.items()}
            return
        current = [_widened(local(source())) for source in self._sources.values()]
        torch._foreach_lerp_([local(value) for value in self.values.values()], current, share)

    @torch.no_grad()
    def put_in_model(self) -> None:
        for key, value in self.values.items():
            local(self._sources[key]()).copy_(local(value))

    def weights(self) -> dict[str, torch.Tensor] | None:
        """As entries of the model's state dict."""
        if not self.values:
            return None
        return {key: self.values[stored].to(self._sources[stored]().dtype) for key, stored in self._stored_as.items()}

    @torch.no_grad()
    def load(self, saved: dict[str, torch.Tensor]) -> None:
        """A weight that was frozen when `saved` was made starts from its current value."""
        self.values = {
            key: like(source(), saved[key]) if key in saved else _widened(source()).clone()
            for key, source in (self._sources.items() if saved else ())
        }


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor
