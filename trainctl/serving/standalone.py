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
from trainctl.serving.options import Options
from trainctl.serving.site import Site
from trainctl.serving.watch import RunWatch
from trainctl.storage.checkpoint import Checkpoint


def serve(
    trained: TrainedModel, checkpoint: Checkpoint, folder: Path | None, listener: socket.socket, options: Options
) -> NoReturn:
    """Until a signal raises `Stopped`. The page's addresses go to standard output."""
    answers = Answers(trained.task, trained.info, trained.device)
    desk = Desk(answers, Parallel(trained.device))
    desk.rehearse()
    watch = RunWatch(folder, checkpoint.step)
    name = str(checkpoint.config.get("name") or "trainctl")
    log.info(f"Serving {checkpoint.location}. Ctrl-C stops it.")
    with signals.watching(quiet=True), signals.deferred():
        site = desk.site = Site(listener, options, name, answers.form, trained.info, _announce)
        try:
            _announce(site.url)
            while not signals.received():
                if site.failure:
                    raise RunError(site.failure)
                if status := watch.news():
                    site.show(status)
                if desk.idle:
                    site.news.wait(0.2)
                    site.news.clear()
                desk.work(checkpoint.step, 0.2)
            raise Stopped(signals.received())
        finally:
            site.close("The server was stopped.")


def _announce(url: str) -> None:
    print(url, flush=True)
