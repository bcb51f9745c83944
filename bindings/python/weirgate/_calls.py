"""Waiting for the native module. Python does the waiting, so that signals, gevent and cancellation work.

A native method that may have to wait returns its result, or a `Call` if it has none yet.
"""

import asyncio
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from ._native import Call, Doorbell

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")

Wakers = dict[int, Callable[[], object]]

_wakers: Wakers = {}


def wake(tickets: list[int], wakers: Wakers = _wakers) -> None:
    """The native module's own thread calls this for the calls that are worth polling again."""
    for ticket in tickets:
        if waker := wakers.pop(ticket, None):
            # The call's event loop may have been closed.
            with suppress(RuntimeError):
                waker()


class Listener:
    """Wakes one event loop's calls on its own thread, which spares each a thread switch and a contest for the GIL."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.pid, self.doorbell = os.getpid(), Doorbell()
        self.wakers: Wakers = {}
        loop.add_reader(self.doorbell.fileno(), self.answer)

    def answer(self) -> None:
        if self.pid == os.getpid():
            wake(self.doorbell.take(), self.wakers)


_listeners: WeakValueDictionary[int, Listener] = WeakValueDictionary()
"""By the `id` of their loop, which keeps each alive until it closes."""


def block(call: "T | Call[T]") -> T:
    """Waits for a round trip to Redis. Only other threads run meanwhile, which is quicker than `wait`."""
    return call.block() if isinstance(call, Call) else call


def wait(call: "T | Call[T]") -> T:
    """Waits in this thread, or greenlet, for as long as it takes."""
    if not isinstance(call, Call):
        return call
    try:
        while True:
            woken = threading.Event()
            _wakers[id(call)] = woken.set
            if done := call.poll(id(call), None):
                return done[0]
            # Without a timeout, gevent takes a wait for another thread as a deadlock.
            woken.wait(1)
    finally:
        _wakers.pop(id(call), None)
        call.cancel()


async def finish(call: "T | Call[T]") -> T:
    """Waits under asyncio. Cancelling the task cancels the call."""
    return await complete(call) if isinstance(call, Call) else call


async def complete(call: Call[T]) -> T:
    doorbell, wakers = None, _wakers
    try:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        # Windows' event loop cannot watch a pipe.
        if sys.platform != "win32":
            listener = _listeners.get(id(loop)) or _listeners.setdefault(id(loop), Listener(loop))
            # A forked child that goes on with its parent's loop would share the pipe.
            if listener.pid == os.getpid():
                doorbell, wakers = listener.doorbell, listener.wakers
        while True:
            wakers[id(call)] = woken.set if doorbell else lambda: loop.call_soon_threadsafe(woken.set)
            if done := call.poll(id(call), doorbell):
                return done[0]
            await woken.wait()
            woken.clear()
    finally:
        wakers.pop(id(call), None)
        call.cancel()


def twin(verb: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]:
    """The async form of a native verb. On an object's `_deferred()` view, that verb never blocks."""

    async def run(self: Any, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return await finish(verb(self._deferred(), *arguments, **keywords))

    run.__name__ = run.__qualname__ = f"{verb.__name__}_async"
    return run


def threaded(verb: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """The async form of a verb that waits for a disk, or reads whole tables."""

    async def run(*arguments: P.args, **keywords: P.kwargs) -> T:
        return await asyncio.to_thread(verb, *arguments, **keywords)

    run.__name__ = run.__qualname__ = f"{verb.__name__}_async"
    return run
