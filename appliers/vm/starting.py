"""Starts, reads and ends runs on a gang's VMs, over SSH."""

import shlex
import time
from contextlib import suppress
from dataclasses import dataclass, field

from skyops.appliers.shared import identity, runs
from skyops.appliers.vm.cloud import Vm
from skyops.appliers.vm.gang import Gang
from skyops.appliers.vm.nodes import HOME, Nodes, NotYet
from skyops.appliers.vm.ssh import ACTIVITY
from skyops.specs.model.errors import ProviderError
from skyops.specs.model.infra import Launch, Mark, Offer, Run, Stream
from skyops.specs.model.resources import split_accelerators
from skyops.specs.model.value import digest

_SHUNNED = 60  # seconds for which a VM that SSH did not reach is not asked for logs


def folder_of(mark: Mark) -> str:
    return f"{HOME}/runs/{identity.id_of(mark, 'run')}"


@dataclass
class Starter:
    nodes: Nodes
    scheme: str  # of the buckets that a VM's identity reaches, with the `suffix` of their names
    _silent: dict[str, float] = field(default_factory=dict)

    def prepare(self, gang: Gang, run: Run) -> None:
        """Raises `NotYet` until every rank can be started, so that a gang begins together or not at all."""
        running = {vm.rank: vm for vm in gang.present if vm.state == "running"}
        nodes = range(run.mark.node, run.mark.node + run.task.num_nodes)
        if any(rank not in running for rank in nodes):
            raise NotYet("its VMs are not all running")
        # An absolute path is the user's to write, as it is on a machine of their own.
        paths = (*run.task.file_mounts, *run.task.remote_mounts, *(f"{each}/." for each in run.task.inline_volumes))
        parents = "".join(f"own {shlex.quote(path)} && " for path in paths if path.startswith("/"))
        own = 'own() { [ -w "$1" ] || { sudo mkdir -p "${1%/*}/" && sudo chown "$(id -u)" "${1%/*}/"; }; }'
        for rank, vm in running.items():
            head = f"echo {running[0].private_address} >{ACTIVITY}/head" if rank and 0 in running else ":"
            self.nodes.on_host(vm, f"{{ {own}; {parents * (rank in nodes)}{head}; }}")

    def permit(self, gang: Gang, run: Run) -> None:
        if gang.fence and (buckets := [each.url for each in run.buckets]):
            self.nodes.cloud.permit(gang.fence, f"buckets-{digest(sorted(buckets))[:12]}", None, buckets)

    def start(self, gang: Gang, run: Run, at: Offer, launch: Launch) -> None:
        """On each VM that still runs. One that has been started on before starts nothing more."""
        vms = [gang.vm(run.mark.node + rank) for rank in range(run.task.num_nodes)]
        addresses = [(vm and vm.private_address) or "" for vm in vms]
        _, region, zone = gang.place.split("/")
        for vm in vms:
            if vm and vm.state == "running":
                gpus, title = split_accelerators(at.accelerators)[1], self.nodes.cloud.title
                token = f"{identity.id_of(run.mark, 'run')}.{vm.rank}"
                seat = runs.Seat(
                    vm.rank,
                    folder_of(run.mark),
                    token,
                    addresses,
                    gpus,
                    title,
                    region,
                    zone=zone,
                    identity=self.scheme,
                    activity=ACTIVITY,
                )
                runs.start(self.nodes.ssh.shell(vm), run, seat, launch)

    def end(self, gang: Gang, mark: Mark) -> None:
        """A run on a cluster, with its files. On a VM that is off it has ended already."""
        folder = folder_of(mark)
        for vm in gang.present:
            if vm.state == "running":
                shell = self.nodes.ssh.shell(vm)
                shell.run(f"[ ! -d {folder} ] || : >{folder}/dismissed")
                runs.halt(shell, "SKYOPS_RUN", [runs.Seat(vm.rank, folder, f"{identity.id_of(mark, 'run')}.{vm.rank}")])
                self.nodes.ssh.shell(vm, on_host=True).run(f"sudo rm -rf --one-file-system {folder}")

    def log(self, vm: Vm | None, mark: Mark, stream: Stream, offset: int) -> bytes | None:
        """None if the VM cannot be asked."""
        if vm and vm.state == "running" and "hostkey" in vm.notes and time.monotonic() >= self._silent.get(vm.id, 0):
            with suppress(ProviderError):
                return runs.log(self.nodes.ssh.shell(vm), folder_of(mark), stream, offset)
            self._silent[vm.id] = time.monotonic() + _SHUNNED
        return None
