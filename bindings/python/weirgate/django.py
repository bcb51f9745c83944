"""Limits for a Django project, set up by the setting `WEIRGATE`."""

from __future__ import annotations

import asyncio
import functools
import threading
import time
import unicodedata
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

from asgiref.sync import iscoroutinefunction, markcoroutinefunction, sync_to_async
from django.conf import settings
from django.contrib.auth.signals import user_logged_in, user_login_failed
from django.core.exceptions import ImproperlyConfigured, PermissionDenied
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase
from django.urls import get_resolver
from django.utils.module_loading import import_string

from ._calls import block, finish
from ._policy import Policy
from ._site import CHECKED_USER, Fields, Site, caller
from ._view import Names, Options, ViewLimit
from ._visit import Outcome, Refusal, Visit, usage

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._native import Call

    Check = Callable[[Any], Outcome | Call[Outcome] | None]

__all__ = ["RateLimitMiddleware", "Throttle", "limit", "limit_logins", "metrics", "policy"]

View = TypeVar("View", bound=Callable[..., Any])

_LOGIN = "weirgate.login"
"""In `META`: the status that stands for how a login went."""

_names = Names()
_named_rules: set[str] = set()
_sites: list[Site] = []
_opening = threading.Lock()


def _hook(name: str) -> Any:
    """A function among the settings, where it may be given by its dotted path."""
    hook = getattr(settings, "WEIRGATE", {}).get(name)
    return import_string(hook) if isinstance(hook, str) else hook


def _site() -> Site:
    with _opening:
        if not _sites:
            given: Any = {**getattr(settings, "WEIRGATE", {}), "identify": _hook("identify")}
            given.pop("refuse", None)
            # `settings.configure` leaves a project with no settings module.
            project = settings.SETTINGS_MODULE or getattr(settings, "ROOT_URLCONF", "django")
            _sites.append(Site(str(getattr(project, "__name__", project)), given.pop("policy", None), given, wsgi=True))
        return _sites[0]


@receiver(setting_changed)
def _forget_site(setting: str, **_: object) -> None:
    if setting == "WEIRGATE":
        _sites.clear()


def policy() -> Policy | None:
    """The project's policy, to peek, reset or ban with."""
    return _site().home.policy


def metrics(labels: Mapping[str, str] | None = None) -> str:
    """As `Policy.metrics`, with the limits of the views that this process has served."""
    return _site().home.metrics(labels)


class RateLimitMiddleware:
    """Enforces the policy on every request, as `request.user`. It belongs after `AuthenticationMiddleware`."""

    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        ours = f"{type(self).__module__}.{type(self).__name__}"
        later = settings.MIDDLEWARE[settings.MIDDLEWARE.index(ours) :] if ours in settings.MIDDLEWARE else ()
        if "django.contrib.auth.middleware.AuthenticationMiddleware" in later:
            raise ImproperlyConfigured(f"put {ours} after AuthenticationMiddleware, or it cannot see the user")
        _site()
        self._serve = _guarded(get_response, _check_policy)
        if iscoroutinefunction(get_response):
            markcoroutinefunction(self)

    def __call__(self, request: HttpRequest) -> Any:
        return self._serve(request)


def _check_policy(request: HttpRequest) -> Outcome | Call[Outcome] | None:
    site = _site()
    if not site.home.policy:
        return None
    # Importing the views tells which rules they name.
    _ = get_resolver(getattr(request, "urlconf", None)).url_patterns
    return site.home.check_as(request.META, _caller(site, request), _named_rules, request.path_info)


def _check_new_user(request: HttpRequest) -> Outcome | Call[Outcome] | None:
    """For a view that has authenticated a user whom the middleware did not see."""
    return _check_policy(request) if CHECKED_USER in request.META else None


class Throttle:
    """Enforces the policy in Django REST framework, once its authentication has run.

    Behind `RateLimitMiddleware` it applies only the rules by user, to a user whom that did not see.
    """

    _wait: int | None = None

    def allow_request(self, request: Any, view: Any) -> bool:
        if not policy():
            raise ImproperlyConfigured('weirgate.django.Throttle needs WEIRGATE = {"policy": ...}')
        visit = Visit(request.META)
        refusal = visit.note(block(_check_policy(request)))
        finalize, give_up = view.finalize_response, view.raise_uncaught_exception

        def raise_uncaught_exception(error: Exception) -> None:
            _abandon(visit, error)
            visit.end()
            give_up(error)

        def finalize_response(*arguments: Any, **keywords: Any) -> HttpResponseBase:
            response: HttpResponseBase = finalize(*arguments, **keywords)
            if _respond(visit, response):
                visit.end()
            return response

        view.finalize_response, view.raise_uncaught_exception = finalize_response, raise_uncaught_exception
        if refusal and refusal.status != 429:
            _raise_api_exception(refusal)
        self._wait = refusal.retry_after if refusal else None
        if visit.delay:
            time.sleep(visit.delay)
        return refusal is None

    def wait(self) -> int | None:
        return self._wait


def limit(*limits: str, **options: Unpack[Options]) -> Callable[[View], View]:
    """Limits a view, sync or async, by user, or by address where there is none.

    On a class, use `method_decorator`. In Django REST framework, put it below `api_view` or on a handler.
    """
    view_limit = ViewLimit(limits, options)
    _named_rules.update(filter(None, [view_limit.rule]))

    def decorate(view: View) -> View:
        name = _names.of(view_limit, view)

        def check(request: HttpRequest) -> Outcome | Call[Outcome] | None:
            if not view_limit.applies_to(request.method):
                return None
            site = _site()
            fields, terms = _caller(site, request), view_limit.terms(request)
            return site.home.check_view(request.META, fields, view_limit, name, terms, request.path_info)

        return cast(View, functools.wraps(view)(_guarded(_guarded(view, check), _check_new_user)))

    return decorate


def limit_logins(rule: str, *, field: str = "username") -> Callable[[View], View]:
    """Applies `rule` to the posts of a login view, with the name in `field` as the user.

    Whatever the response's status, a wrong password is settled as 401, and a login as 200.
    """

    def posted_name(request: Any) -> str:
        data = request.data if _is_of_rest_framework(request) else request.POST
        name = data.get(field) if isinstance(data, Mapping) else None
        # Django's form strips and normalises a name, and many databases ignore its case.
        return unicodedata.normalize("NFKC", str(name or "").strip()).casefold()

    def report(request: Any, response: Any) -> Any:
        if request.method == "POST":
            # A form that lacks its password, or the redirect of someone signed in, neither counts nor clears.
            neither = response.status_code if response.status_code >= 400 else 204
            usage(request).set_status(request.META.get(_LOGIN, neither))
        return response

    def decorate(view: View) -> View:
        def reporting(request: Any, *arguments: Any, **keywords: Any) -> Any:
            return report(request, view(request, *arguments, **keywords))

        async def reporting_async(request: Any, *arguments: Any, **keywords: Any) -> Any:
            return report(request, await view(request, *arguments, **keywords))

        wrapped = functools.wraps(view)(reporting_async if iscoroutinefunction(view) else reporting)
        return limit(rule=rule, key=posted_name, methods=["POST"])(cast(View, wrapped))

    return decorate


@receiver([user_logged_in, user_login_failed])
def _note_login(signal: object, request: HttpRequest | None = None, **_: object) -> None:
    if request is not None:
        request.META[_LOGIN] = 200 if signal is user_logged_in else 401


def _caller(site: Site, request: HttpRequest) -> Fields:
    return caller(site.identify(request) if site.identify else None, lambda: getattr(request, "user", None))


def _guarded(view: Callable[..., Any], check: Check) -> Callable[..., Any]:
    """`view` behind `check`, and as sync or async as it was."""

    def guarded(request: HttpRequest, *arguments: Any, **keywords: Any) -> Any:
        visit = Visit(request.META)
        if refusal := visit.note(block(check(request))):
            return _refuse(request, refusal)
        try:
            if visit.delay:
                time.sleep(visit.delay)
            response = view(request, *arguments, **keywords)
        except BaseException as error:
            _abandon(visit, error)
            visit.end()
            raise
        if _respond(visit, response):
            visit.end()
        return response

    async def guarded_async(request: HttpRequest, *arguments: Any, **keywords: Any) -> Any:
        visit = Visit(request.META)
        # The user, and the application's functions, may need the database.
        if refusal := visit.note(await finish(await sync_to_async(check)(request))):
            return await sync_to_async(_refuse)(request, refusal)
        try:
            if visit.delay:
                await asyncio.sleep(visit.delay)
            response = await view(request, *arguments, **keywords)
        except BaseException as error:
            _abandon(visit, error)
            await visit.end_async()
            raise
        if _respond(visit, response):
            await visit.end_async()
        return response

    is_async = iscoroutinefunction(view.func if isinstance(view, functools.partial) else view)
    return guarded_async if is_async else guarded


def _respond(visit: Visit, response: HttpResponseBase) -> bool:
    """Adds the limit headers, and tells whether to settle now. A stream is settled when it is closed."""
    visit.respond_in(response.status_code, response.headers)
    if not visit.needs_settling:
        return False
    if not response.streaming:
        visit.leave()
        return True
    close = response.close

    def close_and_settle() -> None:
        try:
            close()
        finally:
            visit.leave()
            visit.end()

    response.close = close_and_settle  # type: ignore[method-assign]
    return False


def _abandon(visit: Visit, error: BaseException) -> None:
    """Notes the status that Django will answer `error` with. A cancellation has none, so it stays charged."""
    if isinstance(error, Exception):
        status = 404 if isinstance(error, Http404) else 403 if isinstance(error, PermissionDenied) else 500
        # Another library's `status_code` is that of some other server's response.
        visit.fail(error.status_code if _is_of_rest_framework(error) else status)  # type: ignore[attr-defined]
    visit.leave()


def _is_of_rest_framework(value: object) -> bool:
    return any(
        kind.__module__ in ("rest_framework.request", "rest_framework.exceptions") for kind in type(value).__mro__
    )


def _refuse(request: Any, refusal: Refusal) -> HttpResponseBase:
    if _is_of_rest_framework(request):
        request.parser_context["view"].headers.update(refusal.limit_headers)
        _raise_api_exception(refusal)
    if refuse := _hook("refuse"):
        response: HttpResponseBase = refuse(request, refusal)
        response.status_code = refusal.status if response.status_code == 200 else response.status_code
    else:
        response = HttpResponse(refusal.body, refusal.headers["content-type"], refusal.status)
    for name, value in refusal.limit_headers.items():
        response.headers[name] = value
    return response


def _raise_api_exception(refusal: Refusal) -> NoReturn:
    from rest_framework.exceptions import APIException, Throttled

    error = Throttled(refusal.retry_after) if refusal.status == 429 else APIException(refusal.detail)
    error.status_code = refusal.status
    raise error
