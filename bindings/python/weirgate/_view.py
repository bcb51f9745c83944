"""A limit that stands beside a view."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict
from uuid import UUID

from ._errors import bad_setting
from ._native import check_limit

Key = str | bytes | int


class Options(TypedDict, total=False):
    """Each function is given the framework's request."""

    rule: str
    """In place of a limit: a rule of the policy, which then applies only to the views that name it."""
    key: Key | Callable[[Any], Any]
    """Whom to count, in place of the user or the address."""
    cost: int | Callable[[Any], Any]
    costs: Mapping[str, int] | Callable[[Any], Any]
    """With `rule`: the estimate for each unit."""
    methods: Iterable[str]
    name: str
    """Views that give the same name share one limit. It also keeps the usage when a view is renamed."""


class ViewLimit:
    def __init__(self, limits: tuple[str, ...], options: Options) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}; use {', '.join(Options.__annotations__)}")
        self.limits, self.rule, self.name = limits, options.get("rule"), options.get("name")
        if bool(limits) == bool(self.rule):
            raise bad_setting('give either a limit such as "3/hour", or the `rule` of a policy')
        if (misplaced := "name" if self.rule else "costs") in options:
            raise bad_setting(f"`{misplaced}` does not go with {'`rule`' if self.rule else 'a limit'}")
        for limit in limits:
            check_limit(limit)
        methods = options.get("methods", ())
        self._methods = {method.upper() for method in ([methods] if isinstance(methods, str) else methods)}
        if "GET" in self._methods:
            self._methods.add("HEAD")
        self._terms = {name: value for name, value in options.items() if name in ("key", "cost", "costs")}

    def applies_to(self, method: str | None) -> bool:
        return not self._methods or (method or "GET").upper() in self._methods

    def terms(self, request: object) -> dict[str, Any]:
        return {name: value(request) if callable(value) else value for name, value in self._terms.items()}


class Names:
    """Names each limit after its view, so that every process and every deploy comes to the same name."""

    def __init__(self) -> None:
        self._limits: dict[str, list[ViewLimit]] = {}

    def of(self, limit: ViewLimit, view: object) -> str:
        """Django's `method_decorator` asks again for each request."""
        name = view_name(view)
        limits = self._limits.setdefault(name, [])
        if limit not in limits:
            limits.append(limit)
        return numbered(name, limits.index(limit))


def numbered(name: str, place: int) -> str:
    return f"{name}#{place + 1}" if place else name


def view_name(view: Any) -> str:
    while isinstance(view, functools.partial):
        view = view.func
    if (instance := getattr(view, "__self__", None)) is not None:
        return f"{view_name(type(instance))}.{view.__name__}"
    view = getattr(view, "view_class", None) or getattr(view, "cls", view)
    view = view if hasattr(view, "__name__") else type(view)
    # Django REST framework renames the class that it makes for a function, and leaves its qualified name.
    name = view.__name__ if isinstance(view, type) else view.__qualname__
    return f"{view.__module__}.{name}".replace(".<locals>", "")


def user_key(user: Any) -> Key | None:
    """What stands for a framework's user: nothing for an anonymous one, and otherwise its id."""
    if user is None or isinstance(user, Key):
        return user
    if isinstance(user, UUID):
        return str(user)
    # Flask-Login's proxy of no user is false.
    if not user or not getattr(user, "is_authenticated", True):
        return None
    for name in ("pk", "get_id", "id", "sub", "username", "identity"):
        found = user[name] if hasattr(user, "keys") and name in user.keys() else getattr(user, name, None)
        if (found := found() if callable(found) else found) is not None:
            return found if isinstance(found, Key) else str(found)
    raise TypeError(f"cannot tell which user a {type(user).__name__} is: give it an `id`, or use `identify`")
