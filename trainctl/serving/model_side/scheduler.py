"""The scheduling of requests in the model process."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from trainctl.core.modes import isolated_evaluation
from trainctl.core.state import Ranks
from trainctl.runtime.cuda import without_cudnn_attention
from trainctl.runtime.device import is_out_of_memory
from trainctl.serving.messages import Request, Response
from trainctl.serving.model_side.handler import BadRequest, ModelHandler
from trainctl.serving.model_side.server_process import ServerProcess
from trainctl.utils.errors import describe
from trainctl.utils.messages import log

_MAX_WARNINGS = 3


class RequestScheduler:
    """A round-robin scheduler that runs requests one forward pass at a time, without affecting training.

    With a sharded model, every rank has one and makes the same calls. Only rank 0 has a `server`.
    """

    def __init__(self, handler: ModelHandler, ranks: Ranks, autocast: Callable[[], Any] = nullcontext) -> None:
        self.server: ServerProcess | None = None
        self._handler = handler
        self._ranks = ranks
        self._autocast = autocast
        self._active: dict[int, Iterator[Any]] = {}  # each request's outputs by its id, with the next to run first
        self._num_failures = 0

    @property
    def idle(self) -> bool:
        """Whether no request is active or waiting."""
        return not self._active and not (self.server and self.server.requests)

    def warm_up(self) -> None:
        """Run the model on an example input, and raise `InputError` if that fails."""
        with self._evaluation_mode():
            self._ranks.forward(self._handler.warm_up)

    def run(self, step: int, seconds: float) -> None:
        """Run requests until none is left or rank 0 has spent `seconds`. A forward pass is never interrupted.

        Args:
            step: The step of the current weights, which each response names.
            seconds: The time after which no new forward pass starts.
        """
        deadline = time.monotonic() + seconds
        if self._sync_requests(deadline):
            with self._evaluation_mode():
                self._run_next(step)
                while self._sync_requests(deadline):
                    self._run_next(step)

    def _sync_requests(self, deadline: float) -> bool:
        """Broadcast new requests from rank 0. Return True if one is active and time remains."""
        has_time = time.monotonic() < deadline
        new_requests = []
        while has_time and self.server and self.server.requests:
            new_requests.append(self.server.requests.popleft())
        new_requests, has_time = self._all_gather((new_requests, has_time))[0]
        for request in new_requests:
            self._start_or_cancel(request)
        return has_time and bool(self._active)

    def _start_or_cancel(self, request: Request) -> None:
        if request.sample is None:
            self._active.pop(request.id, None)
        else:
            self._active[request.id] = self._handler.respond(request)

    def _run_next(self, step: int) -> None:
        """Run one forward pass of the first active request, and move that to the back if it has more tokens."""
        request_id = next(iter(self._active))
        outputs = self._active.pop(request_id)
        value, error = self._ranks.forward(partial(self._next_output, outputs))
        # Devices may round differently, and a rank that went on alone would wait for the others for ever.
        if all(self._all_gather(isinstance(value, int))):
            self._active[request_id] = outputs
        elif isinstance(value, int):
            value = None
        if self.server:
            self.server.send(Response(request_id, step, value, error))

    def _next_output(self, outputs: Iterator[Any]) -> tuple[Any, str | None]:
        """Return a request's next output, or None, and the error message for the client, or None."""
        try:
            return next(outputs, None), None
        except BadRequest as error:
            return None, str(error)
        except Exception as error:
            if self._ranks.sharded:
                for module in self._handler.task.modules():
                    if hasattr(module, "reshard"):  # a block that raised is still gathered
                        module.reshard()  # type: ignore[operator]
            self._num_failures += 1
            if self.server and self._num_failures <= _MAX_WARNINGS:
                log.warning(f"The model failed on a request from the page. {describe(error)}")
            # Only the log gets the cause, since it may name paths.
            return None, f"The model {'ran out of memory' if is_out_of_memory(error) else 'failed'} on this input."

    def _all_gather(self, value: Any) -> list[Any]:
        """Return the value of each rank that takes part in serving."""
        return self._ranks.gather(value) if self._ranks.sharded else [value]

    @contextmanager
    def _evaluation_mode(self) -> Iterator[None]:
        with isolated_evaluation(self._handler.task, self._handler.device, self._autocast), without_cudnn_attention():
            yield
