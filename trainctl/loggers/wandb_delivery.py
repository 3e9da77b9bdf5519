"""One try at giving an attempt's spool to the `wandb` library. This is the only module that imports it."""

import html
import itertools
import os
import re
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from trainctl.loggers.wandb_spool import Line, Spool, Tail
from trainctl.storage.store import open_store
from trainctl.utils.secrets import redact

_EXIT_CODES = {"finished": 0, "failed": 1, "stopped": 255}  # the last is what W&B itself gives a Ctrl-C
_IMPORT_SECONDS = 300  # from a cluster's network disk
_LEAST_OFFLINE_SECONDS = 30
_SLOWEST_ROWS_PER_SECOND = 100
_SLOWEST_BYTES_PER_SECOND = 5e6


class Trouble(Exception):
    """Its text completes a sentence that starts with 'W&B'."""


class Delivery:
    def __init__(
        self, spool: Spool, attempt: Path, job: Line, tell: Callable[..., None], offline: bool, second: bool = False
    ) -> None:
        self._spool, self._attempt, self._job, self._tell, self._offline = spool, attempt, job, tell, offline
        self._sender = os.getpid()
        self.timeout = max(job["timeout"], _LEAST_OFFLINE_SECONDS * (offline or second))

    def run(self) -> None:
        signal.alarm(_IMPORT_SECONDS)
        import wandb

        self._wandb = wandb
        self._allow()
        settings = wandb.setup().settings
        if settings.mode == "disabled":
            return
        self._offline = self._offline or settings.mode in ("offline", "dryrun")
        self._messages = _Messages()
        wandb.termsetup(wandb.Settings(silent=True), self._messages)
        receipt: Line = self._receipt(settings) | {"attempt": self._attempt.name}
        # `wandb sync` renumbers a resumed record to follow the server's rows, and leaves any other's indices alone.
        # So if it is unknown how far the last try got, all is recorded again, unless the server has rows that we lack.
        whole = self._offline and not receipt["partial"] and (receipt["unsure"] or not receipt["recorded"])
        if whole:
            receipt |= {"recorded": 0, "records": []}
        self._spool.write_receipt(receipt)
        for record in self._spool.unsynced():
            if record.parent.name not in receipt["records"]:  # cut short, replaced, or for another W&B run
                shutil.rmtree(record.parent, ignore_errors=True)

        run = self._open(receipt["target"], resume=not whole)
        # Online the server says what it lacks, be that from a kill, an outage or a time offline.
        first = self._next = receipt["recorded"] if self._offline else run.step
        if not self._offline:
            ours = max((row["index"] + 1 for row in self._spool.rows(self._attempt)), default=0)
            receipt |= {"url": run.url, "partial": receipt["partial"] or first > ours}
        self._spool.write_receipt(receipt | {"unsure": True})
        self._tell(*(["offline"] if self._offline else ["online", run.url]))

        earlier = (row for row in self._spool.rows(self._attempt) if row["index"] >= first)
        while rows := list(itertools.islice(earlier, 1000)):
            self._send(run, rows)
        ending = self._follow(run)
        self._finish(run, ending)

        if self._offline:
            receipt["records"].append(Path(run.dir).parent.name)
        else:
            for record in self._spool.unsynced():  # syncing them now would put an earlier ending over this one
                record.with_suffix(".wandb.synced").touch()
        self._spool.write_receipt(receipt | {"recorded": self._next, "unsure": False})

    def end_helpers(self) -> None:
        """wandb-core would see its parent go, but would then write to folders that the next try is clearing."""
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                child.kill()

    def _allow(self, extra_seconds: float = 0) -> None:
        """Give what comes next its time, after which the kernel ends this process."""
        least = _LEAST_OFFLINE_SECONDS * self._offline
        signal.setitimer(signal.ITIMER_REAL, max(self.timeout, least) + extra_seconds)

    def _receipt(self, settings: Any) -> Line:
        """A resume from a shell without WANDB_PROJECT stays in its project. Another project has nothing yet."""
        old, job = self._spool.receipt(), self._job
        before = old.get("target", {})
        target = {"id": job["id"]} | {
            key: job[key] or before.get(key) or getattr(settings, key) or default
            for key, default in (("project", "trainctl"), ("entity", None))
        }
        if before == target:
            return old
        late = self._spool.jobs()[0]["step"] > 0  # as when the run's folder was lost, and its checkpoints were not
        return {"target": target, "recorded": 0, "records": [], "unsure": False, "partial": late}

    def _open(self, target: Line, resume: bool) -> Any:
        wandb, job = self._wandb, self._job
        if self._offline:  # or the copies of checkpoints would wait for `wandb sync` in this machine's home folder
            os.environ.setdefault("WANDB_DATA_DIR", str(self._spool.folder))
        settings = wandb.Settings(
            console="off",
            silent=True,
            symlink=False,
            use_dot_wandb=False,
            save_code=False,
            program="trainctl",
            init_timeout=self.timeout + 60,  # the alarm comes first
            stop_fn=lambda: self._tell("stop"),
            x_stats_pid=job["pid"],
        )
        try:
            run = wandb.init(
                **target,
                **{key: job[key] or None for key in ("group", "name", "tags", "config")},
                dir=str(self._spool.run),
                mode="offline" if self._offline else "online",
                resume="allow" if resume else None,
                settings=settings,
            )
        except wandb.errors.UsageError as error:
            if "No API key" in str(error):
                raise Trouble("has no login: run `wandb login`, or set WANDB_API_KEY") from error
            raise
        run.define_metric("step", hidden=True)
        run.define_metric("*", step_metric="step")
        return run

    def _follow(self, run: Any) -> Line:
        """Send the attempt's rows as they come. Returns its ending."""
        tail = Tail(self._attempt)
        while True:
            over = not _is_alive(self._job["pid"], self._sender) or self._spool.after(self._attempt).exists()
            lines = list(tail.lines())
            self._send(run, [line for line in lines if "index" in line])
            if ending := next((line["ending"] for line in lines if "ending" in line), None):
                return ending
            if over:
                return {"status": "failed"}
            time.sleep(0.2)

    def _send(self, run: Any, rows: list[Line]) -> None:
        self._allow(len(rows) / _SLOWEST_ROWS_PER_SECOND)
        for row in rows:
            index = max(row["index"], self._next)  # the server is ahead if the run's folder was lost
            run.log(dict(self._values(row)) | {"step": row["step"]}, step=index, commit=True)
            self._next = index + 1
        self._check()

    def _values(self, row: Line) -> Iterator[tuple[str, Any]]:
        for name, value in row["values"].items():
            if not isinstance(value, dict):
                yield name, value
                continue
            key = re.sub(r"\.\.+|[^\w./ -]", "_", name).strip("/")  # W&B makes a file's path of it
            if "text" in value:
                text = html.escape(value["text"]).encode(errors="replace").decode()
                page = f'<meta charset="utf-8"><pre style="white-space: pre-wrap">{text}</pre>'
                yield key, self._wandb.Html(page, inject=False, data_is_not_path=True)
                continue
            with suppress(OSError):  # a picture that was lost must not hold back the metrics
                paths = [str(self._spool.media / Path(file).name) for file in value["images"]]
                captions = (caption or None for caption in value["captions"])
                yield key, [self._wandb.Image(path, caption=each) for path, each in zip(paths, captions, strict=False)]

    def _finish(self, run: Any, ending: Line) -> None:
        self._allow()
        summary = {"status": ending["status"], "stop_reason": ending.get("stop_reason")}
        if best := ending.get("best"):
            summary |= {f"best/{best['metric']}": best["value"], "best/step": best["step"]}
        run.summary.update(summary)
        if self._job["checkpoints"] and ending["status"] == "finished":
            for location in dict.fromkeys(filter(None, (ending["best_checkpoint"], ending["last_checkpoint"]))):
                aliases = [which for which in ("best", "last") if ending[f"{which}_checkpoint"] == location]
                self._upload(run, location, aliases)
        self._allow()
        run.finish(exit_code=_EXIT_CODES[ending["status"]])
        self._check()

    def _upload(self, run: Any, location: str, aliases: list[str]) -> None:
        store, _, name = (location if "://" in location else str(self._spool.run / location)).rpartition("/")
        self._allow(_IMPORT_SECONDS)  # to check it, after fetching it if it is remote
        checkpoint = open_store(store).open(name)
        self._allow(sum(file.stat().st_size for file in checkpoint.path.iterdir()) / _SLOWEST_BYTES_PER_SECOND)
        artifact = self._wandb.Artifact(f"model-{run.id}", type="model", metadata={"step": checkpoint.step})
        # Offline it takes a copy, since training on would remove the checkpoint before it is synced.
        artifact.add_dir(str(checkpoint.path), skip_cache=True, policy="mutable" if self._offline else "immutable")
        run.log_artifact(artifact, aliases=aliases)
        if not self._offline:
            artifact.wait()

    def _check(self) -> None:
        if self._messages.fatal:
            raise Trouble("refused the run's data")


class _Messages:
    """What `wandb` would print. When the server refuses an upload for good, it raises nothing and only says so."""

    fatal = False

    def info(self, text: str) -> None:
        print(redact(text), file=sys.stderr, flush=True)
        self.fatal = self.fatal or "Fatal error" in text

    warning = error = info


def _is_alive(run: int, sender: int) -> bool:
    """The sender gets another parent when the run dies."""
    with suppress(psutil.Error):
        return psutil.Process(sender).ppid() == run
    return False
