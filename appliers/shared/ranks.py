"""Calls to all ranks of a gang at once, so that a slow or unreachable node holds up no other."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from skyops.specs.model.errors import ProviderError

T = TypeVar("T")

_MOST_THREADS = 32


def in_parallel(calls: Sequence[Callable[[], T]]) -> list[T]:
    """Every call is made. If any fails, the first failure is then raised."""
    with ThreadPoolExecutor(_MOST_THREADS) as threads:
        futures = [threads.submit(call) for call in calls]
    return [future.result() for future in futures]


def stop_all(stops: Sequence[Callable[[], float]]) -> float:
    """The longest that any rank may still take. A rank that cannot be reached is left to the delete that follows."""
    return max(in_parallel([partial(_stop_if_reachable, stop) for stop in stops]), default=0)


def _stop_if_reachable(stop: Callable[[], float]) -> float:
    try:
        return stop()
    except ProviderError:
        return 0
