"""Serving the model while it trains."""

import time
from dataclasses import dataclass
from typing import Annotated, Any

from trainctl.core.batch import Batch
from trainctl.core.hooks import Callback
from trainctl.core.schema import Range
from trainctl.core.state import State
from trainctl.serving.messages import Status
from trainctl.serving.model_side.handler import ModelHandler
from trainctl.serving.model_side.history import History
from trainctl.serving.model_side.scheduler import RequestScheduler
from trainctl.serving.model_side.server_process import ServerProcess, listen
from trainctl.serving.options import Options
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

_STATUS_SECONDS = 0.25
_POLL_SECONDS = 0.05  # between the times that sharded ranks ask rank 0 for news
_BURST_SECONDS = 0.25
_ENDINGS = {"finished": "Training has finished", "stopped": "Training was stopped", "failed": "Training has failed"}


class TimeBudget:
    """Visitors earn time as training spends it. A pass that overdraws is paid back before the next one."""

    def __init__(self, share: float, now: float) -> None:
        self._rate, self._since, self._seconds = share / (1 - share), now, 0.0

    def open(self, now: float) -> float:
        """The seconds to spend now. Quiet hours save up for no more than a short burst."""
        earned, self._since = (now - self._since) * self._rate, now
        self._seconds = min(self._seconds + earned, max(_BURST_SECONDS, earned))
        return self._seconds

    def close(self, now: float) -> None:
        self._seconds, self._since = self._seconds - (now - self._since), now


@dataclass(kw_only=True, eq=False)
class Serve(Callback, Options):
    """A page that answers between steps with the current weights, in at most `time_fraction` of the run's time."""

    time_fraction: Annotated[float, Range(0, 0.9, above=True)] = 0.2

    def __post_init__(self) -> None:
        self._scheduler: RequestScheduler | None = None
        self._site: ServerProcess | None = None

    @staticmethod
    def check_config(**options: Any) -> None:
        chosen = {key: options[key] for key in ("host", "share", "require_password") if options.get(key) is not None}
        Options(**chosen).check("callback.serve.require_password=false")

    def on_fit_start(self, state: State) -> None:
        self.check("require_password=False")
        answers = ModelHandler(state.task, state.info, state.device)
        scheduler = RequestScheduler(answers, state.ranks, state.autocast)
        scheduler.warm_up()
        if state.ranks.rank == 0:
            self._history, self._next_status = History(), 0.0
            self._history.read(state.folder, state.clock.step)
            self._site = scheduler.site = self._open(state, answers)
            self._show(state, "training")
        # A model that is not sharded is whole on rank 0, and the other ranks need not know of the page.
        self._scheduler = scheduler if self._site or state.ranks.sharded else None
        self._allowance, self._next_poll = TimeBudget(self.time_fraction, time.monotonic()), 0.0

    def on_step_end(self, state: State) -> None:
        if self._site and time.monotonic() >= self._next_status:
            self._show(state, "training")
        if not state.ranks.sharded:
            self._answer(state)
        elif state.clock.seconds >= self._next_poll:  # the clock is the same on every rank
            self._next_poll = state.clock.seconds + _POLL_SECONDS
            self._answer(state)

    def on_eval_start(self, state: State) -> None:
        self._show(state, "evaluating")

    def on_eval_batch(self, state: State, split: str, batch: Batch, outputs: Any) -> None:
        """Sharded ranks get here unequally often, and the test split is scored with an earlier step's weights."""
        if not state.ranks.sharded and split.startswith("val"):
            self._answer(state)
        elif self._site and time.monotonic() >= self._next_status:
            self._show(state, "evaluating")

    def on_log(self, state: State, metrics: dict[str, float]) -> None:
        if self._site:
            self._history.add(state.clock.step, metrics)

    def on_fit_end(self, state: State) -> None:
        self._show(state, state.status)
        site, self._site, self._scheduler = self._site, None, None
        if site:
            site.close(f"{_ENDINGS[state.status]}, and the page has closed.")

    def _open(self, state: State, answers: ModelHandler) -> ServerProcess | None:
        name = state.settings.name or "trainctl"
        try:
            listener = listen(self.host, self.port, exact=False)
            site = ServerProcess(listener, self, name, answers.form, state.info, _announce)
        except (InputError, OSError) as error:
            log.warning(f"{error} Training goes on without the page.")
            return None
        if self.port and site.port != self.port:
            log.warning(f"Port {self.port} is taken, so the page uses {site.port}.")
        _announce(site.url)
        return site

    def _answer(self, state: State) -> None:
        if self._scheduler is None:
            return
        seconds = self._allowance.open(time.monotonic())
        if state.ranks.sharded or not self._scheduler.idle:
            self._scheduler.work(state.clock.step, seconds)
            self._allowance.close(time.monotonic())

    def _show(self, state: State, phase: str) -> None:
        if self._site is None:
            return
        if self._site.failure:
            log.warning(f"{self._site.failure}\nTraining goes on without the page.")
            self._site.close("")
            self._site = None
            return
        clock, history, self._next_status = state.clock, self._history, time.monotonic() + _STATUS_SECONDS
        scores = ({} if state.loss is None else {"train/loss": state.loss}) | history.scores
        self._site.show(Status(phase, clock.step, clock.total_steps, clock.progress, scores, history.curves()))


def _announce(url: str) -> None:
    log.info(f"The page is at {url}")
