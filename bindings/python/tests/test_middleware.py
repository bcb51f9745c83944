"""The same cases through the ASGI and the WSGI middleware, called as a server would."""

import asyncio
import json
import time
from collections import namedtuple
from wsgiref.util import setup_testing_defaults
from wsgiref.validate import validator

import pytest

import weirgate
from weirgate import Identity, Policy

Response = namedtuple("Response", "status headers body")
CLIENT = "203.0.113.7"


class Site:
    """`handler` takes the scope or environ, and gives a status, headers and the chunks of a body."""

    def __init__(self, *policies, handler=lambda _: (200, [], [b"hello"]), **settings):
        self.handler = handler
        self.stack = self.app
        for policy in policies:
            self.stack = self.middleware(self.stack, policy, **settings)


class Asgi(Site):
    middleware = weirgate.asgi.RateLimitMiddleware

    async def app(self, scope, receive, send):
        status, headers, chunks = self.handler(scope)
        headers = [(name.encode(), value.encode()) for name, value in headers]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        for chunk in chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})

    def get(self, path="/", peer=CLIENT, headers=(), method="GET"):
        headers = [(name.encode(), value.encode("latin-1")) for name, value in dict(headers).items()]
        scope = {"type": "http", "method": method, "path": path, "headers": headers, "client": peer and (peer, 1)}
        head, *body = call(self.stack, scope)
        headers = [(name.decode(), value.decode()) for name, value in head["headers"]]
        return Response(head["status"], headers, b"".join(part.get("body", b"") for part in body))


def call(app, scope):
    sent = []

    async def send(message):
        sent.append(message)

    asyncio.run(app(scope, None, send))
    return sent


class Wsgi(Site):
    middleware = weirgate.wsgi.RateLimitMiddleware
    environ = {}

    def app(self, environ, start_response):
        status, headers, chunks = self.handler(environ)
        start_response(f"{status} Status", [*headers, ("Content-Type", "text/plain")])
        return chunks

    def start(self, path="/", peer=CLIENT, headers=(), method="GET"):
        environ = {"HTTP_" + name.upper().replace("-", "_"): value for name, value in dict(headers).items()}
        environ |= {"REQUEST_METHOD": method, "PATH_INFO": path.encode().decode("latin-1"), "REMOTE_ADDR": peer or ""}
        environ |= {"SCRIPT_NAME": "", "QUERY_STRING": "", **self.environ}
        setup_testing_defaults(environ)
        head = []
        return head, validator(self.stack)(environ, lambda *arguments: head.extend(arguments))

    def get(self, *request, **more):
        head, body = self.start(*request, **more)
        try:
            content = b"".join(body)
        finally:
            body.close()
        return Response(int(head[0][:3]), head[1], content)


@pytest.fixture(params=[Asgi, Wsgi])
def serve(request):
    return request.param


def policy(rule="limit = '2/day'", by="'ip'", more=""):
    return Policy(text=f"rule = [{{ name = 'r', by = [{by}], max_keys = 100, {rule} }}]\n{more}")


def test_headers_and_the_429(serve):
    site = serve(policy())
    first = site.get()
    assert (first.status, first.body) == (200, b"hello")
    assert dict(first.headers).items() >= {"x-ratelimit-limit": "2", "x-ratelimit-remaining": "1"}.items()
    assert dict(first.headers)["ratelimit-policy"] == '"r";q=2;w=86400'
    site.get()

    status, headers, body = site.get()
    headers = dict(headers)
    assert (status, json.loads(body)["status"], headers["content-type"]) == (429, 429, "application/problem+json")
    assert int(headers["content-length"]) == len(body)
    assert int(headers["retry-after"]) == pytest.approx(43200, abs=60)
    assert site.get(method="HEAD")[::2] == (429, b"")
    assert site.get(peer="203.0.113.8").status == 200


@pytest.mark.parametrize(("choice", "count"), [("all", 5), ("ietf", 2), ("x-ratelimit", 3), ("none", 0)])
def test_a_choice_of_headers(serve, choice, count):
    assert sum("ratelimit" in name for name, _ in serve(policy(), headers=choice).get().headers) == count


def test_the_applications_headers_stay_as_they_are(serve):
    own = [("Set-Cookie", "a=1"), ("X-RateLimit-Limit", "99"), ("X-Other", "b"), ("Set-Cookie", "c=3")]
    headers = serve(policy(), handler=lambda _: (200, own, [])).get().headers
    assert headers[:3] == [own[0], *own[2:]]
    assert [value for name, value in headers if name.lower() == "x-ratelimit-limit"] == ["2"]


def test_forwarded_addresses_count_only_from_a_trusted_proxy(serve, caplog):
    site = serve(policy("limit = '1/day'", more="client.trusted_proxies = ['10.0.0.0/8']"))

    def status(peer, forwarded):
        return site.get(peer=peer, headers={"x-forwarded-for": forwarded}).status

    assert [status("10.0.0.1", "1.1.1.1, 192.0.2.1"), status("10.0.0.2", "2.2.2.2, 192.0.2.1")] == [200, 429]
    assert [status("10.0.0.1", "192.0.2.2"), status("10.0.0.1", "junk")] == [200, 400]
    assert [status(CLIENT, "192.0.2.3"), status(CLIENT, "192.0.2.4")] == [200, 429]
    assert "add it to `trusted_proxies`" in caplog.text


@pytest.mark.parametrize("peer", [None, "testclient"])
def test_a_peer_without_an_address_is_never_let_through_in_silence(serve, peer):
    with pytest.raises(weirgate.RequestError, match="default_peer"):
        serve(policy()).get(peer=peer)
    for settings in ({"default_peer": "127.0.0.1"}, {"identify": lambda _: Identity(ip=CLIENT)}):
        site = serve(policy(), **settings)
        assert [site.get(peer=peer).status for _ in range(3)] == [200, 200, 429]


def test_rules_see_the_path_that_the_application_sees(serve):
    site = serve(policy("limit = '1/day', paths = ['/café/{name}']"))
    assert [site.get(path).status for path in ("/café/a", "/café/?", "//café/a b", "/caf%C3%A9/a")] == [
        200,
        429,
        429,
        200,
    ]
    assert site.get("/" + "é" * 20000).status == 414


def test_header_rules_blocked_users_and_unreadable_headers(serve):
    site = serve(policy("limit = '1/day'", by="'header:x-api-key'", more="deny.networks = ['192.0.2.0/24']"))
    assert [site.get(headers={"x-api-key": key}).status for key in ("é", "é", "b", "b\0")] == [200, 429, 200, 400]
    assert site.get(peer="192.0.2.1").status == 403


def test_an_identity_gives_the_user_the_cost_and_the_limit(serve, caplog):
    rules = policy("limit = '2/day', adjustable = true", by="'user'")
    site = serve(rules, identify=lambda _: Identity(user=7, cost=3, limits={"r": "10/day"}))
    assert dict(site.get().headers)["x-ratelimit-remaining"] == "7"
    assert rules.peek(user="7", limits={"r": "10/day"}).remaining == 7
    assert serve(rules, identify=lambda _: Identity(rules=["nope"])).get().status == 500
    assert "nope" in caplog.text


def test_only_the_listed_statuses_count(serve):
    def handler(request):
        if stated:
            weirgate.usage(request).set_status(stated)
        return status, [], []

    rules = policy("limit = '3/day', count_status = [401]")
    site = serve(rules, handler=handler)
    for status, stated, remaining in [(200, None, 3), (401, None, 2), (302, 401, 1)]:  # noqa: B007
        site.get()
        assert rules.peek(ip=CLIENT).remaining == remaining


def test_use_is_settled_while_streaming_and_afterwards(serve):
    kept = []

    def handler(request):
        kept.append(weirgate.usage(request))
        return 200, [], (kept[0].add("tokens", 10) or b"word" for _ in range(3))

    rules = policy("limit = '100/year', unit = 'tokens'")
    serve(rules, handler=handler, identify=lambda _: Identity(costs={"tokens": 50})).get()
    assert rules.peek(ip=CLIENT).remaining == 70
    kept.pop().set("tokens", 45)
    assert rules.peek(ip=CLIENT).remaining == 55


def test_a_place_is_held_until_the_body_ends_and_comes_back_after_an_exception(serve):
    def chunks():
        yield b"first"
        assert not rules.peek(ip=CLIENT)
        raise ZeroDivisionError

    rules = policy("concurrent = 1")
    for handler in (lambda _: 1 / 0, lambda _: (200, [], chunks())):
        with pytest.raises(ZeroDivisionError):
            serve(rules, handler=handler).get()
        assert rules.peek(ip=CLIENT)


def test_two_middlewares_both_get_the_report_and_the_tighter_gives_the_headers(serve, caplog):
    def handler(request):
        weirgate.usage(request).add("tokens", 5)
        return 200, [], []

    inner, outer = policy("limit = '3/day', count_status = [200]"), policy("limit = '100/year', unit = 'tokens'")
    assert dict(serve(inner, outer, handler=handler).get().headers)["x-ratelimit-remaining"] == "2"
    assert (outer.peek(ip=CLIENT).remaining, caplog.text) == (95, "")
    serve(inner, handler=handler).get()
    assert "no rule has that `unit`" in caplog.text


def test_a_leaky_bucket_holds_the_request(serve):
    site, began = serve(policy("limit = '20/s queue 5'")), time.monotonic()
    assert [site.get().status for _ in range(3)] == [200] * 3
    assert time.monotonic() - began >= 0.099


def test_a_rule_can_answer_503(serve):
    rules = policy("limit = '1/day', status = 503")
    _, (status, headers, _) = serve(rules).get(), serve(rules).get()
    assert (status, rules.peek(ip=CLIENT).status) == (503, 503) and "retry-after" in dict(headers)


def test_a_hook_gives_the_body_of_a_refusal(serve):
    site = serve(policy("limit = '1/day'"), body=lambda refusal: ("text/html", f"<p>{refusal.rule}: später"))
    _, (status, headers, body) = site.get(), site.get()
    assert (status, body.decode(), dict(headers)["content-type"]) == (429, "<p>r: später", "text/html")
    assert int(dict(headers)["content-length"]) == len(body) and "retry-after" in dict(headers)


def test_it_counts_and_settles_on_every_store(serve, store):
    rules = Policy(text="rule = [{ name = 'r', by = ['ip'], limit = '2/day', count_status = [401] }]", **store)
    for _ in range(3):
        with pytest.raises(ZeroDivisionError):
            serve(rules, handler=lambda _: 1 / 0).get()
    assert [serve(rules).get().status for _ in range(3)] == [200] * 3
    assert [serve(rules, handler=lambda _: (401, [], [])).get().status for _ in range(3)] == [401, 401, 429]


def test_only_an_application_that_names_no_user_is_warned(serve, caplog):
    rules = policy("limit = '2/day', plans = { pro = '9/day' }", by="'user'")
    serve(rules, identify=lambda _: Identity(user="al")).get()
    assert not caplog.text
    serve(rules).get()
    assert caplog.text.count("no `identify`") == 1


def test_a_policy_in_memory_under_several_processes_says_so_once(serve, store, caplog, monkeypatch):
    rules = Policy(text="rule = [{ name = 'r', by = ['ip'], limit = '9/day' }]", **store)
    serve(rules).get()
    assert not caplog.text
    if serve is Asgi:
        monkeypatch.setenv("WEB_CONCURRENCY", "4")
    site = serve(rules)
    site.environ = {"wsgi.multiprocess": True}
    site.get(), site.get()
    assert caplog.text.count("several processes") == (0 if store else 1)


def test_a_wsgi_prefix_that_no_header_gave_leads_to_an_exemption():
    site = Wsgi(policy("limit = '1/day'", more="exempt.paths = ['/shop/health']"))
    site.environ = {"SCRIPT_NAME": "/shop"}
    assert [site.get("/health").status for _ in range(3)] == [200] * 3
    assert [site.get("/health", headers={"x-forwarded-prefix": "/a, /shop/"}).status for _ in range(2)] == [200, 429]


def test_usage_needs_the_middleware():
    with pytest.raises(weirgate.RequestError, match="RateLimitMiddleware"):
        weirgate.usage({})


def test_a_wsgi_client_that_hangs_up_gives_its_place_back():
    rules = policy("concurrent = 1")
    _, body = Wsgi(rules).start()
    assert not rules.peek(ip=CLIENT)
    body.close()
    assert rules.peek(ip=CLIENT)


def test_a_cancelled_asgi_request_gives_its_place_back():
    async def identify(_):
        return Identity(user="alice")

    async def app(*_):
        assert not rules.peek(user="alice")
        await asyncio.Event().wait()

    rules = policy("concurrent = 1", by="'user'")
    request = Asgi.middleware(app, rules, identify=identify)({"type": "http", "path": "/", "headers": []}, None, None)
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(request, 0.05))
    assert rules.peek(user="alice")


def test_websocket_handshakes_are_limited_and_lifespan_is_not():
    async def app(scope, receive, send):
        await send({"type": "websocket.accept" if scope["type"] == "websocket" else "lifespan.startup.complete"})

    stack = Asgi.middleware(app, policy("limit = '1/day'"))
    scope = {"type": "websocket", "path": "/", "headers": [], "client": (CLIENT, 1)}
    assert (b"x-ratelimit-remaining", b"0") in call(stack, scope)[0]["headers"]
    assert call(stack, scope) == [{"type": "websocket.close"}]
    assert call(stack, {**scope, "extensions": {"websocket.http.response": {}}})[0]["status"] == 429
    assert call(stack, {"type": "lifespan"}) == [{"type": "lifespan.startup.complete"}]
