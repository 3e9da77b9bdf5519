"""Which devices a job uses, and which rank this process is."""

import math
import os
import re
import subprocess
from dataclasses import dataclass
from typing import NamedTuple

import torch

from trainctl.core.settings import Settings
from trainctl.runtime.device import accelerator
from trainctl.utils.errors import InputError

_IDLE_MIB = 1024  # a desktop and the driver take some hundreds


@dataclass(frozen=True)
class RankInfo:
    """A rank's device, its number among all ranks and among those of its node, and where the ranks meet."""

    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    rendezvous: str | None = None  # a URL for torch.distributed


class _SlurmStep(NamedTuple):
    """The size of an `srun`."""

    tasks: int
    nodes: int


def launcher_rank(settings: Settings) -> RankInfo | None:
    """Return this process's rank if `torchrun` or `srun` started it as one, and otherwise None."""
    env = os.environ
    if {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= env.keys():
        launcher = "torchrun"
        rendezvous = "env://"
        rank, size, local_rank = (int(env[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        local_size = int(env.get("LOCAL_WORLD_SIZE") or size // settings.num_nodes)
        if int(env.get("TORCHELASTIC_MAX_RESTARTS", 0)) and settings.output_dir is None:
            raise InputError("Set 'output_dir', or each of torchrun's restarts would begin a new run.")
    else:
        slurm = _slurm_step()
        # With one task to a node and several devices, each task starts its node's ranks itself.
        if slurm is None or (slurm.tasks <= slurm.nodes and settings.devices != 1):
            return None
        launcher = "srun"
        rendezvous = _rendezvous_url()
        rank = int(env["SLURM_PROCID"])
        size = slurm.tasks
        local_rank = int(env["SLURM_LOCALID"])
        local_size = math.ceil(size / slurm.nodes)

    devices = settings.devices
    count = len(devices) if isinstance(devices, list) else devices
    if devices not in ("auto", 1) and count != local_size:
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


def node_ranks(settings: Settings, alone: bool = False) -> list[RankInfo]:
    """Return the ranks for trainctl to start on this node. On a single node they have no rendezvous yet.

    A node that works `alone` ignores the other tasks of its `srun`.
    """
    kind = accelerator(settings)
    slurm = None if alone else _slurm_step()
    nodes = slurm.nodes if slurm else settings.num_nodes
    if settings.num_nodes not in (1, nodes):
        raise InputError(f"'num_nodes' is {settings.num_nodes}, but srun runs on {nodes}.")
    devices = _devices(kind, _auto_devices(kind, nodes) if settings.devices == "auto" else settings.devices)
    node_rank = 0
    rendezvous = None
    if nodes > 1:
        text = os.environ.get("SLURM_NODEID" if slurm else "NODE_RANK", "")
        if not text.isdigit() or int(text) >= nodes or not (slurm or "MASTER_ADDR" in os.environ):
            raise InputError(
                f"'num_nodes' is {nodes}. Run the command on each node with NODE_RANK (0 to {nodes - 1}) and "
                "MASTER_ADDR (node 0's address) set, or start it with torchrun or srun."
            )
        node_rank = int(text)
        rendezvous = _rendezvous_url()
    local_size = len(devices)
    return [
        RankInfo(device, node_rank * local_size + local_rank, nodes * local_size, local_rank, local_size, rendezvous)
        for local_rank, device in enumerate(devices)
    ]


def free_gpus() -> list[int]:
    """Return the visible GPUs on which nothing holds memory. Asking CUDA itself would take memory on each."""
    query = ["nvidia-smi", "--query-gpu=uuid,memory.used", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        lines = ""
    used = {uuid: int(mib) for uuid, mib in re.findall(r"GPU-(\S+), (\d+)", lines)}
    uuids = [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
    free = [index for index, uuid in enumerate(uuids) if used.get(uuid, 0) < _IDLE_MIB]
    if not free:
        raise InputError("'devices' is auto, but every GPU is in use. To share one, name it: devices=[0].")
    return free


def _auto_devices(kind: str, nodes: int) -> int | list[int]:
    if kind != "cuda":
        return 1
    # Every node needs equally many, so several nodes take all that they have.
    return torch.cuda.device_count() if nodes > 1 else free_gpus()


def _devices(kind: str, wanted: int | list[int]) -> list[torch.device]:
    indices = wanted if isinstance(wanted, list) else list(range(wanted))
    if kind == "cpu":
        return [torch.device("cpu")] * len(indices)
    present = torch.cuda.device_count() if kind == "cuda" else 1
    if max(indices) >= present:
        raise InputError(f"'devices' is {wanted}, but this machine has {present} of the kind {kind}, numbered from 0.")
    return [torch.device(kind, index) for index in indices]


def _slurm_step() -> _SlurmStep | None:
    """Return the size of an `srun` that has several tasks. A batch script has none, nor has `srun --pty bash`."""
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks <= 1 or "SLURM_PTY_PORT" in os.environ:
        return None
    return _SlurmStep(tasks, int(os.environ.get("SLURM_STEP_NUM_NODES", 1)))


def _rendezvous_url() -> str:
    env = os.environ
    port = 29500
    if "SLURM_JOB_ID" in env:  # jobs that share a node must not share a port
        port = 15000 + (int(env["SLURM_JOB_ID"]) * 16 + int(env.get("SLURM_STEP_ID", 0))) % 15000
    # The first name of a list such as gpu[03-05,09],other
    host = env.get("MASTER_ADDR") or re.sub(r"\[(\d+)[^\]]*\]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]
    return f"tcp://{host}:{env.get('MASTER_PORT', port)}"
