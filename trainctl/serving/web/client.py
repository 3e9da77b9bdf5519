"""The model's process, as the page's process sees it."""

import asyncio
import itertools
import threading
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from trainctl.serving.messages import Closing, Request, Response, Status
from trainctl.utils.errors import RunError

_FAREWELL_SECONDS = 1.5  # an open page asks for the status twice a second
_GATHER_SECONDS = 0.04


class ModelClient:
    def __init__(self, link: Connection) -> None:
        self._link, self._lock, self._numbers = link, threading.Lock(), itertools.count()
        self._waiting: dict[int, Callable[[Response | Closing], Any]] = {}
        self._status = Status("starting", 0)
        self._closing: Closing | None = None
        self._visited = -float("inf")

    def status(self) -> tuple[Status, str | None]:
        """With it, why the page has closed, if it has."""
        self._visited = time.monotonic()
        return self._status, self._closing.reason if self._closing else None

    def send(self, message: object) -> None:
        with self._lock, suppress(OSError):
            self._link.send(message)

    def listen(self) -> None:
        """Hand each reply to whoever asked, until the model's process says goodbye and the visitors know it."""
        while not isinstance(message := self._link.recv(), Closing):
            if isinstance(message, Status):
                self._status = message
            elif deliver := self._waiting.get(message.number):
                deliver(message)
        self._closing, waiting = message, list(self._waiting.values())
        for deliver in waiting:
            deliver(message)
        if waiting or time.monotonic() - self._visited < 2 * _FAREWELL_SECONDS:
            time.sleep(_FAREWELL_SECONDS)

    async def ask(self, sample: Any, generation: dict[str, Any]) -> AsyncGenerator[list[Response], None]:
        """The replies that have come since the last yield. Every second there is one, so a visitor can be missed."""
        number, inbox, finished = next(self._numbers), asyncio.Queue[Response | Closing](), False
        loop = asyncio.get_running_loop()
        self._waiting[number] = lambda reply: loop.call_soon_threadsafe(inbox.put_nowait, reply)
        try:
            if self._closing:
                raise RunError(self._closing.reason)
            await asyncio.to_thread(self.send, Request(number, sample, generation))
            while not finished:
                replies = []
                with suppress(TimeoutError):
                    async with asyncio.timeout(1):
                        replies.append(await inbox.get())
                if replies and isinstance(getattr(replies[0], "value", None), int):
                    await asyncio.sleep(_GATHER_SECONDS)  # tokens may come faster than a browser can draw them
                replies += [inbox.get_nowait() for _ in range(inbox.qsize())]
                sound = [reply for reply in replies if isinstance(reply, Response) and not reply.error]
                finished = any(not isinstance(reply.value, int) for reply in sound)
                yield sound
                for reply in replies if not finished else ():
                    if why := reply.reason if isinstance(reply, Closing) else reply.error:
                        raise RunError(why)
        finally:
            del self._waiting[number]
            if not finished:
                self.send(Request(number))
