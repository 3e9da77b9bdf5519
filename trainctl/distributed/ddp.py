"""DistributedDataParallel: every rank holds the whole model, and gradients are averaged once per step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainctl.core.batch import columns
from trainctl.core.task import Loss, Task
from trainctl.distributed.collectives import CollectiveStrategy
from trainctl.utils.calling import parameters
from trainctl.utils.errors import RunError


class DDP(CollectiveStrategy):
    name = "ddp"
    _hook: Callable[..., Any] | None = None

    def use_comm_hook(self, hook: Callable[..., Any]) -> None:
        self._hook = hook

    def place(self, task: Task, dtype: torch.dtype | None) -> None:
        super().place(task, dtype)
        task.to(self.device)
        self._awaited: list[tuple[nn.Parameter, tuple[int, int] | None]] = []
        self._wrappers: dict[str, tuple[list[bool], DistributedDataParallel]] = {}

    def inspect(self, outputs: Any, partial_gradients: bool) -> None:
        task, asked = self._call.task, self._options.find_unused_parameters
        self._parameters, self._reached = list(task.parameters()), _leaves(outputs)
        idle = any(parameter.requires_grad and parameter not in self._reached for parameter in self._parameters)
        self._find_unused = partial_gradients or (idle or len(task.parameter_sets()) > 1 if asked == "auto" else asked)
        # DDP does not tell which parameters it took for unused, and a hook would keep state from the failed attempt.
        self.finishes_broken_exchange = not self._find_unused and self._hook is None

    def prepare(self, optimizer: str) -> None:
        """DDP serves the parameters that were trainable when it was made, so freezing some makes a new one."""
        trainable = [parameter.requires_grad for parameter in self._parameters]
        if self._wrappers.get(optimizer, (None,))[0] == trainable:
            self._wrapper = self._wrappers[optimizer][1]
            return
        # `share_buffers` does this once a step; in a forward pass it would wait for ranks that have no samples.
        sync = next(
            key for key in ("forward_sync_buffers", "broadcast_buffers") if key in parameters(DistributedDataParallel)
        )
        options: dict[str, Any] = {sync: False, "find_unused_parameters": self._find_unused}
        self._wrapper = DistributedDataParallel(self._call, **options)
        self._wrappers[optimizer] = trainable, self._wrapper
        # DDP regroups its buckets after its first pass, which changes the rounding. A resume must not repeat that.
        for _ in range(0 if self._find_unused else 2):
            self.exchange_gradients()
        if self._hook:
            self._register(self._hook)

    @contextmanager
    def training_pass(self, exchange: bool) -> Iterator[Callable[[Callable[[], Loss]], Loss]]:
        # DDP exchanges only once this very pass has reached every parameter, and says nothing if it has not.
        before = [(p, _stamp(p)) for p in self._trainable()] if exchange and not self._find_unused else []

        def run(compute: Callable[[], Loss]) -> Loss:
            loss = self._wrapper(compute)
            self._awaited = before  # from here on DDP waits for these gradients
            return loss

        with nullcontext() if exchange else self._wrapper.no_sync():
            yield run
        self._awaited = []
        if idle := [parameter for parameter, stamp in before if _stamp(parameter) == stamp]:
            raise RunError(
                f"{self._call.task.parameter_names()[idle[0]]} got no gradient in a step. For a model that leaves "
                "parameters out, set distributed.find_unused_parameters=true."
            )

    def exchange_gradients(self) -> None:
        """A pass that adds zero to the gradients, and so sets off their exchange."""
        if self._awaited:
            self._finish_exchange()
            return
        touched = self._trainable()
        if self._find_unused:  # those that no rank has used must stay without a gradient
            touched = [max(touched, key=lambda parameter: (parameter.grad is not None, parameter in self._reached))]
        self._wrapper(lambda: _zero_from(touched)).backward()

    def _finish_exchange(self) -> None:
        """The backward pass broke off, and the other ranks wait for the buckets that it had yet to fill."""
        missing = [parameter for parameter, stamp in self._awaited if _stamp(parameter) == stamp]
        self._awaited = []
        if not missing:  # only the arrival of a gradient makes DDP close an exchange
            raise RunError("Out of memory at the very end of a backward pass. Give 'microbatch_size' as a number.")
        _zero_from(missing).backward()

    def _trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self._parameters if parameter.requires_grad]

    def _register(self, hook: Callable[..., Any]) -> None:
        keywords = dict(getattr(hook, "keywords", {}))
        function, state = getattr(hook, "func", hook), keywords.pop("state", None)

        def comm_hook(state: Any, bucket: torch.distributed.GradBucket) -> torch.futures.Future[torch.Tensor]:
            return function(state, bucket, **keywords)

        self._wrapper.register_comm_hook(state, comm_hook)


def _zero_from(parameters: list[nn.Parameter]) -> torch.Tensor:
    return torch.stack([parameter.sum().float() for parameter in parameters]).sum() * 0


def _stamp(parameter: nn.Parameter) -> tuple[int, int] | None:
    """It changes when a backward pass adds to the gradient."""
    return None if parameter.grad is None else (id(parameter.grad), parameter.grad._version)


def _leaves(outputs: Any) -> set[torch.Tensor]:
    """The parameters that `outputs` depend on."""
    waiting, seen, leaves = [getattr(column, "grad_fn", None) for column in columns(outputs)], set(), set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [child for child, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.add(node.variable)
    return leaves
