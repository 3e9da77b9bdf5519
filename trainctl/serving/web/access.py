"""The checks that an HTTP request must pass before Gradio sees it."""

import asyncio
import base64
import json
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trainctl.config.trust import LOOPBACK
from trainctl.serving.options import PASSWORD_VARIABLE, ServerOptions
from trainctl.serving.web.uploads import Uploads

_ROUTES = {
    "GET": re.compile(
        r"/(|status|config/?|theme\.css|favicon\.ico|manifest\.json|(assets|static|svelte)(/[\w-][\w.-]*)+"
        r"|gradio_api/(info/?|app_id|queue/data|upload_progress|heartbeat/\w+))"
    ),
    "POST": re.compile(r"/(withdraw|gradio_api/(queue/join|cancel|reset|upload))"),
}
_FILE_PREFIX = "/gradio_api/file="
_UPLOAD_PATH = "/gradio_api/upload"
_SUBMIT_PATH = "/gradio_api/queue/join"
_MAX_JSON_BYTES = 256_000
_MULTIPART_OVERHEAD_BYTES = 4096
_SECURITY_HEADERS = [
    # The browser itself then refuses anything from another host, whatever a release of Gradio asks for.
    (b"content-security-policy", b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"),
    (b"x-content-type-options", b"nosniff"),
]


class _HTTPError(Exception):
    """A refused request, with the status code and the message to respond with."""

    def __init__(self, status: int, reason: str) -> None:
        self.status = status
        self.reason = reason


class AccessMiddleware:
    """ASGI middleware that checks a request's origin, password, route, size and the files that it names.

    Gradio has many more routes than this page needs, so only those in `_ROUTES` and the uploaded files are served.
    `submission_fault` says what is wrong with the JSON that submits the form, if anything.
    """

    def __init__(
        self,
        app: ASGIApp,
        options: ServerOptions,
        password: str,
        uploads: Uploads,
        submission_fault: Callable[[Any], str | None],
    ) -> None:
        self._app = app
        self._options = options
        self._uploads = uploads
        self._submission_fault = submission_fault
        self._password = password.encode(errors="surrogateescape")
        self._active_uploads = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), *_SECURITY_HEADERS]}
            await send(message)

        try:
            await self._authorize(Headers(scope=scope), scope["method"])
            self._check_route(scope)
            if scope["method"] != "POST":
                await self._app(scope, receive, send_with_headers)
            elif scope["path"] == _UPLOAD_PATH:
                await self._forward_upload(scope, receive, send_with_headers)
            else:
                await self._app(scope, await self._checked_json(scope, receive), send_with_headers)
        except _HTTPError as error:
            challenge = {"www-authenticate": 'Basic realm="trainctl", charset="UTF-8"'} if error.status == 401 else {}
            await JSONResponse({"detail": error.reason}, error.status, challenge)(scope, receive, send_with_headers)
        except ClientDisconnect:
            pass

    async def _authorize(self, headers: Headers, method: str) -> None:
        """Refuse a cross-site POST, and a wrong password or, where there is none, a host that is not loopback."""
        if method == "POST" and headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise _HTTPError(403, "Other sites may not use this page.")
        host = re.sub(r":\d+$", "", headers.get("host", "")).strip("[]").lower()
        if self._password:
            password = b""
            with suppress(ValueError):
                password = base64.b64decode(headers.get("authorization", "").partition(" ")[2]).partition(b":")[2]
            if not secrets.compare_digest(password, self._password):
                await asyncio.sleep(1 if password else 0)  # with the limit on connections, this slows guessing
                raise _HTTPError(401, "The page needs its password, with any user name.")
        elif self._options.require_password and host not in LOOPBACK:
            # Any site can point its own name at the loopback address, and so reach it through a user's browser.
            raise _HTTPError(403, f"Open the page as localhost. Behind a proxy, start it with {PASSWORD_VARIABLE} set.")

    def _check_route(self, scope: Scope) -> None:
        """Refuse any route that the page does not need."""
        path = scope["path"]
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        if (
            method == "GET"
            and path.startswith(_FILE_PREFIX)
            and self._uploads.contains(path.removeprefix(_FILE_PREFIX))
        ):
            return
        has_deep_link = "deep_link" in Request(scope).query_params  # which would read a file
        if has_deep_link or method not in _ROUTES or not _ROUTES[method].fullmatch(path):
            raise _HTTPError(404, "Not found.")

    async def _forward_upload(self, scope: Scope, receive: Receive, send: Send) -> None:
        too_big = f"The file is larger than the limit of {self._options.max_upload_mb:g} MB."
        _require_length(scope, self._uploads.max_bytes + _MULTIPART_OVERHEAD_BYTES, too_big)
        if self._active_uploads >= self._options.max_queue:
            raise _HTTPError(503, "Too many uploads are under way. Try again in a moment.")
        self._active_uploads += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._active_uploads -= 1
            await asyncio.to_thread(self._uploads.clean_up)

    async def _checked_json(self, scope: Scope, receive: Receive) -> Receive:
        """Check a JSON body's shape and that it names only uploaded files, and return a `receive` that replays it.

        Gradio would fetch any URL that stands where it expects a file.
        """
        _require_length(scope, _MAX_JSON_BYTES, "The request is too long.")
        body = await Request(scope, receive).body()
        try:
            parsed = json.loads(body)
            paths = list(_paths(parsed))
        except (ValueError, RecursionError):
            raise _HTTPError(400, "The request is not JSON.") from None
        if not all(map(self._uploads.contains, paths)):
            raise _HTTPError(400, "The page takes uploaded files only, not a path or a URL.")
        if scope["path"] == _SUBMIT_PATH and (fault := self._submission_fault(parsed)):
            raise _HTTPError(400, fault)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return replay


def _require_length(scope: Scope, max_bytes: int, too_big: str) -> None:
    """Refuse a body that declares no length or too large a one. Uvicorn holds a body to its declared length."""
    headers = Headers(scope=scope)
    length = headers.get("content-length", "")
    if not length.isdecimal() or "transfer-encoding" in headers:
        raise _HTTPError(411, "The request must give its length.")
    if int(length) > max_bytes:
        raise _HTTPError(413, too_big)


def _paths(node: Any) -> Iterator[Any]:
    """Yield the value of every "path" key in parsed JSON."""
    if isinstance(node, dict):
        if "path" in node:
            yield node["path"]
        for value in node.values():
            yield from _paths(value)
    elif isinstance(node, list):
        for item in node:
            yield from _paths(item)
