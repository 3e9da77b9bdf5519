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
    """Writes checkpoints on a background thread.

    One save is in flight at a time, so memory holds at most one copy of the state.
    """

    def __init__(self, context: RunContext, settings: Checkpointing, strategy: Strategy) -> None:
        self._context = context
        self._store = context.store
        self._settings = settings
        self._strategy = strategy
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="trainctl-checkpoint")
        self._saving: Future[None] | None = None
        self._surveys: dict[str, tuple[str | None, bool]] = {}  # cached, since each may be a remote request
        self.has_started = False
        """Whether `submit` or `prepare` has been called."""

    def submit(self, files: Files, name: str, best_steps: list[int], summary: dict[str, Any]) -> None:
        """Start a save. With FSDP, every rank writes its shards before this returns.

        Args:
            files: What this rank has to write.
            name: The checkpoint's name.
            best_steps: The steps to keep for their score, best first.
            summary: Recorded in the run's summary once the checkpoint is published.
        """
        self.has_started = True
        staged = self._write_shards(files, name) if self._strategy.sharded else None
        if self._strategy.rank == 0:
            self._saving = self._thread.submit(self._save, files, staged, name, best_steps, summary)

    def prepare(self, work: Callable[[], None]) -> None:
        """Do `work` in the background, before the first save."""
        self.has_started = True
        self._saving = self._thread.submit(work)

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        if self._saving is not None and self._saving.done():
            self.wait()

    def wait(self) -> None:
        """Wait for the save in flight, and raise its error if it fails."""
        saving = self._saving
        self._saving = None
        if saving is not None:
            saving.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _write_shards(self, files: Files, name: str) -> Path:
        """Write every rank's shards into one staging folder, and return it."""
        from trainctl.distributed.shard_files import write_shards

        strategy = self._strategy
        where = self._store.where(name)
        staging = partial(self._store.staging, name, self._context.folder)
        staged = strategy.run_on_rank_zero(lambda: retrying(staging, where, self._settings.retries))

        def attempt() -> None:
            """Write, and fail on every rank if any has failed, so that all of them try again."""
            try:
                write_shards(files.shards, files.frozen, staged, strategy.rank)
                failure = None
            except OSError as error:
                failure = cause(error)
            if failures := [text for text in strategy.gather(failure) if text]:
                raise OSError(failures[0])

        try:
            retrying(attempt, where, self._settings.retries)
        except RunError:
            shutil.rmtree(staged, ignore_errors=True)
            raise
        return staged

    def _save(
        self, files: Files, staged: Path | None, name: str, best_steps: list[int], summary: dict[str, Any]
    ) -> None:
        """Write the files, beside any shards that are `staged`, publish the checkpoint, and prune older ones."""
        store = self._store
        context = self._context

        def attempt() -> None:
            folder = staged or store.staging(name, context.folder)
            try:
                for stem in files.shards:  # the ranks have moved their files out of these folders
                    shutil.rmtree(folder / stem, ignore_errors=True)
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
        context.update(**summary, **context.checkpoints(name, best_steps))
        self.prune(name, best_steps)

    def prune(self, last: str, best_steps: list[int]) -> None:
        """Remove all of this run's checkpoints but the last few, the best, and the newest that can be resumed."""
        store = self._store
        try:
            store.require_own()
            # Later steps than `last` are from before a resume that could not use them.
            names = [name for name in store.names() if step_of(name) <= step_of(last) and self._is_own(name)]
            damaged = store.damaged.intersection(names)
            valid = [name for name in names if name not in damaged]
            current = [name for name in valid if name == last or not name.endswith("-unscored")]
            keep = {last, *current[-(self._settings.keep or len(current)) :], *map(checkpoint_name, best_steps)}
            keep.update([name for name in valid if self._survey(name)[1]][-1:])
            for name in sorted(damaged | set(valid) - keep):
                self._surveys.pop(name, None)
                store.remove(name)
        except Exception as error:  # the new checkpoint is safe, and the next save tries again
            log.warning(f"Could not clear old checkpoints from {store.location}: {cause(error)}.")

    def _is_own(self, name: str) -> bool:
        """Return whether this run wrote the checkpoint `name`.

        One without a readable manifest counts only if it was skipped as damaged and holds no foreign files.
        """
        if writer := self._survey(name)[0]:
            return writer == self._context.run_id
        return name in self._store.damaged and not self._store.holds_other_things(name)

    def _survey(self, name: str) -> tuple[str | None, bool]:
        """Return the id of the run that wrote a checkpoint, and whether it can be resumed."""
        if name not in self._surveys:
            self._surveys[name] = self._store.survey(name)
        return self._surveys[name]
