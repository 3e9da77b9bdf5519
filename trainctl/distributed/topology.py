"""Which devices a job takes, and where this process stands among its ranks."""

import os
import re
import subprocess
from dataclasses import dataclass

import torch

from trainctl.core.settings import Settings
from trainctl.runtime.device import accelerator
from trainctl.utils.errors import InputError

_IDLE_MIB = 1024  # a desktop and the driver take some hundreds


@dataclass(frozen=True)
class RankInfo:
    """One rank."""

    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    rendezvous: str | None = None  # a URL for torch.distributed


def outside_place(settings: Settings) -> RankInfo | None:
    """This process's place, if `torchrun` or `srun` has made it one of several ranks."""
    env = os.environ
    if {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= env.keys():
        launcher, rendezvous = "torchrun", "env://"
        rank, size, local_rank = (int(env[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        local_size = int(env.get("LOCAL_WORLD_SIZE") or size // settings.num_nodes)
        if int(env.get("TORCHELASTIC_MAX_RESTARTS", 0)) and settings.output_dir is None:
            raise InputError("Set 'output_dir', or each of torchrun's restarts would begin a new run.")
    elif (tasks := _slurm_tasks()) and (tasks[0] > tasks[1] or settings.devices == 1):
        launcher, rendezvous = "srun", _meeting_point()
        rank, size, local_rank = int(env["SLURM_PROCID"]), tasks[0], int(env["SLURM_LOCALID"])
        local_size = -(-size // tasks[1])
    else:
        return None

    devices = settings.devices
    count = len(devices) if isinstance(devices, list) else local_size if devices in ("auto", 1) else devices
    if count != local_size:
        raise InputError(f"'devices' is {devices}, but {launcher} started {local_size} processes per node.")
    if settings.num_nodes not in (1, size // local_size):
        raise InputError(f"'num_nodes' is {settings.num_nodes}, but {launcher} runs on {size // local_size}.")
    if settings.max_restarts:
        raise InputError(f"'max_restarts' needs trainctl to start the ranks. Here {launcher} must restart them.")
    kind = accelerator(settings)
    if kind == "cuda" and torch.cuda.device_count() == 1 and launcher == "srun":  # Slurm shows each task its own GPU
        device = torch.device("cuda", 0)
    else:
        device = _devices(kind, devices if isinstance(devices, list) else local_size)[local_rank]
    return RankInfo(device, rank, size, local_rank, local_size, rendezvous)


def own_places(settings: Settings, alone: bool = False) -> list[RankInfo]:
    """The ranks for trainctl to start on this node. On a single node they have no rendezvous yet.

    A node that works `alone` ignores the other tasks of its `srun`.
    """
    kind, wanted, tasks = accelerator(settings), settings.devices, None if alone else _slurm_tasks()
    nodes = tasks[1] if tasks else settings.num_nodes
    if settings.num_nodes not in (1, nodes):
        raise InputError(f"'num_nodes' is {settings.num_nodes}, but srun runs on {nodes}.")
    if wanted == "auto":  # every node needs equally many, so several nodes take all that they have
        wanted = 1 if kind != "cuda" else torch.cuda.device_count() if nodes > 1 else free_gpus()
    devices, node, rendezvous = _devices(kind, wanted), 0, None
    if nodes > 1:
        given = os.environ.get("SLURM_NODEID" if tasks else "NODE_RANK", "")
        if not given.isdigit() or int(given) >= nodes or not (tasks or "MASTER_ADDR" in os.environ):
            raise InputError(
                f"'num_nodes' is {nodes}. Run the command on each node with NODE_RANK (0 to {nodes - 1}) and "
                "MASTER_ADDR (node 0's address) set, or start it with torchrun or srun."
            )
        node, rendezvous = int(given), _meeting_point()
    local = len(devices)
    return [RankInfo(each, node * local + at, nodes * local, at, local, rendezvous) for at, each in enumerate(devices)]


def free_gpus() -> list[int]:
    """The visible GPUs on which nothing holds memory. Asking CUDA itself would take memory on each."""
    query = ["nvidia-smi", "--query-gpu=uuid,memory.used", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        lines = ""
    used = {uuid: int(mib) for uuid, mib in re.findall(r"GPU-(\S+), (\d+)", lines)}
    visible = range(torch.cuda.device_count())
    free = [at for at in visible if used.get(str(torch.cuda.get_device_properties(at).uuid), 0) < _IDLE_MIB]
    if not free:
        raise InputError("'devices' is auto, but every GPU is in use. To share one, name it: devices=[0].")
    return free


def _devices(kind: str, wanted: int | list[int]) -> list[torch.device]:
    indices = wanted if isinstance(wanted, list) else list(range(wanted))
    if kind == "cpu":
        return [torch.device("cpu")] * len(indices)
    present = torch.cuda.device_count() if kind == "cuda" else 1
    if max(indices) >= present:
        raise InputError(f"'devices' is {wanted}, but this machine has {present} of the kind {kind}, numbered from 0.")
    return [torch.device(kind, index) for index in indices]


def _slurm_tasks() -> tuple[int, int] | None:
    """The tasks and nodes of an `srun` that has several tasks. A batch script has none, nor has `srun --pty bash`."""
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    return (
        (tasks, int(os.environ.get("SLURM_STEP_NUM_NODES", 1)))
        if tasks > 1 and "SLURM_PTY_PORT" not in os.environ
        else None
    )


def _meeting_point() -> str:
    env, port = os.environ, 29500
    if "SLURM_JOB_ID" in env:  # jobs that share a node must not share a port
        port = 15000 + (int(env["SLURM_JOB_ID"]) * 16 + int(env.get("SLURM_STEP_ID", 0))) % 15000
    # The first name of a list such as gpu[03-05,09],other
    host = env.get("MASTER_ADDR") or re.sub(r"\[(\d+)[^\]]*\]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]
    return f"tcp://{host}:{env.get('MASTER_PORT', port)}"
