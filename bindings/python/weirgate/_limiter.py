"""One limit for each key."""

from . import _native
from ._calls import finish, threaded, twin, wait


class Limiter(_native.Limiter):
    """A rate limit for each key, such as `Limiter("100/min burst 20", path="/run/app/limits")`.

    All processes that give the same `path`, or the same `redis` and `name`, share the limit. With
    neither, it holds for this process alone. Any number of threads may share one limiter.
    """

    __slots__ = ()

    check_async = twin(_native.Limiter.check)
    peek_async = twin(_native.Limiter.peek)
    charge_async = twin(_native.Limiter.charge)
    refund_async = twin(_native.Limiter.refund)
    reset_async = twin(_native.Limiter.reset)
    check_with_receipt_async = twin(_native.Limiter.check_with_receipt)
    settle_async = twin(_native.Limiter.settle)
    reserve_async = twin(_native.Limiter.reserve)
    set_limit_async = threaded(_native.Limiter.set_limit)
    stats_async = threaded(_native.Limiter.stats)

    def wait(
        self, key: str | bytes | int, cost: int = 1, *, max_wait: float | None = None, limit: str | int | None = None
    ) -> None:
        """Blocks this thread until `cost` is admitted. Raises `Denied` if that would take more than `max_wait`."""
        wait(self._wait(key, cost, max_wait, limit))

    async def wait_async(
        self, key: str | bytes | int, cost: int = 1, *, max_wait: float | None = None, limit: str | int | None = None
    ) -> None:
        """As `wait`, for asyncio. A cancelled task's turn goes to another task, or back to the limiter."""
        await finish(self._wait(key, cost, max_wait, limit))
