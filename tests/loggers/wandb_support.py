"""Reading back what the real `wandb` recorded, and a stand-in for its server on loopback."""

import gzip
import json
import os
import re
import struct
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

WANDB = "+logger=[wandb]"
_BLOCK = 32_768
_CHUNK_HEADER = 7


def records(path):
    """A .wandb file is a LevelDB log of protobuf records, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = Path(path).read_bytes()
    at = 7
    record = b""
    while at + _CHUNK_HEADER <= len(data):
        room = _BLOCK - at % _BLOCK
        if room < _CHUNK_HEADER:
            at += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record += data[at + _CHUNK_HEADER : at + _CHUNK_HEADER + length]
        at += _CHUNK_HEADER + length
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(record)
            record = b""


@dataclass
class Recorded:
    """One offline record."""

    folder: Path
    run: object = None
    exit_code: int | None = None
    rows: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    axes: dict = field(default_factory=dict)
    artifacts: list = field(default_factory=list)

    @property
    def config(self):
        return _items(self.run.config.update)


def recorded(run):
    """A run's offline records, oldest first."""
    found = []
    for path in Path(run, "wandb").glob("offline-run-*/*.wandb"):
        each = Recorded(path.parent)
        found.append(each)
        for record in records(path):
            match record.WhichOneof("record_type"):
                case "run":
                    each.run = each.run or record.run
                case "history":
                    each.rows.append(_items(record.history.item) | {"_step": record.history.step.num})
                case "summary":
                    each.summary |= _items(record.summary.update)
                case "metric":
                    each.axes[record.metric.glob_name or record.metric.name] = record.metric.step_metric
                case "artifact":
                    each.artifacts.append(record.artifact)
                case "exit":
                    each.exit_code = record.exit.exit_code
    found = [each for each in found if each.run]  # a kill can leave an empty record
    return sorted(found, key=lambda each: each.run.start_time.ToNanoseconds())


def points(rows, name):
    return [(row["step"], row[name]) for row in rows if name in row]


def _items(items):
    found = {}
    for item in items:
        *parents, last = item.nested_key or [item.key]
        node = found
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = json.loads(item.value_json)
    return found


class Server(ThreadingHTTPServer):
    """Keeps one run's history, with one row for each `_step`. `answer` may be "hang" or an HTTP status."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lines = []
        self.ids = set()
        self.exit_codes = []
        self.answer = None
        self.stopped = False
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @property
    def rows(self):
        return list({row["_step"]: row for row in map(json.loads, self.lines)}.values())

    def close(self):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients are killed in the middle of requests."""

    def sync(self, command):
        """Run a `wandb sync` command as trainctl printed it."""
        assert os.environ["WANDB_BASE_URL"] == self.url
        command = [sys.executable, "-P", "-m", *command.split()]
        done = subprocess.run(command, capture_output=True, text=True, timeout=240, stdin=subprocess.DEVNULL)
        assert done.returncode == 0 and "ERROR" not in done.stderr, done.stderr

    def stream(self, body):
        if history := body.get("files", {}).get("wandb-history.jsonl"):
            self.lines[history["offset"] : history["offset"] + len(history["content"])] = history["content"]
        if body.get("complete"):
            self.exit_codes.append(body.get("exitcode", 0))
        return {"exitcode": None, "limits": {}, "stopped": self.stopped}

    def query(self, name, variables):
        project = {"id": "p", "name": variables.get("project"), "entity": {"id": "e", "name": "someone"}}
        if name == "UpsertBucket":
            self.ids.add(variables["name"]) if variables.get("name") else None
            bucket = {"id": "b", "name": variables.get("name"), "project": project, "historyLineCount": len(self.lines)}
            return {"upsertBucket": {"bucket": bucket, "inserted": False, "serverSettings": {"serverMessages": []}}}
        if name == "RunResumeStatus" and variables["name"] in self.ids:
            bucket = {"id": "b", "name": variables["name"], "wandbConfig": '{"t": 1}', "config": "{}"}
            bucket |= {"historyLineCount": len(self.lines), "historyTail": json.dumps(self.lines[-1:])}
            bucket |= {"logLineCount": 0, "eventsLineCount": 0, "eventsTail": "[]", "summaryMetrics": "{}"}
            return {"model": project | {"bucket": bucket}}
        if name == "RunStoppedStatus":
            return {"project": {"run": {"stopped": self.stopped}}}
        if name == "CreateRunFiles":
            files = [{"name": file, "uploadUrl": f"{self.url}/upload"} for file in variables["files"]]
            return {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": files}}
        return {
            "viewer": {"id": "u", "entity": "someone", "username": "someone", "flags": "{}", "teams": {"edges": []}}
        }


class _Handler(BaseHTTPRequestHandler):
    """Answers for `Server`."""

    def do_POST(self):
        server = self.server
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if server.answer == "hang":
            server.closed.wait()
            return
        data = gzip.decompress(data) if self.headers.get("Content-Encoding") == "gzip" else data
        reply = {}
        if server.answer:
            reply = {"errors": [{"message": "refused"}]}
        elif self.path.endswith("/file_stream"):
            reply = server.stream(json.loads(data))
        elif self.path == "/graphql":
            body = json.loads(data)
            name = re.search(r"(?:query|mutation)\s*(\w*)", body["query"])[1]
            reply = {"data": server.query(name, body.get("variables") or {})}
        self.send_response(server.answer or 200)
        self.send_header("Content-Type", "application/json")
        text = json.dumps(reply).encode()
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_PUT = do_POST

    def log_message(self, *arguments):
        pass
