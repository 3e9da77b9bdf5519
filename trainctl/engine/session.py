"""One process's time with a run folder: opening it, finding where to go on, and recording how it ended."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainctl.core import messages
from trainctl.core.errors import InputError, RunError, Stopped, TrainctlError, describe
from trainctl.core.messages import FILE_ONLY, log
from trainctl.runtime import signals
from trainctl.runtime.parallel import Parallel
from trainctl.storage.checkpoint import Checkpoint
from trainctl.storage.locate import read_config
from trainctl.storage.provenance import provenance
from trainctl.storage.run import CONFIG, RunFolder, default_parent, new_folder, store_of
from trainctl.storage.store import Store, checkpoint_name, open_store


@dataclass
class Session:
    folder: Path
    run_id: str
    store: Store
    parallel: Parallel
    run: RunFolder | None  # on rank 0
    status: str | None  # as the folder was found
    begun: bool = False

    def resume_point(self) -> Checkpoint | None:
        """The newest sound checkpoint to go on from, or None to start at the beginning."""
        found: list[Checkpoint] = []

        def choose() -> str | None:
            def usable(checkpoint: Checkpoint) -> bool:
                return checkpoint.run_id == self.run_id and (checkpoint.full or checkpoint.progress["done"])

            if newest := self.store.newest(usable):
                found.append(newest)
                return newest.location.rpartition("/")[2]
            if any(self.store.survey(name)[0] == self.run_id for name in self.store.names()):
                kind = "is damaged" if self.store.damaged else "holds weights only"
                raise InputError(
                    f"This run cannot go on: every checkpoint in {self.store.location} {kind}. Remove them to start "
                    "it over, or choose another 'output_dir'."
                )
            return None

        name = self.parallel.from_first(choose)
        return found[0] if found else self.store.open(name) if name else None

    def begin(self, config: dict[str, Any], **summary: Any) -> None:
        """Training is about to start, so from here the folder describes this attempt."""
        self.begun = True
        if self.run:
            self.run.write_config(config)
            self.run.update(status="running", error=None, **summary, **provenance(config.get("project_dir")))

    def update(self, **summary: Any) -> None:
        if self.run:
            self.run.update(**summary)

    def checkpoints(self, last: str | None, ranked: list[int]) -> dict[str, str | None]:
        """The summary's two pointers. Without a score, best means last."""
        names = {"last_checkpoint": last, "best_checkpoint": checkpoint_name(ranked[0]) if ranked else last}
        return {key: name and self.run and self.run.relative(self.store.where(name)) for key, name in names.items()}  # type: ignore[misc]


@contextmanager
def opened(config: dict[str, Any], parallel: Parallel) -> Iterator[Session]:
    """Lock the run's folder, a new one unless `config` names it, and fill in `config["output_dir"]`."""
    runs: list[RunFolder] = []

    def claim() -> tuple[Path, str, str, str | None]:
        named = config.get("output_dir")
        run = RunFolder(Path(named) if named else new_folder(default_parent(config["name"])), made_for_it=not named)
        runs.append(run)
        stack.callback(run.close)
        config["output_dir"], status = str(run.path), run.summary.get("status")
        if run.is_new or not (run.path / CONFIG).exists():
            run.write_config(config)
        # Checkpoints are looked for where the run has been keeping them, even if the config now says otherwise.
        before = config if run.is_new else read_config(run.path)
        store = run.attach(before if store_of(run.path, before).names() else config)
        if not run.summary:
            run.update()
        stack.enter_context(messages.copied_to(run.path / "train.log"))
        return run.path, run.run_id, store.location, status

    session = None
    with ExitStack() as stack:
        try:
            with signals.deferred():
                folder, run_id, location, status = parallel.from_first(claim)
                config["output_dir"] = str(folder)
                session = Session(folder, run_id, open_store(location), parallel, runs[0] if runs else None, status)
            if parallel.size == 1 and signals.received():
                raise Stopped(signals.received())
            yield session
        except BaseException as error:
            if runs:
                with signals.deferred(), suppress(OSError, RunError):
                    _record(runs[0], error, begun=bool(session and session.begun))
            raise


def _record(run: RunFolder, error: BaseException, begun: bool) -> None:
    """A mistake that keeps training from starting leaves the folder as it was."""
    if not begun and isinstance(error, InputError):
        if run.is_new:
            run.discard()
    elif not begun and run.summary.get("status") == "finished":
        return
    elif isinstance(error, Stopped | KeyboardInterrupt):
        log.info(f"The run was {error or 'interrupted'}.", extra=FILE_ONLY)
        run.update(retries=0, status="stopped")
    else:
        log.error(describe(error), exc_info=None if isinstance(error, TrainctlError) else error, extra=FILE_ONLY)
        run.update(retries=0, status="failed", error=describe(error))
