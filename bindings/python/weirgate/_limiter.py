"""Waiting for a turn. Python does the sleeping, so that signals, gevent and cancellation work."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from . import _native


class Limiter(_native.Limiter):
    """A rate limit for each key, such as `Limiter("100/min burst 20", path="/run/app/limits")`.

    All processes that give the same `path` share the limit, and it survives restarts. Without a
    `path`, it holds for this process alone. Any number of threads may share one limiter.
    """

    __slots__ = ()

    def wait(
        self, key: str | bytes | int, cost: int = 1, *, max_wait: float | None = None, limit: str | int | None = None
    ) -> None:
        """Reserves `cost` and blocks this thread until its turn. Raises `Denied` as `reserve` does."""
        with _delay_of(self.reserve(key, cost, max_wait=max_wait, limit=limit)) as delay:
            if delay:
                time.sleep(delay)

    async def wait_async(
        self, key: str | bytes | int, cost: int = 1, *, max_wait: float | None = None, limit: str | int | None = None
    ) -> None:
        """As `wait`, for asyncio. Cancelling the task cancels its reservation."""
        with _delay_of(self.reserve(key, cost, max_wait=max_wait, limit=limit)) as delay:
            # An event loop's timer may fire a little early.
            turn = time.monotonic() + delay
            while (left := turn - time.monotonic()) > 0:
                await asyncio.sleep(left)


@contextmanager
def _delay_of(reservation: _native.Reservation) -> Iterator[float]:
    """Cancels the reservation if the wait is interrupted."""
    try:
        yield reservation.delay
    except BaseException:
        reservation.cancel()
        raise
