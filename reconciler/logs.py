"""A resource's logs, from its nodes while they are there and from the archive after, as one stream of lines."""

import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

from skyops.planners import members
from skyops.planners.inventory import blind, live
from skyops.reconciler.fleet import retrying
from skyops.reconciler.state.log_store import Attempt
from skyops.reconciler.workspace import Workspace, record_of
from skyops.specs.model.errors import error
from skyops.specs.model.infra import Observed, Stream, World
from skyops.specs.model.spec import Service, tasks_of
from skyops.specs.model.state import Record

_POLL = 0.4
_STALLED_AFTER = 10.0


class Line(NamedTuple):
    stage: int
    attempt: int
    rank: int
    stream: Stream
    text: str
    member: str | None = None  # the task of a group, or the replica of a service


Key = tuple[str, int, int, int, Stream]  # uid, stage, attempt, rank


class Logs:
    def __init__(self, workspace: Workspace, address: str, *, provision: bool, attempt: int | None) -> None:
        self._workspace, self._attempt = workspace, attempt
        self._streams: tuple[Stream, ...] = ("provision", "setup") if provision else ("setup", "run")
        self._read: dict[Key, tuple[int, bytes]] = {}  # offset, and a line not yet ended
        self._closed: set[tuple[str, int, int]] = set()
        self._state, self._world = workspace.look()
        self.record = record_of(self._state, address, "job", "cluster", "service")
        if reason := blind(self.record, self._world):
            raise error("unreadable", f"The logs of {self.record.address} may be incomplete: {reason}")
        if attempt is not None and not any(map(self._attempts, self._parts())):
            raise error(
                "usage", f"{self.record.address} has no attempt {attempt}; its latest is {self.record.attempt}."
            )

    @property
    def ranks(self) -> int:
        """The most that any of its tasks has. Where the infra rolls a service, each replica is a rank."""
        record = self.record
        if isinstance(record.spec, Service) and not record.composite:
            return record.spec.serving.replicas + record.spec.serving.surge
        return max(task.num_nodes for task in tasks_of(record.spec))

    def so_far(self, *, whole: bool) -> Iterator[Line]:
        """What has been written since the last call. `whole` includes a last line that has not ended."""
        for record in self._parts():
            name = record.spec.name if self.record.composite else None
            for stage, attempt in self._attempts(record):
                if (record.uid, stage, attempt) in self._closed:
                    continue
                run = _run(record, self._world, stage, attempt)
                over = run is None and (stage, attempt) != (record.stage, record.attempt)
                ranks = self.ranks if record.task.service else tasks_of(record.spec)[stage].num_nodes
                for stream, rank in itertools.product(self._streams, range(max(ranks, len(run.ranks) if run else 0))):
                    for text in self._lines(run, (record.uid, stage, attempt, rank, stream), whole=whole or over):
                        yield Line(stage, attempt, rank, stream, text.decode(errors="replace"), name)
                if over:
                    self._closed.add((record.uid, stage, attempt))

    def _parts(self) -> list[Record]:
        record = self.record
        return members.own(record, members.by_whole(self._state.records)) if record.composite else [record]

    def follow(self) -> Iterator[Line]:
        """Until the job ends. It only reads: restarts and stages need a reconcile, or an apply that waits."""
        workspace, moved = self._workspace, time.monotonic()
        while not self._ended():
            time.sleep(_POLL)
            self._state, self._world = workspace.look()
            record = next((each for each in self._state.records.values() if each.uid == self.record.uid), None)
            if record is None:
                workspace.listener.notice(f"This run of {self.record.address} was replaced or deleted.")
                break
            self.record = record
            if record.launched:
                moved = time.monotonic()
            elif time.monotonic() - moved > _STALLED_AFTER:
                workspace.listener.notice(f"{record.address} is not running; `skyops reconcile --watch` moves it on.")
                moved = float("inf")
            yield from self.so_far(whole=False)
        self._world = workspace.look()[1]
        yield from self.so_far(whole=True)

    def _ended(self) -> bool:
        record = self.record
        if isinstance(record.spec, Service):
            return False
        if record.run:
            last_stage = record.stage + 1 == len(tasks_of(record.spec))
            return record.finished or (last_stage and record.attempt > (self._attempt or record.attempt))
        payload = live(record, self._world).payload
        return record.launched and not (payload and any(rank.active for rank in payload.ranks))

    def _attempts(self, record: Record) -> list[tuple[int, int]]:
        counts = [*record.run.attempts, record.attempt] if record.run else [record.attempt]
        every = [(stage, attempt) for stage, count in enumerate(counts) for attempt in range(1, count + 1)]
        if self._attempt is not None:
            return [each for each in every if each[1] == self._attempt]
        if isinstance(record.spec, Service) and (found := live(record, self._world).main) and found.mark:
            return [(0, found.mark.attempt)]
        return every if record.run else every[-1:]

    def _lines(self, run: Observed | None, key: Key, *, whole: bool) -> Iterator[bytes]:
        offset, rest = self._read.get(key, (0, b""))

        def chunk() -> bytes:
            """The archive is asked second, as logs go there just before their nodes go."""
            data = run and key[3] < len(run.ranks) and self._workspace.fleet[run.infra].log(run, *key[3:], offset)
            return data or self._stored(key, offset)

        while data := retrying(chunk):
            offset += len(data)
            *lines, rest = (rest + data).split(b"\n")
            yield from lines
        if whole and rest:
            yield rest
        self._read[key] = offset, b"" if whole else rest

    def _stored(self, key: Key, offset: int) -> bytes:
        logs, attempt = self._workspace.archive.logs, Attempt(*key[:3])
        stored = index.ranks.get(key[3]) if (index := logs.index(attempt)) else logs.unindexed(attempt, key[3])
        if not stored or key[4] not in stored.streams:
            return b""
        data = logs.read(attempt, key[3], key[4], stored.streams[key[4]], offset, offset + (4 << 20))
        return data if isinstance(data, bytes) else b""


def _run(record: Record, world: World, stage: int, attempt: int) -> Observed | None:
    runs = (found for found in world.by_uid.get(record.uid, ()) if found.kind == "run" or found.ranks)
    return next((run for run in runs if run.mark and (run.mark.stage, run.mark.attempt) == (stage, attempt)), None)
