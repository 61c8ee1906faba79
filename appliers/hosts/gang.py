"""The ranks of a group or of a run, each on a host of its own.

NAME/node/       the records and logs of the rank's supervisor, or of a cluster node's keeper
NAME/node/home   the node's home; a guest has none, and uses its cluster's
NAME/shared/     a cluster node's activity. With several nodes, a reconcile turns them off once all are idle
"""

import dataclasses
import shlex
from collections.abc import Callable

from msgspec.structs import replace

from skyops.appliers.hosts.host import FORMAT, Claim, Host, Part, Seen
from skyops.appliers.hosts.pool import Pool, on_each
from skyops.appliers.shared import runs
from skyops.appliers.shared.homes import disks_of, fields_of, key_of
from skyops.appliers.shared.remote import RemoteShell
from skyops.specs.model.errors import Fatal, NoCapacity, Transient
from skyops.specs.model.infra import Launch, Mark, NodeGroup, Observed, Phase, Progress, Rank, Run
from skyops.specs.model.spec import is_under, whole_of
from skyops.specs.model.value import digest

Address = Callable[[Host], str]


def owner_of(seen: Seen) -> str:
    """The folder of the node that it runs on."""
    return f"{seen.host.root}/{seen.part.group or seen.part.name}"


def seat_of(seen: Seen) -> runs.Seat:
    part = seen.part
    node = part.rank + (part.mark.node if part.mark else 0)
    activity = f"{owner_of(seen)}/shared" if part.group or part.kind == "group" else ""
    gpus, pool = sum(part.share.devices.values()), part.infra.partition("/")[2]
    return runs.Seat(
        node,
        f"{seen.folder}/node",
        f"{part.name}.{node}",
        (),
        gpus,
        "SSH",
        pool,
        activity=activity,
        owned=False,
        claim=part.claim,
    )


def shell_of(seen: Seen) -> RemoteShell:
    seat, part = seat_of(seen), seen.part
    envs = {"HOME": f"{owner_of(seen)}/node/home", "CUDA_VISIBLE_DEVICES": ",".join(part.share.devices)}
    return seen.host.node_shell(envs | {"SKYOPS_NODE": f"{part.group or part.name}.{seat.rank};"}, seat.activity)


def halt(seen: Seen) -> None:
    runs.halt(seen.host.shell, "SKYOPS_RUN" if seen.part.group else "SKYOPS_NODE", [seat_of(seen)])
    seen.host.call("release", seen.part.name)


def remove(seen: Seen) -> None:
    seen.host.put(replace(seen.part, deleting=True))
    halt(seen)
    seen.host.call("remove", seen.part.name)


def _idle(ranks: list[Seen]) -> float | None:
    times = [each.idle or 0 for each in ranks if each.pid or each.idle]
    return max(times) if times and all(times) and ranks[0].part.on else None


def observed(ranks: list[Seen], address: Address, *, busy: bool = False) -> Observed:
    """`busy` is whether a guest runs on it."""
    head, by_rank = ranks[0].part, {each.part.rank: each for each in ranks}
    deleting, changing = (any(getattr(each.part, flag) for each in ranks) for flag in ("deleting", "changing"))
    phase = Phase.DELETING if deleting else Phase.CHANGING if changing else Phase.UP
    nodes = [
        {
            "rank": e.part.rank,
            "host": e.host.name,
            "address": address(e.host),
            "home": f"{owner_of(e)}/node/home",
            "pid": e.pid,
        }
        for e in ranks
    ]
    found = Observed(head.kind, f"{head.infra}/{head.name}", head.infra, head.mark, phase, uses=head.uses)
    found = replace(found, info={"nodes": nodes})
    if head.kind == "run":
        progress = tuple(by_rank[i].rank if i in by_rank else Rank(Progress.NONE) for i in range(head.count))
        return found if changing and set(progress) == {Rank(Progress.NONE)} else replace(found, ranks=progress)
    alive, idle = sum(each.pid is not None for each in ranks), None if busy else _idle(ranks)
    if phase is Phase.UP and (idle or not head.on):
        fields, detail = head.fields | {"num_nodes": head.count}, "stopped by autostop" * bool(idle)
        lingering = any(each.pid for each in ranks) and not busy
        return replace(found, phase=Phase.OFF, fields=fields, detail=detail, ended=idle, lingering=lingering)
    return replace(found, fields=head.fields | {"num_nodes": alive})


@dataclasses.dataclass
class Gang:
    """Each step looks again, so that it goes on from whatever an earlier call has left."""

    pool: Pool
    mark: Mark
    kind: str

    def ranks(self, parts: list[Seen] | None = None) -> list[Seen]:
        key = key_of(self.mark, self.kind)
        mine = (e for e in (parts or self.pool.parts()) if e.part.mark and key_of(e.part.mark, e.part.kind) == key)
        return sorted((each for each in mine if each.part.kind == self.kind), key=lambda each: each.part.rank)

    def run(self, want: Run, host: list[Seen], launch: Launch, address: Address) -> None:
        """`host` is the group that it is a guest on."""
        ranks, count = self.ranks(), want.task.num_nodes
        if ranks and not any(each.part.changing for each in ranks):
            return
        part = Part(FORMAT, "run", self._name(ranks), self.pool.infra, want.mark, count=count, changing=True)
        if isinstance(want.nodes, NodeGroup):
            claim = Claim(part.name, part.share)
            if want.task.service:
                service = digest([want.mark.lineage, whole_of(want.mark.address)])[:12]
                claim = replace(claim, port=want.task.service.ports, service=service, version=digest(want.task)[:12])
            self._seat(replace(part, uses=disks_of(want.nodes)), want.nodes, claim, ranks)
        elif len(nodes := [each for each in host if 0 <= each.part.rank - want.mark.node < count]) < count:
            raise Fatal(f"{want.nodes.id} lacks a node")
        else:
            for rank, node in enumerate(nodes):
                guest = replace(part, rank=rank, group=node.part.name, share=node.part.share, uses=(want.nodes.id,))
                node.host.put(guest)
        ranks = self.ranks()
        addresses = [address(each.host) for each in ranks]
        folders = [seat_of(each).folder for each in ranks]
        unstarted = {each.host: each for each in ranks if each.rank.progress is Progress.NONE}

        def start(host: Host) -> None:
            seen = unstarted[host]
            if seen.part.claim and "lapsed" in host.call("lapsed", part.name):
                raise Transient(f"the claim on {host.name} lapsed before its rank began")
            _furnish(seen, want.nodes if isinstance(want.nodes, NodeGroup) else None)
            seat = dataclasses.replace(seat_of(seen), addresses=addresses, peer_folders=folders)
            runs.start(shell_of(seen), want, seat, launch)

        on_each(list(unstarted), start)
        self._settle(ranks)

    def group(self, want: NodeGroup) -> None:
        parts = self.pool.parts()
        ranks, fields = self.ranks(parts), fields_of(want)
        part = Part(FORMAT, "group", self._name(ranks), self.pool.infra, want.mark, count=want.count, fields=fields)
        part = replace(
            part, uses=disks_of(want) if want.on or not ranks else ranks[0].part.uses, on=want.on, changing=True
        )
        idled = _idle(ranks) and not any(each.pid for each in parts if each.part.group == part.name)
        wipes = idled and want.resources.autostop and want.resources.autostop.down
        for each in ranks:
            each.host.put(replace(part, rank=each.part.rank, share=each.part.share, claim=each.part.claim))
        for each in ranks[::-1]:
            if not want.on or each.part.rank >= want.count or idled or not each.pid:
                for guest in (g for g in parts if g.part.group == part.name and g.host is each.host and g.pid):
                    halt(guest)
                halt(each)
                stale = ["node/start", "shared/idle", "shared/quiet", *(["node/home"] if wipes else [])]
                each.host.shell.run(f"rm -rf {shlex.join(f'{each.folder}/{name}' for name in stale)}")
            if each.part.rank >= want.count:
                each.host.call("remove", part.name)
        if want.on or not ranks:
            try:
                self._seat(part, want, Claim(part.name, part.share), self.ranks())
            except NoCapacity:
                self._undo([each for each in ranks if each.part.rank < want.count and not each.part.changing])
                raise
        ranks = self.ranks()
        for each in ranks if want.on else ():
            _keep(each, want)
        self._settle(ranks)

    def _seat(self, part: Part, nodes: NodeGroup, claim: Claim, ranks: list[Seen]) -> None:
        """A rank that has a host keeps it, and claims it anew unless it has begun."""
        places = (each.disk.id.partition(":") for each in nodes.attachments)
        pinned = {host for host, _, path in places if not (self.pool.shared and is_under(path, self.pool.shared))}
        if len(pinned) > 1:
            raise Fatal(f"its volumes are on different hosts: {', '.join(sorted(pinned))}")
        for each in (each for each in ranks if each.rank.progress is Progress.NONE):
            each.host.call("release", part.name)
            self.pool.seat(replace(part, rank=each.part.rank), nodes.resources, claim, [each.host])
        lacking = sorted(set(range(nodes.count)) - {each.part.rank for each in ranks})
        for index, rank in enumerate(lacking):
            used = {each.host for each in (self.ranks() if index else ranks)}
            free = [each for each in self.pool.hosts if each not in used and each.name in (pinned or [each.name])]
            self.pool.seat(replace(part, rank=rank), nodes.resources, claim, free, len(lacking) - index - 1)

    def _undo(self, before: list[Seen]) -> None:
        """A group that finds no room for all its nodes holds none that it does not use."""
        was = {each.part.rank: each for each in before}
        for each in self.ranks():
            if not each.pid:
                each.host.call("release", each.part.name)
            if old := was.get(each.part.rank):
                each.host.put(old.part if each.pid else replace(old.part, on=False))

    def _settle(self, ranks: list[Seen]) -> None:
        for each in ranks:
            each.host.put(replace(each.part, changing=False))

    def _name(self, ranks: list[Seen]) -> str:
        """The address that it began with is only there to be read."""
        fresh = f"{self.mark.address.replace('/', '-')[:60]}-{key_of(self.mark, self.kind)}"
        return ranks[0].part.name if ranks else fresh


def _furnish(seen: Seen, group: NodeGroup | None) -> None:
    """Make the node's home, with a link to each volume."""
    steps = ['mkdir -p "$HOME"']
    for each in group.attachments if group else ():
        path, link = each.disk.id.partition(":")[2], runs.node_path(each.path)
        target = shlex.quote(f"{path}/{each.sub_path or ''}")
        steps += [
            f"cd {shlex.quote(path)}",
            f"link={link}",
            f'mkdir -p {target} "${{link%/*}}"',
            f'ln -sfn {target} "$link"',
        ]
    shell_of(seen).run(" && ".join(steps))


def _keep(seen: Seen, group: NodeGroup) -> None:
    runs.set_timer(seen.host.shell, seat_of(seen), group.resources.autostop, alone=group.count == 1)
    if not seen.pid:
        _furnish(seen, group)
        runs.keep(seen.host.shell, seat_of(seen))
