"""A rank that has done its work exits with 0, however late gloo's threads get their turn."""

import subprocess
import sys
from pathlib import Path

import pytest

RANKS = """
import ctypes, os, pathlib, sys, time
import torch
import torch.distributed as dist
import trainctl.distributed.ddp
from trainctl.cli.jobs import checked_config
from trainctl.config.validate import check_settings
from trainctl.distributed.process_group import joined
from trainctl.distributed.topology import RankInfo

class SlowShutdown:
    def __del__(self, sleep=time.sleep):
        sleep(0.05)

def rank(number, file):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[number % len(cores)]])
    with joined(settings, RankInfo(torch.device("cpu"), number, 2, number, 2, file.as_uri())) as parallel:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(dist.group.WORLD))  # as a wrapper that is still alive would
        sys.setswitchinterval(1)
        parallel.all_gather_scalars()
        for thread in pathlib.Path("/proc/self/task").iterdir():
            if "runloop" in (thread / "comm").read_text():
                os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
    sys.late = SlowShutdown()
    sys.exit()

settings = check_settings(checked_config([]))
for attempt in range(3):
    ranks = [os.fork() or rank(number, pathlib.Path(f"meeting-{attempt}").absolute()) for number in range(2)]
    print(*(os.waitstatus_to_exitcode(os.waitpid(each, 0)[1]) for each in ranks), flush=True)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")
def test_no_rank_aborts_as_python_shuts_down():
    Path("ranks.py").write_text(RANKS)
    assert subprocess.check_output([sys.executable, "ranks.py"], text=True, timeout=200).split() == ["0"] * 6
