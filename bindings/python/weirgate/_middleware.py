"""What the ASGI and the WSGI middleware have in common."""

from collections.abc import Callable

from ._policy import Policy
from ._site import LimitHeaders, Site, log
from ._visit import Refusal

Body = Callable[[Refusal], tuple[str, str | bytes]]


def site_of(policy: Policy, identify: object, headers: LimitHeaders, default_peer: str | None, *, wsgi: bool) -> Site:
    if not isinstance(policy, Policy):
        raise TypeError(f"expected a weirgate.Policy, not {type(policy).__name__}")
    if identify is None and policy._setup.lacks_users:
        log.warning(
            "the policy looks at users or plans, but the middleware has no `identify` and [client] has no header "
            "for them, so those parts never apply"
        )
    return Site("", policy, {"headers": headers, "default_peer": default_peer}, wsgi=wsgi)


def answer(refusal: Refusal, body: Body | None, method: str | None) -> tuple[list[tuple[str, str]], bytes]:
    """The headers and the body to send."""
    headers, content = dict(refusal.headers), refusal.body
    if body and content:
        headers["content-type"], made = body(refusal)
        content = made.encode() if isinstance(made, str) else made
    headers["content-length"] = str(len(content))
    return list(headers.items()), b"" if method == "HEAD" else content
