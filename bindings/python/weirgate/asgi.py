"""Middleware for FastAPI, Starlette, Django and any other ASGI application."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from ._middleware import USAGE, LimitHeaders
from ._native import Admission, Gate, Identity, Policy, Refusal

__all__ = ["RateLimitMiddleware"]

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

_HEADS = frozenset({"http.response.start", "websocket.http.response.start", "websocket.accept"})


class RateLimitMiddleware:
    """Enforces `policy` on the HTTP requests and WebSocket handshakes of `app`.

    `identify` tells who sent a request, from its scope, and may be async. `headers` chooses the limit
    headers. `default_peer` stands for the peer's address where the server gives none.
    """

    def __init__(
        self,
        app: App,
        policy: Policy,
        *,
        identify: Callable[[Scope], Identity | None | Awaitable[Identity | None]] | None = None,
        headers: LimitHeaders = "all",
        default_peer: str | None = None,
    ) -> None:
        self.app = app
        self._identify = identify
        self._gate = Gate(policy, wsgi=False, headers=headers, default_peer=default_peer)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] not in ("http", "websocket"):
            return await self.app(scope, receive, send)

        identity = self._identify(scope) if self._identify else None
        if identity is not None and isinstance(identity, Awaitable):
            identity = await identity
        admission = self._gate.admit(scope, identity)
        if isinstance(admission, Refusal):
            return await _refuse(admission, scope, send)

        outer = scope.get(USAGE)
        scope[USAGE] = admission.usage(outer)
        try:
            if admission.delay:
                await asyncio.sleep(admission.delay)
            await self.app(scope, receive, _watch(admission, send))
        finally:
            admission.settle()
            # A late report is settled when its `Usage` is freed, and the scope may be in a reference cycle.
            scope[USAGE] = outer


def _watch(admission: Admission, send: Send) -> Send:
    async def watched(message: Message) -> None:
        kind = message["type"]
        if kind in _HEADS:
            headers = admission.respond(message.get("status", 101), message.get("headers") or ())
            message = {**message, "headers": headers}
        elif kind == "http.response.body" and not message.get("more_body"):
            # Before the last bytes go out, so that the client's next request finds this one settled.
            admission.settle()
        await send(message)

    return watched


async def _refuse(refusal: Refusal, scope: Scope, send: Send) -> None:
    prefix = "http" if scope["type"] == "http" else "websocket.http"
    if scope["type"] == "websocket" and "websocket.http.response" not in (scope.get("extensions") or ()):
        return await send({"type": "websocket.close"})
    await send({"type": f"{prefix}.response.start", "status": refusal.status, "headers": refusal.headers})
    await send({"type": f"{prefix}.response.body", "body": refusal.body})
