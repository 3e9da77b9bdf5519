"""Writing checkpoints in the background, and removing those that are no longer needed."""

import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from trainctl.core.settings import Checkpointing
from trainctl.distributed.strategy import Strategy
from trainctl.engine.checkpoint.state import Files
from trainctl.engine.run_context import RunContext
from trainctl.storage.checkpoint import seal
from trainctl.storage.files import cause, retrying
from trainctl.storage.store import checkpoint_name, step_of
from trainctl.utils.errors import RunError
from trainctl.utils.messages import FILE_ONLY, log


class AsyncCheckpointWriter:
    """One save is in flight at a time, so memory holds at most one copy of the state."""

    def __init__(self, context: RunContext, settings: Checkpointing, strategy: Strategy) -> None:
        self._session, self._store, self._settings, self._strategy = context, context.store, settings, strategy
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="trainctl-checkpoint")
        self._saving: Future[None] | None = None
        self._surveys: dict[str, tuple[str | None, bool]] = {}  # each would be a request to a remote store

    def submit(self, files: Files, name: str, ranked: list[int], summary: dict[str, Any]) -> None:
        """`ranked` are the steps to keep for their score, best first. `summary` is recorded once the save is safe."""
        staged = self._write_shards(files, name) if self._strategy.sharded else None
        if self._strategy.rank == 0:
            self._saving = self._thread.submit(self._save, files, staged, name, ranked, summary)

    def prepare(self, work: Callable[[], None]) -> None:
        """Do `work` in the background, before the first save."""
        self._saving = self._thread.submit(work)

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        if self._saving is not None and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _write_shards(self, files: Files, name: str) -> Path:
        strategy, where = self._strategy, self._store.where(name)
        staging = partial(self._store.staging, name, self._session.folder)
        staged = strategy.run_on_rank_zero(lambda: retrying(staging, where, self._settings.retries))
        try:
            retrying(partial(files.write, staged), where, self._settings.retries)
            failure = None
        except RunError as error:
            failure = str(error)
        if failures := [text for text in strategy.gather(failure) if text]:
            shutil.rmtree(staged, ignore_errors=True)
            raise RunError(failures[0])
        return staged

    def _save(self, files: Files, staged: Path | None, name: str, ranked: list[int], summary: dict[str, Any]) -> None:
        store, context = self._store, self._session

        def attempt() -> None:
            folder = staged or store.staging(name, context.folder)
            try:
                if staged is None:
                    files.write(folder)
                store.share_unchanged(folder)
                seal(folder, context.run_id)
                store.publish(folder, name)
            finally:
                if staged is None:
                    shutil.rmtree(folder, ignore_errors=True)

        def make_room() -> None:
            store.require_own()
            if name in store.names() and not self._is_own(name):
                store.move_aside(name)
            self._surveys.pop(name, None)

        try:
            retrying(make_room, store.where(name), self._settings.retries)
            retrying(attempt, store.where(name), self._settings.retries)
        finally:
            if staged:
                shutil.rmtree(staged, ignore_errors=True)
        store.damaged.discard(name)
        log.info(f"Saved {store.where(name)}", extra=FILE_ONLY)
        context.update(**summary, **context.checkpoints(name, ranked))
        self.tidy(name, ranked)

    def tidy(self, last: str, ranked: list[int]) -> None:
        """Keep the last few, the best, and the newest that can be resumed. Other runs' checkpoints are left alone."""
        store = self._store
        try:
            store.require_own()
            # Later steps than `last` are from before a resume that could not use them.
            found = [name for name in store.names() if step_of(name) <= step_of(last) and self._is_own(name)]
            damaged = store.damaged.intersection(found)
            own = [name for name in found if name not in damaged]
            current = [name for name in own if name == last or not name.endswith("-unscored")]
            keep = {last, *current[-(self._settings.keep or len(current)) :], *map(checkpoint_name, ranked)}
            keep.update([name for name in own if self._survey(name)[1]][-1:])
            for name in sorted(damaged | set(own) - keep):
                self._surveys.pop(name, None)
                store.remove(name)
        except Exception as error:  # the new checkpoint is safe, and the next save tries again
            log.warning(f"Could not clear old checkpoints from {store.location}: {cause(error)}.")

    def _is_own(self, name: str) -> bool:
        """Where the manifest cannot say, only what was passed over as damaged and holds nothing else is."""
        if writer := self._survey(name)[0]:
            return writer == self._session.run_id
        return name in self._store.damaged and not self._store.holds_other_things(name)

    def _survey(self, name: str) -> tuple[str | None, bool]:
        if name not in self._surveys:
            self._surveys[name] = self._store.survey(name)
        return self._surveys[name]
