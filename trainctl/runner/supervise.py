"""Starting this node's ranks, ending them all when one fails, and starting them again."""

import dataclasses
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

from trainctl.config.groups import Config
from trainctl.core.settings import Settings
from trainctl.distributed.process_group import joined
from trainctl.distributed.strategy import Strategy
from trainctl.distributed.topology import RankInfo
from trainctl.runtime import processes, signals
from trainctl.runtime.device import cores
from trainctl.storage.run import RunFolder, default_parent, new_folder, read_summary
from trainctl.utils.errors import InputError, RunError, Stopped, TrainctlError, describe
from trainctl.utils.messages import log
from trainctl.utils.secrets import redact

Work = Callable[[Config, Strategy], object]
"""What each rank does. It must be picklable."""

GRACE_SECONDS = 15
"""After a rank has failed, how long the others get to finish a save and leave by themselves."""


class Failure(NamedTuple):
    when: float
    error: TrainctlError | Stopped
    crash: bool = False  # nothing that we diagnosed, so another attempt may go better
    trace: str = ""


def supervise(config: Config, settings: Settings, places: list[RankInfo], work: Work) -> dict[str, Any]:
    """The job has been composed once, here. The ranks get the result."""
    leads = places[0].rank == 0
    made = new_folder(default_parent(settings.name)) if leads and not config["output_dir"] else None
    config["output_dir"] = str(made) if made else config["output_dir"]
    for restarts_left in range(settings.max_restarts, -1, -1):
        failure, _ = _attempt(config, settings, places, work)
        if failure is None:
            return (read_summary(Path(config["output_dir"])) or {}) if leads else {}
        print(failure.trace, end="", file=sys.stderr)
        if not (failure.crash and restarts_left):
            break
        log.warning(f"{failure.error} Restarting from the last checkpoint; {restarts_left - 1} restarts are left.")
    assert failure is not None
    if leads:
        _record(Path(config["output_dir"]), failure.error)
    if made:
        with suppress(OSError):
            made.rmdir()  # it is empty if the run never started
    raise failure.error


def on_ranks(config: Config, settings: Settings, places: list[RankInfo], work: Work) -> Any:
    """Rank 0's result of work that has no run folder and is not restarted."""
    failure, result = _attempt(config, settings, places, work)
    if failure:
        print(failure.trace, end="", file=sys.stderr)
        raise failure.error
    return result


def _attempt(config: Config, settings: Settings, places: list[RankInfo], work: Work) -> tuple[Failure | None, Any]:
    env = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, cores() // len(places)))}
    ranks: dict[int, BaseProcess] = {}
    with tempfile.TemporaryDirectory(prefix="trainctl-ranks-") as scratch, _passing_signals(ranks) as received:
        try:
            for place in places:
                place = dataclasses.replace(place, rendezvous=place.rendezvous or f"file://{scratch}/rendezvous")
                ranks[place.rank] = processes.start(_rank, config, settings, place, work, Path(scratch), env=env)
                if received:  # no rank can have begun, as they all wait for the last
                    return Failure(0, Stopped(received[0])), None
            failures = _watch(ranks, Path(scratch), received)
            written = Path(scratch, "result")
            result = pickle.loads(written.read_bytes()) if written.exists() and not failures else None
        finally:
            for process in ranks.values():
                process.kill()
                process.join()
    return min(failures, key=lambda failure: failure.when, default=None), result


def _watch(ranks: dict[int, BaseProcess], scratch: Path, received: list[int]) -> list[Failure]:
    running, failures, deadline = dict(ranks), [], None
    while running and (deadline is None or time.monotonic() < deadline):
        wait([process.sentinel for process in running.values()], timeout=0.5)
        for rank in [rank for rank, process in running.items() if not process.is_alive()]:
            if not (status := running.pop(rank).exitcode):
                continue
            if (report := scratch / f"failure-{rank}").exists():
                failure = pickle.loads(report.read_bytes())
            elif received:  # it had not yet joined, or a second Ctrl-C ended it
                return [Failure(0, Stopped(received[0]))]
            else:  # what the others then report is only that it is gone, so this counts as the first
                failure = Failure(0, RunError(f"Rank {rank} {processes.fate(status)}."), crash=True)
            failures.append(failure)
            if isinstance(failure.error, Stopped):  # rank 0 may need long for its save
                _send(running, failure.error.signum if failure.error.signum != signal.SIGINT else signal.SIGTERM)
            elif deadline is None:
                deadline = time.monotonic() + GRACE_SECONDS
    return failures


@contextmanager
def _passing_signals(ranks: dict[int, BaseProcess]) -> Iterator[list[int]]:
    received: list[int] = []

    def pass_on(signum: int, frame: object) -> None:
        received.append(signum)
        if signum == signal.SIGHUP:
            signals.leave_closed_terminal()
        _send(ranks, signum)

    handlers = {signum: signal.signal(signum, pass_on) for signum in signals.heeded()}
    try:
        yield received
    finally:
        for signum, handler in handlers.items():
            signal.signal(signum, handler)


def _send(ranks: dict[int, BaseProcess], signum: int) -> None:
    for process in ranks.values():
        if process.pid and process.exitcode is None:
            with suppress(ProcessLookupError):
                os.kill(process.pid, signum)


def _record(folder: Path, error: BaseException) -> None:
    """Rank 0 may have died, or have recorded only that it lost another rank."""
    if not isinstance(error, InputError | Stopped) and (read_summary(folder) or {}).get("status") in (
        "running",
        "failed",
    ):
        with suppress(TrainctlError), closing(RunFolder(folder)) as run:
            run.update(retries=0, status="failed", error=str(error))


def _rank(config: Config, settings: Settings, place: RankInfo, work: Work, scratch: Path) -> int:
    """A rank's process. Only the parent shows an error, and only the first."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with ExitStack() as stack:
        try:
            strategy = stack.enter_context(joined(settings, place))
            stack.enter_context(signals.watching(quiet=place.rank > 0))  # still on while the failure is written down
            result = work(config, strategy)
            if place.rank == 0:
                (scratch / "result").write_bytes(pickle.dumps(result))
            return 0
        except (TrainctlError, Stopped) as error:
            failure = Failure(time.time(), error)
        except BaseException as error:
            summary = RunError(f"Rank {place.rank} failed with {describe(error).splitlines()[0]}")
            failure = Failure(time.time(), summary, crash=True, trace=redact(traceback.format_exc()))
        with signals.deferred():
            (scratch / f"writing-{place.rank}").write_bytes(pickle.dumps(failure))
            (scratch / f"writing-{place.rank}").rename(scratch / f"failure-{place.rank}")
            sys.stdout.flush()
            os._exit(failure.error.status)  # the group's destructors would wait for the other ranks
