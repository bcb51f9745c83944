import logging
import os
import re
import tempfile
from types import SimpleNamespace

import flask_login
import pytest
from flask import Flask, Response, abort, g, request
from support import LOGIN

import weirgate
from weirgate.flask import Weirgate

USERS = "[[rule]]\nname = 'users'\nby = ['user']\nlimit = '2/hour'\nplans = { pro = '4/hour' }\n"


def shop(rules=None, name="shop", **settings):
    app = Flask(name)
    gate = Weirgate(app, rules and weirgate.Policy(text=rules, **settings), **({} if rules else settings))

    # It is registered after weirgate, as a blueprint's would be.
    @app.before_request
    def authenticate():
        g.user = request.headers.get("user")
        if g.user == "forged":
            abort(401)

    @app.route("/send", methods=["GET", "POST"])
    @gate.limit("3/hour")
    def send():
        return "sent"

    return app, gate


def statuses(app, count, path="/send", method="GET", **more):
    return [app.test_client().open(path, method=method, **more).status_code for _ in range(count)]


def test_a_view_is_limited_by_user_or_else_by_address(store):
    app, _ = shop(**store)
    for caller in ({}, {"headers": {"user": "al"}}, {"headers": {"user": "127.0.0.1"}}):
        assert statuses(app, 4, **caller) == [200, 200, 200, 429]
    assert statuses(app, 1, headers={"weirgate-key": "mine", "x-forwarded-for": "192.0.2.1"}) == [429]
    assert statuses(app, 1, headers={"user": "al"}, environ_base={"REMOTE_ADDR": "192.0.2.1"}) == [429]
    assert statuses(app, 3, environ_base={"REMOTE_ADDR": "2001:db8::1"}) == [200] * 3
    assert statuses(app, 1, environ_base={"REMOTE_ADDR": "2001:db8::2"}) == [429]


def test_a_trusted_proxy_names_the_client():
    app, _ = shop(trusted_proxies=["127.0.0.1"])
    for client in ("192.0.2.1", "192.0.2.2"):
        assert statuses(app, 4, headers={"x-forwarded-for": client}) == [200, 200, 200, 429]


def test_a_refusal_gets_the_applications_page_and_headers():
    app, _ = shop(clock=weirgate.ManualClock())
    app.register_error_handler(429, lambda error: (f"slow down for {error.refusal.retry_after} s", 429))
    app.after_request(lambda response: response.headers.add("Access-Control-Allow-Origin", "*") or response)
    first, *_, last = [app.test_client().get("/send") for _ in range(4)]
    assert first.headers["x-ratelimit-remaining"] == "2"
    assert (last.text, last.headers.getlist("retry-after")) == ("slow down for 1200 s", ["1200"])
    assert (last.headers["access-control-allow-origin"], last.headers["x-ratelimit-remaining"]) == ("*", "0")


def test_keys_costs_methods_names_and_several_limits():
    clock = weirgate.ManualClock()
    app, gate = shop(clock=clock)
    options = {"key": lambda request: request.args["to"], "cost": 2, "methods": ["post"]}
    app.add_url_rule("/mail", "mail", gate.limit("4/hour", **options)(lambda: ""), methods=["GET", "POST"])
    app.add_url_rule("/both", "both", gate.limit("1/s", "2/day")(lambda: ""))
    app.add_url_rule("/stacked", "stacked", gate.limit("3/day")(gate.limit("1/s")(lambda: "")))
    for name in "ab":
        app.add_url_rule(f"/{name}", name, gate.limit("1/hour", name="shared ✓")(lambda: ""))
    assert statuses(app, 3, "/mail?to=al", "POST") + statuses(app, 1, "/mail?to=bo", "POST") == [200, 200, 429, 200]
    assert statuses(app, 1, "/mail?to=al") + statuses(app, 1, "/a") + statuses(app, 1, "/b") == [200, 200, 429]
    for _ in range(2):
        assert statuses(app, 2, "/both") + statuses(app, 2, "/stacked") == [200, 429, 200, 429]
        clock.advance(1)
    assert statuses(app, 1, "/both") + statuses(app, 1, "/stacked") == [429, 429]


def test_a_mistake_in_a_limit_is_found_on_import():
    gate = Weirgate()
    for limits, options in [(["3/fortnight"], {}), ([], {}), (["1/s"], {"rule": "r"}), (["1/s"], {"costs": {}})]:
        with pytest.raises(weirgate.ConfigError):
            gate.limit(*limits, **options)
    with pytest.raises(TypeError, match="key_func"):
        gate.limit("1/s", key_func=str)


def test_the_policy_goes_by_user_and_plan_and_counts_failed_authentication(tmp_path, caplog):
    failures = "[[rule]]\nname = 'failures'\nby = ['ip']\nlimit = '2/hour'\ncount_status = [401]\n"
    (tmp_path / "policy.toml").write_text(f"deny.users = ['eve']\n{USERS}{failures}")
    app = Flask("shop")
    Weirgate(app, tmp_path / "policy.toml", identify=lambda request: weirgate.Identity(plan=request.args.get("plan")))
    app.before_request(lambda: abort(401) if "forged" in request.args else setattr(g, "user", request.args["user"]))
    app.add_url_rule("/", "index", lambda: "")
    assert statuses(app, 3, "/?user=al") + statuses(app, 5, "/?user=bo&plan=pro") == [200, 200, 429] + [200] * 4 + [429]
    assert statuses(app, 1, "/?user=eve") + statuses(app, 3, "/?forged") == [403, 401, 401, 429]
    assert not caplog.text


def test_the_rules_by_user_apply_once_a_decorator_knows_the_user():
    app, gate = shop(USERS)
    limited = gate.limit("9/hour")(lambda: "")
    app.add_url_rule("/late", "late", lambda: setattr(g, "user", "al") or limited())
    assert statuses(app, 1, headers={"user": "al"}) + statuses(app, 2, "/late") == [200, 200, 429]


def test_a_503_and_a_ban_go_to_their_own_handlers():
    app, gate = shop("rule = [{ name = 'r', by = [], limit = '1/hour', status = 503 }]")
    for status in (403, 503):
        app.register_error_handler(status, lambda error: (f"ours: {error.code}", error.code))
    gate.policy.ban(user="eve", seconds=60)
    responses = [app.test_client().get("/send", headers={"user": user}) for user in ("al", "al", "eve")]
    assert [response.text for response in responses] == ["sent", "ours: 503", "ours: 403"]
    assert responses[1].headers["retry-after"]


def test_flask_login_gives_the_user():
    app, _ = shop()
    user = type("User", (flask_login.UserMixin,), {"__init__": lambda self, name: setattr(self, "id", name)})
    flask_login.LoginManager(app).request_loader(lambda request: user(request.args["as"]) if request.args else None)
    for path in ("/send", "/send?as=al", "/send?as=bo"):
        assert statuses(app, 4, path) == [200, 200, 200, 429]


@pytest.mark.parametrize("testing", [False, True])
def test_a_named_rule_applies_to_its_view_alone_and_an_exception_is_no_failure(store, testing):
    app, gate = shop(LOGIN, **store)
    app.testing = testing

    @app.post("/login")
    @gate.limit(rule="login", key=lambda request: request.form["name"])
    async def login():
        return "", {"right": 200, "wrong": 401}[request.form["password"]]

    def log_in(password, count=1):
        return statuses(app, count, "/login", "POST", data={"name": "al", "password": password})

    for _ in range(6):
        if testing:
            pytest.raises(KeyError, log_in, "raises")
        else:
            assert log_in("raises") == [500]
    assert log_in("wrong", 4) + log_in("right") + log_in("wrong", 5) == [401] * 4 + [200] + [401] * 5
    assert log_in("right") + statuses(app, 1, headers={"user": "al"}) == [429, 200]


def test_a_stream_holds_its_place_and_reports_its_use(store):
    rules = "rule = [{name='p', by=[], concurrent=1}, {name='t', by=[], limit='100/year', unit='tokens'}]"
    app, gate = shop(rules, **store)

    @app.get("/stream")
    def stream():
        usage = weirgate.usage(request)
        return Response(usage.add("tokens", 10) or "word" for _ in range(3))

    response = app.test_client().get("/stream")
    assert statuses(app, 1) == [429]
    assert response.text == "word" * 3
    assert [rule.remaining for rule in gate.policy.peek().rules] == [1, 70]


def test_fresh_starts_from_nothing_and_leaves_the_store_alone(store):
    app, gate = shop(USERS, **store)
    assert statuses(app, 1) == [200]
    for _ in range(2):
        with weirgate.testing.fresh() as clock:
            assert statuses(app, 4) + statuses(app, 3, headers={"user": "al"}) == [200, 200, 200, 429, 200, 200, 429]
            clock.advance(1200)
            assert statuses(app, 2) == [200, 429] and not gate.policy.peek(user="al")
    assert statuses(app, 3) == [200, 200, 429] and gate.policy.peek(user="al")


def test_a_reload_reaches_the_views_and_metrics_have_them():
    app, gate = shop(USERS)
    assert statuses(app, 4) == [200, 200, 200, 429]
    gate.policy.reload(text=f"exempt.users = ['al']\n{USERS}")
    assert statuses(app, 1) + statuses(app, 4, headers={"user": "al"}) == [429] + [200] * 4
    series = gate.metrics({})
    assert 'weirgate_requests_total{rule="test_flask.shop.send",outcome="denied"} 2\n' in series
    assert 'rule="users"' in series and series.count("# TYPE weirgate_requests ") == 1


def test_the_default_directory_is_private_and_belongs_to_one_application(own_temporary_directory, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    assert statuses(shop()[0], 2) + statuses(shop()[0], 2) == [200, 200, 200, 429]
    [parent] = own_temporary_directory.iterdir()
    assert parent.stat().st_mode & 0o777 == 0o700 and str(next(parent.iterdir())) in caplog.text
    assert statuses(shop(name="blog")[0], 1) == [200]
    monkeypatch.setenv("WEIRGATE_APP", "../staging")
    assert statuses(shop()[0], 1) == [200] and len(os.listdir(parent)) == 3
    assert "WARNING" not in caplog.text


def test_a_long_limit_in_the_default_directory_gets_a_warning(tmp_path, caplog):
    for settings in ({"state": tmp_path}, {}):
        assert not caplog.text
        app, gate = shop(**settings)
        app.add_url_rule("/daily", "daily", gate.limit("9/day", name="daily")(lambda: ""))
        assert statuses(app, 2, "/daily") == [200, 200]
    assert caplog.text.count("daily lasts a day or more") == 1


@pytest.mark.parametrize("obstacle", ["open to all", "a link", "a file below", "no temporary directory"])
def test_workers_that_cannot_share_files_do_not_count_apart(own_temporary_directory, tmp_path, monkeypatch, obstacle):
    parent = own_temporary_directory / f"weirgate-{os.geteuid()}"
    if obstacle == "a link":
        parent.symlink_to(tmp_path)
    elif obstacle == "open to all":
        parent.mkdir()
        parent.chmod(0o777)
    elif obstacle == "a file below":
        weirgate._directory.private_directory("shop").touch()
    else:
        monkeypatch.setattr(tempfile, "tempdir", str(parent / "missing"))
    with pytest.raises(weirgate.StorageError, match=re.escape(str(parent))) as raised:
        app, _ = shop()
        app.testing = True
        statuses(app, 1)
    assert raised.value.kind == "io"
    assert not [path for path in parent.glob("*") if path.is_dir()]


def test_outside_linux_it_counts_in_the_process_and_says_so_once(own_temporary_directory, monkeypatch, caplog):
    monkeypatch.setattr(weirgate._site, "sys", SimpleNamespace(platform="darwin"))
    assert statuses(shop()[0], 4) == [200, 200, 200, 429]
    assert caplog.text.count("each process counts for itself") == 1
    assert not os.listdir(own_temporary_directory)
