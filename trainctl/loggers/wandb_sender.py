"""The process that takes one attempt's spool to W&B, or failing that to an offline record for `wandb sync`.

The work is done in a child, under an alarm that the kernel enforces, so no way of hanging or crashing stops the second
try. It ends by itself soon after the run has, and tells the run how it fares in lines on standard output.
"""

import fcntl
import multiprocessing
import os
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from trainctl.loggers.wandb_delivery import Delivery, Trouble
from trainctl.loggers.wandb_spool import Spool, Tail
from trainctl.runtime import signals
from trainctl.utils import secrets
from trainctl.utils.errors import describe
from trainctl.utils.messages import human_time

# These would join other runs to this one, or have `wandb` act on a process that is not the run's.
_IGNORED = ("RUN_ID", "RESUME", "RESUME_FROM", "FORK_FROM", "SERVICE", "DIR")


def main() -> None:
    attempt = Path(sys.argv.pop())  # W&B would record it as the run's command
    spool, job = Spool(attempt.parents[2]), next(Tail(attempt).lines())["job"]
    signals.ignore()  # Slurm signals every process of a job, and the run still has a step to log
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    notices = os.dup(1)
    os.dup2(2, 1)
    for name in _IGNORED:
        if not (name == "RUN_ID" and "WANDB_SWEEP_ID" in os.environ):  # a W&B agent names its runs itself
            os.environ.pop(f"WANDB_{name}", None)
    secrets.remember("WANDB_API_KEY", os.environ.get("WANDB_API_KEY", ""))

    def tell(kind: str, detail: str = "") -> None:
        with suppress(OSError):  # the run may be gone
            os.write(notices, " ".join([kind, *detail.split()]).encode(errors="replace") + b"\n")

    with (spool.folder / "sender.lock").open("a") as lock:
        with suppress(OSError):  # not every file system has locks
            fcntl.lockf(lock, fcntl.LOCK_EX)  # the attempt before may still be finishing
        if spool.receipt().get("attempt", "") > attempt.name:
            return  # a later one was quicker, and has sent these rows too
        if trouble := _try(Delivery(spool, attempt, job, tell, job["offline"])):
            tell("trouble", trouble)
            trouble = _try(Delivery(spool, attempt, job, tell, offline=True, second=True))
    sys.exit(trouble)


def _try(delivery: Delivery) -> str | None:
    """What went wrong, if anything did, as the rest of a sentence about W&B."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_deliver, args=(delivery, writer))
    child.start()
    child.join()
    if reader.poll():
        return reader.recv()
    if child.exitcode == -signal.SIGALRM:
        return f"did not answer within {human_time(max(1, delivery.timeout))} (logger.wandb.timeout)."
    return f"crashed with status {child.exitcode}."


def _deliver(delivery: Delivery, result: Connection) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    try:
        delivery.run()
        result.send(None)
    except BaseException as error:
        print(secrets.redact(traceback.format_exc()), file=sys.stderr, flush=True)
        why = str(error) if isinstance(error, Trouble) else f"failed with {describe(error)}"
        result.send(secrets.redact(why)[:300].rstrip(".") + ".")
    finally:
        delivery.end_helpers()
        os._exit(0)  # wandb's exit hooks would try to finish the run again, without a time limit
