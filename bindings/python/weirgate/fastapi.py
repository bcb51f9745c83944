"""Limits for a FastAPI application."""

import asyncio
import inspect
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from fastapi import Depends, FastAPI, HTTPException, Response, routing
from starlette.middleware import Middleware
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.requests import HTTPConnection

from ._calls import finish
from ._directory import application
from ._errors import bad_setting
from ._native import Call, Identity
from ._site import Fields, Integration, Site, caller
from ._view import Options, ViewLimit, numbered, view_name
from ._visit import Outcome, Refusal, Visit
from .asgi import App, Receive, Scope, Send, _can_only_close, _serve

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._native import _Path
    from ._policy import Policy
    from ._site import Settings

__all__ = ["Weirgate", "limit"]

_VISIT = "weirgate.fastapi"
"""In a scope: the application's `Site`, the request's `Visit`, and the rules that routes name."""
_LIMITS_MET = "weirgate.fastapi.limits"


class Weirgate(Integration):
    """Gives `app` a policy or a store. It checks inside all other middleware, such as CORS and authentication.

    A refusal goes to the application's handler for `HTTPException`, or for its status.
    """

    def __init__(self, app: FastAPI, policy: "_Path | Policy | None" = None, **settings: "Unpack[Settings]") -> None:
        if app.middleware_stack is not None:
            raise RuntimeError("cannot add weirgate after the application has started")
        module = sys._getframe(1).f_globals.get("__name__", "")
        self._site = Site(_application(module, app), policy, settings, wsgi=False)
        self._app = app
        self._named_rules: set[str] | None = None
        app.user_middleware.append(Middleware(self._wrap))

    def _wrap(self, app: App) -> App:
        handlers = {
            key: handler for key, handler in self._app.exception_handlers.items() if key not in (500, Exception)
        }
        refuse = ExceptionMiddleware(_raise_refusal, handlers)

        async def limited(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] not in ("http", "websocket"):
                return await app(scope, receive, send)
            site, visit = self._site, Visit(scope)
            if self._named_rules is None:
                self._named_rules = set(_named_rules(self._app.routes))
            scope[_VISIT] = (site, visit, self._named_rules)
            if site.home.policy:
                fields = await _caller(site, HTTPConnection(scope), None)
                visit.note(await finish(site.home.check_as(scope, fields, self._named_rules)))
            if visit.refusal and _can_only_close(scope):
                return await send({"type": "websocket.close"})
            await _serve(refuse if visit.refusal else app, visit, scope, receive, send)

        return limited


async def _nobody() -> None:
    return None


def limit(
    *limits: str, user: Callable[..., Any] = _nobody, **options: "Unpack[Options]"
) -> Callable[..., Awaitable[None]]:
    """A dependency that limits each of its routes by user, or by address where there is none.

    `user` is the application's own dependency that gives the user, or an `Identity`. Without it, the
    user is `request.state.user` or `request.user`. The functions among the options may be async.

    It applies the policy's rules by user too. Given `user` alone, it does only that.
    """
    view_limit = ViewLimit(limits, options) if limits or options or user is _nobody else None

    async def check(request: HTTPConnection, response: Response, sender: Any = Depends(user)) -> None:  # noqa: B008
        scope = request.scope
        site, visit, named_rules = scope.get(_VISIT) or (_default_site(scope), Visit(scope), ())
        home, fields = site.home, await _caller(site, request, sender)
        if not (view_limit or home.policy):
            raise bad_setting("`limit` was given only a `user`, but weirgate was given no `policy`")
        await _admit(visit, home.check_as(scope, fields, named_rules))
        if not view_limit:
            return
        place = scope[_LIMITS_MET] = scope.get(_LIMITS_MET, -1) + 1
        if not view_limit.applies_to(scope.get("method")):
            return
        name = numbered(f"{view_name(scope['endpoint'])} {scope['route'].path}", place)
        if not home.is_open(view_limit, name):
            await asyncio.to_thread(home.open, view_limit, name)
        terms = {term: await _resolved(value) for term, value in view_limit.terms(request).items()}
        await _admit(visit, home.check_view(scope, fields, view_limit, name, terms))
        if _VISIT not in scope:
            response.raw_headers[:] = visit.respond(200, response.raw_headers)

    check.weirgate_rule = options.get("rule")  # type: ignore[attr-defined]
    return check


async def _admit(visit: Visit, outcome: Outcome | Call[Outcome] | None) -> None:
    if refusal := visit.note(await finish(outcome)):
        raise _exception(refusal)
    if visit.delay:
        await asyncio.sleep(visit.delay)


def _application(module: str, app: FastAPI) -> str:
    return f"{application(module).partition('.')[0]}.{app.title}"


def _default_site(scope: Scope) -> Site:
    """That of an application with no `Weirgate`."""
    app: FastAPI = scope["app"]
    name = _application(scope["endpoint"].__module__, app)
    sites: dict[str, Site] = getattr(app.state, "weirgate_sites", {})
    app.state.weirgate_sites = sites
    return sites.get(name) or sites.setdefault(name, Site(name, None, {}, wsgi=False))


async def _resolved(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


async def _caller(site: Site, request: HTTPConnection, sender: Any) -> Fields:
    scope = request.scope
    identity: Identity | None
    if isinstance(sender, Identity):
        identity, sender = sender, None
    else:
        identity = await _resolved(site.identify(request)) if site.identify else None
    users = (sender, scope.get("state", {}).get("user"), scope.get("user"))
    fields = caller(identity, lambda: next((user for user in users if user is not None), None))
    # Starlette's test client has a name in place of an address.
    is_test = (scope.get("client") or [None])[0] == "testclient"
    return {**fields, "ip": fields.get("ip") or "127.0.0.1"} if is_test else fields


def _exception(refusal: Refusal) -> HTTPException:
    error: Any = HTTPException(refusal.status, refusal.detail, refusal.limit_headers)
    error.refusal = refusal
    return error  # type: ignore[no-any-return]


async def _raise_refusal(scope: Scope, receive: Receive, send: Send) -> None:
    raise _exception(scope[_VISIT][1].refusal)


def _named_rules(routes: Iterable[Any]) -> Iterator[str]:
    """The rules that the dependencies of `routes` name."""
    # Earlier versions of FastAPI copy an included router's routes into the list.
    for route in getattr(routing, "iter_route_contexts", iter)(routes):
        dependants = [route.dependant] if getattr(route, "dependant", None) else []
        for dependant in dependants:
            dependants.extend(dependant.dependencies)
            if rule := getattr(dependant.call, "weirgate_rule", None):
                yield rule
        yield from _named_rules(getattr(route, "routes", None) or ())
