"""Training a config: in a new folder, on from where its folder stands, or branching from a checkpoint."""

import shlex
from pathlib import Path
from typing import Any

from trainctl.callbacks.display import Display
from trainctl.config import changes
from trainctl.config.build import build_job
from trainctl.config.compose import recompose
from trainctl.config.groups import Config
from trainctl.config.trust import untrusted
from trainctl.config.validate import check_settings
from trainctl.core.errors import InputError, Stopped
from trainctl.core.info import DataInfo
from trainctl.core.messages import log
from trainctl.engine.fit import fit
from trainctl.engine.session import Session, opened
from trainctl.runtime import signals
from trainctl.runtime.parallel import Parallel
from trainctl.storage.checkpoint import Checkpoint
from trainctl.storage.locate import find
from trainctl.storage.run import read_summary


def train_rank(config: Config, parallel: Parallel, branch_from: str | None = None) -> dict[str, Any]:
    """This process's part in a validated job. Returns the run's summary, and fills in `config["output_dir"]`."""
    with signals.watching(quiet=parallel.rank > 0):
        with opened(config, parallel) as session:
            try:
                _train(config, session, branch_from)
            except Stopped:
                log.info(f"Stopped. To go on:\n  {resume_command(config)}")
                raise
        return parallel.from_first(lambda: read_summary(session.folder) or {})


def resume_command(config: Config) -> str:
    folder = Path(config["output_dir"])
    return shlex.join(["trainctl", "resume", str(folder), *(["--trust"] if untrusted(config, folder) else [])])


def _train(config: Config, session: Session, branch_from: str | None) -> None:
    checkpoint = session.resume_point()
    if checkpoint is None and branch_from:
        checkpoint = find(branch_from)  # type: ignore[assignment]
    if checkpoint is not None and not _review(config, session, checkpoint):
        return
    job = build_job(config, check_settings(config), session.parallel, checkpoint.info if checkpoint else None)
    if checkpoint is not None:
        _require_same_data(checkpoint.info, job.data.info)
    if session.parallel.rank == 0:
        job.callbacks["_display"] = Display(config)
    fit(job, session, checkpoint)


def _review(config: Config, session: Session, checkpoint: Checkpoint) -> bool:
    """Show how `config` differs from the checkpoint's, and say whether there is anything left to do."""
    stored = recompose(checkpoint.config, []).config
    found, branch = changes.differences(stored, config), checkpoint.run_id != session.run_id
    changes.refuse_fixed(found, stored, config, branch)
    finished = session.status == "finished" and checkpoint.progress["done"] and not branch
    if finished and not _goes_further(config, stored, checkpoint):
        if idle := [change for change in found if not change.under(*changes.HARMLESS)]:
            raise InputError(
                f"The run in {session.folder} is finished, so these changes would do nothing:\n"
                + "".join(f"  {change}\n" for change in idle)
                + "Raise 'max_duration' to train on, or start a new run with another 'output_dir'."
            )
        log.info(f"The run is already finished, at step {checkpoint.step}. Raise max_duration to train on.")
        return False
    log.info(f"{'Branching' if branch else 'Resuming'} from {checkpoint.location}")
    for change in found:
        log.info(f"  changed {change}")
    return True


def _goes_further(config: Config, stored: Config, checkpoint: Checkpoint) -> bool:
    new, old = check_settings(config).max_duration, check_settings(stored).max_duration
    if new.unit == old.unit:
        return new.value > old.value
    counter = {"ep": "epoch", "ba": "step", "sp": "samples", "tok": "tokens", "sec": "seconds"}[new.unit]
    return new.value > checkpoint.progress["clock"][counter]


def _require_same_data(before: DataInfo, now: DataInfo) -> None:
    if now.classes is not None and before.classes != now.classes:
        raise InputError("The data's classes have changed since the checkpoint, so the run cannot go on.")
    if before.sizes.get("train") != now.sizes.get("train"):
        raise InputError(
            f"The training split had {before.sizes.get('train')} samples and now has {now.sizes.get('train')}, "
            "so the run cannot go on. Put the data back, or start a new run."
        )
    if before.fingerprint != now.fingerprint:
        raise InputError("The training samples have changed since the checkpoint. Put them back, or start a new run.")
