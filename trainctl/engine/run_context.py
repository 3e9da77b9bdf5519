"""Opening and locking a run folder, finding the checkpoint to resume from, and recording the final status."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from trainctl.core.draws import address
from trainctl.distributed.strategy import Strategy
from trainctl.engine.job import Job
from trainctl.loading.streams import size_of
from trainctl.runtime import signals
from trainctl.runtime.attempt import Attempt
from trainctl.storage.checkpoint import Checkpoint
from trainctl.storage.files import FORMAT
from trainctl.storage.locate import find, read_config
from trainctl.storage.provenance import provenance
from trainctl.storage.results import Validation
from trainctl.storage.run import CONFIG, RunFolder, default_parent, labels_of, new_folder, store_of
from trainctl.storage.sources import digests
from trainctl.storage.store import Store, checkpoint_name, open_store
from trainctl.utils import messages
from trainctl.utils.commands import command_line
from trainctl.utils.errors import InputError, RunError, Stopped, TrainctlError, describe
from trainctl.utils.messages import FILE_ONLY, log


@dataclass
class RunContext:
    """An open run: its folder and its checkpoints. Every rank has one, and only rank 0's writes to the folder."""

    folder: Path
    run_id: str
    store: Store
    strategy: Strategy
    run: RunFolder | None  # on rank 0
    status: str | None  # the run's status when the folder was opened
    begun: bool = False  # whether this process has started training
    picks_best: bool = True  # false where the score comes from a published test split
    branched_from: str | None = None  # the checkpoint to start from until the run has one of its own
    attempt: Attempt = field(default_factory=Attempt)  # what `time_limit` counts from

    def resume_point(self) -> Checkpoint | None:
        """Return the newest valid checkpoint to resume from, or None to start at the beginning."""
        newest: Checkpoint | None = None  # set on rank 0 only

        def is_usable(checkpoint: Checkpoint) -> bool:
            if checkpoint.run_id != self.run_id:
                log.warning(f"{checkpoint.location} is another run's. It is passed over.")
                return False
            return checkpoint.full or checkpoint.progress["done"]

        def choose() -> str | None:
            nonlocal newest
            newest = self.store.newest(is_usable)
            if newest:
                return newest.name
            self._refuse_to_start_over()
            return None

        name = self.strategy.run_on_rank_zero(choose)
        if name is not None:
            return newest or self.store.open(name)
        return self._branch_point(self.branched_from) if self.branched_from else None

    def _refuse_to_start_over(self) -> None:
        """Raise if the run has saved before, since a new start would lose its logs and its best checkpoint."""
        store = self.store
        summary = self.run.summary if self.run else {}
        names = [name for name in store.names() if store.survey(name)[0] == self.run_id]
        if names or summary.get("last_checkpoint"):
            if set(names) - store.damaged:
                why = f"its checkpoints in {store.location} hold weights only. Start a new run with load_weights and"
            else:
                condition = "damaged" if store.damaged else "missing"
                why = f"its checkpoints in {store.location} are {condition}. Put them back, or start over with"
            raise InputError(f"The run in {self.folder} cannot be resumed: {why} another 'output_dir'.")

    def _branch_point(self, location: str) -> Checkpoint:
        try:
            source = find(location)
            if isinstance(source, Checkpoint):
                return source
            raise InputError(f"{location} is not a checkpoint.")
        except InputError as error:
            raise InputError(
                f"The run in {self.folder} has no checkpoint yet but the one it branched from. {error}"
            ) from None

    def begin(self, job: Job, sources: dict[str, bytes], **summary: Any) -> None:
        """Record that training starts: write the config, sources and provenance, and set the status to running."""
        self.begun = True
        if not self.run:
            return
        self.store.take_over()
        self.run.write_config(job.config)
        self.run.keep_sources(sources, summary["step"])
        self.run.write_holdout(job.data.holdout_rows())
        commands = [*self.run.summary.get("commands", ()), command_line()]
        origin = provenance(job.config.get("project_dir"))
        origin["validation"] = asdict(_validation_of(job))
        origin.update(commands=commands, code=digests(sources), started=datetime.now().astimezone().isoformat())
        origin.update(labels_of(job.config))
        self.run.update(format=FORMAT, status="running", error=None, **summary, **origin)

    def stop_if_signalled(self) -> None:
        """Raise `Stopped`, without saving, if any rank has a deferred signal. Every rank must call this."""
        if signum := self.strategy.max_over_ranks(signals.received()):
            raise Stopped(signum)

    def update(self, **summary: Any) -> None:
        """Write entries of the run's summary, on rank 0."""
        if self.run:
            self.run.update(**summary)

    def checkpoints(self, last: str | None, best_steps: list[int]) -> dict[str, str | None]:
        """Return the summary's paths of the last and the best checkpoint. If no score may pick one, best means last."""
        best = checkpoint_name(best_steps[0]) if best_steps and self.picks_best else last
        return {"last_checkpoint": self._relative_path(last), "best_checkpoint": self._relative_path(best)}

    def _relative_path(self, name: str | None) -> str | None:
        if name is None or self.run is None:
            return None
        return self.run.relative(self.store.where(name))


@contextmanager
def opened(config: dict[str, Any], strategy: Strategy, branch_from: str | None = None) -> Iterator[RunContext]:
    """Lock the run's folder, a new one unless `config` names it, and fill in `config["output_dir"]`."""
    runs: list[RunFolder] = []  # rank 0's folder, once it is locked

    def claim() -> tuple[Path, str, str, str | None, str | None]:
        output_dir = config.get("output_dir")
        store_of(Path(), config)  # a URL with a password is refused before anything is stored
        path = Path(output_dir) if output_dir else new_folder(default_parent(config["name"]))
        run = RunFolder(path, made_for_it=not output_dir)
        runs.append(run)
        stack.callback(run.close)
        config["output_dir"] = str(run.path)
        status = run.summary.get("status")
        # Checkpoints are looked for where the run has been keeping them, even if the config now says otherwise.
        stored_config = read_config(run.path) if (run.path / CONFIG).exists() else None
        if stored_config and store_of(run.path, stored_config).names():
            store = run.attach(stored_config, branch_from)
        else:
            store = run.attach(config, branch_from)
        names = store.names()
        is_own_checkpoint = branch_from in [store.where(name) for name in names]
        origin = None if is_own_checkpoint else branch_from
        if origin and names and origin != run.summary.get("branched_from"):
            raise InputError(f"'output_dir' {run.path} holds another run. A branch needs a new or empty folder.")
        if origin or not run.summary:
            # Before the config, without which nothing can resume the folder.
            run.update(branched_from=origin, **labels_of(config))
        if run.is_new or not (stored_config or names):
            run.write_config(config)
        stack.enter_context(messages.copied_to(run.path / "train.log"))
        return run.path, run.run_id, store.location, status, run.summary.get("branched_from")

    context = None
    with ExitStack() as stack:
        try:
            with signals.deferred():
                folder, run_id, location, status, origin = strategy.run_on_rank_zero(claim)
                config["output_dir"] = str(folder)
                run = runs[0] if runs else None
                context = RunContext(folder, run_id, open_store(location), strategy, run, status, branched_from=origin)
            if not signals.deferring():
                context.stop_if_signalled()
            yield context
        except BaseException as error:
            if runs:
                with signals.deferred(), suppress(OSError, RunError):
                    _record_failure(runs[0], error, begun=bool(context and context.begun))
            raise


def _record_failure(run: RunFolder, error: BaseException, begun: bool) -> None:
    """Record the run as stopped or failed. A mistake that keeps training from starting leaves the folder as it was."""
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


def _validation_of(job: Job) -> Validation:
    """Return what tells `compare` whether two runs were scored on the same samples, or on parts of the same data."""
    info = job.data.info
    split = next((name for name in job.data.datasets if name.startswith("val")), None)
    record = Validation()
    if split is None:
        return record
    fingerprint = info.fingerprints.get(split)
    size = size_of(job.data.datasets[split])
    if isinstance(fingerprint, str):
        record.digest = fingerprint
    elif fingerprint:
        record.signature = f"{address(size, *(round(value, 2) for value in fingerprint)):016x}"
    if info.holds_out:
        record.held_out_of = info.extra.get("train_contents", "unknown")
    if limit := job.settings.debug.limit_val_batches:
        record.part = f"{limit} batches of {job.settings.eval_batch_size or job.settings.batch_size}"
    elif size != info.sizes.get(split, size):
        record.part = f"{size} samples"
    return record
