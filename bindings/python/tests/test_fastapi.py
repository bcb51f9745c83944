import asyncio
import contextlib

import pytest
from fastapi import APIRouter, Depends, FastAPI, Header, Request, WebSocket
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import PlainTextResponse
from fastapi.testclient import TestClient
from starlette.testclient import WebSocketDenialResponse
from support import LOGIN

import weirgate
from weirgate.fastapi import Weirgate, limit

EVERYONE = "[[rule]]\nname = 'everyone'\nby = ['ip']\nlimit = '3/hour'\n"


def current_user(user: str | None = Header(None)):
    return user and {"id": user}


def shop(rules=None, **settings):
    app = FastAPI()
    if rules or settings:
        Weirgate(app, rules and weirgate.Policy(text=rules, **settings), **({} if rules else settings))

    @app.get("/send", dependencies=[Depends(limit("3/hour", user=current_user))])
    def send():
        return "sent"

    return app


def statuses(app, count, path="/send", method="GET", **more):
    client = TestClient(app, raise_server_exceptions=False)
    return [client.request(method, path, **more).status_code for _ in range(count)]


def test_a_route_is_limited_by_user_or_else_by_address(store):
    app = shop(**store)
    assert TestClient(app).get("/send").headers["x-ratelimit-remaining"] == "2"
    assert statuses(app, 3) == [200, 200, 429]
    for user in ("al", "bo"):
        assert statuses(app, 4, headers={"user": user}) == [200, 200, 200, 429]
    assert [parameter["name"] for parameter in app.openapi()["paths"]["/send"]["get"]["parameters"]] == ["user"]


def test_with_no_set_up_workers_share_the_limit_and_tests_can_start_afresh():
    assert statuses(shop(), 2) + statuses(app := shop(), 2) == [200, 200, 200, 429]
    with weirgate.testing.fresh() as clock:
        assert statuses(app, 4) == [200, 200, 200, 429]
        clock.advance(1200)
        assert statuses(app, 2) == [200, 429]


def test_a_middleware_gives_the_user_and_each_route_of_a_router_has_its_own_limits():
    app, router = FastAPI(), APIRouter(dependencies=[Depends(limit("2/hour"))])

    @app.middleware("http")
    async def authenticate(request, call_next):
        request.state.user = request.query_params["as"]
        return await call_next(request)

    router.get("/a")(lambda: "")
    router.get("/b", dependencies=[Depends(limit("1/hour"))])(lambda: "")
    app.include_router(router, prefix="/v1")
    assert statuses(app, 3, "/v1/a?as=al") + statuses(app, 1, "/v1/a?as=bo") == [200, 200, 429, 200]
    assert statuses(app, 2, "/v1/b?as=al") == [200, 429]


@pytest.mark.parametrize(("rules", "path"), [(None, "/send"), (EVERYONE, "/send"), (EVERYONE, "/nowhere")])
def test_a_refusal_gets_the_applications_page_and_its_cors_headers(rules, path):
    app = shop(rules)
    app.add_middleware(CORSMiddleware, allow_origins=["*"])

    @app.exception_handler(429)
    def slow_down(request, error):
        return PlainTextResponse(f"slow down: {error.detail}", 429, None if rules else error.headers)

    with weirgate.testing.fresh():
        *_, last = [TestClient(app).get(path, headers={"origin": "https://example.com"}) for _ in range(4)]
    assert (last.status_code, last.text) == (429, "slow down: Too many requests. Retry in 1200 s.")
    assert (last.headers["access-control-allow-origin"], last.headers["retry-after"]) == ("*", "1200")


def test_a_named_rule_applies_to_its_routes_alone_and_an_exception_is_no_failure(store):
    async def posted_name(request):
        return (await request.json())["name"]

    def who(plan: str = "free"):
        return weirgate.Identity(user="al", plan=plan)

    users = "[[rule]]\nname = 'users'\nby = []\nlimit = '1/hour'\nplans = { pro = '2/hour' }\n"
    app, router, mounted = shop(LOGIN + users, **store), APIRouter(), FastAPI()

    @mounted.post("/login", dependencies=[Depends(limit(rule="login", key=posted_name))])
    def login(form: dict):
        return PlainTextResponse("", {"right": 200, "wrong": 401}[form["password"]])

    def log_in(password, count=1):
        return statuses(app, count, "/auth/login", "POST", json={"name": "al", "password": password})

    router.get("/me")(lambda: "")
    app.include_router(router, dependencies=[Depends(limit(rule="users", user=who))])
    app.mount("/auth", mounted)
    assert log_in("raises", 6) + log_in("wrong", 5) + log_in("right") == [500] * 6 + [401] * 5 + [429]
    assert statuses(app, 2, "/me") + statuses(app, 3, "/me?plan=pro") == [200, 429, 200, 200, 429]
    assert statuses(app, 1) == [200]


def test_the_rules_by_user_apply_once_a_dependency_knows_the_user():
    users = "[[rule]]\nname = 'users'\nby = ['user']\nlimit = '2/hour'\n"
    app = shop(f"deny.users = ['eve']\n{users}{EVERYONE.replace('3', '6')}")
    app.get("/me", dependencies=[Depends(limit(user=current_user)) for _ in "12"])(lambda: "")
    al = {"headers": {"user": "al"}}
    assert statuses(app, 1, "/send", **al) + statuses(app, 2, "/me", **al) == [200, 200, 429]
    assert statuses(app, 1, "/me", headers={"user": "eve"}) + statuses(app, 3, "/me") == [403, 200, 200, 429]


def test_a_ban_stops_the_user_of_a_dependency_and_a_rule_can_answer_503(store):
    app, policy = (
        shop(),
        weirgate.Policy(text="rule = [{ name = 'r', by = [], limit = '2/hour', status = 503 }]", **store),
    )
    Weirgate(app, policy)
    policy.ban(user="eve", seconds=60)
    assert statuses(app, 1, headers={"user": "eve"}) + statuses(app, 2) == [403, 200, 503]


def test_a_handler_reports_its_use_against_an_estimate(store):
    app = FastAPI()
    policy = weirgate.Policy(text="rule = [{ name = 't', by = [], limit = '100/year', unit = 'tokens' }]", **store)
    Weirgate(app, policy)

    @app.get("/", dependencies=[Depends(limit(rule="t", costs={"tokens": 50}))])
    def complete(request: Request):
        weirgate.usage(request).add("tokens", 30)

    assert statuses(app, 3, "/") == [200, 200, 429] and policy.peek().remaining == 40


def test_a_websocket_is_limited():
    app = shop("rule = [{ name = 'r', by = ['ip'], limit = '2/hour' }]")

    @app.websocket("/", dependencies=[Depends(limit("1/hour"))])
    async def talk(socket: WebSocket):
        await socket.accept()
        await socket.close()

    with TestClient(app).websocket_connect("/"):
        pass
    for _ in ("by the route", "by the policy"):
        with pytest.raises(WebSocketDenialResponse) as raised, TestClient(app).websocket_connect("/"):
            pass
        assert raised.value.status_code == 429


def protected(app, policy, way):
    if way == "Weirgate":
        Weirgate(app, policy, identify=lambda _: weirgate.Identity(user="al"))
        return app
    settings = {"policy": policy, "identify": lambda _: weirgate.Identity(user="al", ip="192.0.2.1")}
    if way == "wrapped":
        return weirgate.asgi.RateLimitMiddleware(app, **settings)
    app.add_middleware(weirgate.asgi.RateLimitMiddleware, **settings)
    return app


WAYS = pytest.mark.parametrize("way", ["Weirgate", "added", "wrapped"])


@WAYS
@pytest.mark.parametrize("paths", ["paths = ['/login']", "paths = ['/api/login']", ""])
def test_both_spellings_under_a_root_path_share_one_bucket(way, paths):
    app = FastAPI(root_path="/api")
    app.get("/login")(lambda: "")
    app.get("/health")(lambda: "")
    rules = f"exempt.paths = ['/api/health']\n[[rule]]\nname = 'r'\nby = ['endpoint']\nlimit = '2/hour'\n{paths}"
    app = protected(app, weirgate.Policy(text=rules), way)
    assert [statuses(app, 1, path)[0] for path in ["/login", "/api/login"] * 2] == [200, 200, 429, 429]
    assert statuses(app, 3, "/api/health") == [200] * 3


@WAYS
def test_an_exception_is_settled_as_500_and_a_cancellation_stays_charged(way):
    app, policy = FastAPI(), weirgate.Policy(text=LOGIN.replace(', "ip"', ""))
    app.get("/raises")(lambda: 1 / 0)

    @app.get("/hangs")
    async def hangs():
        task.cancel()
        await asyncio.Event().wait()

    app = protected(app, policy, way)
    assert statuses(app, 6, "/raises") == [500] * 6 and policy.peek(user="al").remaining == 5

    async def main():
        nonlocal task
        scope = {"type": "http", "method": "GET", "path": "/hangs", "headers": [], "query_string": b""}
        task = asyncio.ensure_future(app(scope, None, None))
        with contextlib.suppress(asyncio.CancelledError):
            await task

    task = None
    asyncio.run(main())
    assert policy.peek(user="al").remaining == 4
