"""The page's process. It is started by `site`, in a scratch folder and a process group of its own."""

import os
import secrets
import shutil
import signal
import socket
import sys
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from trainctl.serving.messages import Setup
    from trainctl.serving.web.client import ModelClient

_MOST_CONNECTIONS = 256


def main(parent: str, link: str, listener: str) -> NoReturn:
    # A scheduler sends these to every process of a job. The run closes the page once it has saved.
    for signum in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signum, signal.SIG_IGN)
    folder = Path.cwd()
    threading.Thread(target=_watch, args=(int(parent), folder), daemon=True).start()

    from trainctl.serving.web.client import ModelClient

    with suppress(EOFError, ConnectionError):
        connection = Connection(int(link))
        setup, line = connection.recv(), ModelClient(connection)
        _start(setup, line, socket.socket(fileno=int(listener)), folder / "uploads")
        line.listen()
    _end(folder)


def _start(setup: "Setup", line: "ModelClient", listener: socket.socket, uploads: Path) -> None:
    import uvicorn
    from fastapi import FastAPI

    from trainctl.serving.messages import Ready
    from trainctl.serving.web.access import AccessMiddleware
    from trainctl.serving.web.page import mount
    from trainctl.serving.web.uploads import Uploads

    @asynccontextmanager
    async def lifespan(app: Any) -> AsyncIterator[None]:
        line.send(Ready())
        if setup.options.share:
            threading.Thread(target=_share, args=(line, *listener.getsockname()[:2]), daemon=True).start()
        yield

    def run() -> None:
        try:
            uvicorn.Server(config).run([listener])
        finally:
            sys.stderr.flush()
            os._exit(1)

    store = Uploads(uploads, setup.options.max_upload_mb)
    app = FastAPI(openapi_url=None, lifespan=lifespan)
    mount(app, setup, line, store)
    gate = AccessMiddleware(app, setup.options, setup.password, store)
    config = uvicorn.Config(gate, log_level="error", ws="none", limit_concurrency=_MOST_CONNECTIONS)
    os.nice(5)  # where cores are short, training comes first
    threading.Thread(target=store.keep_tidy, daemon=True).start()
    threading.Thread(target=run, daemon=True).start()


def _share(line: "ModelClient", host: str, port: int) -> None:
    from gradio import networking

    from trainctl.serving.messages import Ready

    try:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        url = networking.setup_tunnel(host, port, secrets.token_urlsafe(32), None, None)
        line.send(Ready(share_url=f"https://{url.rpartition('://')[2]}"))
    except Exception as error:
        line.send(Ready(share_error=str(error).strip().partition("\n")[0] or type(error).__name__))


def _watch(parent: int, folder: Path) -> None:
    """The link alone would not show a `kill -9`, since the parent's loader workers hold it open."""
    while os.getppid() == parent:
        time.sleep(0.2)
    _end(folder)


def _end(folder: Path) -> NoReturn:
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)  # and with this process, that of a share link
    os._exit(0)
