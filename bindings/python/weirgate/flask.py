"""Limits for a Flask application."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from flask import Flask, Response, current_app, g, request
from werkzeug.exceptions import default_exceptions

from ._calls import block
from ._directory import application
from ._errors import bad_setting
from ._site import Fields, Integration, Site, caller
from ._view import Names, Options, ViewLimit
from ._visit import Outcome, Visit
from .wsgi import _Body, _end

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._native import Call, _Path
    from ._policy import Policy
    from ._site import Settings

__all__ = ["Weirgate"]

View = TypeVar("View", bound=Callable[..., Any])

_VISIT = "weirgate.flask"


class Weirgate(Integration):
    """Enforces `policy`, if there is one, and the limits of views. Give `app` here or to `init_app`.

    The user is Flask-Login's, or `g.user`. A refusal is raised as Werkzeug's exception for its status.
    """

    def __init__(
        self, app: Flask | None = None, policy: _Path | Policy | None = None, **settings: Unpack[Settings]
    ) -> None:
        self._policy, self._settings = policy, settings
        self._names = Names()
        self._named_rules: set[str] = set()
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask, policy: _Path | Policy | None = None, **settings: Unpack[Settings]) -> None:
        """What is given here replaces what the constructor was given."""
        site = Site(application(app.import_name), policy or self._policy, {**self._settings, **settings}, wsgi=True)
        self._site = app.extensions.setdefault("weirgate", {})[self] = site
        preprocess = app.preprocess_request

        # A `before_request` function would run ahead of the authentication that is registered later.
        def preprocess_request() -> Any:
            try:
                return preprocess()
            finally:
                # A request that authentication has turned away counts too.
                if site.home.policy:
                    _admit(site.home.check_as(request.environ, _caller(site), self._named_rules))

        app.preprocess_request = preprocess_request  # type: ignore[method-assign]
        app.after_request(_respond)
        app.teardown_request(_tear_down)

    def limit(self, *limits: str, **options: Unpack[Options]) -> Callable[[View], View]:
        """Limits a view by user, or by address where there is none. Put it below the route and authentication."""
        limit = ViewLimit(limits, options)
        self._named_rules.update(filter(None, [limit.rule]))

        def decorate(view: View) -> View:
            name = self._names.of(limit, view)

            @functools.wraps(view)
            def limited(*arguments: Any, **keywords: Any) -> Any:
                site = current_app.extensions.get("weirgate", {}).get(self)
                if site is None:
                    raise bad_setting("this application has a limit on a view, but was not given to `init_app`")
                home, fields = site.home, _caller(site)
                _admit(home.check_as(request.environ, fields, self._named_rules))
                if limit.applies_to(request.method):
                    _admit(home.check_view(request.environ, fields, limit, name, limit.terms(request)))
                return current_app.ensure_sync(view)(*arguments, **keywords)

            return cast(View, limited)

        return decorate


def _caller(site: Site) -> Fields:
    return caller(site.identify(request) if site.identify else None, _user)


def _user() -> object:
    if hasattr(current_app, "login_manager"):
        from flask_login import current_user  # type: ignore[import-untyped]

        if current_user.is_authenticated:
            return current_user
    return g.get("user")


def _admit(outcome: Outcome | Call[Outcome] | None) -> None:
    visit: Visit = request.environ.setdefault(_VISIT, Visit(request.environ))
    if refusal := visit.note(block(outcome)):
        error: Any = default_exceptions[refusal.status](refusal.detail)
        error.retry_after, error.refusal = refusal.retry_after, refusal
        raise error
    if visit.delay:
        time.sleep(visit.delay)


def _respond(response: Response) -> Response:
    if visit := request.environ.pop(_VISIT, None):
        visit.respond_in(response.status_code, response.headers)
        if response.is_streamed and visit.needs_settling and response.status_code < 400:
            response.response = _Body(response.response, visit)
        elif visit.needs_settling:
            _end(visit)
    return response


def _tear_down(error: BaseException | None) -> None:
    """Ends a request that got no response."""
    if visit := request.environ.pop(_VISIT, None):
        _end(visit, error)
