"""Choosing the network interface on which a rank's gloo listens."""

import os
import socket
import sys
from urllib.parse import urlsplit

import psutil

from trainctl.distributed.topology import RankInfo


def gloo_interface(rank_info: RankInfo) -> str | None:
    """Return the name of the network interface for gloo, or None to leave the choice to gloo.

    On one node it is the loopback, which opens no port to others. On several, it is the one that leads to the first
    node. Gloo would take the address of the host's name, which on many systems is a loopback address.
    """
    if rank_info.size == rank_info.local_size:
        return "lo0" if sys.platform == "darwin" else "lo"
    first_node = os.environ.get("MASTER_ADDR") or urlsplit(rank_info.rendezvous or "").hostname
    address = _own_address_toward(first_node) if first_node else None
    # The first node may know its own name as a loopback address, and then cannot tell how the others reach it.
    if address is None or address.startswith("127."):
        return None
    interfaces = psutil.net_if_addrs()
    return next((name for name in interfaces if any(entry.address == address for entry in interfaces[name])), None)


def _own_address_toward(host: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 1))  # this picks a route, and sends nothing
        except OSError:
            return None
        return probe.getsockname()[0]
