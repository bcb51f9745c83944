"""One request's way past the limits, whatever the server or framework."""

import json
from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, Protocol

from ._calls import complete
from ._errors import bad_request
from ._native import Admission, Call, Usage

USAGE = "weirgate.usage"
"""The key of a request's `Usage` in its scope or environ."""

Outcome = Admission | tuple[int, dict[str, str], bytes]


def usage(request: Any) -> Usage:
    """The `Usage` of a request, from a framework's request, an ASGI scope or a WSGI environ."""
    carrier = request if isinstance(request, Mapping) else getattr(request, "META", None) or request.environ
    found = carrier.get(USAGE)
    if isinstance(found, Usage):
        return found
    raise bad_request("this request has passed neither weirgate's RateLimitMiddleware nor a limit, or it has ended")


@dataclass(frozen=True)
class Refusal:
    """The answer to a request that is not served. `body` is `application/problem+json`."""

    status: int
    headers: dict[str, str]
    body: bytes

    @property
    def detail(self) -> str:
        """A sentence or two for the client."""
        return str(self._problem.get("detail", ""))

    @property
    def rule(self) -> str | None:
        """The rule that denied the request."""
        return next(iter(self._problem.get("violated-policies", ())), None)

    @property
    def retry_after(self) -> int | None:
        """The seconds in `Retry-After`; `None` if waiting will not help."""
        return int(self.headers["retry-after"]) if "retry-after" in self.headers else None

    @property
    def limit_headers(self) -> dict[str, str]:
        """The headers that go with any body."""
        return {name: value for name, value in self.headers.items() if not name.startswith("content-")}

    @property
    def _problem(self) -> dict[str, Any]:
        # A gRPC call is refused in its headers alone.
        return dict(json.loads(self.body or "{}"))


class Headers(Protocol):
    def items(self) -> Iterable[tuple[str, str]]: ...
    def __setitem__(self, name: str, value: str, /) -> None: ...


class Visit:
    """The admissions of one request, until its response ends. `carrier` is its scope or environ."""

    __slots__ = ("_admissions", "_carrier", "_outer", "delay", "refusal")

    def __init__(self, carrier: MutableMapping[str, Any]) -> None:
        self._admissions: list[Admission] = []
        self._carrier = carrier
        self._outer = carrier.get(USAGE)
        self.delay = 0.0
        """How long the last admission holds the request."""
        self.refusal: Refusal | None = None

    def note(self, outcome: Outcome | None) -> Refusal | None:
        """Takes what a check gave, and returns its refusal."""
        self.delay = 0.0
        if isinstance(outcome, Admission):
            self._admissions.append(outcome)
            self._carrier[USAGE] = outcome.usage(self._carrier.get(USAGE))
            self.delay = outcome.delay
        elif outcome is not None:
            self.refusal = Refusal(*outcome)
            return self.refusal
        return None

    @property
    def needs_settling(self) -> bool:
        return any(admission.needs_settling for admission in self._admissions)

    def respond(self, status: int, pairs: Iterable[Any]) -> list[Any]:
        """Notes the response's status, and gives its headers with those of the tightest limit."""
        for admission in self._admissions:
            pairs = admission.respond(status, pairs)
        return list(pairs)

    def respond_in(self, status: int, headers: Headers) -> None:
        """As `respond`, on a framework's headers. An application's own error page gets those of the refusal."""
        limits = [(name, value) for name, value in headers.items() if "ratelimit" in name.lower()]
        for name, value in self.respond(status, limits):
            headers[name] = value
        for name, value in self.refusal.limit_headers.items() if self.refusal else ():
            headers[name] = value

    def fail(self, status: int = 500) -> None:
        """Notes the status of a request that raised an exception, unless its response had begun."""
        for admission in self._admissions:
            admission.fail(status)

    def end(self) -> None:
        for call in self._settle():
            call.block()

    async def end_async(self) -> None:
        for call in self._settle():
            await complete(call)

    def leave(self) -> None:
        """A late report is settled when its `Usage` is freed, and the carrier may be in a reference cycle."""
        self._carrier[USAGE] = self._outer

    def _settle(self) -> "list[Call[None]]":
        """Every settlement is on its way before the first is waited for."""
        return [call for admission in self._admissions if (call := admission.settle())]
