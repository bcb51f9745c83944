"""A lock-free, exact rate limiter that all of a machine's processes share."""

from . import asgi, wsgi
from ._errors import ConfigError, Denied, Error, RequestError, StorageError
from ._limiter import Limiter
from ._middleware import usage
from ._native import Answer, Decision, Identity, Policy, Reservation, RuleAnswer, Usage, __version__

__all__ = [
    "Answer",
    "ConfigError",
    "Decision",
    "Denied",
    "Error",
    "Identity",
    "Limiter",
    "Policy",
    "RequestError",
    "Reservation",
    "RuleAnswer",
    "StorageError",
    "Usage",
    "__version__",
    "asgi",
    "usage",
    "wsgi",
]
