"""Middleware for any WSGI application."""

import time
from collections.abc import Callable, Iterable, Iterator
from http import HTTPStatus
from typing import Any

from ._calls import block
from ._middleware import Body, answer, site_of
from ._native import Identity
from ._policy import Policy
from ._site import LimitHeaders
from ._visit import Visit

__all__ = ["RateLimitMiddleware"]

Environ = dict[str, Any]
StartResponse = Callable[..., Any]
App = Callable[[Environ, StartResponse], Iterable[bytes]]


class RateLimitMiddleware:
    """Enforces `policy` on the requests of `app`.

    `identify` tells who sent a request, from its environ. `body` gives the content type and the body of
    a refusal. `headers` chooses the limit headers. `default_peer` stands for the peer's address where
    the server gives none.
    """

    def __init__(
        self,
        app: App,
        policy: Policy,
        *,
        identify: Callable[[Environ], Identity | None] | None = None,
        body: Body | None = None,
        headers: LimitHeaders = "all",
        default_peer: str | None = None,
    ) -> None:
        self.app = app
        self._identify, self._body = identify, body
        self._site = site_of(policy, identify, headers, default_peer, wsgi=True)

    def __call__(self, environ: Environ, start_response: StartResponse) -> Iterable[bytes]:
        identity = self._identify(environ) if self._identify else None
        visit = Visit(environ)
        if refusal := visit.note(block(self._site.home.check(environ, identity))):
            headers, content = answer(refusal, self._body, environ.get("REQUEST_METHOD"))
            start_response(f"{refusal.status} {HTTPStatus(refusal.status).phrase}", headers)
            return [content]

        def respond(status: str, headers: list[tuple[str, str]], exc_info: object = None) -> Any:
            return start_response(status, visit.respond(int(status[:3]), headers), exc_info)

        try:
            if visit.delay:
                time.sleep(visit.delay)
            body = self.app(environ, respond)
        except BaseException as error:
            _end(visit, error)
            raise
        # A server can use sendfile only for a body that is not wrapped.
        return _Body(body, visit) if visit.needs_settling else body


def _end(visit: Visit, error: BaseException | None = None) -> None:
    """An exception is our failure and not the client's. An interruption has no status, so it stays charged."""
    if isinstance(error, Exception):
        visit.fail()
    visit.leave()
    visit.end()


class _Body:
    """Ends the request after the last chunk, or when the server closes the body before that."""

    def __init__(self, body: Iterable[Any], visit: Visit) -> None:
        self._body = body
        self._visit = visit

    def __iter__(self) -> Iterator[bytes]:
        try:
            # `yield from` would close the body a second time.
            for chunk in self._body:  # noqa: UP028
                yield chunk
        except Exception as error:
            _end(self._visit, error)
            raise
        _end(self._visit)

    def close(self) -> None:
        try:
            if close := getattr(self._body, "close", None):
                close()
        finally:
            _end(self._visit)
