"""What a request must pass before Gradio sees it. Gradio has many more routes than this page needs."""

import asyncio
import base64
import json
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trainctl.config.trust import LOOPBACK
from trainctl.serving.options import PASSWORD, Options
from trainctl.serving.web.uploads import Uploads

_ROUTES = {
    "GET": re.compile(
        r"/(|status|config/?|theme\.css|favicon\.ico|manifest\.json|(assets|static|svelte)(/[\w-][\w.-]*)+"
        r"|gradio_api/(info/?|app_id|queue/data|upload_progress|heartbeat/\w+))"
    ),
    "POST": re.compile(r"/(withdraw|gradio_api/(queue/join|cancel|reset|upload))"),
}
_FILE, _UPLOAD = "/gradio_api/file=", "/gradio_api/upload"
_MAX_JSON = 256_000
_ENVELOPE = 4096  # of a multipart body
_HEADERS = [
    # The browser itself then refuses anything from another host, whatever a release of Gradio asks for.
    (b"content-security-policy", b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"),
    (b"x-content-type-options", b"nosniff"),
]


class _Refusal(Exception):
    def __init__(self, status: int, reason: str) -> None:
        self.status, self.reason = status, reason


class AccessMiddleware:
    def __init__(self, app: ASGIApp, options: Options, password: str, uploads: Uploads) -> None:
        self._app, self._options, self._uploads = app, options, uploads
        self._password = password.encode(errors="surrogateescape")
        self._uploading = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), *_HEADERS]}
            await send(message)

        try:
            await self._admit(Headers(scope=scope), scope["method"])
            self._route(scope)
            if scope["method"] != "POST":
                await self._app(scope, receive, send_with_headers)
            elif scope["path"] == _UPLOAD:
                await self._upload(scope, receive, send_with_headers)
            else:
                await self._app(scope, await self._checked_json(scope, receive), send_with_headers)
        except _Refusal as refusal:
            challenge = {"www-authenticate": 'Basic realm="trainctl", charset="UTF-8"'} if refusal.status == 401 else {}
            await JSONResponse({"detail": refusal.reason}, refusal.status, challenge)(scope, receive, send_with_headers)
        except ClientDisconnect:
            pass

    async def _admit(self, headers: Headers, method: str) -> None:
        if method == "POST" and headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise _Refusal(403, "Other sites may not use this page.")
        host = re.sub(r":\d+$", "", headers.get("host", "")).strip("[]").lower()
        if self._password:
            given = b""
            with suppress(ValueError):
                given = base64.b64decode(headers.get("authorization", "").partition(" ")[2]).partition(b":")[2]
            if not secrets.compare_digest(given, self._password):
                await asyncio.sleep(1 if given else 0)  # with the bound on connections, this slows guessing
                raise _Refusal(401, "The page needs its password, with any user name.")
        elif self._options.require_password and host not in LOOPBACK:
            # Any site can point its own name at the loopback address, and so reach it through a visitor's browser.
            raise _Refusal(403, f"Open the page as localhost. Behind a proxy, start it with {PASSWORD} set.")

    def _route(self, scope: Scope) -> None:
        path, method = scope["path"], "GET" if scope["method"] == "HEAD" else scope["method"]
        if method == "GET" and path.startswith(_FILE) and self._uploads.holds(path.removeprefix(_FILE)):
            return
        linked = "deep_link" in Request(scope).query_params  # which would read a file
        if linked or method not in _ROUTES or not _ROUTES[method].fullmatch(path):
            raise _Refusal(404, "Not found.")

    async def _upload(self, scope: Scope, receive: Receive, send: Send) -> None:
        too_big = f"The file is larger than the limit of {self._options.max_upload_mb:g} MB."
        _require_length(scope, self._uploads.max_bytes + _ENVELOPE, too_big)
        if self._uploading >= self._options.max_queue:
            raise _Refusal(503, "Too many uploads are under way. Try again in a moment.")
        self._uploading += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._uploading -= 1
            await asyncio.to_thread(self._uploads.tidy)

    async def _checked_json(self, scope: Scope, receive: Receive) -> Receive:
        """Gradio would fetch any URL that stands where it expects a file."""
        _require_length(scope, _MAX_JSON, "The request is too long.")
        body = await Request(scope, receive).body()
        try:
            paths = list(_paths(json.loads(body)))
        except (ValueError, RecursionError):
            raise _Refusal(400, "The request is not JSON.") from None
        if not all(map(self._uploads.holds, paths)):
            raise _Refusal(400, "The page takes uploaded files only, not a path or a URL.")
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return replay


def _require_length(scope: Scope, most: int, too_big: str) -> None:
    """The server holds a body to the length that it declares."""
    headers = Headers(scope=scope)
    if not (length := headers.get("content-length", "")).isdecimal() or "transfer-encoding" in headers:
        raise _Refusal(411, "The request must give its length.")
    if int(length) > most:
        raise _Refusal(413, too_big)


def _paths(node: Any) -> Iterator[Any]:
    if isinstance(node, dict) and "path" in node:
        yield node["path"]
    for item in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _paths(item)
