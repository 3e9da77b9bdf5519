"""The work of `trainctl serve`."""

import socket
from pathlib import Path
from typing import NoReturn

from trainctl.distributed.strategy import Strategy
from trainctl.inference.model import TrainedModel
from trainctl.runtime import signals
from trainctl.serving.model_side.handler import ModelHandler
from trainctl.serving.model_side.scheduler import RequestScheduler
from trainctl.serving.model_side.server_process import ServerProcess
from trainctl.serving.model_side.watch import RunWatch
from trainctl.serving.options import Options
from trainctl.storage.checkpoint import Checkpoint
from trainctl.utils.errors import RunError, Stopped
from trainctl.utils.messages import log


def serve(
    trained: TrainedModel, checkpoint: Checkpoint, folder: Path | None, listener: socket.socket, options: Options
) -> NoReturn:
    """Until a signal raises `Stopped`. The page's addresses go to standard output."""
    answers = ModelHandler(trained.task, trained.info, trained.device)
    scheduler = RequestScheduler(answers, Strategy(trained.device))
    scheduler.warm_up()
    watch = RunWatch(folder, checkpoint.step)
    name = str(checkpoint.config.get("name") or "trainctl")
    log.info(f"Serving {checkpoint.location}. Ctrl-C stops it.")
    with signals.watching(quiet=True), signals.deferred():
        site = scheduler.site = ServerProcess(listener, options, name, answers.form, trained.info, _announce)
        try:
            _announce(site.url)
            while not signals.received():
                if site.failure:
                    raise RunError(site.failure)
                if status := watch.news():
                    site.show(status)
                if scheduler.idle:
                    site.news.wait(0.2)
                    site.news.clear()
                scheduler.work(checkpoint.step, 0.2)
            raise Stopped(signals.received())
        finally:
            site.close("The server was stopped.")


def _announce(url: str) -> None:
    print(url, flush=True)
