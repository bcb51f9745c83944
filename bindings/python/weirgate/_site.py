"""An application's limits: its policy, those of its views, and where they are counted."""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from . import testing
from ._directory import digest, private_directory
from ._errors import bad_setting
from ._native import Call, Gate, Identity, Setup
from ._policy import Policy, render_metrics
from ._view import ViewLimit, user_key
from ._visit import Outcome

if TYPE_CHECKING:
    from ._native import ManualClock, _Path, _RedisSettings

    class Settings(_RedisSettings, total=False):
        state: _Path | None
        redis: str | None
        clock: ManualClock | None
        trusted_proxies: list[str]
        identify: Callable[[Any], Any]
        headers: LimitHeaders
        default_peer: str | None


LimitHeaders = Literal["all", "ietf", "x-ratelimit", "none"]
Fields = dict[str, Any]

CHECKED_USER = "weirgate.user"
"""In a scope or environ: the user that the policy has checked the request as."""
DAY = 86_400
LONGEST_NAME = 60
"""A rule's name has 64 characters, and each further limit of a view adds to it."""

log = logging.getLogger("weirgate")


def caller(identity: Identity | None, user: Callable[[], object]) -> Fields:
    """What the application says of a request, with the framework's `user` unless it names one."""
    if identity is not None and not isinstance(identity, Identity):
        raise TypeError(f"`identify` must return a weirgate.Identity or None, not {type(identity).__name__}")
    fields = identity._fields if identity else {}
    return fields if fields.get("user") is not None else {**fields, "user": user_key(user())}


class Site:
    """`application` names the default directory. With `wsgi`, requests are environs, and otherwise scopes."""

    def __init__(self, application: str, policy: _Path | Policy | None, settings: Settings, *, wsgi: bool) -> None:
        store: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
        self.identify = store.pop("identify", None)
        self._gate = {"wsgi": wsgi, "headers": store.pop("headers", "all"), "peer": store.pop("default_peer", None)}
        if isinstance(policy, Policy):
            if store:
                raise bad_setting(f"a `Policy` has its own settings, so `{min(store)}` cannot be given with one")
            self._home = Home(policy._setup, self._gate, policy=policy)
        else:
            setup = Setup(**store)
            is_named = store.keys() & {"state", "redis", "clock"}
            setup = setup.reading(policy, None) if policy else setup
            self._home = Home(setup, self._gate, application=None if is_named else application)

    @property
    def home(self) -> Home:
        if (test := testing._current) is None:
            return self._home
        if self not in test.homes:
            test.homes.setdefault(self, Home(self._home.setup.moved(clock=test.clock), self._gate))
        home: Home = test.homes[self]
        return home


class View(NamedTuple):
    made_from: Setup
    limits: tuple[str, ...]
    policy: Policy
    gate: Gate


class Home:
    """The limits on one store. With `application`, that is its default directory."""

    def __init__(
        self, setup: Setup, gate: dict[str, Any], *, policy: Policy | None = None, application: str | None = None
    ) -> None:
        self._setup, self._gate_settings = setup, gate
        self._is_default = False
        self._views: dict[str, View] = {}
        self._without_user: tuple[Setup, list[str]] | None = None
        if application is not None and sys.platform == "linux":
            directory = private_directory(application)
            self._setup, self._is_default = setup.moved(state=directory), True
            log.info("the workers of %s share their limits in %s", application, directory)
        elif application is not None:
            log.warning("each process counts for itself, since sharing files needs Linux: name a `redis`")
        self.policy = policy or (self._open(self._setup) if setup.has_rules else None)
        self._gate = Gate(self.policy, **gate) if self.policy else None
        self._is_alone = policy is not None and setup.is_in_memory

    @property
    def setup(self) -> Setup:
        """It follows the policy's reloads."""
        return self.policy._setup if self.policy else self._setup

    def _open(self, setup: Setup) -> Policy:
        policy = Policy._of(setup)
        if self._is_default and (lasting := [name for name, _, seconds in policy._rules() if seconds >= DAY]):
            log.warning(
                "the limit of %s lasts a day or more, but is kept in a temporary directory, which a reboot or "
                "a cleaner may empty: name a directory with `state`",
                ", ".join(lasting),
            )
        return policy

    def check(
        self, request: Mapping[str, Any], identity: Identity | None, skip: Collection[str] = (), path: str | None = None
    ) -> Outcome | Call[Outcome] | None:
        """Checks a request under the policy, but for the rules to `skip`."""
        if self._gate is None:
            return None
        if self._is_alone:
            self._warn_of_other_processes(request)
        return self._gate.admit(request, identity, [*skip], path, None)

    def _warn_of_other_processes(self, request: Mapping[str, Any]) -> None:
        self._is_alone = False
        if request.get("wsgi.multiprocess") or os.environ.get("WEB_CONCURRENCY", "1").strip() not in ("", "0", "1"):
            log.warning(
                "the server runs several processes, but the policy is in memory, so each admits the whole limit: "
                "give the policy `state` or `redis`"
            )

    def check_as(
        self, request: MutableMapping[str, Any], fields: Fields, skip: Collection[str], path: str | None = None
    ) -> Outcome | Call[Outcome] | None:
        """As `check`. A request that has been checked meets only the rules by user, and only as another user."""
        if CHECKED_USER in request:
            if fields["user"] in (None, request[CHECKED_USER]):
                return None
            skip = {*skip, *self._rules_without_user()}
        request[CHECKED_USER] = fields["user"]
        return self.check(request, Identity(**fields), skip, path)

    def _rules_without_user(self) -> list[str]:
        setup = self.setup
        if self._without_user is None or self._without_user[0] is not setup:
            rules = self.policy._rules() if self.policy else []
            self._without_user = (setup, [name for name, is_by_user, _ in rules if not is_by_user])
        return self._without_user[1]

    def is_open(self, limit: ViewLimit, name: str) -> bool:
        """Whether a check of this view will open no file."""
        view = self._views.get(limit.name or name)
        return bool(limit.rule) or (view is not None and view.made_from is self.setup)

    def open(self, limit: ViewLimit, name: str) -> Gate:
        """Each view has a policy of its own, so that views can come and go without disturbing each other."""
        name, setup = limit.name or name, self.setup
        view = self._views.get(name)
        if view is None:
            policy = self._open(setup.for_view(rule_name(name), limit.limits))
            gate = Gate(policy, **self._gate_settings)
            view = self._views.setdefault(name, View(setup, limit.limits, policy, gate))
        elif view.made_from is not setup:
            view.policy._reload(setup.for_view(rule_name(name), view.limits))
            view = self._views[name] = view._replace(made_from=setup)
        if view.limits != limit.limits:
            raise bad_setting(f"two different limits are called {name!r}: give each its own `name`")
        return view.gate

    def check_view(
        self,
        request: Mapping[str, Any],
        fields: Fields,
        limit: ViewLimit,
        name: str,
        terms: Fields,
        path: str | None = None,
    ) -> Outcome | Call[Outcome] | None:
        """Checks a request under the limit of its view. `terms` are that limit's, for this request."""
        terms = {name: value for name, value in terms.items() if value is not None}
        key = user_key(terms.pop("key", None))
        if limit.rule is None:
            identity = Identity(ip=fields.get("ip"), user=fields.get("user"), **terms)
            return self.open(limit, name).admit(request, identity, [], path, key)
        if self.policy is None:
            raise bad_setting(f"a view names the rule {limit.rule!r}, but weirgate was given no `policy`")
        fields = {**fields, **terms, "rules": [limit.rule], "user": fields.get("user") if key is None else key}
        return self.check(request, Identity(**fields), (), path)

    def metrics(self, labels: Mapping[str, str] | None) -> str:
        own = [self.policy] if self.policy else []
        return render_metrics(own + [view.policy for view in list(self._views.values())], labels)


def rule_name(name: str) -> str:
    """`name` as a rule's and a directory's."""
    if re.fullmatch(rf"\w[\w.#-]{{,{LONGEST_NAME - 1}}}", name, re.ASCII):
        return name
    return f"{re.sub('[^A-Za-z0-9_.]+', '-', name)[-40:].strip('.-')}_{digest(name)}"


class Integration:
    """What the frameworks' `Weirgate` objects have in common."""

    _site: Site

    @property
    def policy(self) -> Policy | None:
        """The policy in force, to peek, reset or ban with."""
        return self._site.home.policy

    def metrics(self, labels: Mapping[str, str] | None = None) -> str:
        """As `Policy.metrics`, with the limits of the views that this process has served."""
        return self._site.home.metrics(labels)
