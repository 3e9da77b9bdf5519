"""Multi-sample dropout (arXiv 1905.09788).

Just before the head, the features become M copies with a mask each, stacked along the batch. So the head, and
whatever the model does after it, runs once on M times the rows. The task's outputs are then taken apart again.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Annotated, Any, Literal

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


class _Masks:
    """The head's hook. It is off outside a training step, so the model can be saved and used like any other."""

    def __init__(self, rates: list[float]) -> None:
        self.rates, self.on = rates, False

    def __call__(self, head: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        return (torch.cat([F.dropout(inputs[0], rate) for rate in self.rates]), *inputs[1:]) if self.on else None


class MultiSampleDropout(Algorithm):
    """One pass through the backbone, several dropout masks on its features, and the mean of their losses."""

    rank = 50

    def __init__(
        self,
        rate: Rate | Sequence[Rate] = 0.3,
        samples: PositiveInt | None = None,
        average: Literal["loss", "logits"] = "loss",
        head: str | int | None = None,
    ) -> None:
        rates = list(rate) if isinstance(rate, Sequence) else [rate] * (samples or 8)
        if not rates or len(rates) != (samples or len(rates)):
            raise InputError(
                f"multi_sample_dropout: a list in 'rate' has one for each sample, but has {len(rates)} "
                f"for {samples or 'at least 1'}."
            )
        self.rate, self.samples, self.average, self.head = rate, samples, average, head
        self._masks, self._hooks = _Masks(rates), ExitStack()
        self.needs_decomposing_loss = average == "loss"

    def start(self, state: State) -> None:
        require_plain_step(state, "multi_sample_dropout")
        self._hooks.close()
        self._training = False
        self._outputs: list[Any] = []
        name, head, self._replaced = self._find_head(state)
        self._hooks.enter_context(head.register_forward_pre_hook(self._masks))
        self._try(state, name)
        self._hooks.enter_context(state.task.register_forward_pre_hook(self._switch))
        self._hooks.enter_context(state.task.register_forward_hook(self._separate))
        if self._replaced is not None:
            log.info(f"multi_sample_dropout takes the place of the dropout of {self._replaced.p:g} before '{name}'.")

    def before_step(self, state: State) -> None:
        self._training = True
        if self._replaced is not None:
            self._own_rate, self._replaced.p = self._replaced.p, 0.0

    def after_step(self, state: State) -> None:
        self._training = self._masks.on = False
        if self._replaced is not None:
            self._replaced.p = self._own_rate

    def loss(self, compute: Callable[[Any, Batch], Loss], outputs: Any, batch: Batch) -> Loss:
        separate, self._outputs = self._outputs, []
        losses = [compute(each, batch) for each in separate or [outputs]]
        return Loss(torch.stack([total for total, _ in losses]).mean(), losses[0][1])

    def _switch(self, task: nn.Module, inputs: Any) -> None:
        self._masks.on = self._training and task.training

    def _separate(self, task: nn.Module, inputs: tuple[Batch], outputs: Any) -> Any:
        """The mean over the masks stands for the outputs, in training metrics too."""
        if not self._masks.on:
            return None
        count = len(self._masks.rates)
        size = length(outputs) // count
        if self.average == "loss":
            self._outputs = [rows(outputs, mask * size, (mask + 1) * size) for mask in range(count)]

        def mean(column: Any) -> Any:
            stacked = isinstance(column, torch.Tensor) and column.ndim and len(column) == count * size
            return column.unflatten(0, (count, size)).mean(0) if stacked and column.is_floating_point() else column

        return map_columns(mean, outputs)

    def _find_head(self, state: State) -> tuple[str, nn.Module, nn.Dropout | None]:
        """The head's name, the head, and the dropout that feeds it and nothing else. A trial pass shows the order."""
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
            raise InputError(f"multi_sample_dropout finds no Linear layer to take for the head. {_NAME_IT}")
        name = linear[-1] if self.head is None else str(self.head)
        if name not in ran:
            raise InputError(f"'algorithm.multi_sample_dropout.head': no module '{name}' runs. {suggest(name, ran)}")
        modules = [module for module, _ in calls]
        if modules.count(head := ran[name]) > 1:
            raise InputError(f"multi_sample_dropout needs a head that runs once, unlike '{name}'. {_NAME_IT}")
        # In evaluation a dropout hands on the very tensor that it got.
        before, features = calls[: modules.index(head)], calls[modules.index(head)][1][0]
        feeding = [each for each, inputs in before if isinstance(each, nn.Dropout) and inputs and inputs[0] is features]
        return name, head, next((each for each in reversed(feeding) if each.p and modules.count(each) == 1), None)

    def _try(self, state: State, name: str) -> None:
        needs = f"multi_sample_dropout took '{name}' for the head, but cannot repeat what follows it. {_NAME_IT}"
        self._masks.on = True
        try:
            with trial(f"{needs} The trial pass said"):
                got, wanted = length(state.try_forward(state.example)), len(self._masks.rates) * state.example_size
                if got != wanted:
                    raise ValueError(f"the outputs have {got} rows in place of {wanted}")
        finally:
            self._masks.on = False


_NAME_IT = "Name the model's last module in 'algorithm.multi_sample_dropout.head'."
