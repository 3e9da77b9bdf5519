"""Logging to Weights & Biases, with a fallback to its offline mode."""

import html
import os
import re
import time
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL.Image import Image

from trainctl.core.duration import Duration
from trainctl.core.hooks import Logger
from trainctl.loggers.remote import check_timeout, is_copy, longest_wait, path_safe, run_name, sweep_name
from trainctl.loggers.viewing import wandb_sync_command
from trainctl.loggers.wandb import records
from trainctl.loggers.wandb.client import FLUSH_SECONDS, Client
from trainctl.storage.files import cause, sync
from trainctl.storage.run import read_summary
from trainctl.storage.store import open_store
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log
from trainctl.utils.secrets import redact
from trainctl.utils.tree import map_leaves

_EXIT_CODES = {"finished": 0, "failed": 1, "stopped": 255}  # W&B itself gives 255 to a Ctrl-C
_MAX_FALLBACKS = 3
_UNFLUSHED_SECONDS = 1  # wandb-core may not have written newer rows to disk
_SLOWEST_BYTES_PER_SECOND = 5e6


class WandbLogger(Logger):
    """A logger that keeps one W&B run for a run's folder, however often it is resumed.

    The W&B run's id is the `run_id` in `summary.json`, so a resumed or moved folder keeps its run. A branch, or a copy
    that is resumed while the original is in place, starts a new one. A sweep's trials form one group.

    The summary has `status`, `best/step` and the best score. The exit code is 0 for a finished run, 1 for a failed one
    and 255 after a stop signal. W&B's Stop button saves and stops the run. Uploaded checkpoints form the artifact
    `model-ID`, with the aliases `best` and `last`.

    If W&B fails or hangs during the run, the logger warns and continues in a new offline record. The fourth failure
    turns it off. A wait lasts at most `timeout`, plus a second for every 5 MB of a checkpoint. It is at most 10 seconds
    once the run is stopping, and half of `distributed.timeout` with several ranks.

    The console and the command line are not recorded, since they may hold secrets. `WANDB_RUN_GROUP`, `WANDB_NAME`,
    `WANDB_TAGS` and `WANDB_MODE` apply. `WANDB_DIR` and `WANDB_RUN_ID` are ignored, and `WANDB_ERROR_REPORTING` is
    false unless you set it.

    Args:
        project: The W&B project. By default `WANDB_PROJECT`, else "trainctl".
        entity: A user or a team. By default `WANDB_ENTITY`, else the login's default.
        group: By default `WANDB_RUN_GROUP`, else the sweep's folder.
        name: By default `WANDB_NAME`, else the run's folder.
        tags: Tags to add to the job's `tags`. By default `WANDB_TAGS`.
        config: More values to record beside the job's config.
        offline: Only record the run, for `wandb sync`.
        checkpoints: Upload a finished run's best and last checkpoints as artifacts.
        timeout: How long W&B may take to answer before the run is recorded offline instead.
    """

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        group: str | None = None,
        name: str | None = None,
        tags: Sequence[str] = (),
        config: dict[str, Any] | None = None,
        offline: bool = False,
        checkpoints: bool = False,
        timeout: Duration | str = "1min",
    ) -> None:
        self.check_config(project=project, tags=tags, timeout=timeout)
        self.project = project
        self.entity = entity
        self.group = group
        self.name = name
        self.tags = list(tags)
        self.config = config or {}
        self.offline = offline
        self.checkpoints = checkpoints
        self.timeout = Duration.parse(timeout)

    @staticmethod
    def check_config(project: Any = None, tags: Any = (), timeout: Any = "1min", **_: Any) -> None:
        """Raise `InputError` for values that W&B would refuse only once training had begun."""
        if project is not None and not re.fullmatch(r"[^/\\#?%:]{1,128}", str(project)):
            raise InputError(
                f"'logger.wandb.project' is '{project}', but takes 1 to 128 characters and none of / \\ # ? % :. "
                "A team goes in 'logger.wandb.entity'."
            )
        if isinstance(tags, str) or not all(0 < len(str(tag)) <= 64 for tag in tags):
            raise InputError(
                "'logger.wandb.tags' must be a list, such as [baseline,small], of 1 to 64 characters each."
            )
        check_timeout(timeout, "logger.wandb.timeout")

    def start(self, folder: Path, config: dict[str, Any], step: int) -> None:
        self._folder = folder.absolute()
        self._client = Client(self.timeout.value)
        self._fallbacks = 0
        self._recent: deque[tuple[float, Callable[[], None]]] = deque()  # rows to log again if wandb-core dies
        if os.environ.get("WANDB_MODE") == "disabled":
            return
        self._client.max_seconds = longest_wait(config)
        self._arguments = self._init_arguments(config)
        try:
            self._open(self.offline)
        except Exception as error:
            self._fall_back(error)
            return
        if run := self._client.run:
            offline = f"W&B records this run offline. {self._sync_hint()}"
            log.info(offline if run.offline else f"W&B: {run.url}")

    def log(self, metrics: dict[str, float], step: int) -> None:
        values = {name: value if type(value) is int else float(value) for name, value in metrics.items()}
        self._log(lambda wandb: values, step)

    def log_images(self, name: str, images: Sequence[Image], captions: Sequence[str], step: int) -> None:
        def row(wandb: Any) -> dict[str, Any]:
            media = []
            for image, caption in zip(images, captions, strict=False):
                savable = image if image.mode in ("L", "RGB", "RGBA") else image.convert("RGB")
                media.append(wandb.Image(savable, caption=redact(caption) or None))
            return {path_safe(name): media}

        if images:
            self._log(row, step)

    def log_text(self, name: str, text: str, step: int) -> None:
        escaped = html.escape(redact(text)).encode(errors="replace").decode()
        page = f'<meta charset="utf-8"><pre style="white-space: pre-wrap">{escaped}</pre>'
        key = path_safe(f"{name}/text")
        self._log(lambda wandb: {key: wandb.Html(page, inject=False, data_is_not_path=True)}, step)

    def flush(self) -> None:
        if self._client.run:
            time.sleep(2.5 * FLUSH_SECONDS)  # wandb has no call that flushes its record
            with suppress(OSError):
                sync(Path(self._client.run.settings.sync_file))

    def close(self, status: str) -> None:
        self._client.urgent = status != "finished"
        while self._client.run:
            try:
                self._finish(status)
                self._client.close()
            except Exception as error:
                self._fall_back(error)

    def _init_arguments(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments of `wandb.init` that describe the run, with secrets redacted."""
        folder = self._folder
        summary = read_summary(folder) or {}
        run_id = summary.get("run_id") or uuid.uuid4().hex[:12]
        previous = records.read_identity(folder)
        if is_copy(folder, Path(previous.get("folder", folder)), run_id):
            previous["id"] = uuid.uuid4().hex[:12]  # a copy must not write into the original's W&B run
            with suppress(OSError):
                for record in records.unsynced(folder):
                    records.mark_synced(record)
        own_tags = self.tags or os.environ.get("WANDB_TAGS", "").split(",")
        tags = dict.fromkeys(tag for tag in (*config.get("tags", ()), *own_tags) if tag)
        origin = {"branched_from": summary["branched_from"]} if summary.get("branched_from") else {}
        arguments = {
            "id": previous.get("id", run_id),
            # A resume from a shell without WANDB_PROJECT stays in its project.
            "project": self.project or previous.get("project"),
            "entity": self.entity or previous.get("entity"),
            "group": self.group or os.environ.get("WANDB_RUN_GROUP") or sweep_name(folder, config),
            "name": run_name(folder, config, self.name or os.environ.get("WANDB_NAME")),
            "tags": list(tags) or None,
            "notes": config.get("note"),
            "config": config | origin | self.config,
        }
        return map_leaves(lambda leaf: redact(leaf) if isinstance(leaf, str) else leaf, arguments)

    def _open(self, offline: bool) -> None:
        identity = records.read_identity(self._folder) | {"id": self._arguments["id"], "folder": str(self._folder)}
        records.write_identity(self._folder, identity)
        self._client.open(offline, dir=str(self._folder), **self._arguments)
        if run := self._client.run:
            identity |= {"project": run.project, "entity": run.entity or None}
            if not run.offline:
                identity["url"] = run.url
            records.write_identity(self._folder, identity)

    def _log(self, row: Callable[[Any], dict[str, Any]], step: int) -> None:
        """Log the values that `row(wandb)` makes. It may be called twice, since media belong to one `wandb.Run`."""

        def send() -> None:
            import wandb

            # W&B drops a row whose `step=` goes back, as ours does after a resume. So the row gets none, and an empty
            # one moves W&B's own counter forward where it can, for the sliders of media panels.
            run = self._client.run
            if step > run.step:
                run.log({}, step=step, commit=False)
            run.log(row(wandb) | {"step": step})

        if not self._client.run:
            return
        now = time.monotonic()
        self._recent.append((now, send))
        try:
            self._client.call(send)
        except Exception as error:
            self._fall_back(error)
        while self._recent[0][0] < now - _UNFLUSHED_SECONDS:
            self._recent.popleft()

    def _fall_back(self, error: Exception) -> None:
        """Continue in a new offline record, starting with the rows that the old record may lack."""
        self._client.close()
        self._fallbacks += 1
        if self._fallbacks > _MAX_FALLBACKS:
            log.warning(f"W&B failed again ({cause(error)}), and gets no more of this run. Training is not affected.")
            return
        try:
            self._open(offline=True)
            self._client.call(self._log_recent_rows)
        except Exception as next_error:
            self._fall_back(next_error)
            return
        hint = self._sync_hint()
        log.warning(f"W&B failed: {cause(error)}. Training is not affected, and the run is recorded offline. {hint}")

    def _log_recent_rows(self) -> None:
        for _, send in list(self._recent):
            with suppress(Exception):  # a row that wandb cannot take must not hold back the others
                send()

    def _finish(self, status: str) -> None:
        run = self._client.run
        summary = read_summary(self._folder) or {}
        ending = {"status": status, "stop_reason": summary.get("stop_reason")}
        if best := summary.get("best"):
            ending |= {f"best/{best['metric']}": best["value"], "best/step": best["step"]}
        self._client.call(lambda: run.summary.update(ending))
        if self.checkpoints and status == "finished":
            aliases: dict[str, list[str]] = {}
            for alias in ("best", "last"):
                if location := summary.get(f"{alias}_checkpoint"):
                    aliases.setdefault(location, []).append(alias)
            for location in aliases:
                self._upload(location, aliases[location])
        record = Path(run.settings.sync_file)
        offline = run.offline
        self._client.call(lambda: run.finish(exit_code=_EXIT_CODES[status]))
        # If earlier records are still to be synced, this one must follow them again, or theirs would be the ending.
        if not offline and records.unsynced(self._folder) == [record]:
            records.mark_synced(record)

    def _upload(self, location: str, aliases: list[str]) -> None:
        import wandb

        run = self._client.run
        store, _, name = (location if "://" in location else str(self._folder / location)).rpartition("/")
        checkpoint = open_store(store).open(name)
        size = sum(file.stat().st_size for file in checkpoint.path.iterdir())

        def upload() -> None:
            artifact = wandb.Artifact(f"model-{run.id}", type="model", metadata={"step": checkpoint.step})
            # Offline it takes a copy, since training on would remove the checkpoint before it is synced.
            artifact.add_dir(str(checkpoint.path), skip_cache=True, policy="mutable" if run.offline else "immutable")
            run.log_artifact(artifact, aliases=aliases)
            if not run.offline:
                artifact.wait()

        # By default the copy would wait for `wandb sync` in this machine's home folder.
        staging = str(self._folder / "wandb")
        os.environ.setdefault("WANDB_DATA_DIR", staging)
        try:
            self._client.call(upload, self._client.seconds + size / _SLOWEST_BYTES_PER_SECOND)
        finally:
            if os.environ["WANDB_DATA_DIR"] == staging:
                del os.environ["WANDB_DATA_DIR"]

    def _sync_hint(self) -> str:
        return f"To upload it:\n  {wandb_sync_command(self._folder)}"
