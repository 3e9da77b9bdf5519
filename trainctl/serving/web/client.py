"""The server process's connection to the model process."""

import asyncio
import itertools
import threading
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from trainctl.serving.messages import Request, Response, Shutdown, Status
from trainctl.utils.errors import RunError

_SHUTDOWN_GRACE_SECONDS = 1.5  # an open page polls the status twice a second
_TOKEN_BATCH_SECONDS = 0.04


class ModelClient:
    """A client that sends requests to the model process, and receives its responses and the run's status."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._send_lock = threading.Lock()
        self._request_ids = itertools.count()
        self._receivers: dict[int, Callable[[Response | Shutdown], Any]] = {}  # by request id
        self._status = Status("starting", 0)
        self._shutdown: Shutdown | None = None
        self._last_polled = -float("inf")

    def status(self) -> tuple[Status, str | None]:
        """Return the run's latest status, and the reason for the shutdown if there has been one."""
        self._last_polled = time.monotonic()
        return self._status, self._shutdown.reason if self._shutdown else None

    def send(self, message: object) -> None:
        """Send a message from any thread. It is dropped if the model process has gone."""
        with self._send_lock, suppress(OSError):
            self._connection.send(message)

    def receive_until_shutdown(self) -> None:
        """Dispatch the model process's messages until `Shutdown`, then give open pages time to learn of it."""
        while True:
            message = self._connection.recv()
            if isinstance(message, Shutdown):
                break
            if isinstance(message, Status):
                self._status = message
            elif receiver := self._receivers.get(message.request_id):
                receiver(message)
        self._shutdown = message
        receivers = list(self._receivers.values())
        for receiver in receivers:
            receiver(message)
        if receivers or time.monotonic() - self._last_polled < 2 * _SHUTDOWN_GRACE_SECONDS:
            time.sleep(_SHUTDOWN_GRACE_SECONDS)

    async def request(self, sample: Any, generation: dict[str, Any]) -> AsyncGenerator[list[Response], None]:
        """Send a request, and yield the responses that have come since the last yield. Closing this cancels it.

        It yields at least once a second, even an empty list, so that the caller can notice a client that has left.

        Raises:
            RunError: The model failed on the request, or the server is shutting down.
        """
        request_id = next(self._request_ids)
        inbox = asyncio.Queue[Response | Shutdown]()
        loop = asyncio.get_running_loop()
        self._receivers[request_id] = lambda message: loop.call_soon_threadsafe(inbox.put_nowait, message)
        finished = False
        try:
            if self._shutdown:
                raise RunError(self._shutdown.reason)
            await asyncio.to_thread(self.send, Request(request_id, sample, generation))
            while not finished:
                messages = await _next_messages(inbox)
                responses = [message for message in messages if isinstance(message, Response) and not message.error]
                finished = any(not isinstance(response.value, int) for response in responses)
                yield responses
                if not finished:
                    _raise_for_errors(messages)
        finally:
            del self._receivers[request_id]
            if not finished:
                self.send(Request(request_id))


async def _next_messages(inbox: asyncio.Queue[Response | Shutdown]) -> list[Response | Shutdown]:
    """Wait up to a second for a message, and return all that have come."""
    messages = []
    with suppress(TimeoutError):
        async with asyncio.timeout(1):
            messages.append(await inbox.get())
    if messages and isinstance(messages[0], Response) and isinstance(messages[0].value, int):
        await asyncio.sleep(_TOKEN_BATCH_SECONDS)  # tokens may come faster than a browser can draw them
    return messages + [inbox.get_nowait() for _ in range(inbox.qsize())]


def _raise_for_errors(messages: list[Response | Shutdown]) -> None:
    for message in messages:
        error = message.reason if isinstance(message, Shutdown) else message.error
        if error:
            raise RunError(error)
