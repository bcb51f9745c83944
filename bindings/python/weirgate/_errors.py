"""The exceptions that the native module raises."""


class Error(Exception):
    """The base of weirgate's exceptions."""

    kind: str
    """The cause, as a name for a program to act on, such as `"unknown_rule"`."""


class ConfigError(Error, ValueError):
    """A limit, a policy or a setting has a mistake."""


class RequestError(Error, ValueError):
    """The arguments of a call do not fit the limiter or the policy. Nothing was charged."""


class StorageError(Error, OSError):
    """A file cannot be used, there is no room for a table or in one, or Redis did not confirm a change."""


class Denied(Error):
    """A wait, a reservation or a charge was refused, and nothing was charged. `kind` is the reason."""

    retry_after: float | None
    """The seconds until the cost fits, or `None` if it never will."""


def bad_setting(message: str) -> ConfigError:
    error = ConfigError(message)
    error.kind = "invalid_setting"
    return error


def bad_request(message: str) -> RequestError:
    error = RequestError(message)
    error.kind = "bad_request"
    return error
