"""The callback that serves the model while it trains."""

import time
from dataclasses import dataclass
from typing import Annotated, Any

from trainctl.core.batch import Batch
from trainctl.core.hooks import Callback
from trainctl.core.schema import Range
from trainctl.core.state import State
from trainctl.serving.messages import Status
from trainctl.serving.model_side.handler import ModelHandler
from trainctl.serving.model_side.history import MetricHistory
from trainctl.serving.model_side.scheduler import RequestScheduler
from trainctl.serving.model_side.server_process import ServerProcess, listen
from trainctl.serving.options import ServerOptions
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

_STATUS_SECONDS = 0.25  # between two status updates
_POLL_SECONDS = 0.05  # between the times that sharded ranks get new requests from rank 0
_BURST_SECONDS = 0.25
_SHUTDOWN_REASONS = {
    "finished": "Training has finished",
    "stopped": "Training was stopped",
    "failed": "Training has failed",
}


class TimeBudget:
    """A token bucket that limits inference to `fraction` of wall time.

    The balance grows while the model trains. A forward pass that overdraws it delays the next one.
    """

    def __init__(self, fraction: float, now: float) -> None:
        self._rate = fraction / (1 - fraction)
        self._updated_at = now
        self._balance = 0.0

    def refill(self, now: float) -> float:
        """Count the time since the last call as training, and return the seconds that inference may take now.

        A long time without requests saves up no more than a short burst.
        """
        earned = (now - self._updated_at) * self._rate
        self._updated_at = now
        self._balance = min(self._balance + earned, max(_BURST_SECONDS, earned))
        return self._balance

    def charge(self, now: float) -> None:
        """Count the time since `refill` as inference."""
        self._balance -= now - self._updated_at
        self._updated_at = now


@dataclass(kw_only=True, eq=False)
class Serve(Callback, ServerOptions):
    """A callback that serves a web page, and runs its requests between steps with the current weights.

    Requests take turns, one forward pass at a time, and each answer names the step of its weights. A pass that overruns
    `time_fraction` delays the next one. Gradio, image decoding and tokenizing run in a process of their own, at a lower
    priority.

    - Under DDP, rank 0 answers alone. Under FSDP all ranks run each pass, and get new requests at most every 50 ms.
    - During validation, requests run between batches with the weights being evaluated. Under FSDP, and during the test
      split, they wait.
    - If the model raises an error or the page's process dies, training goes on. On a GPU, a failed assertion in a
      kernel would end the run, as would one FSDP rank running out of memory in a request.
    - The page closes when the run ends.

    Args:
        host: The address to listen on.
        port: The port, or the next free one if it is taken. None starts at 7860, and 0 lets the system choose.
        share: Whether to open a public link too, through Gradio's servers.
        require_password: Whether a page that other machines can reach needs `TRAINCTL_PASSWORD` to be set.
        max_queue: The number of requests that may wait.
        max_upload_mb: The size of the largest upload.
        max_new_tokens: The length of the longest generated text.
        time_fraction: The largest fraction of the run's wall time that inference may take.
    """

    time_fraction: Annotated[float, Range(0, 0.9, above=True)] = 0.2

    def __post_init__(self) -> None:
        self._scheduler: RequestScheduler | None = None
        self._server: ServerProcess | None = None

    @staticmethod
    def check_config(**options: Any) -> None:
        """Raise `InputError` if the config lacks a password that it needs, or Gradio is not installed."""
        access = {key: options[key] for key in ("host", "share", "require_password") if options.get(key) is not None}
        ServerOptions(**access).check("callback.serve.require_password=false")

    def on_fit_start(self, state: State) -> None:
        self.check("require_password=False")
        handler = ModelHandler(state.task, state.info, state.device)
        scheduler = RequestScheduler(handler, state.ranks, state.autocast)
        scheduler.warm_up()
        if state.ranks.rank == 0:
            self._history = MetricHistory()
            self._history.read(state.folder, state.clock.step)
            self._next_status = 0.0
            self._server = self._start_server(state, handler)
            scheduler.server = self._server
            self._send_status(state, "training")
        # A model that is not sharded is whole on rank 0, so the other ranks take no part in serving.
        self._scheduler = scheduler if self._server or state.ranks.sharded else None
        self._budget = TimeBudget(self.time_fraction, time.monotonic())
        self._next_poll = 0.0

    def on_step_end(self, state: State) -> None:
        if self._server and time.monotonic() >= self._next_status:
            self._send_status(state, "training")
        if not state.ranks.sharded:
            self._run_requests(state)
        elif state.clock.seconds >= self._next_poll:  # the clock is the same on every rank
            self._next_poll = state.clock.seconds + _POLL_SECONDS
            self._run_requests(state)

    def on_eval_start(self, state: State) -> None:
        self._send_status(state, "evaluating")

    def on_eval_batch(self, state: State, split: str, batch: Batch, outputs: Any) -> None:
        # Sharded ranks get here unequally often, and the test split is evaluated with an earlier step's weights.
        if not state.ranks.sharded and split.startswith("val"):
            self._run_requests(state)
        elif self._server and time.monotonic() >= self._next_status:
            self._send_status(state, "evaluating")

    def on_log(self, state: State, metrics: dict[str, float]) -> None:
        if self._server:
            self._history.add(state.clock.step, metrics)

    def on_fit_end(self, state: State) -> None:
        self._send_status(state, state.status)
        server = self._server
        self._server = None
        self._scheduler = None
        if server:
            server.close(f"{_SHUTDOWN_REASONS[state.status]}, and the page has closed.")

    def _start_server(self, state: State, handler: ModelHandler) -> ServerProcess | None:
        """Start the server process and log its URL. If it cannot start, warn and return None."""
        name = state.settings.name or "trainctl"
        try:
            listener = listen(self.host, self.port, exact=False)
            server = ServerProcess(listener, self, name, handler.form, state.info, _log_url)
        except (InputError, OSError) as error:
            log.warning(f"{error} Training goes on without the page.")
            return None
        if self.port and server.port != self.port:
            log.warning(f"Port {self.port} is taken, so the page uses {server.port}.")
        _log_url(server.url)
        return server

    def _run_requests(self, state: State) -> None:
        """Run pending requests for as long as the time budget allows."""
        if self._scheduler is None:
            return
        seconds = self._budget.refill(time.monotonic())
        if state.ranks.sharded or not self._scheduler.idle:
            self._scheduler.run(state.clock.step, seconds)
            self._budget.charge(time.monotonic())

    def _send_status(self, state: State, phase: str) -> None:
        """Send the run's status to the server process. If that has died, warn and stop serving."""
        if self._server is None:
            return
        if self._server.failure:
            log.warning(f"{self._server.failure}\nTraining goes on without the page.")
            self._server.close("")
            self._server = None
            return
        self._next_status = time.monotonic() + _STATUS_SECONDS
        metrics = {} if state.loss is None else {"train/loss": state.loss}
        metrics |= self._history.latest
        clock = state.clock
        status = Status(phase, clock.step, clock.total_steps, clock.progress, metrics, self._history.curves())
        self._server.send_status(status)


def _log_url(url: str) -> None:
    log.info(f"The page is at {url}")
