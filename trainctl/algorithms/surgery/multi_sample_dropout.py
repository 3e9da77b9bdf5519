"""Multi-sample dropout (arXiv 1905.09788).

Just before the head, the features become M copies with a mask each, stacked along the batch. So the head, and
whatever the model does after it, runs once on M times the rows. The task's outputs are then taken apart again.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Annotated, Any, Literal, cast

import torch
import torch.nn.functional as F
from torch import nn

from trainctl.algorithms.batches import require_plain_step, trial
from trainctl.core.batch import Batch, length, map_columns, rows
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import PositiveInt, Range
from trainctl.core.state import State
from trainctl.core.task import Loss
from trainctl.utils.errors import InputError, suggest
from trainctl.utils.messages import log

Rate = Annotated[float, Range(0, 0.99)]
_HEAD_HINT = "Name the model's last module in 'algorithm.multi_sample_dropout.head'."


class _DropoutCopies:
    """A forward pre-hook for the head that stacks one dropped-out copy of its input for each rate.

    It is disabled outside a training step, so the model can be saved and used like any other.
    """

    def __init__(self, rates: list[float]) -> None:
        self.rates = rates
        self.enabled = False

    def __call__(self, head: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not self.enabled:
            return None
        return torch.cat([F.dropout(inputs[0], rate) for rate in self.rates]), *inputs[1:]


class MultiSampleDropout(Algorithm):
    """Multi-sample dropout: one forward pass through the backbone, and several dropout masks on its features.

    Use it when fine-tuning, where the head costs little beside the backbone. The masks replace an `nn.Dropout` that
    feeds the head. Evaluation is unchanged. With a linear head, `average=logits` amounts to one weaker dropout. Paper:
    arXiv 1905.09788.

    Args:
        rate: The dropout rate of every mask, or a list with one for each.
        samples: The number of masks. None means 8, or the length of the list in `rate`.
        average: `loss` averages the masks' losses. `logits` averages their outputs ahead of a single loss.
        head: The name of the module whose input is masked. None takes the last `Linear` layer that runs.
    """

    rank = 50

    def __init__(
        self,
        rate: Rate | Sequence[Rate] = 0.3,
        samples: PositiveInt | None = None,
        average: Literal["loss", "logits"] = "loss",
        head: str | int | None = None,
    ) -> None:
        count = samples or 8
        rates = list(rate) if isinstance(rate, Sequence) else [rate] * count
        if not rates or (samples and len(rates) != samples):
            raise InputError(
                f"multi_sample_dropout: a list in 'rate' has one for each sample, but has {len(rates)} "
                f"for {samples or 'at least 1'}."
            )
        self.rate = rate
        self.samples = samples
        self.average = average
        self.head = head
        self._copies = _DropoutCopies(rates)
        self._hooks = ExitStack()
        self.needs_decomposing_loss = average == "loss"

    def start(self, state: State) -> None:
        require_plain_step(state, "multi_sample_dropout")
        self._hooks.close()
        self._training = False
        self._outputs: list[Any] = []
        name, head, self._replaced_dropout = self._find_head(state)
        self._hooks.enter_context(head.register_forward_pre_hook(self._copies))
        self._check_head(state, name)
        self._hooks.enter_context(state.task.register_forward_pre_hook(self._before_forward))
        self._hooks.enter_context(state.task.register_forward_hook(self._split_outputs))
        if self._replaced_dropout is not None:
            rate = self._replaced_dropout.p
            log.info(f"multi_sample_dropout takes the place of the dropout of {rate:g} before '{name}'.")

    def before_step(self, state: State) -> None:
        self._training = True
        if self._replaced_dropout is not None:
            self._replaced_rate = self._replaced_dropout.p
            self._replaced_dropout.p = 0.0

    def after_step(self, state: State) -> None:
        self._training = self._copies.enabled = False
        if self._replaced_dropout is not None:
            self._replaced_dropout.p = self._replaced_rate

    def loss(self, compute: Callable[[Any, Batch], Loss], outputs: Any, batch: Batch) -> Loss:
        outputs_by_mask = self._outputs or [outputs]
        self._outputs = []
        losses = [compute(mask_outputs, batch) for mask_outputs in outputs_by_mask]
        return Loss(torch.stack([total for total, _ in losses]).mean(), losses[0][1])

    def _before_forward(self, task: nn.Module, inputs: Any) -> None:
        self._copies.enabled = self._training and task.training

    def _split_outputs(self, task: nn.Module, inputs: tuple[Batch], outputs: Any) -> Any:
        """Keep each mask's outputs for `loss`, and return their mean, which training metrics see too."""
        if not self._copies.enabled:
            return None
        count = len(self._copies.rates)
        size = length(outputs) // count
        if self.average == "loss":
            self._outputs = [rows(outputs, mask * size, (mask + 1) * size) for mask in range(count)]

        def mean(column: Any) -> Any:
            stacked = isinstance(column, torch.Tensor) and column.ndim > 0 and len(column) == count * size
            return column.unflatten(0, (count, size)).mean(0) if stacked and column.is_floating_point() else column

        return map_columns(mean, outputs)

    def _find_head(self, state: State) -> tuple[str, nn.Module, nn.Dropout | None]:
        """Find the head from the order of the calls in a trial forward pass.

        Returns:
            The head's name, the head, and the dropout that feeds it and nothing else, if there is one.
        """
        names = {module: name for name, module in state.model.named_modules()}
        calls: list[tuple[nn.Module, Any]] = []
        with ExitStack() as hooks, trial("multi_sample_dropout needs a forward pass"):
            if views := getattr(state.task, "tta", None):  # they would run the head several times
                hooks.callback(setattr, state.task, "tta", views)
                state.task.tta = None  # type: ignore[assignment]
            for module in names:
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(lambda *call: calls.append(call)))
            state.try_forward(state.example)
        ran = {names[module]: module for module, inputs in calls if inputs and isinstance(inputs[0], torch.Tensor)}
        linear = [names[module] for module, inputs in calls if inputs and isinstance(module, nn.Linear)]
        if self.head is None and not linear:
            raise InputError(f"multi_sample_dropout finds no Linear layer to take for the head. {_HEAD_HINT}")
        name = linear[-1] if self.head is None else str(self.head)
        if name not in ran:
            raise InputError(f"'algorithm.multi_sample_dropout.head': no module '{name}' runs. {suggest(name, ran)}")
        modules = [module for module, _ in calls]
        head = ran[name]
        if modules.count(head) > 1:
            raise InputError(f"multi_sample_dropout needs a head that runs once, unlike '{name}'. {_HEAD_HINT}")
        head_index = modules.index(head)
        _, head_inputs = calls[head_index]
        for module, inputs in reversed(calls[:head_index]):
            # In evaluation mode a dropout returns the very tensor that it was given.
            feeds_head = isinstance(module, nn.Dropout) and inputs and inputs[0] is head_inputs[0]
            if feeds_head and module.p and modules.count(module) == 1:
                return name, head, cast(nn.Dropout, module)
        return name, head, None

    def _check_head(self, state: State, name: str) -> None:
        """Raise `InputError` unless the outputs have a row for each sample and mask."""
        needs = f"multi_sample_dropout took '{name}' for the head, but cannot repeat what follows it. {_HEAD_HINT}"
        self._copies.enabled = True
        try:
            with trial(f"{needs} The trial pass said"):
                actual = length(state.try_forward(state.example))
                expected = len(self._copies.rates) * state.example_size
                if actual != expected:
                    raise ValueError(f"the outputs have {actual} rows in place of {expected}")
        finally:
            self._copies.enabled = False
