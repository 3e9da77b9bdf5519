"""Starting the server process, and the model process's connection to it."""

import errno
import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from multiprocessing import Pipe
from pathlib import Path

from trainctl.core.info import DataInfo
from trainctl.runtime.processes import fate
from trainctl.serving.messages import Form, Ready, Request, Setup, Shutdown, Status
from trainctl.serving.options import PASSWORD_VARIABLE, ServerOptions
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

_FIRST_PORT = 7860
_PORTS_TO_TRY = 100
_MAX_BACKLOG = 64  # unsent messages, beyond which statuses are dropped
_SHUTDOWN_SECONDS = 5
# The last resort on the path is this copy of trainctl, which a script may have imported without installing it.
_START = "import sys; sys.path.append(sys.argv[1]); from trainctl.serving.web.server import main; main(*sys.argv[2:])"


def listen(host: str, port: int | None, exact: bool) -> socket.socket:
    """Return a socket that listens on `port`. If that is taken, use the next free one, unless `exact`."""
    first = _FIRST_PORT if port is None else port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    attempts = 1 if exact else _PORTS_TO_TRY
    for number in range(first, min(first + attempts, 65536)):
        try:
            return socket.create_server((host, number), family=family)
        except (OSError, TypeError) as error:  # a name that cannot be encoded is a TypeError
            code = getattr(error, "errno", None)
            if code != errno.EADDRINUSE:
                reason = os.strerror(code) if code and code > 0 else "there is no such address"
                raise InputError(f"Cannot listen on '{host}', port {number}: {reason}.") from None
    if exact:
        raise InputError(f"Port {first} is taken. Choose another with --port, or leave that out.")
    raise InputError(f"Ports {first} to {number} are all taken.")


class ServerProcess:
    """The child process that runs the web server. Only `close` ever waits for it.

    Args:
        listener: The listening socket, which the child takes over.
        options: The server's settings.
        name: The run's name, for the heading.
        form: The page's inputs and outputs.
        info: The description of the data, from which the child builds the preprocessor.
        on_share_url: Called with the share link, on another thread.

    Attributes:
        url: The page's URL. The socket listens already, so a browser can open it at once and waits for the server.
        requests: The requests that the scheduler has yet to take.
        wakeup: Set when a request arrives or the child dies.
        failure: A message that says how the child died, if it has.
    """

    def __init__(
        self,
        listener: socket.socket,
        options: ServerOptions,
        name: str,
        form: Form,
        info: DataInfo,
        on_share_url: Callable[[str], None],
    ) -> None:
        host, self.port = listener.getsockname()[:2]
        self.url = _url(host, self.port)
        self.requests: deque[Request] = deque()
        self.wakeup = threading.Event()
        self.failure: str | None = None
        self._on_share_url = on_share_url
        self._ready = False
        self._closing = False
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._last_output_line: deque[bytes] = deque(maxlen=1)
        self._connection, child_connection = Pipe()
        with listener, child_connection:
            self._folder = Path(tempfile.mkdtemp(prefix="trainctl-page-")).resolve()
            descriptors = (child_connection.fileno(), listener.fileno())
            arguments = (Path(__file__).parents[3], os.getpid(), *descriptors)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,  # it must not write across the progress bar
                stderr=subprocess.STDOUT,
                cwd=self._folder,
                env=_environment(self._folder),
                pass_fds=descriptors,
                process_group=0,  # Ctrl-C is for the run, which then closes the page
            )
        # `options` may be the callback itself, which must not be pickled.
        settings = ServerOptions(**{field.name: getattr(options, field.name) for field in fields(ServerOptions)})
        self.send(Setup(settings, os.environ.get(PASSWORD_VARIABLE, ""), name, form, info))
        self._threads = [
            threading.Thread(target=target, daemon=True, name="trainctl-page")
            for target in (self._read_output, self._send_messages, self._receive_messages)
        ]
        for thread in self._threads:
            thread.start()

    def send(self, message: object) -> None:
        """Queue a message for the child, unless it has died."""
        if self.failure is None:
            self._outbox.put(message)

    def send_status(self, status: Status) -> None:
        """Queue a status, unless the child is behind with reading its messages."""
        if self._outbox.qsize() < _MAX_BACKLOG:
            self.send(status)

    def close(self, reason: str) -> None:
        """End the child and delete its scratch folder. Open pages and pending requests are told `reason`."""
        self._closing = True
        self._outbox.put(Shutdown(reason))
        try:
            self._wait_then_kill(_SHUTDOWN_SECONDS if self._ready else 0)
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
        for thread in self._threads:
            thread.join(_SHUTDOWN_SECONDS)
        self._connection.close()

    def _wait_then_kill(self, timeout: float) -> None:
        """Wait for the child to exit, then kill its whole process group, since a share link is a process too."""
        if self._process.returncode is not None:
            return
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _send_messages(self) -> None:
        with suppress(OSError):
            while True:
                message = self._outbox.get()
                self._connection.send(message)
                if isinstance(message, Shutdown):
                    return

    def _receive_messages(self) -> None:
        """Receive until the connection ends. Unless `close` has ended it, set `failure`."""
        with suppress(EOFError, OSError):
            while True:
                message = self._connection.recv()
                if isinstance(message, Ready):
                    self._on_ready(message)
                else:
                    self.requests.append(message)
                    self.wakeup.set()
        if not self._closing:
            self._wait_then_kill(_SHUTDOWN_SECONDS)
            self._threads[0].join(_SHUTDOWN_SECONDS)  # `_read_output`
            last_line = b"".join(self._last_output_line).decode(errors="replace").strip()
            self.failure = f"The page's process {fate(self._process.returncode)}. {last_line}".strip()
            self.wakeup.set()

    def _read_output(self) -> None:
        """Drain the child's output, and keep the last line for `failure`."""
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            self._last_output_line.extend(line[:300] for line in lines if line.strip())

    def _on_ready(self, ready: Ready) -> None:
        if ready.share_error:
            log.warning(f"There is no share link: {ready.share_error}")
        elif ready.share_url:
            self._on_share_url(ready.share_url)
        else:
            self._ready = True


def _url(host: str, port: int) -> str:
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    if ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{port}/"


def _environment(folder: Path) -> dict[str, str]:
    """Return the child's environment.

    Gradio's own variables could open a share link or expose more files, so none is passed on.
    """
    dropped_prefixes = ("GRADIO_", "SPACE_", PASSWORD_VARIABLE)
    env = {name: value for name, value in os.environ.items() if not name.startswith(dropped_prefixes)}
    if paths := env.get("PYTHONPATH"):
        env["PYTHONPATH"] = os.pathsep.join(str(Path(path).absolute()) for path in paths.split(os.pathsep))
    return env | {
        "GRADIO_ANALYTICS_ENABLED": "False",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "GRADIO_TEMP_DIR": str(folder / "uploads"),
        "TMPDIR": str(folder),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }
