import os
import threading
from functools import partial
from http.server import ThreadingHTTPServer

import pytest

from tests.shards.support import Handler
from trainctl.data.shards import source


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    """No waits between retries, and none of this machine's credentials, proxies or limits."""
    monkeypatch.setattr("trainctl.storage.files.FIRST_RETRY_SECONDS", 0)
    monkeypatch.setattr("trainctl.data.shards.cache._RESERVE", 0)
    monkeypatch.setattr("trainctl.data.shards.order._FEWEST_PIECES_IN_WINDOW", 1)  # a few of the tiny images to a piece
    monkeypatch.setattr("fsspec.config.conf", {})
    monkeypatch.setattr(source, "_file_systems", {})
    monkeypatch.setattr("trainctl.utils.secrets._references", {})
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_", "TRAINCTL_SHARD")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    yield
    for name in [name for name in os.environ if name.startswith("TRAINCTL_SECRET_")]:
        del os.environ[name]


@pytest.fixture
def web(project):
    """A web server for the project's folder, on loopback. `Handler` names its settings."""
    pytest.importorskip("aiohttp")
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=project))
    server.socket.listen(128)  # with the usual queue of 5, a burst of requests waits for a second
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.sent, server.failures, server.ranges, server.dates = [], [], True, True
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
