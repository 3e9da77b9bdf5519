"""Answering questions in turns, one pass at a time, and leaving no trace in the run."""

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

_MOST_WARNINGS = 3


class RequestScheduler:
    """With a sharded model every rank has one and makes the same calls. Only rank 0 has a `site`."""

    def __init__(self, answers: ModelHandler, ranks: Ranks, autocast: Callable[[], Any] = nullcontext) -> None:
        self.site: ServerProcess | None = None
        self._answers, self._ranks, self._autocast = answers, ranks, autocast
        self._open: dict[int, Iterator[Any]] = {}  # in the order of their turns
        self._failures = 0

    @property
    def idle(self) -> bool:
        return not self._open and not (self.site and self.site.questions)

    def warm_up(self) -> None:
        with self._traceless():
            self._ranks.forward(self._answers.warm_up)

    def work(self, step: int, seconds: float) -> None:
        """Until nothing is asked or rank 0 has spent `seconds`. A pass that has begun is finished."""
        deadline = time.monotonic() + seconds
        if self._agree(deadline):
            with self._traceless():
                self._advance(step)
                while self._agree(deadline):
                    self._advance(step)

    def _agree(self, deadline: float) -> bool:
        """Take in rank 0's news, and say whether there is a pass to make now."""
        news, in_time = [], time.monotonic() < deadline
        while in_time and self.site and self.site.questions:
            news.append(self.site.questions.popleft())
        news, in_time = self._each((news, in_time))[0]
        for question in news:
            self._take(question)
        return in_time and bool(self._open)

    def _take(self, question: Request) -> None:
        if question.sample is None:
            self._open.pop(question.number, None)
        else:
            self._open[question.number] = self._answers.respond(question)

    def _advance(self, step: int) -> None:
        number = next(iter(self._open))
        items = self._open.pop(number)
        value, error = self._ranks.forward(partial(self._next, items))
        # Devices may round differently, and a rank that went on alone would wait for the others for ever.
        if all(self._each(isinstance(value, int))):
            self._open[number] = items
        elif isinstance(value, int):
            value = None
        if self.site:
            self.site.send(Response(number, step, value, error))

    def _next(self, items: Iterator[Any]) -> tuple[Any, str | None]:
        try:
            return next(items, None), None
        except BadRequest as error:
            return None, str(error)
        except Exception as error:
            for module in self._answers.task.modules() if self._ranks.sharded else ():
                if hasattr(module, "reshard"):  # a block that raised is still gathered
                    module.reshard()  # type: ignore[operator]
            self._failures += 1
            if self.site and self._failures <= _MOST_WARNINGS:
                log.warning(f"The model could not answer a visitor. {describe(error)}")
            # The cause is for the owner. It may name paths.
            return None, f"The model {'ran out of memory' if is_out_of_memory(error) else 'failed'} on this input."

    def _each(self, value: Any) -> list[Any]:
        return self._ranks.gather(value) if self._ranks.sharded else [value]

    @contextmanager
    def _traceless(self) -> Iterator[None]:
        with isolated_evaluation(self._answers.task, self._answers.device, self._autocast), without_cudnn_attention():
            yield
