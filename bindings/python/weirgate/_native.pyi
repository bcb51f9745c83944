from collections.abc import Iterable, Mapping, Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from os import PathLike
from types import GenericAlias
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypedDict, TypeVar, final, type_check_only

from typing_extensions import NotRequired, Self, Unpack, disjoint_base

__all__ = [
    "METRICS_CONTENT_TYPE",
    "Acquired",
    "Admission",
    "Answer",
    "Call",
    "Decision",
    "Doorbell",
    "Gate",
    "Identity",
    "Limiter",
    "ManualClock",
    "Policy",
    "Receipt",
    "Reservation",
    "RuleAnswer",
    "Setup",
    "Usage",
    "__version__",
    "check_limit",
    "metrics",
]

__version__: str
METRICS_CONTENT_TYPE: str

_T = TypeVar("_T", covariant=True)
_Key: TypeAlias = str | bytes | int
_Limit: TypeAlias = str | int
_Network: TypeAlias = str | IPv4Address | IPv6Address | IPv4Network | IPv6Network
_Path: TypeAlias = str | PathLike[str]
_Reason: TypeAlias = Literal[
    "too_fast", "over_share", "never_fits", "table_full", "locked_out", "blocked", "unavailable"
]
_Receipt: TypeAlias = tuple[int, int] | Receipt
_Outcome: TypeAlias = Admission | tuple[int, dict[str, str], bytes]

@type_check_only
class _Ban(TypedDict):
    ip: NotRequired[str]
    user: NotRequired[str]
    ends_in: float

@type_check_only
class _Headers(Protocol):
    def items(self) -> Iterable[tuple[str, str | bytes]]: ...

@type_check_only
class _Caller(TypedDict, total=False):
    ip: str | IPv4Address | IPv6Address | None
    user: _Key | None
    plan: str | None
    cost: int | None
    costs: Mapping[str, int] | None
    limits: Mapping[str, _Limit] | None
    rules: Iterable[str] | None

@type_check_only
class _Request(_Caller, total=False):
    method: str | None
    path: str | bytes | None
    headers: _Headers | None

@type_check_only
class _Settlement(_Request, total=False):
    status: int | None
    used: Mapping[str, int] | None
    permit: str | None

@type_check_only
class _RedisSettings(TypedDict, total=False):
    prefix: str | None
    deadline: float | None
    on_outage: Literal["local", "allow", "deny"] | None
    outage_share: float | None
    cached_keys: int | None
    max_pending: int | None

@final
class ManualClock:
    """A clock that moves only when told to. It shows Unix time, in seconds."""

    def __new__(cls, now: float = 0.0) -> Self: ...
    @property
    def now(self) -> float: ...
    def advance(self, by: float) -> None: ...
    def set(self, now: float) -> None: ...

@final
class Receipt:
    """What a limiter on Redis has charged."""

@final
class Answer:
    """A limiter's answer, which is true if the request is admitted. Times are in seconds."""

    def __bool__(self) -> bool: ...
    @property
    def allowed(self) -> bool: ...
    @property
    def remaining(self) -> int:
        """The whole units that the key can still spend."""
    @property
    def capacity(self) -> int:
        """The most that an idle key can spend at once."""
    @property
    def overdrawn(self) -> int:
        """The units that the key owes beyond its capacity."""
    @property
    def retry_after(self) -> float | None:
        """The time until the same request is admitted; `None` if it is now, or never will be."""
    @property
    def reset_after(self) -> float:
        """The time until the whole capacity remains."""
    @property
    def delay(self) -> float:
        """How long to hold the request before serving it: zero but for a leaky bucket."""
    @property
    def reason(self) -> _Reason | None: ...

@final
class Reservation:
    """Units that are charged for a time to come."""

    @property
    def delay(self) -> float:
        """The seconds from when it was made until its turn."""
    def cancel(self) -> None:
        """Gives the units back, unless later reservations of the key have been told their times."""

@disjoint_base
class Limiter:
    def __new__(
        cls,
        limit: str | None = None,
        *,
        path: _Path | None = None,
        redis: str | None = None,
        name: str | None = None,
        algorithm: str | None = None,
        concurrent: int | None = None,
        hold: float | None = None,
        lockout: float | None = None,
        adjustable: bool = False,
        lease: bool = False,
        max_keys: int | None = None,
        when_full: Literal["evict", "deny"] | None = None,
        clock: ManualClock | None = None,
        **settings: Unpack[_RedisSettings],
    ) -> Self: ...
    def check(self, key: _Key, cost: int = 1, *, limit: _Limit | None = None) -> Answer:
        """Admits and charges all of `cost`, or none of it. `limit` is this key's own, if `adjustable`."""
    def peek(self, key: _Key, cost: int = 1, *, limit: _Limit | None = None) -> Answer:
        """Whether `cost` would be admitted now. Nothing is charged."""
    def charge(self, key: _Key, cost: int = 1, *, limit: _Limit | None = None) -> Answer:
        """Charges `cost` whether or not it fits. Raises `Denied` if the table has no room for the key."""
    def refund(self, key: _Key, cost: int = 1, *, limit: _Limit | None = None) -> None:
        """Pays `cost` back, up to the key's whole capacity."""
    def reset(self, key: _Key) -> None:
        """Forgets what the key has used."""
    def check_with_receipt(
        self, key: _Key, cost: int = 1, *, limit: _Limit | None = None
    ) -> tuple[Answer, _Receipt | None]:
        """As `check`, with a receipt for `settle` if the request is admitted."""
    def settle(self, key: _Key, receipt: _Receipt, used: int, *, limit: _Limit | None = None) -> Answer:
        """Corrects a charge to what was `used`, once. Zero gives a `concurrent` place back."""
    def reserve(
        self, key: _Key, cost: int = 1, *, max_wait: float | None = None, limit: _Limit | None = None
    ) -> Reservation:
        """Charges `cost` for the earliest time at which it fits.

        Raises `Denied` at once if that is more than `max_wait` seconds away, or if the cost can never fit.
        """
    @property
    def limit(self) -> str:
        """The limit in force, whichever process set it."""
    def set_limit(self, limit: _Limit) -> None:
        """Changes the limit for all keys, in all processes. Each key keeps what it has used."""
    def verify_file(self) -> None:
        """Raises `StorageError` if the file was removed or replaced, so that new processes get another limit."""
    def stats(self) -> dict[str, int]:
        """`max_keys`, `keys_in_debt`, `evictions`, `table_full` and `log_merges`. It reads the whole table.

        On Redis: `redis_up`, `redis_checks`, `outage_answers`, `overload_answers` and `failed_updates`.
        """
    def state_warnings(self) -> list[str]:
        """A sentence if opening the file made it forget its usage, and one if it was removed or replaced."""
    def _deferred(self) -> Limiter: ...
    def _wait(self, key: _Key, cost: int, max_wait: float | None, limit: _Limit | None) -> Call[None] | None: ...

@final
class RuleAnswer:
    """Where a key stands under one rule. The figures are `None` if the rule was not consulted."""

    @property
    def name(self) -> str: ...
    @property
    def limit(self) -> str: ...
    @property
    def shadow(self) -> bool: ...
    @property
    def allowed(self) -> bool | None: ...
    @property
    def remaining(self) -> int | None: ...
    @property
    def overdrawn(self) -> int | None: ...
    @property
    def retry_after(self) -> float | None: ...
    @property
    def reset_after(self) -> float | None: ...
    @property
    def reason(self) -> _Reason | None: ...

@final
class Decision:
    """A policy's answer, which is true if the request is admitted. Times are in seconds."""

    def __bool__(self) -> bool: ...
    @property
    def allowed(self) -> bool: ...
    @property
    def rule(self) -> str | None:
        """The rule that denied the request, or else the one with the least left."""
    @property
    def remaining(self) -> int | None: ...
    @property
    def retry_after(self) -> float | None: ...
    @property
    def delay(self) -> float:
        """How long to hold the request before serving it: zero but for a leaky bucket."""
    @property
    def reason(self) -> _Reason | None: ...
    @property
    def rules(self) -> list[RuleAnswer]:
        """Every rule that applied."""
    @property
    def shadow_denied(self) -> list[str]: ...
    @property
    def status(self) -> int:
        """The HTTP status to answer with: 200, 429, 403 for a blocked client, or 503."""
    @property
    def outage(self) -> bool:
        """Whether Redis could not be reached, so that the outage setting decided."""
    @property
    def headers(self) -> dict[str, str]:
        """The limit headers and, for a denial, `retry-after`. Names are in lower case."""
    @property
    def permit(self) -> str | None:
        """What to pass to `settle`, if a rule applied that has to be settled."""

@final
class Acquired:
    """A call that `Policy.acquire` has admitted."""

    @property
    def decision(self) -> Decision: ...
    def add(self, unit: str, amount: int) -> None:
        """Adds to the total of `unit`, which starts at zero and replaces the estimate."""
    def set(self, unit: str, total: int) -> None:
        """States the total of `unit`."""
    def set_status(self, status: int) -> None:
        """Settles the call with `status`. Without it, that is 200, or 500 after an exception."""
    def _settle(self, status: int | None) -> Call[None] | None: ...

@final
class Setup:
    def __new__(
        cls,
        *,
        state: _Path | None = None,
        redis: str | None = None,
        clock: ManualClock | None = None,
        trusted_proxies: Sequence[str] = ...,
        **settings: Unpack[_RedisSettings],
    ) -> Self: ...
    def reading(self, file: _Path | None, text: str | None) -> Setup: ...
    def moved(self, *, state: _Path | None = None, clock: ManualClock | None = None) -> Setup: ...
    def for_view(self, name: str, limits: Sequence[str]) -> Setup: ...
    @property
    def has_rules(self) -> bool: ...
    @property
    def is_in_memory(self) -> bool: ...
    @property
    def lacks_users(self) -> bool: ...

def check_limit(limit: str) -> None: ...
def metrics(policies: Sequence[Policy], labels: dict[str, str]) -> str: ...

@disjoint_base
class Policy:
    def __new__(cls, setup: Setup) -> Self: ...
    def check(self, **fields: Unpack[_Request]) -> Decision:
        """Charges every rule that applies, or none of them."""
    def peek(self, **fields: Unpack[_Request]) -> Decision:
        """What a check would answer. It charges and counts nothing."""
    def settle(self, **fields: Unpack[_Settlement]) -> None:
        """Ends an admitted request, once. Give the check's fields again."""
    def reset(self, **fields: Unpack[_Request]) -> None:
        """Clears the key's usage and lockout under the `rules` that the call must name."""
    def pause(self, seconds: float, **fields: Unpack[_Request]) -> None:
        """Holds every `acquire` of these keys for `seconds`, in every process, as a remote's `Retry-After` asks."""
    def ban(self, *, seconds: float, ip: _Network | None = None, user: str | int | None = None) -> _Ban:
        """Blocks an address, a network or a user as `[deny]` does, in every process."""
    def unban(self, *, ip: _Network | None = None, user: str | int | None = None) -> bool:
        """Lifts the ban of exactly this target, and tells whether there was one."""
    def bans(self) -> list[_Ban]:
        """The bans in force."""
    def state_warnings(self) -> list[str]:
        """A sentence for each file in `state` that was removed, or that keeps another `max_keys`."""
    def stats(self) -> dict[str, dict[str, int]]:
        """Each rule's outcomes in this process, and the state of its tables. It reads them whole."""
    def _deferred(self) -> Policy: ...
    def _acquire(self, max_wait: float | None, /, **fields: Unpack[_Request]) -> Acquired | Call[Acquired]: ...
    def _reload(self, setup: Setup) -> str: ...
    def _rules(self) -> list[tuple[str, bool, float]]: ...

@final
class Identity:
    """What the application knows about a request's sender. It comes before what any proxy says."""

    def __new__(cls, **fields: Unpack[_Caller]) -> Self: ...
    @property
    def _fields(self) -> dict[str, Any]: ...

@final
class Usage:
    """Where a handler reports what its request has really used."""

    def add(self, unit: str, amount: int) -> None:
        """Adds to the total of `unit`, which starts at zero and replaces the estimate."""
    def set(self, unit: str, total: int) -> None:
        """States the total of `unit`."""
    def set_status(self, status: int) -> None:
        """Has `count_status` and `reset_status` go by `status`, and not by that of the response."""

@final
class Call(Generic[_T]):
    def __class_getitem__(cls, key: Any) -> GenericAlias: ...
    def poll(self, ticket: int, doorbell: Doorbell | None) -> tuple[_T] | None: ...
    def block(self) -> _T: ...
    def cancel(self) -> None: ...

@final
class Doorbell:
    def __new__(cls) -> Self: ...
    def fileno(self) -> int: ...
    def take(self) -> list[int]: ...

@final
class Gate:
    def __new__(cls, policy: Policy, *, wsgi: bool, headers: str, peer: str | None) -> Self: ...
    def admit(
        self, request: Mapping[str, Any], identity: Identity | None, skip: list[str], path: str | None, key: _Key | None
    ) -> _Outcome | Call[_Outcome]: ...

@final
class Admission:
    @property
    def delay(self) -> float: ...
    @property
    def needs_settling(self) -> bool: ...
    def usage(self, outer: Usage | None) -> Usage: ...
    def respond(self, status: int, pairs: Iterable[Any]) -> list[Any]: ...
    def fail(self, status: int) -> None: ...
    def settle(self) -> Call[None] | None: ...
