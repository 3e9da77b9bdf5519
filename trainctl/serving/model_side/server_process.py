"""The page's process, as the model's process sees it. Nothing here waits for it, except `close`."""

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
from trainctl.serving.messages import Closing, Form, Ready, Request, Setup, Status
from trainctl.serving.options import PASSWORD, Options
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

_FIRST_PORT, _PORTS = 7860, 100
_CLOSING_SECONDS = 5
# The last resort on the path is this copy of trainctl, which a script may have imported without installing it.
_START = "import sys; sys.path.append(sys.argv[1]); from trainctl.serving.web.server import main; main(*sys.argv[2:])"


def listen(host: str, port: int | None, exact: bool) -> socket.socket:
    """A listening socket on `port`, or unless that must be `exact`, on the next that is free."""
    first = _FIRST_PORT if port is None else port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for number in range(first, min(first + (1 if exact else _PORTS), 65536)):
        try:
            return socket.create_server((host, number), family=family)
        except (OSError, TypeError) as error:  # a name that cannot be encoded is a TypeError
            if (code := getattr(error, "errno", None)) != errno.EADDRINUSE:
                reason = os.strerror(code) if code and code > 0 else "there is no such address"
                raise InputError(f"Cannot listen on '{host}', port {number}: {reason}.") from None
    raise InputError(
        f"Port {first} is taken. Choose another with --port, or leave that out."
        if exact
        else f"Ports {first} to {number} are all taken."
    )


class ServerProcess:
    def __init__(
        self,
        listener: socket.socket,
        options: Options,
        name: str,
        form: Form,
        info: DataInfo,
        tell: Callable[[str], None],
    ) -> None:
        """Takes over `listener`. `tell` gets the share link, on another thread.

        `url` can be opened at once: the socket listens already, so a browser waits there until the page is up.
        """
        host, self.port = listener.getsockname()[:2]
        host = {"0.0.0.0": socket.gethostname(), "::": socket.gethostname()}.get(host, host)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}/"
        self.questions: deque[Request] = deque()
        self.news = threading.Event()  # a question has come, or the page has gone
        self.failure: str | None = None
        self._tell, self._ready, self._closing = tell, False, False
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._last_words: deque[bytes] = deque(maxlen=1)
        self._link, theirs = Pipe()
        with listener, theirs:
            self._folder = Path(tempfile.mkdtemp(prefix="trainctl-page-")).resolve()
            descriptors = (theirs.fileno(), listener.fileno())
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
        plain = Options(**{each.name: getattr(options, each.name) for each in fields(Options)})
        self.send(Setup(plain, os.environ.get(PASSWORD, ""), name, form, info))
        self._threads = [
            threading.Thread(target=work, daemon=True, name="trainctl-page")
            for work in (self._read_output, self._write, self._read)
        ]
        for thread in self._threads:
            thread.start()

    def send(self, message: object) -> None:
        if self.failure is None:
            self._outbox.put(message)

    def show(self, status: Status) -> None:
        """A page that is not reading gets no backlog."""
        if self._outbox.qsize() < 64:
            self.send(status)

    def close(self, reason: str) -> None:
        """Those who are waiting are told `reason`."""
        self._closing = True
        self._outbox.put(Closing(reason))
        try:
            self._end(_CLOSING_SECONDS if self._ready else 0)
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
        for thread in self._threads:
            thread.join(_CLOSING_SECONDS)
        self._link.close()

    def _end(self, patience: float) -> None:
        """The whole group, since a share link is a process too."""
        if self._process.returncode is not None:
            return
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(patience)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _write(self) -> None:
        with suppress(OSError):
            while True:
                self._link.send(message := self._outbox.get())
                if isinstance(message, Closing):
                    return

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                if isinstance(message := self._link.recv(), Ready):
                    self._announce(message)
                else:
                    self.questions.append(message)
                    self.news.set()
        if not self._closing:
            self._end(_CLOSING_SECONDS)
            self._threads[0].join(_CLOSING_SECONDS)
            said = b"".join(self._last_words).decode(errors="replace").strip()
            self.failure = f"The page's process {fate(self._process.returncode)}. {said}".strip()
            self.news.set()

    def _read_output(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            self._last_words.extend(line[:300] for line in lines if line.strip())

    def _announce(self, ready: Ready) -> None:
        if ready.share_error:
            log.warning(f"There is no share link: {ready.share_error}")
        elif ready.share_url:
            self._tell(ready.share_url)
        else:
            self._ready = True


def _environment(folder: Path) -> dict[str, str]:
    """Gradio's own variables could open a share link or more files, so none is passed on."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("GRADIO_", "SPACE_", PASSWORD))}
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
