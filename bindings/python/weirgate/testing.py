"""For an application's own tests."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ._native import ManualClock

__all__ = ["fresh"]


class _Test(NamedTuple):
    clock: ManualClock
    homes: dict[object, Any]


_current: _Test | None = None


@contextmanager
def fresh(clock: ManualClock | None = None) -> Iterator[ManualClock]:
    """Meanwhile every middleware and every view's limit starts from nothing, and counts in memory by `clock`.

    Their directories and their Redis are left as they are.
    """
    global _current
    before, _current = _current, _Test(clock or ManualClock(), {})
    try:
        yield _current.clock
    finally:
        _current = before
