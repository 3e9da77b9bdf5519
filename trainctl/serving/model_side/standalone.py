"""The serving of a checkpoint, for `trainctl serve`."""

import socket
from pathlib import Path
from typing import NoReturn

from trainctl.distributed.strategy import Strategy
from trainctl.inference.model import TrainedModel
from trainctl.runtime import signals
from trainctl.serving.model_side.handler import ModelHandler
from trainctl.serving.model_side.run_watcher import RunWatcher
from trainctl.serving.model_side.scheduler import RequestScheduler
from trainctl.serving.model_side.server_process import ServerProcess
from trainctl.serving.options import ServerOptions
from trainctl.storage.checkpoint import Checkpoint
from trainctl.utils.errors import RunError, Stopped
from trainctl.utils.messages import log


def serve(
    trained: TrainedModel, checkpoint: Checkpoint, folder: Path | None, listener: socket.socket, options: ServerOptions
) -> NoReturn:
    """Serve a trained model until a signal raises `Stopped`. The page's URLs go to standard output.

    Args:
        trained: The model to serve.
        checkpoint: The checkpoint that it was restored from.
        folder: The run whose status the page shows, if there is one.
        listener: The listening socket, which the server process takes over.
        options: The server's settings.
    """
    handler = ModelHandler(trained.task, trained.info, trained.device)
    scheduler = RequestScheduler(handler, Strategy(trained.device))
    scheduler.warm_up()
    watcher = RunWatcher(folder, checkpoint.step)
    name = str(checkpoint.config.get("name") or "trainctl")
    log.info(f"Serving {checkpoint.location}. Ctrl-C stops it.")
    with signals.watching(quiet=True), signals.deferred():
        server = ServerProcess(listener, options, name, handler.form, trained.info, _print_url)
        scheduler.server = server
        try:
            _print_url(server.url)
            while not signals.received():
                if server.failure:
                    raise RunError(server.failure)
                if status := watcher.poll():
                    server.send_status(status)
                if scheduler.idle:
                    server.wakeup.wait(0.2)
                    server.wakeup.clear()
                scheduler.run(checkpoint.step, 0.2)
            raise Stopped(signals.received())
        finally:
            server.close("The server was stopped.")


def _print_url(url: str) -> None:
    print(url, flush=True)
