"""The server process's entry point. `ServerProcess` starts it in a scratch folder and a process group of its own."""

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

_MAX_CONNECTIONS = 256


def main(parent_pid: str, connection_fd: str, listener_fd: str) -> NoReturn:
    """Run the web server until the model process shuts it down or dies.

    Args:
        parent_pid: The id of the model process.
        connection_fd: The file descriptor of the connection to it.
        listener_fd: The file descriptor of the listening socket.
    """
    # A job scheduler sends these to every process of a job. The run closes the page once it has saved.
    for signum in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signum, signal.SIG_IGN)
    folder = Path.cwd()
    threading.Thread(target=_exit_with_parent, args=(int(parent_pid), folder), daemon=True).start()

    from trainctl.serving.web.client import ModelClient

    with suppress(EOFError, ConnectionError):
        connection = Connection(int(connection_fd))
        setup = connection.recv()
        client = ModelClient(connection)
        _start_server(setup, client, socket.socket(fileno=int(listener_fd)), folder / "uploads")
        client.receive_until_shutdown()
    _exit(folder)


def _start_server(setup: "Setup", client: "ModelClient", listener: socket.socket, upload_folder: Path) -> None:
    """Build the app, and run it on a background thread."""
    import uvicorn
    from fastapi import FastAPI

    from trainctl.serving.messages import Ready
    from trainctl.serving.web.access import AccessMiddleware
    from trainctl.serving.web.page import mount
    from trainctl.serving.web.uploads import Uploads

    @asynccontextmanager
    async def lifespan(app: Any) -> AsyncIterator[None]:
        client.send(Ready())
        if setup.options.share:
            threading.Thread(target=_open_share_link, args=(client, *listener.getsockname()[:2]), daemon=True).start()
        yield

    def run() -> None:
        try:
            uvicorn.Server(config).run([listener])
        finally:
            sys.stderr.flush()
            os._exit(1)

    uploads = Uploads(upload_folder, setup.options.max_upload_mb)
    app = FastAPI(openapi_url=None, lifespan=lifespan)
    submission = mount(app, setup, client, uploads)
    guarded_app = AccessMiddleware(app, setup.options, setup.password, uploads, submission.fault)
    config = uvicorn.Config(guarded_app, log_level="error", ws="none", limit_concurrency=_MAX_CONNECTIONS)
    os.nice(5)  # where cores are short, training comes first
    threading.Thread(target=uploads.clean_up_forever, daemon=True).start()
    threading.Thread(target=run, daemon=True).start()


def _open_share_link(client: "ModelClient", host: str, port: int) -> None:
    """Open Gradio's tunnel, and send its URL or the error to the model process."""
    from gradio import networking

    from trainctl.serving.messages import Ready

    try:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        url = networking.setup_tunnel(host, port, secrets.token_urlsafe(32), None, None)
        client.send(Ready(share_url=f"https://{url.rpartition('://')[2]}"))
    except Exception as error:
        client.send(Ready(share_error=str(error).strip().partition("\n")[0] or type(error).__name__))


def _exit_with_parent(parent_pid: int, folder: Path) -> None:
    """Exit once the model process has gone.

    The connection alone would not show a `kill -9`, since the parent's loader workers hold it open.
    """
    while os.getppid() == parent_pid:
        time.sleep(0.2)
    _exit(folder)


def _exit(folder: Path) -> NoReturn:
    """Delete the scratch folder, and kill this process's group, which includes the tunnel of a share link."""
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(0)
