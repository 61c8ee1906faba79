"""The applier for any machines that a shell reaches. A subclass says how."""

import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from msgspec.structs import replace

from skyops.appliers.hosts import gang, volumes
from skyops.appliers.hosts.gang import Gang
from skyops.appliers.hosts.host import Host, Seen
from skyops.appliers.hosts.pool import Pool, on_each
from skyops.appliers.shared import runs
from skyops.appliers.shared.homes import key_of, refuse_beyond_home
from skyops.specs.model.errors import Fatal, NoCapacity, ProviderError, Transient, did_you_mean
from skyops.specs.model.infra import (
    STREAMS,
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
    Primitive,
    Run,
    Shell,
    Stock,
    Stream,
)
from skyops.specs.model.resources import within
from skyops.specs.model.spec import Volume

_TOOLS = "tar grep flock sort tr getconf timeout"
_IN_PLACE = frozenset({"labels", "resources.labels", "resources.ports", "resources.autostop"})
_HOST = {"type": "string", "pattern": r"^\w[\w.@-]*$", "title": "a host's name, of letters, digits and `.-_@`"}
_POOL = {
    "type": "object",
    "required": ["hosts"],
    "additionalProperties": False,
    "properties": {
        "hosts": {
            "type": "array",
            "items": _HOST,
            "minItems": 1,
            "uniqueItems": True,
            "title": "a list of hosts, each once",
        },
        "shared": {"type": "string", "pattern": "^/[^\n]+$", "title": "an absolute path"},
        "hourly": {"type": "number", "minimum": 0},
    },
}
_SETTINGS = {
    "pools": {"type": "object", "additionalProperties": _POOL, "minProperties": 1, "title": "at least one pool"},
    "folder": {"type": "string", "pattern": "^~?/[^\n]+$", "title": "an absolute path, or one under `~`"},
    "addresses": {"type": "object", "additionalProperties": {"type": "string"}},
}


class HostsApplier:
    """Set `name`, and override `command`."""

    name: ClassVar[str]  # of its entry point
    more_settings: ClassVar[dict[str, Any]] = {}  # JSON Schemas, by key
    capabilities: Capabilities

    def __init_subclass__(cls) -> None:
        schema = {"type": "object", "required": ["pools"], "additionalProperties": False}
        cls.capabilities = Capabilities(
            honours=_IN_PLACE | {"grace_period", "config.host", "config.host_path", "config.access_mode=ReadWriteMany"},
            in_place=_IN_PLACE | {"size", "num_nodes", "config.access_mode"},
            settings=schema | {"properties": _SETTINGS | cls.more_settings},
            confirm_timeout=60,
        )

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings, folder = settings, settings.get("folder", "~/.local/share/skyops/hosts").rstrip("/")
        names = dict.fromkeys(name for pool in settings["pools"].values() for name in pool["hosts"])
        self._hosts = {name: Host(name, partial(self.command, name), folder) for name in names}
        self._pools: dict[str, Pool] = {}
        for name, pool in settings["pools"].items():
            infra, hosts = f"{self.name}/{name}", [self._hosts[each] for each in pool["hosts"]]
            self._pools[infra] = Pool(infra, hosts, pool.get("shared", "").rstrip("/") or None, pool.get("hourly", 0))

    def command(self, host: str, tty: bool) -> Sequence[str]:
        """What runs one more argument, a line of shell, on the host. It exits with 255 if that cannot be reached."""
        raise Fatal(f"{type(self).__name__} does not say how to reach {host}")

    def address(self, host: str) -> str:
        """By which the other hosts reach it, unless the setting `addresses` says."""
        return host

    def identity(self) -> dict[str, str]:
        if unknown := sorted(self.settings.get("addresses", {}).keys() - self._hosts.keys()):
            raise Fatal(f"`addresses` names {unknown[0]}, which is in no pool.{did_you_mean(unknown[0], self._hosts)}")
        known = on_each(list(self._hosts.values()), lambda host: host.identity)
        return {f"{infra}/{host.name}": known[host] for infra, pool in self._pools.items() for host in pool.hosts}

    def check(self) -> list[Finding]:
        def finding(host: Host) -> Finding:
            try:
                lacking = host.shell.run(f"for tool in {_TOOLS}; do command -v $tool >/dev/null || echo $tool; done")
                if tools := ", ".join(lacking.decode().split()):
                    return Finding(self.name, "error", f"{host.name} lacks {tools}.")
                host.list()
                nearest = f'at={shlex.quote(host.root)}; until [ -e "$at/" ]; do at=${{at%/*}}; done'
                if host.shell.run(f'{nearest}; [ -w "$at/" ] || echo no'):
                    return Finding(self.name, "error", f"{host.root} on {host.name} cannot be written. Set `folder`.")
                if host.machine.fault:
                    return Finding(self.name, "warning", host.machine.fault)
                return Finding(
                    self.name, "ok", f"{host.name} has {len(host.machine.gpus)} GPU(s); files go in {host.root}."
                )
            except ProviderError as failure:
                return Finding(self.name, "error", str(failure))

        return list(on_each(list(self._hosts.values()), finding).values())

    def stock(self) -> list[Stock]:
        def rows(infra: str, host: Host) -> list[Stock]:
            try:
                return host.machine.stock(infra, [each.share for each in host.list().claims.values()], host.name)
            except ProviderError as failure:
                return [Stock(infra, host.name, note=f"unknown: {failure}")]

        asked = (on_each(pool.hosts, partial(rows, infra)) for infra, pool in self._pools.items())
        return [row for pool in asked for host in pool.values() for row in host]

    def offers(self, need: Need | Volume) -> list[Offer]:
        offers, reasons = [], []
        for infra, pool in self._pools.items():
            try:
                if within(infra, need.infra if isinstance(need, Volume) else need.resources.infra):
                    offers.append(self._offer(pool, need))
            except NoCapacity as refusal:
                reasons.append(str(refusal).strip())
        if not offers:
            raise NoCapacity(" ".join(dict.fromkeys(reasons)) or f"its pools are {', '.join(self._pools)}.")
        return offers

    def observe(self, owner: Owner) -> list[Observed]:
        objects: dict[tuple[str, str], list[Seen]] = {}
        for seen in (
            each for listing in on_each(list(self._hosts.values()), Host.list).values() for each in listing.parts
        ):
            if seen.part.mark and seen.part.mark.owner == owner:
                objects.setdefault((seen.part.infra, seen.part.name), []).append(seen)
        busy = {each.part.group for ranks in objects.values() for each in ranks if each.pid}
        return [self._observed(ranks, busy=name in busy) for (_, name), ranks in objects.items()]

    def lookup(self, volume: Volume, at: Offer, name: str | None = None) -> Observed | None:
        return volumes.lookup(self._pool(at.infra), volume, name)

    def ensure(self, want: Primitive, at: Offer, launch: Launch) -> Observed:
        pool = self._pool(at.infra)
        own = Gang(pool, want.mark, "disk" if isinstance(want, Disk) else "run" if isinstance(want, Run) else "group")
        if any(each.part.deleting for each in own.ranks()):
            self.delete(self._observed(own.ranks()))
        if isinstance(want, Disk):
            volumes.ensure(pool, want, next(iter(own.ranks()), None))
        elif isinstance(want, NodeGroup):
            own.group(want)
        else:
            assert isinstance(want, Run)
            own.run(want, [] if isinstance(want.nodes, NodeGroup) else self._ranks(want.nodes), launch, self._address)
        if not (ranks := own.ranks()):
            raise Transient(f"{want.mark.address} was deleted meanwhile")
        return self._observed(ranks)

    def mark(self, found: Observed, mark: Mark | None) -> None:
        for seen in self._ranks(found):
            volumes.mark(seen, mark) if found.kind == "disk" else seen.host.put(replace(seen.part, mark=mark))

    def delete(self, found: Observed) -> None:
        for seen in self._ranks(found)[::-1]:
            volumes.delete(seen, self._pool(found.infra).parts()) if found.kind == "disk" else gang.remove(seen)

    def log(self, run: Observed, rank: int, stream: Stream, offset: int) -> bytes:
        for node in (each for each in run.info["nodes"] if each["rank"] == rank):
            host = self._hosts[node["host"]]
            return runs.log(host.shell, _rank_folder(host, run), stream, offset)
        return b""

    def log_sizes(self, run: Observed, rank: int) -> Mapping[Stream, int]:
        for node in run.info["nodes"]:
            if node["rank"] == rank:
                host = self._hosts[node["host"]]
                return runs.log_sizes(host.shell, _rank_folder(host, run))
        return dict.fromkeys(STREAMS, 0)

    def stop_run(self, run: Observed) -> float:
        hosts = [self._hosts[node["host"]] for node in run.info["nodes"]]
        return max(on_each(hosts, lambda host: runs.stop(host.shell, _rank_folder(host, run))).values(), default=0)

    def shell(self, found: Observed, rank: int) -> Shell:
        if not (seen := next((each for each in self._ranks(found) if each.part.rank == rank), None)):
            raise Fatal(f"rank {rank} of {found.id} is gone")
        return gang.shell_of(seen)

    def _offer(self, pool: Pool, need: Need | Volume) -> Offer:
        if isinstance(need, Volume):
            if need.config.get("host_path") and not need.use_existing:
                raise NoCapacity("`config.host_path` names a folder that exists, so it needs `use_existing: true`.")
            volumes.host_of(pool, need)
            return Offer(pool.infra, hourly=0)
        refuse_beyond_home(need)
        if need.task.cluster:
            return Offer(pool.infra, hourly=0)
        if need.task.volumes and need.task.num_nodes > 1 and not pool.shared:
            raise NoCapacity(f"in {pool.infra} each of its `volumes` is on one host. Give the pool a `shared` folder.")
        hosts = max(need.task.num_nodes, need.task.service.replicas if need.task.service else 0)
        share, accelerators = pool.could_hold(need.resources, hosts), need.resources.accelerators
        return Offer(pool.infra, accelerators=accelerators, hourly=pool.hourly, cpus=share.cpus, memory=share.memory)

    def _pool(self, infra: str) -> Pool:
        if infra not in self._pools:
            raise Fatal(f"{infra} is no longer under `pools`")
        return self._pools[infra]

    def _address(self, host: Host) -> str:
        return str(self.settings.get("addresses", {}).get(host.name) or self.address(host.name))

    def _observed(self, ranks: list[Seen], *, busy: bool = False) -> Observed:
        if ranks[0].part.kind == "disk":
            return volumes.observed(ranks[0])
        return gang.observed(sorted(ranks, key=lambda each: each.part.rank), self._address, busy=busy)

    def _ranks(self, found: Observed) -> list[Seen]:
        """Refuses what no longer has the mark that it was observed with."""
        parts, was = self._pool(found.infra).parts(), found.mark
        if found.kind != "disk":
            ranks = [each for each in parts if f"{found.infra}/{each.part.name}" == found.id]
        elif (
            not (ranks := Gang(self._pool(found.infra), was, "disk").ranks(parts) if was else []) and not found.adopted
        ):
            ranks = [e for e in parts if e.part.kind == "disk" and not e.part.adopted and volumes.id_of(e) == found.id]
        for now in (each.part.mark for each in ranks):
            if (now and (now.owner, now.lineage, key_of(now, found.kind))) != (
                was and (was.owner, was.lineage, key_of(was, found.kind))
            ):
                raise Fatal(f"{found.id} no longer has the mark that it was observed with")
        return sorted(ranks, key=lambda each: each.part.rank)


def _rank_folder(host: Host, run: Observed) -> str:
    return f"{host.root}/{run.id.rpartition('/')[2]}/node"
