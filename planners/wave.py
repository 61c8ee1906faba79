"""What a decision is made from, and what comes of it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal

from skyops.planners import failover
from skyops.specs.model.infra import Capabilities, Mark, NodeGroup, Observed, Offer, Primitive, Rollout
from skyops.specs.model.state import Record


@dataclass(frozen=True)
class Step:
    address: str
    verb: Literal["ensure", "stop", "delete", "mark"]
    found: Observed | None = None  # to stop, delete or mark; with `want`, what fails and is to leave its logs
    mark: Mark | None = None
    want: Primitive | None = None  # to ensure
    at: Offer | None = None
    priority: int = 0

    @property
    def key(self) -> tuple[str, ...]:
        """A run has one key for all its attempts, so that a pass launches a job once."""
        target = self.found.id if self.found else type(self.want).__name__
        if isinstance(self.want, NodeGroup):
            target += f" {self.want.on} {self.want.mark.attempt}"
        elif isinstance(self.want, Rollout):
            target = f"rollout {self.want.count} {self.want.mark.attempt}"
        return self.address, self.verb, target, failover.label(self.at) if self.at else ""


@dataclass
class Wave:
    """Store `records`, then carry out `steps`."""

    records: dict[str, Record | None] = field(default_factory=dict)  # those that changed; None is dropped
    steps: list[Step] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)  # offers that were queued for too long, and why
    held: dict[str, str] = field(default_factory=dict)  # for want of a secret
    gated: dict[str, str] = field(default_factory=dict)  # what each waits for
    settling: set[str] = field(default_factory=set)  # will move on by itself, and soon
    failing: set[str] = field(default_factory=set)  # jobs with a failed rank, within their grace
    unconfirmed: dict[str, tuple[str, str]] = field(default_factory=dict)  # asked for, and not seen: place, failure
    setting_up: set[str] = field(default_factory=set)  # clusters whose nodes are coming, or in their setup
    stopping: set[str] = field(default_factory=set)  # wait for a run's grace period, which can be hours
    stopping_soon: set[str] = field(default_factory=set)  # those of them whose run was signalled only just now
    freeing: set[str] = field(default_factory=set)  # places where such a run is about to free its capacity


@dataclass(frozen=True)
class Moment:
    now: float
    missing_secrets: Callable[[str, Collection[str]], list[str]]
    capabilities: Callable[[str], Capabilities]
    skip: Collection[str] = ()  # addresses that failed
    resting: Collection[str] = ()  # found no capacity, and do not ask again yet
    done: Collection[tuple[str, ...]] = ()  # keys of the steps taken in this pass
    postponed: Collection[str] = ()  # ids of ended runs that are not deleted yet, so that their logs get another try


def secrets_message(names: Collection[str]) -> str:
    return f"held: set {', '.join(f'SKYOPS_SECRET_{name}' for name in names)} and run skyops again"
