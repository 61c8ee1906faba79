"""The addresses and host names of nodes that share this machine's network."""

import os
import sys
from functools import cache

from skyops.appliers.local.shell import LocalShell
from skyops.specs.model.errors import Fatal
from skyops.specs.model.infra import Run
from skyops.specs.model.value import digest

_NODES_IN_A_BLOCK = 250  # a block is 127.X.Y.*
_BLOCKS_OF_A_MEMBER = 4
MOST_NODES = _NODES_IN_A_BLOCK * _BLOCKS_OF_A_MEMBER


def loopback_address(node_number: int, member_uid: str = "") -> str:
    """Linux answers on all of 127/8, so each node can bind the same port.

    A replica or a task of a job group gets blocks of its own, outside 127.0.*, from its uid: PARENT_UID, `m`, NUMBER.
    """
    if sys.platform != "linux":
        return "127.0.0.1"
    first_block = 0
    if member_uid:
        parent_uid, _, number = member_uid.rpartition("m")
        first_block = 256 + (int(digest(parent_uid)[:8], 16) + _BLOCKS_OF_A_MEMBER * int(number)) % (253 * 256)
    high, low = divmod(first_block + node_number // _NODES_IN_A_BLOCK, 256)
    return f"127.{high}.{low}.{node_number % _NODES_IN_A_BLOCK + 1}"


def hosts_file_lines(run: Run) -> str:
    """The names of all nodes of the run's job group, if it is in one."""
    return "\n".join(
        f"{loopback_address(rank, peer.uid)} {run.host_name(peer, rank)}"
        for peer in run.peers
        for rank in range(peer.count)
    )


@cache
def unshare_options() -> str:
    """The options with which this user gets a mount namespace, and so an /etc/hosts. Empty if there are none."""
    options = "--mount" if os.geteuid() == 0 else "--mount --map-current-user --keep-caps"
    try:
        LocalShell().run(f"unshare {options} mount --bind /etc/hosts /etc/hosts")
    except Fatal:
        return ""
    return options
