"""Django and Django REST framework. This module is the project's URLconf too."""

import asyncio
import base64
import tempfile

import django
import pytest
from django.conf import settings
from support import LOGIN

import weirgate

AUTHENTICATION = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
]
MIDDLEWARE = "weirgate.django.RateLimitMiddleware"
DATABASE = tempfile.TemporaryDirectory()
settings.configure(
    SECRET_KEY="test",
    ALLOWED_HOSTS=["testserver"],
    ROOT_URLCONF=__name__,
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{DATABASE.name}/users"}},
    SESSION_ENGINE="django.contrib.sessions.backends.signed_cookies",
    PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"],
    MIDDLEWARE=[*AUTHENTICATION, MIDDLEWARE],
    TEMPLATES=[
        {
            "BACKEND": "django.template.backends.django.DjangoTemplates",
            "OPTIONS": {"loaders": [("django.template.loaders.locmem.Loader", {"registration/login.html": "form"})]},
        }
    ],
    REST_FRAMEWORK={"DEFAULT_THROTTLE_CLASSES": ["weirgate.django.Throttle"]},
)
django.setup()

# ruff: noqa: E402
from django.contrib.auth.models import User
from django.contrib.auth.views import LoginView
from django.core.exceptions import ImproperlyConfigured, PermissionDenied
from django.core.management import call_command
from django.http import HttpResponse, StreamingHttpResponse
from django.test import AsyncClient, Client, override_settings
from django.urls import path
from django.utils.decorators import method_decorator
from django.views import View
from rest_framework.decorators import api_view, throttle_classes
from rest_framework.response import Response

from weirgate.django import limit, limit_logins

USERS = "[[rule]]\nname = 'users'\nby = ['user']\nlimit = '2/hour'\nplans = { pro = '4/hour' }\n"
EVERYONE = "[[rule]]\nname = 'everyone'\nby = ['ip']\nlimit = '9/hour'\n"


def index(request):
    return HttpResponse()


@limit("3/hour")
def send(request):
    return HttpResponse()


@limit("3/hour")
async def send_async(request):
    return HttpResponse()


@method_decorator(limit("3/hour"), name="dispatch")
class Send(View):
    def get(self, request):
        return HttpResponse()


@method_decorator(limit("3/hour"), name="dispatch")
class SendOther(View):
    def get(self, request):
        return HttpResponse()


class SendAsync(View):
    @method_decorator(limit("3/hour"))
    async def get(self, request):
        return HttpResponse()


@limit(rule="refusals")
def guarded(request):
    raise PermissionDenied if "denied" in request.GET else ZeroDivisionError


def stream(request):
    usage = weirgate.usage(request)
    return StreamingHttpResponse(usage.add("tokens", 10) or "word" for _ in range(3))


@api_view()
def api(request):
    if "raises" in request.query_params:
        raise ZeroDivisionError
    return Response()


@api_view()
@throttle_classes([])
@limit("3/hour")
def api_send(request):
    return Response()


VIEWS = {
    "send": send,
    "send-async": send_async,
    "class": Send.as_view(),
    "other-class": SendOther.as_view(),
    "class-async": SendAsync.as_view(),
    "api-send": api_send,
}
urlpatterns = [
    *(path(name, view) for name, view in VIEWS.items()),
    *(path(view.__name__, view) for view in (index, guarded, stream)),
    path("café", index),
    path("api", api),
    path("login", limit_logins("login")(LoginView.as_view(redirect_authenticated_user=True))),
]


@pytest.fixture(scope="module", autouse=True)
def users():
    call_command("migrate", verbosity=0)
    User.objects.create_user("al", password="right")
    User.objects.create_user("bo", password="right", last_name="pro")


def identify(request):
    # A query, as for a plan in another table.
    return weirgate.Identity(plan=User.objects.filter(pk=request.user.pk).values_list("last_name", flat=True).first())


@pytest.fixture
def configure(tmp_path):
    overrides = []

    def configure(rules=None, middleware=True, **more):
        if rules:
            more["policy"] = tmp_path / "policy.toml"
            more["policy"].write_text(rules)
        overrides.append(override_settings(WEIRGATE=more, MIDDLEWARE=AUTHENTICATION + [MIDDLEWARE] * middleware))
        overrides[-1].enable()

    yield configure
    for override in reversed(overrides):
        override.disable()


class Visitor:
    def __init__(self, kind, name):
        self.client = kind(raise_request_exception=False)
        if name:
            self.client.force_login(User.objects.get(username=name))

    def request(self, method, *arguments, **keywords):
        response = getattr(self.client, method)(*arguments, **keywords)
        return asyncio.run(response) if isinstance(self.client, AsyncClient) else response

    def statuses(self, count, *arguments, method="get", **keywords):
        return [self.request(method, *arguments, **keywords).status_code for _ in range(count)]


@pytest.fixture(params=[Client, AsyncClient])
def visitor(request):
    return lambda name=None: Visitor(request.param, name)


def basic(name):
    return {"headers": {"authorization": f"Basic {base64.b64encode(f'{name}:right'.encode()).decode()}"}}


def test_the_middleware_goes_by_user_and_plan(configure, visitor, store, caplog):
    configure(USERS, identify=f"{__name__}.identify", **store)
    assert visitor("al").request("get", "/index").headers["x-ratelimit-remaining"] == "1"
    assert not caplog.text
    assert visitor("al").statuses(2, "/index") + visitor("bo").statuses(5, "/nowhere") == [200, 429] + [404] * 4 + [429]
    assert visitor().statuses(3, "/index") == [200] * 3
    assert not weirgate.django.policy().peek(user=User.objects.get(username="al").pk)
    assert 'rule="users",outcome="denied"} 2\n' in weirgate.django.metrics()


def test_the_middleware_refuses_to_run_before_authentication():
    with (
        override_settings(MIDDLEWARE=[MIDDLEWARE, *AUTHENTICATION]),
        pytest.raises(ImproperlyConfigured, match="after"),
    ):
        Client().get("/index")


def test_each_kind_of_view_has_its_own_limit_with_no_set_up(configure, visitor):
    configure(middleware=False)
    for view in VIEWS:
        for name in (None, "al"):
            assert visitor(name).statuses(4, f"/{view}") == [200, 200, 200, 429], view
        assert int(visitor().request("get", f"/{view}").headers["retry-after"]) > 1000
    with weirgate.testing.fresh() as clock:
        assert visitor().statuses(4, "/send") == [200, 200, 200, 429]
        clock.advance(1200)
        assert visitor().statuses(2, "/send") == [200, 429]


def test_a_refusal_can_have_the_projects_own_page(configure, visitor):
    clock = weirgate.ManualClock()
    configure(EVERYONE, clock=clock, refuse=lambda request, refusal: HttpResponse(f"over {refusal.rule}"))
    *_, last = [visitor().request("get", "/send") for _ in range(4)]
    assert (last.status_code, last.content, last.headers["retry-after"]) == (429, b"over test_django.send", "1200")
    assert last.headers["x-ratelimit-limit"] == "3"


def test_rules_see_the_decoded_path_with_its_prefix_or_without(configure):
    configure("rule = [{ name = 'r', by = ['ip'], limit = '2/hour', paths = ['/café'] }]")
    assert [Client().get("/café", SCRIPT_NAME=prefix).status_code for prefix in ("", "/x", "/y")] == [200, 200, 429]


@pytest.mark.parametrize("middleware", [True, False])
def test_a_lockout_on_djangos_own_login_view(configure, visitor, store, middleware):
    configure(LOGIN, middleware, **store)

    def log_in(name, password, count=1, as_user=None):
        return visitor(as_user).statuses(count, "/login", {"username": name, "password": password}, method="post")

    assert log_in("al", "wrong", 4) + log_in("al", "right") == [200] * 4 + [302]
    assert [log_in(name, "wrong")[0] for name in ("al", " al ", "AL", "ａｌ")] == [200] * 4
    # Neither a form without a password nor the redirect of a signed-in attacker clears the count.
    assert log_in("al", "", 3) + log_in("al", "wrong", 2, as_user="bo") == [200] * 3 + [302] * 2
    assert log_in("al", "wrong") + log_in("al", "right") + log_in("bo", "right") == [200, 429, 302]
    assert visitor().statuses(7, "/login") + visitor().statuses(1, "/login", method="post") == [200] * 8


def test_an_exception_is_settled_by_the_status_that_it_gets(configure, visitor):
    configure("rule = [{ name = 'refusals', by = ['ip'], limit = '2/hour', count_status = [403] }]")
    assert visitor().statuses(3, "/guarded") + visitor().statuses(3, "/guarded?denied") == [500] * 3 + [403, 403, 429]
    assert visitor().statuses(1, "/index") == [200]


def test_a_stream_holds_its_place_and_reports_its_use(configure, store):
    configure("rule = [{name='p', by=[], concurrent=1}, {name='t', by=[], limit='100/year', unit='tokens'}]", **store)
    response = Client().get("/stream")
    assert Client().get("/index").status_code == 429
    assert response.getvalue() == b"word" * 3
    assert [rule.remaining for rule in weirgate.django.policy().peek().rules] == [1, 70]


@pytest.mark.parametrize("middleware", [True, False])
def test_the_throttle_sees_the_user_of_a_token_and_no_rule_is_charged_twice(configure, visitor, store, middleware):
    configure(USERS + EVERYONE.replace("9", "99"), middleware, identify=identify, **store)
    assert visitor().statuses(1, "/api", **basic("al")) + visitor("al").statuses(1, "/api") == [200, 200]
    assert visitor().statuses(4, "/api", **basic("bo")) == [200] * 4
    assert weirgate.django.policy().peek(ip="127.0.0.1").remaining == 93
    refusal = visitor().request("get", "/api", **basic("al"))
    assert (refusal.status_code, refusal.headers["x-ratelimit-limit"]) == (429, "2")
    assert "throttled" in refusal.json()["detail"] and int(refusal.headers["retry-after"]) > 1000


def test_without_the_throttle_a_limit_applies_the_rules_to_the_user_of_a_token(configure):
    configure(USERS)
    assert Visitor(Client, None).statuses(3, "/api-send", **basic("al")) == [200, 200, 429]


@pytest.mark.parametrize("middleware", [True, False])
def test_a_rule_can_answer_503(configure, middleware):
    configure("rule = [{ name = 'r', by = [], limit = '1/hour', status = 503 }]", middleware)
    _, refusal = Client().get("/api"), Client().get("/api")
    assert refusal.status_code == 503 and refusal.headers["retry-after"]


def test_the_throttle_settles_and_blocks(configure):
    mallory = User.objects.get(username="bo").pk
    configure(f"deny.users = ['{mallory}']\nrule = [{{ name = 'p', by = [], concurrent = 1 }}]", middleware=False)
    visitor = Visitor(Client, None)
    assert visitor.statuses(2, "/api?raises") + visitor.statuses(2, "/api") == [500, 500, 200, 200]
    assert visitor.statuses(1, "/api", **basic("bo")) == [403]
