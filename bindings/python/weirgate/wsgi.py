"""Middleware for Flask, Django and any other WSGI application."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ._middleware import USAGE, LimitHeaders
from ._native import Gate, Identity, Policy, Refusal

__all__ = ["RateLimitMiddleware"]

Environ = dict[str, Any]
StartResponse = Callable[..., Any]
App = Callable[[Environ, StartResponse], Iterable[bytes]]


class RateLimitMiddleware:
    """Enforces `policy` on the requests of `app`.

    `identify` tells who sent a request, from its environ. `headers` chooses the limit headers.
    `default_peer` stands for the peer's address where the server gives none.
    """

    def __init__(
        self,
        app: App,
        policy: Policy,
        *,
        identify: Callable[[Environ], Identity | None] | None = None,
        headers: LimitHeaders = "all",
        default_peer: str | None = None,
    ) -> None:
        self.app = app
        self._identify = identify
        self._gate = Gate(policy, wsgi=True, headers=headers, default_peer=default_peer)

    def __call__(self, environ: Environ, start_response: StartResponse) -> Iterable[bytes]:
        admission = self._gate.admit(environ, self._identify(environ) if self._identify else None)
        if isinstance(admission, Refusal):
            start_response(f"{admission.status} {admission.phrase}", admission.headers)
            return [admission.body]

        def respond(status: str, headers: list[tuple[str, str]], exc_info: object = None) -> Any:
            return start_response(status, admission.respond(int(status[:3]), headers), exc_info)

        def end() -> None:
            admission.settle()
            # A late report is settled when its `Usage` is freed, and the environ may be in a reference cycle.
            environ[USAGE] = outer

        outer = environ.get(USAGE)
        environ[USAGE] = admission.usage(outer)
        try:
            if admission.delay:
                time.sleep(admission.delay)
            body = self.app(environ, respond)
        except BaseException:
            end()
            raise
        # A server can use sendfile only for a body that is not wrapped.
        return _Body(body, end) if admission.needs_settling else body


class _Body:
    """Ends the request after the last chunk, or when the server closes the body before that."""

    def __init__(self, body: Iterable[bytes], end: Callable[[], None]) -> None:
        self._body = body
        self._end = end

    def __iter__(self) -> Iterator[bytes]:
        # `yield from` would close the body a second time.
        for chunk in self._body:  # noqa: UP028
            yield chunk
        self._end()

    def close(self) -> None:
        try:
            if close := getattr(self._body, "close", None):
                close()
        finally:
            self._end()
