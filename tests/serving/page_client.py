"""An HTTP client that uses the page as the page's own script does."""

import json
import re
import secrets
import time
from contextlib import contextmanager
from pathlib import Path

import httpx


def address(process):
    """That of the page of a training process."""
    process.until(lambda: "The page is at" in process.err, timeout=300)
    return re.search(r"The page is at (\S+)", process.err)[1]


def printed(server, count=1):
    server.until(lambda: len(server._out.read_text().splitlines()) >= count, timeout=300)
    return server._out.read_text().split()


class PageClient:
    """A user of the page, without a browser."""

    def __init__(self, url, password=None, fn_index=1):
        self.fn_index = fn_index
        auth = password and ("anyone", password)
        self.http = httpx.Client(base_url=url, auth=auth, timeout=120, trust_env=False)

    def status(self):
        return self.http.get("status").json()

    def upload(self, content, name="photo.png"):
        content = content if isinstance(content, bytes) else Path(content).read_bytes()
        response = self.http.post("gradio_api/upload", files={"files": (name, content)})
        return file_at(response.raise_for_status().json()[0])

    def join(self, *values):
        session = secrets.token_hex(6)
        return session, self.http.post(
            "gradio_api/queue/join",
            json={"data": [*values, session], "fn_index": self.fn_index, "session_hash": session},
        )

    @contextmanager
    def events(self, session):
        """Leaving this is leaving the page."""
        with self.http.stream("GET", "gradio_api/queue/data", params={"session_hash": session}) as stream:
            events = _events(stream)  # held here, since collecting it would close the stream
            yield events

    def outcome(self, session):
        """Return the output and the note below it."""
        with self.events(session) as events:
            last = next(event for event in events if event["msg"] == "process_completed")
        assert last["success"], last
        return shown(last)

    def request(self, *values):
        session, response = self.join(*values)
        response.raise_for_status()
        return self.outcome(session)


def shown(event):
    (update,) = event["output"]["data"]
    return update["answer"], update["note"]


def _events(stream):
    deadline = time.monotonic() + 90  # heartbeats keep the client's own timeout from ever passing
    for line in stream.iter_lines():
        assert time.monotonic() < deadline, line
        if line.startswith("data:"):
            yield json.loads(line[5:])


def file_at(path):
    return {"path": str(path), "meta": {"_type": "gradio.FileData"}}
