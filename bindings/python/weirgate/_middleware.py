"""What the ASGI and the WSGI middleware have in common."""

from collections.abc import Mapping
from typing import Any, Literal

from ._errors import RequestError
from ._native import Usage

LimitHeaders = Literal["all", "ietf", "x-ratelimit", "none"]

USAGE = "weirgate.usage"
"""The key of a request's `Usage` in its scope or environ."""


def usage(request: Mapping[str, Any]) -> Usage:
    """The `Usage` of a request, from its ASGI scope, its WSGI environ or Starlette's `Request`."""
    found = request.get(USAGE)
    if isinstance(found, Usage):
        return found
    error = RequestError("this request has not passed weirgate's RateLimitMiddleware, or it has ended")
    error.kind = "bad_request"
    raise error
