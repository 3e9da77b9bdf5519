"""One process's time with a run folder: opening it, finding where to go on, and recording how it ended."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainctl.distributed.strategy import Strategy
from trainctl.engine.job import Job
from trainctl.runtime import signals
from trainctl.storage.checkpoint import Checkpoint
from trainctl.storage.files import FORMAT
from trainctl.storage.locate import find, read_config
from trainctl.storage.provenance import provenance
from trainctl.storage.run import CONFIG, RunFolder, default_parent, new_folder, store_of
from trainctl.storage.sources import digests
from trainctl.storage.store import Store, checkpoint_name, open_store
from trainctl.utils import messages
from trainctl.utils.commands import command_line
from trainctl.utils.errors import InputError, RunError, Stopped, TrainctlError, describe
from trainctl.utils.messages import FILE_ONLY, log


@dataclass
class RunContext:
    folder: Path
    run_id: str
    store: Store
    strategy: Strategy
    run: RunFolder | None  # on rank 0
    status: str | None  # as the folder was found
    begun: bool = False
    picks_best: bool = True  # false where the score comes from a published test split
    branched_from: str | None = None  # the checkpoint to start from until the run has one of its own

    def resume_point(self) -> Checkpoint | None:
        """The newest sound checkpoint to go on from, or None to start at the beginning."""
        found: list[Checkpoint] = []

        def choose() -> str | None:
            def usable(checkpoint: Checkpoint) -> bool:
                if checkpoint.run_id != self.run_id:
                    log.warning(f"{checkpoint.location} is another run's. It is passed over.")
                    return False
                return checkpoint.full or checkpoint.progress["done"]

            if newest := self.store.newest(usable):
                found.append(newest)
                return newest.name
            self._refuse_to_start_over()
            return None

        name = self.strategy.run_on_rank_zero(choose)
        if name is None and self.branched_from:
            return self._branch_point(self.branched_from)
        return found[0] if found else self.store.open(name) if name else None

    def _refuse_to_start_over(self) -> None:
        """A run that has saved before would lose its logs and its best checkpoint to a new start."""
        store, summary = self.store, self.run.summary if self.run else {}
        own = [name for name in store.names() if store.survey(name)[0] == self.run_id]
        if own or summary.get("last_checkpoint"):
            if set(own) - store.damaged:
                why = f"its checkpoints in {store.location} hold weights only. Start a new run with load_weights and"
            else:
                state = "damaged" if store.damaged else "missing"
                why = f"its checkpoints in {store.location} are {state}. Put them back, or start over with"
            raise InputError(f"The run in {self.folder} cannot go on: {why} another 'output_dir'.")

    def _branch_point(self, location: str) -> Checkpoint:
        try:
            if isinstance(found := find(location), Checkpoint):
                return found
            raise InputError(f"{location} is not a checkpoint.")
        except InputError as error:
            raise InputError(
                f"The run in {self.folder} has no checkpoint yet but the one it branched from. {error}"
            ) from None

    def begin(self, job: Job, sources: dict[str, bytes], **summary: Any) -> None:
        """Training is about to start, so from here the folder describes this attempt."""
        self.begun = True
        if not self.run:
            return
        self.store.take_over()
        self.run.write_config(job.config)
        self.run.keep_sources(sources, summary["step"])
        self.run.write_holdout(job.data.holdout_rows())
        commands = [*self.run.summary.get("commands", ()), command_line()]
        origin = provenance(job.config.get("project_dir"))
        origin.update(commands=commands, code=digests(sources))
        self.run.update(format=FORMAT, status="running", error=None, **summary, **origin)

    def stop_if_signalled(self) -> None:
        """For a signal that was put off, when there is nothing to save. Every rank must ask."""
        if signum := max(self.strategy.all_gather_scalars(signals.received()))[0]:
            raise Stopped(int(signum))

    def update(self, **summary: Any) -> None:
        if self.run:
            self.run.update(**summary)

    def checkpoints(self, last: str | None, ranked: list[int]) -> dict[str, str | None]:
        """The summary's two pointers. Without a score that may pick one, best means last."""
        best = checkpoint_name(ranked[0]) if ranked and self.picks_best else last
        names = {"last_checkpoint": last, "best_checkpoint": best}
        return {key: name and self.run and self.run.relative(self.store.where(name)) for key, name in names.items()}  # type: ignore[misc]


@contextmanager
def opened(config: dict[str, Any], strategy: Strategy, branch_from: str | None = None) -> Iterator[RunContext]:
    """Lock the run's folder, a new one unless `config` names it, and fill in `config["output_dir"]`."""
    runs: list[RunFolder] = []

    def claim() -> tuple[Path, str, str, str | None, str | None]:
        named = config.get("output_dir")
        store_of(Path(), config)  # a URL with a password is refused before anything is stored
        run = RunFolder(Path(named) if named else new_folder(default_parent(config["name"])), made_for_it=not named)
        runs.append(run)
        stack.callback(run.close)
        config["output_dir"], status = str(run.path), run.summary.get("status")
        # Checkpoints are looked for where the run has been keeping them, even if the config now says otherwise.
        before = read_config(run.path) if (run.path / CONFIG).exists() else None
        store = run.attach(before if before and store_of(run.path, before).names() else config, branch_from)
        names = store.names()
        origin = (
            None if branch_from in [store.where(name) for name in names] else branch_from
        )  # else it is the run's own
        if origin and names and origin != run.summary.get("branched_from"):
            raise InputError(f"'output_dir' {run.path} holds another run. A branch needs a new or empty folder.")
        if origin or not run.summary:
            run.update(branched_from=origin)  # before the config, without which nothing can resume the folder
        if run.is_new or not (before or names):
            run.write_config(config)
        stack.enter_context(messages.copied_to(run.path / "train.log"))
        return run.path, run.run_id, store.location, status, run.summary.get("branched_from")

    context = None
    with ExitStack() as stack:
        try:
            with signals.deferred():
                folder, run_id, location, status, origin = strategy.run_on_rank_zero(claim)
                config["output_dir"], run = str(folder), runs[0] if runs else None
                context = RunContext(folder, run_id, open_store(location), strategy, run, status, branched_from=origin)
            if not signals.deferring():
                context.stop_if_signalled()
            yield context
        except BaseException as error:
            if runs:
                with signals.deferred(), suppress(OSError, RunError):
                    _record(runs[0], error, begun=bool(context and context.begun))
            raise


def _record(run: RunFolder, error: BaseException, begun: bool) -> None:
    """A mistake that keeps training from starting leaves the folder as it was."""
    if not begun and isinstance(error, InputError):
        if run.is_new:
            run.discard()
    elif run.summary.get("status") == "finished":
        return
    elif isinstance(error, Stopped | KeyboardInterrupt):
        log.info(f"The run was {error or 'interrupted'}.", extra=FILE_ONLY)
        run.update(retries=0, status="stopped")
    else:
        log.error(describe(error), exc_info=None if isinstance(error, TrainctlError) else error, extra=FILE_ONLY)
        run.update(retries=0, status="failed", error=describe(error))
