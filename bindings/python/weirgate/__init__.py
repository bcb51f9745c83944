"""A lock-free, exact rate limiter that a process, a machine or a fleet shares."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from . import asgi, testing, wsgi
from ._errors import ConfigError, Denied, Error, RequestError, StorageError
from ._limiter import Limiter
from ._native import (
    METRICS_CONTENT_TYPE,
    Acquired,
    Answer,
    Decision,
    Identity,
    ManualClock,
    Reservation,
    RuleAnswer,
    Usage,
    __version__,
)
from ._policy import Policy
from ._visit import Refusal, usage

__all__ = [
    "METRICS_CONTENT_TYPE",
    "Acquired",
    "Answer",
    "ConfigError",
    "Decision",
    "Denied",
    "Error",
    "Identity",
    "Limiter",
    "ManualClock",
    "Policy",
    "Refusal",
    "RequestError",
    "Reservation",
    "RuleAnswer",
    "StorageError",
    "Usage",
    "__version__",
    "asgi",
    "testing",
    "usage",
    "wsgi",
]

if TYPE_CHECKING:
    from . import django as django
    from . import fastapi as fastapi
    from . import flask as flask
else:

    def __getattr__(name: str) -> ModuleType:
        """Imports a framework's module, and so the framework, only when it is used."""
        if name in ("django", "fastapi", "flask"):
            return import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
