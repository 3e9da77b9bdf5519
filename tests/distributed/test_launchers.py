"""Several nodes, outside launchers, and the choice of devices. Every address is loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.support import runs
from tests.support.commands import SGD, cli, job, refused
from tests.support.processes import Process
from trainctl.core.settings import Settings
from trainctl.distributed import topology
from trainctl.utils.errors import InputError

JOB = [*job("Noisy"), *SGD, "data._target_=rank_toys.Prepared"]  # which notes each call of `prepare`


def loopback():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": interface}


def assert_one_run_like_one_process(nodes):
    assert len(Path("prepared").read_text().split()) == nodes
    (run,) = Path("runs/quickstart").iterdir()
    cli("fit", *JOB, "output_dir=one")
    runs.assert_close(runs.tensors(run), runs.tensors("one"), 1e-5)
    assert [row["step"] for row in runs.rows(run)] == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_two_torchrun_agents_act_as_two_nodes():
    env = loopback()
    shared = ["--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={env['MASTER_PORT']}"]
    commands = [
        [sys.executable, "-m", "torch.distributed.run", *shared, f"--node-rank={node}", "-m", "trainctl", "fit", *JOB]
        for node in (0, 1)
    ]
    agents = [subprocess.Popen(each, env=os.environ | env, stdout=subprocess.PIPE, text=True) for each in commands]
    try:
        outputs = [agent.communicate(timeout=400)[0] for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()
    assert [agent.returncode for agent in agents] == [0, 0]
    assert [output.count("finished") for output in outputs] == [1, 0]
    assert_one_run_like_one_process(nodes=2)


@pytest.mark.slow
def test_num_nodes_with_the_same_command_on_each():
    env = loopback()
    nodes = [Process("fit", *JOB, "num_nodes=2", "devices=2", env=env | {"NODE_RANK": str(node)}) for node in (0, 1)]
    assert ["finished" in node.wait().out for node in nodes] == [True, False]
    assert_one_run_like_one_process(nodes=2)


def test_the_tasks_of_an_srun_become_ranks():
    step = loopback() | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "SLURM_JOB_ID": "7"}
    tasks = [Process("fit", *JOB, env=step | {"SLURM_PROCID": n, "SLURM_LOCALID": n}) for n in ("0", "1")]
    assert ["finished" in task.wait().out for task in tasks] == [True, False]
    assert_one_run_like_one_process(nodes=1)


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[03-05,09],other", "gpu03"), ("a1,a2", "a1"), ("r[1-2]n[07-08]", "r1n07")]
)
def test_an_srun_with_one_task_per_node_starts_the_ranks_of_each(monkeypatch, nodes, first):
    step = {"STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 2, "NODEID": 1, "JOB_ID": 7, "STEP_NODELIST": nodes}
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    settings = Settings(accelerator="cpu", devices=3)
    places = topology.node_ranks(settings)
    assert topology.launcher_rank(settings) is None
    assert [(place.rank, place.local_rank, place.size) for place in places] == [(3, 0, 6), (4, 1, 6), (5, 2, 6)]
    assert places[0].rendezvous.startswith(f"tcp://{first}:")


@pytest.fixture
def four_gpus(monkeypatch, project):
    """As torch and nvidia-smi would report them. Returns a function that sets the memory in use."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=f"id{3 - index}"))
    monkeypatch.setenv("PATH", f"{project}{os.pathsep}{os.environ['PATH']}")

    def use(*mib):
        (project / "nvidia-smi").write_text(
            "#!/bin/sh\n" + "".join(f"echo 'GPU-id{n}, {m}'\n" for n, m in enumerate(mib))
        )
        (project / "nvidia-smi").chmod(0o755)

    return use


def test_auto_picks_the_free_gpus_by_their_identity(four_gpus):
    four_gpus(30000, 4, 9000, 300)
    assert [str(place.device) for place in topology.node_ranks(Settings(devices="auto"))] == ["cuda:0", "cuda:2"]
    assert [str(place.device) for place in topology.node_ranks(Settings(devices=[3, 1]))] == ["cuda:3", "cuda:1"]
    with pytest.raises(InputError, match="this machine has 4"):
        topology.node_ranks(Settings(devices=5))
    four_gpus(30000, 30000, 9000, 2000)
    with pytest.raises(InputError, match="every GPU is in use"):
        topology.node_ranks(Settings(devices="auto"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("strategy=fsdp microbatch_size=auto", "microbatch_size=auto cannot work with strategy=fsdp"),
        ("distributed.sync_batchnorm=true microbatch_size=auto", "cannot work with distributed.sync_batchnorm"),
        ("strategy=fsdp channels_last=true", "cannot shard channels-last"),
        ("strategy=fsdp distributed.comm_hook._target_=rank_toys.counting_hook", "is for strategy=ddp"),
        ("num_nodes=2", "NODE_RANK"),
        ("distributed.sync_batchnorm=true", "has no BatchNorm"),
        ("distributed.activation_checkpointing=true distributed.wrap=[Liner]", "Did you mean 'Linear'"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(overrides, message):
    assert message in refused("fit", *job(), "devices=2", *overrides.split(), "output_dir=run")
    assert not Path("run").exists()


def test_a_launcher_that_disagrees_with_the_config_is_named(monkeypatch):
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert "'devices' is 4, but torchrun started 2" in refused("fit", *job(), "devices=4")
