"""Starting this node's ranks, ending them all when one fails, and restarting them."""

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
from trainctl.runtime import processes, signals, terminal
from trainctl.runtime.device import cores
from trainctl.storage.run import RunFolder, default_parent, new_folder, read_summary
from trainctl.utils.errors import InputError, OutOfTime, RunError, Stopped, TrainctlError, describe
from trainctl.utils.messages import log
from trainctl.utils.secrets import redact

Work = Callable[[Config, Strategy], object]
"""What each rank does. It must be picklable."""

GRACE_SECONDS = 15
"""After a rank has failed, how long the others get to finish a save and exit by themselves."""


class RankFailure(NamedTuple):
    """Why a rank ended early."""

    when: float  # the earliest failure is the one reported; 0 precedes all that ranks report themselves
    error: TrainctlError | Stopped
    crash: bool = False  # not an error that trainctl diagnosed, so a restart may succeed
    trace: str = ""


def supervise(config: Config, settings: Settings, local_ranks: list[RankInfo], work: Work) -> dict[str, Any]:
    """Run `work` in a process for each of this node's ranks, and restart them after a crash, up to `max_restarts`.

    The ranks get the composed `config`, and do not compose it again. Its `output_dir` is filled in.

    Returns:
        The run's summary on the node with rank 0, and an empty dict on the others.
    """
    has_rank_zero = local_ranks[0].rank == 0
    created_folder = None
    if has_rank_zero and not config["output_dir"]:
        created_folder = new_folder(default_parent(settings.name))
        config["output_dir"] = str(created_folder)
    for restarts_left in range(settings.max_restarts, -1, -1):
        failure, _ = _run_ranks(config, settings, local_ranks, work)
        if failure is None:
            return (read_summary(Path(config["output_dir"])) or {}) if has_rank_zero else {}
        print(failure.trace, end="", file=sys.stderr)
        if not (failure.crash and restarts_left):
            break
        log.warning(f"{failure.error} Restarting from the last checkpoint; {restarts_left - 1} restarts are left.")
    assert failure is not None
    if has_rank_zero:
        _record_failure(Path(config["output_dir"]), failure.error)
    if created_folder:
        with suppress(OSError):
            created_folder.rmdir()  # it is empty if the run never started
    raise failure.error


def on_ranks(config: Config, settings: Settings, places: list[RankInfo], work: Work) -> Any:
    """Run `work` once on each of the ranks in `places`, with no run folder or restarts, and return rank 0's result."""
    failure, result = _run_ranks(config, settings, places, work)
    if failure:
        print(failure.trace, end="", file=sys.stderr)
        raise failure.error
    return result


def _run_ranks(
    config: Config, settings: Settings, local_ranks: list[RankInfo], work: Work
) -> tuple[RankFailure | None, Any]:
    """Start the ranks and wait for them. Return the first failure, if any, and rank 0's result."""
    env = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, cores() // len(local_ranks)))}
    children: dict[int, BaseProcess] = {}  # by rank
    with tempfile.TemporaryDirectory(prefix="trainctl-ranks-") as temp_dir, _forward_signals(children) as received:
        scratch = Path(temp_dir)
        try:
            for info in local_ranks:
                info = dataclasses.replace(info, rendezvous=info.rendezvous or f"file://{scratch}/rendezvous")
                children[info.rank] = processes.start(_rank_main, config, settings, info, work, scratch, env=env)
                if received:  # no rank can have begun, as they all wait for the last
                    return RankFailure(0, Stopped(received[0])), None
            failures = _wait_for_ranks(children, scratch, received)
            result_file = scratch / "result"
            result = pickle.loads(result_file.read_bytes()) if result_file.exists() and not failures else None
        finally:
            for process in children.values():
                process.kill()
                process.join()
    # A save that fails at the time limit does so after the other ranks have stopped.
    errors = [failure for failure in failures if not isinstance(failure.error, OutOfTime)]
    return min(errors or failures, key=lambda failure: failure.when, default=None), result


def _wait_for_ranks(children: dict[int, BaseProcess], scratch: Path, received: list[int]) -> list[RankFailure]:
    """Wait until all ranks have exited, or until `GRACE_SECONDS` after the first error. Return their failures."""
    running = dict(children)
    failures = []
    deadline = None
    while running and (deadline is None or time.monotonic() < deadline):
        wait([process.sentinel for process in running.values()], timeout=0.5)
        exited = [rank for rank, process in running.items() if not process.is_alive()]
        for rank in exited:
            exit_code = running.pop(rank).exitcode
            if not exit_code:
                continue
            failure_file = scratch / f"failure-{rank}"
            if failure_file.exists():
                failure = pickle.loads(failure_file.read_bytes())
            elif received:  # it had not yet joined the process group, or a second Ctrl-C ended it
                return [RankFailure(0, Stopped(received[0]))]
            else:  # the others then report only that it is gone, so this counts as the first failure
                failure = RankFailure(0, RunError(f"Rank {rank} {processes.fate(exit_code)}."), crash=True)
            failures.append(failure)
            if isinstance(failure.error, OutOfTime):  # all ranks stop at that step, and rank 0 is still saving it
                continue
            if isinstance(failure.error, Stopped):  # no deadline, since rank 0 may need a long time to save
                signum = failure.error.signum
                _send_signal(running, signal.SIGTERM if signum == signal.SIGINT else signum)
            elif deadline is None:
                deadline = time.monotonic() + GRACE_SECONDS
    return failures


@contextmanager
def _forward_signals(children: dict[int, BaseProcess]) -> Iterator[list[int]]:
    """Forward stop signals to the ranks, and yield the list in which they are recorded."""
    received: list[int] = []

    def forward(signum: int, frame: object) -> None:
        received.append(signum)
        if signum == signal.SIGHUP:
            terminal.leave_if_closed()
        _send_signal(children, signum)

    terminal.tolerate_hang_up()
    old_handlers = {signum: signal.signal(signum, forward) for signum in signals.heeded()}
    try:
        yield received
    finally:
        for signum, handler in old_handlers.items():
            signal.signal(signum, handler)


def _send_signal(children: dict[int, BaseProcess], signum: int) -> None:
    for process in children.values():
        if process.pid and process.exitcode is None:
            with suppress(ProcessLookupError):
                os.kill(process.pid, signum)


def _record_failure(folder: Path, error: BaseException) -> None:
    """Write the error to the run's summary. Rank 0 may have died, or have recorded only that it lost another rank."""
    if isinstance(error, InputError | Stopped):
        return
    if (read_summary(folder) or {}).get("status") in ("running", "failed"):
        with suppress(TrainctlError), closing(RunFolder(folder)) as run:
            run.update(retries=0, status="failed", error=str(error))


def _rank_main(config: Config, settings: Settings, info: RankInfo, work: Work, scratch: Path) -> int:
    """Run `work` in a rank's process, and leave the result or the failure in `scratch`.

    A rank prints no error. The parent shows the first one.
    """
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with ExitStack() as stack:
        try:
            strategy = stack.enter_context(joined(settings, info))
            stack.enter_context(signals.watching(quiet=info.rank > 0))  # still active while a failure is written
            result = work(config, strategy)
            if info.rank == 0:
                (scratch / "result").write_bytes(pickle.dumps(result))
            return 0
        except (TrainctlError, Stopped) as error:
            failure = RankFailure(time.time(), error)
        except BaseException as error:
            summary = RunError(f"Rank {info.rank} failed with {describe(error).splitlines()[0]}")
            failure = RankFailure(time.time(), summary, crash=True, trace=redact(traceback.format_exc()))
        with signals.deferred():
            partial_file = scratch / f"writing-{info.rank}"
            partial_file.write_bytes(pickle.dumps(failure))
            partial_file.rename(scratch / f"failure-{info.rank}")
            sys.stdout.flush()
            os._exit(failure.error.status)  # the process group's destructors would wait for the other ranks
