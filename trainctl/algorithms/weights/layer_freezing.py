"""Progressive layer freezing, after FreezeOut (arXiv 1706.04983)."""

from typing import Any

from trainctl.algorithms.timing import EPOCH, fraction_of_run, planned_steps, require_countable
from trainctl.algorithms.weights.averaging import trained_parameters
from trainctl.core.duration import Duration
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import Fraction
from trainctl.core.state import State
from trainctl.utils.errors import InputError
from trainctl.utils.messages import FILE_ONLY, log


class LayerFreezing(Algorithm):
    """Progressive layer freezing: after each epoch, more of the first layers stop training.

    After each epoch more layers freeze, in the order in which the model defines them. The last layer never freezes, and
    BatchNorm statistics still update. To freeze parts by name, use the key `freeze`. It follows FreezeOut, arXiv
    1706.04983.

    Args:
        freeze_start: Nothing is frozen before this time.
        freeze_level: The fraction of the layers that would be frozen at the very end.
    """

    rank = 995  # after `freeze`, which may thaw what this has frozen
    partial_gradients = True

    def __init__(self, freeze_start: Duration | str = "0.5dur", freeze_level: Fraction = 1.0) -> None:
        self.freeze_start = Duration.parse(freeze_start)
        self.freeze_level = freeze_level

    def start(self, state: State) -> None:
        if state.clock.epoch_size is None:
            raise InputError("layer_freezing acts at the ends of epochs, but the training data has no length.")
        require_countable(state, "layer_freezing", freeze_start=self.freeze_start)
        trained = set(trained_parameters(state))
        layers = []
        for module in state.model.modules():
            if parameters := [parameter for parameter in module.parameters(recurse=False) if parameter in trained]:
                layers.append(parameters)
        if len(layers) < 2:
            raise InputError(f"layer_freezing needs two trainable layers, and {type(state.model).__name__} has fewer.")
        last = set(layers.pop())  # it may share its weight with an early layer
        self._layers = [[parameter for parameter in layer if parameter not in last] for layer in layers]
        self._frozen_layers = 0
        plan = planned_steps(state, self.freeze_start, EPOCH)
        if self.freeze_level and plan:
            _, epoch, steps = plan
            if not self._depth(state, (steps - 1) // epoch * epoch / steps):
                raise InputError(
                    f"layer_freezing would freeze nothing before this run of {steps / epoch:.3g} epochs ends. Lower "
                    "'algorithm.layer_freezing.freeze_start', raise its 'freeze_level', or train longer."
                )

    def before_step(self, state: State) -> None:
        """Freeze the layers for this step only, so that between steps the model is as its owner left it.

        Optimizers skip parameters that have no gradient.
        """
        layers = self._layers[: self._frozen_layers]
        self._frozen_for_step = [parameter for layer in layers for parameter in layer if parameter.requires_grad]
        for parameter in self._frozen_for_step:
            parameter.requires_grad_(False)

    def after_step(self, state: State) -> None:
        for parameter in self._frozen_for_step:
            parameter.requires_grad_(True)
        if state.clock.step_in_epoch == 0 and not state.clock.finished:
            depth = self._depth(state, state.clock.progress)
            if depth > self._frozen_layers:
                self._frozen_layers = depth
                log.info(f"The first {depth} of {len(self._layers) + 1} layers are now frozen.", extra=FILE_ONLY)

    def state_dict(self) -> dict[str, Any]:
        return {"frozen": self._frozen_layers}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._frozen_layers = saved["frozen"]

    def _depth(self, state: State, progress: float) -> int:
        """Return how many layers are frozen at that fraction of the run."""
        start = fraction_of_run(state.clock, self.freeze_start)
        if progress <= start:
            return 0
        return int(self.freeze_level * (progress - start) / (1 - start) * len(self._layers) + 1e-9)
