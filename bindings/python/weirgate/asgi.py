"""Middleware for any ASGI application."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from ._calls import finish
from ._middleware import Body, answer, site_of
from ._native import Identity
from ._policy import Policy
from ._site import LimitHeaders
from ._visit import Refusal, Visit

__all__ = ["RateLimitMiddleware"]

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

_HEADS = frozenset({"http.response.start", "websocket.http.response.start", "websocket.accept"})


class RateLimitMiddleware:
    """Enforces `policy` on the HTTP requests and WebSocket handshakes of `app`.

    `identify` tells who sent a request, from its scope, and may be async. `body` gives the content type
    and the body of a refusal. `headers` chooses the limit headers. `default_peer` stands for the peer's
    address where the server gives none.
    """

    def __init__(
        self,
        app: App,
        policy: Policy,
        *,
        identify: Callable[[Scope], Identity | None | Awaitable[Identity | None]] | None = None,
        body: Body | None = None,
        headers: LimitHeaders = "all",
        default_peer: str | None = None,
    ) -> None:
        self.app = app
        self._identify, self._body = identify, body
        self._site = site_of(policy, identify, headers, default_peer, wsgi=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] not in ("http", "websocket"):
            return await self.app(scope, receive, send)

        identity = self._identify(scope) if self._identify else None
        if identity is not None and isinstance(identity, Awaitable):
            identity = await identity
        # FastAPI puts its own prefix in the scope only once it is called.
        if root_path := getattr(self.app, "root_path", None):
            scope["root_path"] = root_path
        visit = Visit(scope)
        if refusal := visit.note(await finish(self._site.home.check(scope, identity))):
            return await self._refuse(refusal, scope, send)
        await _serve(self.app, visit, scope, receive, send)

    async def _refuse(self, refusal: Refusal, scope: Scope, send: Send) -> None:
        prefix = "http" if scope["type"] == "http" else "websocket.http"
        if _can_only_close(scope):
            return await send({"type": "websocket.close"})
        headers, body = answer(refusal, self._body, scope.get("method"))
        pairs = [(name.encode(), value.encode("latin-1")) for name, value in headers]
        await send({"type": f"{prefix}.response.start", "status": refusal.status, "headers": pairs})
        await send({"type": f"{prefix}.response.body", "body": body})


def _can_only_close(scope: Scope) -> bool:
    return scope["type"] == "websocket" and "websocket.http.response" not in (scope.get("extensions") or ())


async def _serve(app: App, visit: Visit, scope: Scope, receive: Receive, send: Send) -> None:
    """Calls `app`, adds the limit headers to its response, and settles the request."""

    async def watched(message: Message) -> None:
        kind = message["type"]
        if kind in _HEADS:
            headers = visit.respond(message.get("status", 101), message.get("headers") or ())
            if visit.refusal:
                # The application's own error page may have left these out, or copied them.
                ours = {name.encode(): value.encode() for name, value in visit.refusal.limit_headers.items()}
                headers = [pair for pair in headers if pair[0].lower() not in ours] + list(ours.items())
            message = {**message, "headers": headers}
        elif kind == "http.response.body" and not message.get("more_body"):
            # Before the last bytes go out, so that the client's next request finds this one settled.
            await visit.end_async()
        await send(message)

    try:
        if visit.delay:
            await asyncio.sleep(visit.delay)
        await app(scope, receive, watched)
    except Exception:
        visit.fail()
        raise
    finally:
        visit.leave()
        await visit.end_async()
