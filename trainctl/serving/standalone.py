"""The work of `trainctl serve`."""

import socket
from pathlib import Path
from typing import NoReturn

from trainctl.core.errors import RunError, Stopped
from trainctl.core.messages import log
from trainctl.inference.trained import TrainedModel
from trainctl.runtime import signals
from trainctl.runtime.parallel import Parallel
from trainctl.serving.answers import Answers
from trainctl.serving.desk import Desk
from trainctl.serving.history import History
from trainctl.serving.messages import Status
from trainctl.serving.options import Options
from trainctl.serving.site import Site
from trainctl.storage.checkpoint import Checkpoint


def serve(
    trained: TrainedModel, checkpoint: Checkpoint, folder: Path | None, listener: socket.socket, options: Options
) -> NoReturn:
    """Until a signal raises `Stopped`. The page's addresses go to standard output."""
    answers, history = Answers(trained.task, trained.info, trained.device), History()
    desk = Desk(answers, Parallel(trained.device))
    desk.rehearse()
    history.read(folder, checkpoint.step)
    name = str(checkpoint.config.get("name") or "trainctl")
    log.info(f"Serving {checkpoint.location}. Ctrl-C stops it.")
    with signals.watching(quiet=True), signals.deferred():
        site = desk.site = Site(listener, options, name, answers.form, trained.info, lambda url: print(url, flush=True))
        try:
            site.show(Status("checkpoint", checkpoint.step, scores=history.scores, curves=history.curves()))
            while not signals.received():
                if site.failure:
                    raise RunError(site.failure)
                if desk.idle:
                    site.news.wait(0.2)
                    site.news.clear()
                desk.work(checkpoint.step, 0.2)
            raise Stopped(signals.received())
        finally:
            site.close("The server was stopped.")
