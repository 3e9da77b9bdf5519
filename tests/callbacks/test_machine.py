"""Learning rates, memory, disks and networks."""

import socket
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.callbacks.monitor_support import fit, timed
from tests.support import runs
from tests.support.commands import SGD, callback, job
from trainctl.callbacks import CPUMemoryMonitor, GPUMemoryMonitor
from trainctl.callbacks.monitors import memory

Disk = namedtuple("Disk", "read_bytes write_bytes")
Interface = namedtuple("Interface", "bytes_recv bytes_sent")

HOG = """
import mmap, socket, trainctl

class Hog(trainctl.Callback):
    def on_step_end(self, state):
        if state.clock.step == 2:
            self.held = mmap.mmap(-1, 2**28)
            self.held[::4096] = bytes(2**16)
            with socket.create_server(("127.0.0.1", 0)) as server:
                with socket.create_connection(server.getsockname()) as out, server.accept()[0] as incoming:
                    out.sendall(bytes(10_000))
                    incoming.recv(10_000, socket.MSG_WAITALL)
"""


def test_every_group_has_its_rate():
    groups = ["+param_groups.head.match='4.*'", "+param_groups.head.weight_decay=0"]
    fit(*job(), *SGD, "scheduler=linear", "scheduler.warmup=0ba", *groups, "+callback=[learning_rate]")
    for name in ("lr/head", "lr/rest"):
        assert runs.column("run", name) == pytest.approx({step + 1: 0.1 * (1 - step / 6) for step in range(6)})


@pytest.mark.slow
def test_real_memory_and_real_traffic(project, staged_time):
    (project / "hog.py").write_text(HOG)
    loopback = "lo" if psutil.LINUX else "lo0"
    monitors = ["+callback=[cpu_memory,network]", f"callback.network.interface={loopback}"]
    fit(*timed(forward=2), *monitors, *callback("hog", "hog.Hog"), "max_duration=3ba")
    used = runs.column("run", "cpu_memory/used_gib")
    assert used[2] - used[1] == pytest.approx(0.25, abs=0.1)
    assert 0 < runs.column("run", "cpu_memory/available_gib")[3] < psutil.virtual_memory().total / 2**30
    assert runs.column("run", "network/sent_mb_per_second")[2] >= 0.01 / 2


@pytest.mark.slow
def test_loader_workers_are_counted():
    before = sum(map(memory._process_bytes, psutil.Process().children(recursive=True))) / 2**30
    fit(*job("Noisy"), "+callback=[cpu_memory]", "loader.num_workers=2", "max_duration=1ba")
    row = runs.rows("run")[0]
    assert before + 0.02 < row["cpu_memory/workers_gib"] < row["cpu_memory/used_gib"]


def test_ranks_are_added_up_on_the_machine_with_the_least_left():
    others = [("full", (2**30, 2**29, 5)), ("full", (2**31, 2**29, 5)), (socket.gethostname(), (2**40, 0, 2**40))]
    state, row = SimpleNamespace(ranks=SimpleNamespace(gather=lambda own: [own, *others])), {"lr": 1}
    (monitor := CPUMemoryMonitor()).on_fit_start(state)
    monitor.on_log(state, row)
    assert (row["cpu_memory/used_gib"], row["cpu_memory/workers_gib"]) == (3, 1)


def test_gpu_memory_on_the_cpu_says_so_once_and_logs_nothing():
    assert fit(*job(), "+callback=[gpu_memory]").err.count("gpu_memory logs nothing") == 1
    assert "gpu_memory" not in Path("run/metrics.csv").read_text()


def test_gpu_memory_is_the_fullest_ranks_and_the_peak_starts_anew(monkeypatch):
    sizes = {"memory_allocated": 1, "max_memory_allocated": 3, "memory_reserved": 4}
    for name in sizes:
        monkeypatch.setattr(torch.cuda, name, lambda device, name=name: sizes[name] * 2**30)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: sizes.update(max_memory_allocated=1))
    ranks = SimpleNamespace(gather=lambda own: [own, {"allocated": 0, "peak": 0, "reserved": 5 * 2**30}])
    rows = [{"lr": 1}, {"lr": 1}]
    for row in rows:
        GPUMemoryMonitor().on_log(SimpleNamespace(device=torch.device("cuda"), ranks=ranks), row)
    assert rows[0] == {"lr": 1, "gpu_memory/allocated_gib": 1, "gpu_memory/peak_gib": 3, "gpu_memory/reserved_gib": 5}
    assert rows[1]["gpu_memory/peak_gib"] == 1


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [([], [5, 6, 3, 6]), (["callback.disk.disk=/dev/sda1", "callback.network.interface=lo"], [1, 2, 100, 100])],
)
def test_rates_follow_the_systems_counters(staged_time, monkeypatch, chosen, expected):
    def counted(kind, *rates):
        return kind(*(int(rate * 1e6 * staged_time.now()) for rate in rates))

    def interfaces(pernic):
        steady = {"lo": counted(Interface, 100, 100), "eth0": counted(Interface, 1, 2), "ib0": counted(Interface, 2, 4)}
        return steady | {f"veth{staged_time.now()}": Interface(10**12, 10**12)}  # there for one reading only

    def disks(perdisk=False):
        return {"sda": counted(Disk, 5, 6), "sda1": counted(Disk, 1, 2)} if perdisk else counted(Disk, 5, 6)

    monkeypatch.setattr(psutil, "net_io_counters", interfaces)
    monkeypatch.setattr(psutil, "disk_io_counters", disks)
    fit(*timed(forward=2, scoring=5), "+callback=[disk,network]", *chosen, "log_interval=3ba")
    for row in runs.rows("run"):
        assert [value for name, value in row.items() if name.endswith("mb_per_second")] == pytest.approx(expected)


@pytest.mark.slow
def test_a_machine_that_hides_its_disks(monkeypatch):
    monkeypatch.setattr(psutil, "disk_io_counters", lambda perdisk=False: {} if perdisk else None)
    assert fit(*job(), "+callback=[disk]").err.count("shows no disk") == 1
    assert "disk/" not in Path("run/metrics.csv").read_text()
