"""The applier for this machine."""

import hashlib
import os
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from skyops.appliers.local.machine import ThisMachine
from skyops.appliers.local.nodes import HOST, Nodes, unshare
from skyops.appliers.local.store import Entry, Store
from skyops.appliers.shared import runs
from skyops.appliers.shared.homes import disks_of, fields_of, key_of, refuse_beyond_home
from skyops.appliers.shared.machine import Share
from skyops.specs.model.errors import Fatal, NoCapacity
from skyops.specs.model.infra import (
    Capabilities,
    Disk,
    Finding,
    Launch,
    Mark,
    Need,
    NodeGroup,
    Observed,
    Offer,
    Owner,
    Phase,
    Primitive,
    Rank,
    Run,
    Shell,
    Stock,
    Stream,
)
from skyops.specs.model.spec import Volume

INFRA = "local"
_FORMAT = 1
_MOST_NODES = 1000
_POSITIVE = {"type": "number", "exclusiveMinimum": 0}
_IN_PLACE = frozenset({"labels", "resources.labels", "resources.ports", "resources.autostop"})

Probes = Sequence[tuple[int | None, Rank]]


class LocalApplier:
    capabilities = Capabilities(
        honours=_IN_PLACE
        | {"grace_period", "inter_connection", "config.host_path", "config.access_mode=ReadWriteMany"},
        in_place=_IN_PLACE | {"size", "num_nodes", "config.access_mode"},
        settings={
            "type": "object",
            "additionalProperties": False,
            "properties": {"cpus": _POSITIVE, "memory": _POSITIVE, "hourly": {"type": "number", "minimum": 0}},
        },
        only_when_named=True,
        one_machine=True,
        confirm_timeout=5,
    )

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._store, self._machine, self._hourly = Store(), ThisMachine(settings), settings.get("hourly", 0)

    def identity(self) -> dict[str, str]:
        machine = Path("/etc/machine-id")
        id_ = machine.read_bytes().strip() if machine.exists() else b""
        on = f" on machine {hashlib.sha256(id_).hexdigest()[:8]}" if id_ else ""
        return {INFRA: f"{self._store.root}{on}"}

    def check(self) -> list[Finding]:
        root = self._store.root
        problems = [f"{tool} is not on PATH." for tool in ("bash", "tar", "grep") if not shutil.which(tool)]
        if not os.access(next(each for each in (root, *root.parents) if each.exists()), os.W_OK):
            problems.append(f"{root} cannot be written. Set SKYOPS_HOME.")
        return [Finding(INFRA, "error", each) for each in problems] or [
            Finding(INFRA, "ok", f"Its files go in {root}.")
        ]

    def stock(self) -> list[Stock]:
        return self._machine.stock(INFRA, self._taken())

    def offers(self, need: Need | Volume) -> list[Offer]:
        if isinstance(need, Volume):
            if need.config.get("host_path") and not need.use_existing:
                raise NoCapacity("`config.host_path` names a directory that exists, so it needs `use_existing: true`.")
            return [Offer(INFRA, hourly=0)]
        task, resources = need.task, need.resources
        refuse_beyond_home(need)
        if need.peers and not unshare():
            raise NoCapacity("host names need `unshare --mount`, which is denied here. Set `inter_connection: false`.")
        if task.num_nodes > _MOST_NODES:
            raise NoCapacity(f"it runs at most {_MOST_NODES} nodes for one task.")
        share = self._machine.allot(resources, task.num_nodes, [])[0]
        return [
            Offer(INFRA, accelerators=resources.accelerators, hourly=self._hourly, cpus=share.cpus, memory=share.memory)
        ]

    def observe(self, owner: Owner) -> list[Observed]:
        entries = [entry for entry in self._store.entries() if entry.mark and entry.mark.owner == owner]
        return [self._observed(entry, probes) for entry, probes in self._probed(entries)]

    def lookup(self, volume: Volume, at: Offer, name: str | None = None) -> Observed | None:
        if name:
            disks = (each for each in self._store.entries() if each.kind == "disk" and not each.source)
            return next((self._observed(each, ()) for each in disks if self._data(each) == Path(name).resolve()), None)
        if host_path := volume.config.get("host_path"):
            paths = [Path(host_path)]
        else:
            entries = self._store.entries()
            paths = [self._data(each) for each in entries if each.title == volume.name and not each.mark]
        if len(paths) > 1:
            choices = ", ".join(map(str, paths))
            raise Fatal(f"several volumes were named {volume.name}. Set `config.host_path` to one of {choices}.")
        return Observed("disk", str(paths[0]), INFRA, None, adopted=True) if paths and paths[0].is_dir() else None

    def ensure(self, want: Primitive, at: Offer, launch: Launch) -> Observed:
        with self._store.working_on(name := self._name(want)):
            entry = self._store.get(name)
            if entry and entry.deleting:
                self._remove(entry)
                entry = None
            if isinstance(want, Disk):
                entry = self._disk(want, at, entry)
            elif isinstance(want, NodeGroup):
                entry = self._group(want, entry)
            else:
                assert isinstance(want, Run)
                entry = self._run(want, entry, launch)
        return self._observed(*self._probed([entry])[0])

    def mark(self, found: Observed, mark: Mark | None) -> None:
        if mark and not found.mark and (entry := self._store.get(Path(found.id).parent.name)):
            self._store.alias(mark.uid).symlink_to(entry.name)
            self._store.put(replace(entry, mark=mark))
        elif entry := self._owned(found):
            if mark is None and entry.source:  # only a note that points at the user's directory
                self._store.remove(entry.name)
            else:
                title = mark.address.partition("/")[2] if mark and entry.title else entry.title
                self._store.put(replace(entry, mark=mark, title=title))

    def delete(self, found: Observed) -> None:
        if not (entry := self._owned(found)):
            return
        users = [each for each in self._store.entries() if found.id in (*each.uses, each.source) and each != entry]
        for user, probes in self._probed(users) if not entry.source else ():
            if user.mark or any(pid for pid, _ in probes):
                raise Fatal(f"{found.id} is in use by {self._store.folder(user.name)}")
        self._remove(self._store.put(replace(entry, deleting=True)))

    def log(self, run: Observed, rank: int, stream: Stream, offset: int) -> bytes:
        return runs.log(HOST, f"{run.id}/{rank}", stream, offset)

    def log_sizes(self, run: Observed, rank: int) -> Mapping[Stream, int]:
        return runs.log_sizes(HOST, f"{run.id}/{rank}")

    def stop_run(self, run: Observed) -> float:
        if not (entry := self._owned(run)):
            return 0
        folders = [f"{run.id}/{rank}" for rank in range(len(entry.shares))]
        with ThreadPoolExecutor(32) as threads:
            return max(threads.map(partial(runs.stop, HOST), folders), default=0)

    def shell(self, found: Observed, rank: int) -> Shell:
        if not (entry := self._owned(found)):
            raise Fatal(f"{found.id} is gone")
        return Nodes(self._store, entry).shell(rank)

    def _disk(self, want: Disk, at: Offer, entry: Entry | None) -> Entry:
        volume = want.volume
        if entry is None:
            entry = Entry(_FORMAT, "disk", self._name(want), want.mark, volume.name)
            if volume.use_existing:
                if not (found := self.lookup(volume, at)):
                    raise Fatal("the directory that `use_existing` names is gone")
                entry = replace(entry, source=found.id)
        if entry.source and not self._data(entry).is_dir():
            raise Fatal(f"{entry.source} is gone, and skyops did not create it")
        size = max(volume.size or 0, entry.fields.get("size", 0))
        fields = {"labels": volume.labels} | ({} if entry.source else {"size": size})
        entry = self._store.put(replace(entry, mark=want.mark, fields=fields))
        self._data(entry).mkdir(exist_ok=True)
        return entry

    def _group(self, want: NodeGroup, entry: Entry | None) -> Entry:
        entry = entry or Entry(_FORMAT, "group", self._name(want), want.mark, on=False)
        nodes = Nodes(self._store, entry)
        if entry.shares and (nodes.idle() or not want.on):
            entry = self._store.put(replace(entry, on=False, changing=True))
            self._halt_guests(entry)
            nodes.halt()
            entry = self._store.put(replace(entry, changing=False))
        if len(entry.shares) > want.count:
            nodes.drop(nodes.ranks[want.count :])
        kept = entry.shares[: want.count] if entry.on else ()
        entry = replace(
            entry,
            mark=want.mark,
            fields=fields_of(want),
            uses=disks_of(want) if want.on else entry.uses,
            on=want.on,
            changing=True,
        )
        entry = self._reserve(entry, want, kept) if want.on else replace(entry, shares=(Share(),) * want.count)
        if want.on:
            Nodes(self._store, entry).keep(want, [bool(pid) for pid, _ in self._probed([entry])[0][1]])
        return self._store.put(replace(entry, changing=False))

    def _run(self, want: Run, entry: Entry | None, launch: Launch) -> Entry:
        if entry is None:
            entry = Entry(_FORMAT, "run", self._name(want), want.mark, changing=True)
            entry = replace(entry, first=want.mark.node, apart=want.mark.uid * want.apart)
            if isinstance(want.nodes, NodeGroup):
                entry = self._reserve(replace(entry, uses=disks_of(want.nodes)), want.nodes, ())
            elif host := self._owned(want.nodes):
                shares = host.shares[entry.first :][: want.task.num_nodes]
                entry = self._store.put(replace(entry, host=host.name, uses=(want.nodes.id,), shares=shares))
            else:
                raise Fatal(f"{want.nodes.id} is gone")
        if entry.changing:
            Nodes(self._store, entry).start(want, launch)
            entry = self._store.put(replace(entry, changing=False))
        return entry

    def _reserve(self, entry: Entry, want: NodeGroup, kept: tuple[Share, ...]) -> Entry:
        resources = want.resources
        with self._store.locked():
            asks = resources.cpus or resources.memory or resources.accelerators
            taken = [*kept, *(self._taken(but=entry.name) if asks else ())]
            more = self._machine.allot(resources, want.count - len(kept), taken)
            return self._store.put(replace(entry, shares=(*kept, *more)))

    def _taken(self, but: str | None = None) -> list[Share]:
        holders = [
            e for e in self._store.entries() if e.name != but and not e.host and any(s != Share() for s in e.shares)
        ]
        taken: list[Share] = []
        for entry, probes in self._probed(holders):
            # A cluster that is on keeps its place even with dead nodes, as it will be healed.
            standing = entry.kind == "group" and entry.mark and entry.on and not Nodes(self._store, entry).idle()
            if standing or entry.changing or any(pid for pid, _ in probes):
                taken += entry.shares
        return taken

    def _halt_guests(self, group: Entry) -> None:
        for guest in self._store.entries():
            if guest.host == group.name:
                Nodes(self._store, guest).halt()

    def _remove(self, entry: Entry) -> None:
        if entry.shares:
            Nodes(self._store, entry).halt()
        self._store.remove(entry.name)

    def _name(self, want: Primitive) -> str:
        """By uid, so that `moved` changes no path; the address that it began with is only there to be read."""
        suffix = key_of(want.mark, "run" if isinstance(want, Run) else "group")
        return self._named(suffix) or f"{want.mark.address.replace('/', '-')[:60]}-{suffix}"

    def _named(self, suffix: str) -> str | None:
        found = next(self._store.root.glob(f"[!.]*-{suffix}"), None) or self._store.alias(suffix)
        return found.resolve().name if found.exists() else None

    def _owned(self, found: Observed) -> Entry | None:
        assert found.mark
        mark, name = found.mark, self._named(key_of(found.mark, found.kind))
        entry = self._store.get(name) if name else None
        if entry and (entry.mark and (entry.mark.owner, entry.mark.lineage)) != (mark.owner, mark.lineage):
            raise Fatal(f"{found.id} no longer has the mark that it was observed with")
        return entry

    def _data(self, disk: Entry) -> Path:
        return Path(disk.source) if disk.source else self._store.folder(disk.name) / "data"

    def _probed(self, entries: Sequence[Entry]) -> list[tuple[Entry, Probes]]:
        """All ranks and keepers in one call."""
        folders = [f"{self._store.folder(entry.name)}/{rank}" for entry in entries for rank in range(len(entry.shares))]
        probes = iter(runs.probe(HOST, folders))
        return [(entry, [next(probes) for _ in entry.shares]) for entry in entries]

    def _observed(self, entry: Entry, probes: Probes) -> Observed:
        phase = Phase.DELETING if entry.deleting else Phase.CHANGING if entry.changing else Phase.UP
        if entry.kind == "disk":
            path = str(self._data(entry))
            phase = phase if entry.deleting or Path(path).is_dir() else Phase.OFF
            adopted = entry.source is not None
            return Observed("disk", path, INFRA, entry.mark, phase, entry.fields, adopted=adopted, info={"path": path})
        nodes = Nodes(self._store, entry)
        info = [
            {"address": nodes.address(rank), "home": str(nodes.home(rank)), "pid": pid}
            for rank, (pid, _) in enumerate(probes)
        ]
        found = Observed(entry.kind, str(nodes.folder), INFRA, entry.mark, phase, uses=entry.uses, info={"nodes": info})
        if entry.kind == "run":
            return replace(found, ranks=tuple(rank for _, rank in probes))
        if phase is Phase.UP and (not entry.on or nodes.idle()):
            detail = "stopped by autostop" if entry.on else ""
            fields, ended = entry.fields | {"num_nodes": len(probes)}, nodes.idle() if entry.on else None
            return replace(found, phase=Phase.OFF, fields=fields, detail=detail, ended=ended)
        return replace(found, fields=entry.fields | {"num_nodes": sum(pid is not None for pid, _ in probes)})
