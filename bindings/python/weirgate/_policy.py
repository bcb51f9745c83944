"""Named rules."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from . import _native
from ._calls import block, finish, threaded, twin, wait
from ._native import Acquired, ManualClock, Setup

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from ._native import Call, _Path, _RedisSettings, _Request


class Policy(_native.Policy):
    """Named rules from a policy file, or from its `text`.

    All processes that give the same `state` directory, or the same `redis`, share the limits. With
    neither, they hold for this process alone.
    """

    __slots__ = ("_setup",)
    _setup: Setup

    def __new__(
        cls,
        file: _Path | None = None,
        *,
        text: str | None = None,
        state: _Path | None = None,
        redis: str | None = None,
        clock: ManualClock | None = None,
        **settings: Unpack[_RedisSettings],
    ) -> Self:
        return cls._of(Setup(state=state, redis=redis, clock=clock, **settings).reading(file, text))

    @classmethod
    def _of(cls, setup: Setup) -> Self:
        policy = super().__new__(cls, setup)
        policy._setup = setup
        return policy

    def reload(self, file: _Path | None = None, *, text: str | None = None) -> str:
        """Replaces this process's rules, by default from the first file, and says what each rule kept."""
        setup = self._setup.reading(file, text)
        report = self._reload(setup)
        self._setup = setup
        return report

    def acquire(self, *, max_wait: float | None = None, **fields: Unpack[_Request]) -> Acquisition:
        """For `with` or `async with`: waits until every rule admits the request, and settles it on the way out.

        Raises `Denied` as soon as that is known to take more than `max_wait` seconds.
        """
        return Acquisition(lambda: self._acquire(max_wait, **fields))

    def metrics(self, labels: Mapping[str, str] | None = None) -> str:
        """This process's Prometheus series. Each has `labels`: by default `worker`, which is the process's id."""
        return render_metrics([self], labels)

    check_async = twin(_native.Policy.check)
    peek_async = twin(_native.Policy.peek)
    settle_async = twin(_native.Policy.settle)
    reset_async = twin(_native.Policy.reset)
    pause_async = twin(_native.Policy.pause)
    ban_async = threaded(_native.Policy.ban)
    unban_async = threaded(_native.Policy.unban)
    bans_async = threaded(_native.Policy.bans)
    reload_async = threaded(reload)
    stats_async = threaded(_native.Policy.stats)
    metrics_async = threaded(metrics)


def render_metrics(policies: list[Policy], labels: Mapping[str, str] | None) -> str:
    return _native.metrics(policies, {"worker": str(os.getpid())} if labels is None else dict(labels))


class Acquisition:
    """What `Policy.acquire` returns. Nothing happens until it is entered."""

    def __init__(self, start: Callable[[], Acquired | Call[Acquired]]) -> None:
        self._start = start

    def __enter__(self) -> Acquired:
        self._acquired = wait(self._start())
        return self._acquired

    async def __aenter__(self) -> Acquired:
        self._acquired = await finish(self._start())
        return self._acquired

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        block(self._settle(error))

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        await finish(self._settle(error))

    def _settle(self, error: BaseException | None) -> Call[None] | None:
        """A cancellation has no status, so it stays charged."""
        return self._acquired._settle(200 if error is None else 500 if isinstance(error, Exception) else None)
