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
    """The strategy that wraps the task in `DistributedDataParallel`, once for each of its optimizers."""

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
        task = self._runner.task
        setting = self._options.find_unused_parameters
        self._parameters = list(task.parameters())
        self._reached = _reached_parameters(outputs)
        unused = any(parameter.requires_grad and parameter not in self._reached for parameter in self._parameters)
        if partial_gradients:
            self._find_unused = True
        elif setting == "auto":
            self._find_unused = unused or len(task.parameter_sets()) > 1
        else:
            self._find_unused = setting
        # DDP does not tell which parameters it took for unused, and a hook would keep state from the failed attempt.
        self.completes_interrupted_all_reduce = not self._find_unused and self._hook is None

    def prepare(self, optimizer: str) -> None:
        """Choose or make the wrapper for an optimizer.

        DDP reduces the parameters that were trainable when it was made, so freezing some makes a new one.
        """
        trainable = [parameter.requires_grad for parameter in self._parameters]
        if self._wrappers.get(optimizer, (None,))[0] == trainable:
            self._wrapper = self._wrappers[optimizer][1]
            return
        # `share_buffers` does this once a step; in a forward pass it would wait for ranks that have no samples.
        buffer_option = next(
            key for key in ("forward_sync_buffers", "broadcast_buffers") if key in parameters(DistributedDataParallel)
        )
        options: dict[str, Any] = {buffer_option: False, "find_unused_parameters": self._find_unused}
        self._wrapper = DistributedDataParallel(self._runner, **options)
        self._wrappers[optimizer] = trainable, self._wrapper
        # DDP regroups its buckets after its first pass, which changes the rounding. A resume must not repeat that.
        if not self._find_unused:
            for _ in range(2):
                self.all_reduce_gradients()
        if self._hook:
            self._register(self._hook)

    @contextmanager
    def training_pass(self, all_reduce: bool) -> Iterator[Callable[[Callable[[], Loss]], Loss]]:
        # DDP all-reduces only once this very pass has reached every parameter, and says nothing if it has not.
        before = []
        if all_reduce and not self._find_unused:
            before = [(parameter, _grad_version(parameter)) for parameter in self._trainable()]

        def run(compute: Callable[[], Loss]) -> Loss:
            loss = self._wrapper(compute)
            self._awaited = before  # from here on DDP waits for these gradients
            return loss

        with nullcontext() if all_reduce else self._wrapper.no_sync():
            yield run
        self._awaited = []
        if unused := [parameter for parameter, version in before if _grad_version(parameter) == version]:
            raise RunError(
                f"{self._runner.task.parameter_names()[unused[0]]} got no gradient in a step. For a model that leaves "
                "parameters out, set distributed.find_unused_parameters=true."
            )

    def all_reduce_gradients(self) -> None:
        """Run a backward pass that adds zero to the gradients, and so starts their all-reduce."""
        if self._awaited:
            self._finish_all_reduce()
            return
        touched = self._trainable()
        if self._find_unused:  # those that no rank has used must stay without a gradient
            touched = [max(touched, key=lambda parameter: (parameter.grad is not None, parameter in self._reached))]
        self._wrapper(lambda: _zero_from(touched)).backward()

    def _finish_all_reduce(self) -> None:
        """Fill the buckets that an interrupted backward pass left empty, for which the other ranks are waiting."""
        missing = [parameter for parameter, version in self._awaited if _grad_version(parameter) == version]
        self._awaited = []
        if not missing:  # only the arrival of a gradient makes DDP finish an all-reduce
            raise RunError("Out of memory at the very end of a backward pass. Give 'microbatch_size' as a number.")
        _zero_from(missing).backward()

    def _trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self._parameters if parameter.requires_grad]

    def _register(self, hook: Callable[..., Any]) -> None:
        keywords = dict(getattr(hook, "keywords", {}))
        function = getattr(hook, "func", hook)
        state = keywords.pop("state", None)

        def comm_hook(state: Any, bucket: torch.distributed.GradBucket) -> torch.futures.Future[torch.Tensor]:
            return function(state, bucket, **keywords)

        self._wrapper.register_comm_hook(state, comm_hook)


def _zero_from(parameters: list[nn.Parameter]) -> torch.Tensor:
    return torch.stack([parameter.sum().float() for parameter in parameters]).sum() * 0


def _grad_version(parameter: nn.Parameter) -> tuple[int, int] | None:
    """Return a value that changes whenever a backward pass adds to the gradient."""
    return None if parameter.grad is None else (id(parameter.grad), parameter.grad._version)


def _reached_parameters(outputs: Any) -> set[torch.Tensor]:
    """Return the parameters that `outputs` depend on, by walking the autograd graph."""
    unvisited = [getattr(column, "grad_fn", None) for column in columns(outputs)]
    seen = set()
    leaves = set()
    while unvisited:
        node = unvisited.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        unvisited += [child for child, _ in node.next_functions]
        if hasattr(node, "variable"):
            leaves.add(node.variable)
    return leaves
