"""A cloud in memory, on the simulation's clock. It does what it is asked, and notes each promise that this breaks."""

import json
import math
from dataclasses import dataclass, field

from msgspec.structs import replace

from skyops import Disk, Fatal, Mark, NoCapacity, NodeGroup, Observed, Phase, Progress, Rank, Run

ZONES = ("sim/east/a", "sim/east/b", "sim/west/a")
LAG = 20  # seconds for which a listing may lack what is new
BOOT = 3
GRACE = 90  # seconds from a stop until a run that is still active counts as hung


def script(label, seconds, code=0):
    """What a node here runs. A label names one version of one task."""
    return json.dumps([label, seconds, code])


def label_of(task):
    return json.loads(task.run)[0]


@dataclass
class Thing:
    kind: str
    id: str
    zone: str
    mark: Mark | None
    listed: float  # from then on
    began: float
    fields: dict = field(default_factory=dict)
    uses: tuple = ()
    whole: bool = True  # all its nodes were granted
    gone: float | None = None  # when its deletion ends
    on: bool = True
    idle: float | None = None  # seconds after which a group turns itself off
    used: bool = False  # a disk holds data
    want: Run | None = None
    cut: int | None = None  # the rank that was taken away
    signalled: float | None = None  # when it was told to stop
    handler: float = 0  # seconds that it then takes

    def ranks(self, now):
        if not (self.want and self.whole):
            return ()
        _, seconds, code = json.loads(self.want.task.run)
        end = self.began + BOOT + seconds
        if self.want.task.service and not code:
            rank = Rank(Progress.SERVING)
        else:
            rank = Rank(Progress.SETUP_FAILED if self.want.resident and code else Progress.EXITED, code, end)
        ranks = [rank if now >= end else Rank(Progress.SETUP if now < self.began + BOOT else Progress.RUNNING)]
        if self.signalled is not None:
            ranks = [Rank(Progress.INTERRUPTED if now >= self.signalled + self.handler else Progress.RUNNING)]
        ranks *= self.want.task.num_nodes
        if self.cut is not None:
            ranks[self.cut % len(ranks)] = Rank(Progress.INTERRUPTED)
        return tuple(ranks)

    def active(self, now):
        return self.gone is None and (any(rank.active for rank in self.ranks(now)) if self.want else self.whole)

    def succeeded(self, now):
        return {(rank.progress, rank.code) for rank in self.ranks(now)} == {(Progress.EXITED, 0)}


class Cloud:
    def __init__(self, clock, chance):
        self.clock, self.chance = clock, chance
        self.things, self.full, self.lagging = {}, set(), False
        self.broken = []  # (promise, how)
        self.condemned = set()  # the ids of disks whose deletion the user has asked for
        self.succeeded = set()  # the labels of tasks that a listing has shown to have succeeded
        self.unreachable = set()  # the ids of runs for which a stop call has failed
        self.clocks_agree = True  # a wrong clock can end a grace period early

    def all(self, kind=None):
        now = self.clock.now
        self.things = {key: each for key, each in self.things.items() if each.gone is None or each.gone > now}
        for group in (each for each in self.things.values() if each.idle and each.on):
            ends = [t.began + BOOT + json.loads(t.want.task.run)[1] for t in self._guests(group)]
            group.on = now < max([group.began, *ends]) + group.idle
        return [each for each in self.things.values() if kind in (None, each.kind)]

    def observe(self):
        found = [each for each in self.all() if each.mark and each.listed <= self.clock.now]
        jobs = (each for each in found if each.mark.address.startswith("job/") and each.succeeded(self.clock.now))
        self.succeeded.update(label_of(each.want.task) for each in jobs)
        return [self._observed(each) for each in found]

    def ensure(self, want, zone):
        mark, kind = want.mark, {Disk: "disk", NodeGroup: "group", Run: "run"}[type(want)]
        id_ = f"{kind}-{mark.uid}-{zone}" + f"-{mark.stage}-{mark.attempt}" * (kind == "run")
        thing = next((each for each in self.all() if each.id == id_), None)
        if thing and thing.gone:
            return self._observed(thing)
        nodes = want.nodes if kind == "run" else want
        uses = (nodes.id,) if isinstance(nodes, Observed) else [a.disk.id for a in getattr(nodes, "attachments", ())]
        if lacking := [each for each in uses if each not in self.things or self.things[each].gone]:
            raise Fatal(f"{lacking[0]} does not exist")
        if isinstance(nodes, Observed) and not self.things[nodes.id].on:
            raise Fatal(f"{nodes.id} is off")
        needs_room = isinstance(nodes, NodeGroup) and nodes.on and not (thing and thing.whole and thing.on)
        refused = needs_room and zone in self.full
        if not thing and not (refused and self.chance.random() < 0.7):  # a refusal may leave a part of the gang
            listed = self.clock.now + self.chance.uniform(0, LAG - 5) * (self.lagging and not refused)
            thing = self.things[id_] = Thing(kind, id_, zone, mark, listed, self.clock.now, whole=False)
        if refused:
            raise NoCapacity("it is out of stock")
        if not thing.whole:
            thing.want, thing.began = want if kind == "run" else None, self.clock.now
            self._begin(thing)
        thing.mark, thing.uses = mark, tuple(uses) or thing.uses * (kind == "group" and not want.on)
        for each in thing.uses:
            self.things[each].used = True
        if kind == "disk":
            thing.fields = {"size": max(want.volume.size, thing.fields.get("size", 0)), "labels": want.volume.labels}
        elif kind == "group":
            self._shape(thing, want)
        return self._observed(thing)

    def mark(self, found, mark):
        if thing := self._find(found):
            thing.mark = mark

    def stop_run(self, found):
        thing, now = self._find(found), self.clock.now
        if not (thing and thing.active(now)):
            return 0
        if self.chance.random() < 0.1:
            raise Fatal("the node does not answer")
        if thing.signalled is None:
            thing.signalled, thing.handler = now, self.chance.choice([0, 0, 5, 25, 80, math.inf])
        return max(thing.signalled + GRACE - now, 0)

    def _check_grace(self, run):
        """Called as skyops takes a run's nodes away."""
        now = self.clock.now
        if run.kind != "run" or not run.active(now) or run.id in self.unreachable:
            return
        if run.signalled is None:
            self.broken.append(("grace", f"{run.id} lost its nodes with no signal"))
        elif now < run.signalled + GRACE and self.clocks_agree:
            self.broken.append(("grace", f"{run.id} lost its nodes within its grace period"))

    def delete(self, found):
        if not (thing := self._find(found)) or thing.gone:
            return
        if thing.kind == "disk" and (users := self.users(thing)):
            raise Fatal(f"{thing.id} is in use by {users[0].id}")
        if thing.kind == "disk" and thing.used and thing.id not in self.condemned:
            self.broken.append(("data", f"{thing.mark.address} was deleted unasked"))
        self._check_grace(thing)
        self.remove(thing, self.chance.uniform(0, 10) * self.lagging)

    def remove(self, thing, seconds=0):
        thing.gone = self.clock.now + seconds
        self._interrupt_guests(thing)

    def users(self, thing):
        return [each for each in self.all() if thing.id in each.uses]

    def preempt(self, thing, rank=0):
        if thing.active(self.clock.now):
            thing.cut = rank

    def _begin(self, new):
        address = new.mark.address
        for other in self.all(new.kind):
            if (
                other.mark
                and other.active(self.clock.now)
                and (address == other.mark.address or other.mark.uid == new.mark.uid)
            ):
                self.broken.append(("doubled", f"{new.id} of {address} began beside {other.id}"))
        if new.want and label_of(new.want.task) in self.succeeded:
            self.broken.append(("rerun", f"{new.id} of {address} ran what had succeeded"))
        new.whole = True

    def _shape(self, thing, want):
        if want.on and not thing.on:
            thing.began = self.clock.now
        if not want.on:
            for run in self._guests(thing) if thing.on else ():
                self._check_grace(run)
            self._interrupt_guests(thing)
        autostop = want.resources.autostop
        thing.on, thing.idle = want.on, autostop and autostop.idle_minutes * 60
        thing.fields = {"num_nodes": want.count, "resources.labels": want.resources.labels}

    def _guests(self, group):
        return [each for each in self.things.values() if group.id in each.uses and each.whole]

    def _interrupt_guests(self, group):
        for each in self._guests(group) if group.kind == "group" else ():
            self.preempt(each)

    def _find(self, found):
        thing = next((each for each in self.all() if each.id == found.id), None)
        if thing and (not thing.mark or thing.mark.uid != found.mark.uid):
            raise Fatal(f"{found.id} no longer has that mark")
        return thing

    def _observed(self, thing):
        phase = Phase.UP if thing.on else Phase.OFF
        phase = Phase.DELETING if thing.gone else phase if thing.whole else Phase.CHANGING
        fields = {name: value or None for name, value in thing.fields.items()}
        found = Observed(thing.kind, thing.id, thing.zone, thing.mark, phase, fields, thing.ranks(self.clock.now))
        return replace(found, uses=thing.uses, pristine=not thing.used)
