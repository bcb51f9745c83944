"""Real frameworks under real servers, with four workers each."""

import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from support import PATIENCE, free_port, running, send, wait_until

LIMIT = 200
POLICY = f"""
[[rule]]
name = "all"
by = ["ip"]
paths = ["/", "/die"]
limit = "{LIMIT}/year"

[[rule]]
name = "login"
by = ["user", "ip"]
paths = ["/login"]
limit = "2/day"
count_status = [401]
lockout = "1h"

[[rule]]
name = "tokens"
by = ["user"]
paths = ["/complete"]
limit = "100/year"
unit = "tokens"
"""
USERS = "[[rule]]\nname = 'users'\nby = ['user']\npaths = ['/api']\nlimit = '30/year'\n"
# uvicorn waits this long for a worker that dies during a ping, so it is well within PATIENCE.
UVICORN = "uvicorn --workers 4 --port PORT --no-proxy-headers --timeout-worker-healthcheck 40 --factory"
GUNICORN = f"gunicorn --workers 4 --bind 127.0.0.1:PORT --timeout {PATIENCE} --no-control-socket"
SERVERS = {
    "fastapi": f"{UVICORN} apps:fastapi_app",
    # uvicorn itself cannot preload.
    "fastapi-preload": f"{GUNICORN} --preload --worker-class uvicorn_worker.UvicornWorker apps:fastapi_app()",
    "flask": f"{GUNICORN} apps:flask_app()",
    "flask-preload": f"{GUNICORN} --preload apps:flask_app()",
}


@contextmanager
def serving(command, directory, **settings):
    port = free_port()
    command = [sys.executable, "-m", *command.replace("PORT", str(port)).split()]
    with running(command, directory, port, **settings) as process:
        yield Site(process, port, directory)


class Site:
    def __init__(self, process, port, directory):
        self.process, self.port, self.directory = process, port, directory

    def get(self, path="/", user=""):
        return send(self.port, path, headers={"x-user": user})

    def kill_a_worker(self, path="/die"):
        """The request is admitted. Returns once four workers answer again."""
        first = self.ask_each_worker("/free")
        with pytest.raises(ConnectionError):
            self.get(path)
        wait_until(lambda: any(state_of(worker) is None for worker in first))
        assert len(first.keys() & self.ask_each_worker("/free").keys()) == 3

    def ask_each_worker(self, path="/"):
        """The status that each worker gives. One that has answered is stopped, so that another must be next."""
        statuses = {}
        try:
            while len(statuses) < 4:
                response = self.get(path)
                worker = int(response.headers["x-worker"])
                assert worker not in statuses
                statuses[worker] = response.status
                os.kill(worker, signal.SIGSTOP)
                wait_until(lambda worker=worker: state_of(worker) == "T")
        finally:
            for worker in statuses:
                os.kill(worker, signal.SIGCONT)
        return statuses


def state_of(process):
    with suppress(OSError):
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0]


@pytest.fixture(scope="module", params=SERVERS)
def site(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    (directory / "policy.toml").write_text(POLICY)
    with serving(SERVERS[request.param], directory) as site:
        yield site


def test_four_workers_admit_exactly_the_limit_through_a_kill_and_a_reload(site):
    first = site.ask_each_worker()
    with pytest.raises(ConnectionError):
        site.get("/die")
    # uvicorn pings its workers in turn. If it met a stopped one first, it would not replace the dead one.
    wait_until(lambda: any(state_of(worker) is None for worker in first))
    second = site.ask_each_worker()
    assert len(first.keys() & second.keys()) == 3
    # The request that killed its worker had been admitted.
    statuses = [*first.values(), 200, *second.values()]

    site.process.send_signal(signal.SIGHUP)
    for _ in range(40):
        # A worker that is stopping may close a connection which it has not read.
        with suppress(ConnectionError):
            statuses.append(site.get().status)
        time.sleep(0.02)
    wait_until(lambda: all(state_of(worker) in (None, "Z") for worker in second))
    statuses += site.ask_each_worker().values()
    assert set(statuses) == {200}

    with ThreadPoolExecutor(16) as crowd:
        statuses += crowd.map(lambda _: site.get().status, range(LIMIT))
    assert (statuses.count(200), statuses.count(429)) == (LIMIT, len(statuses) - LIMIT)
    assert list(site.ask_each_worker().values()) == [429] * 4


def test_the_server_shares_the_buckets_and_unblocks_a_user(site):
    port, admin = free_port(), free_port()
    flags = f"serve --policy policy.toml --state state --listen 127.0.0.1:{port} --admin-listen 127.0.0.1:{admin}"
    alice = {"user": "alice", "ip": "127.0.0.1"}

    def ask(verb, **fields):
        response = send(admin, f"/v1/{verb}", {**alice, **fields}, {"content-type": "application/json"})
        assert response.status == 200, response.body
        return json.loads(response.body)

    def log_in(password):
        return site.get(f"/login?password={password}", "alice").status

    with running([os.environ["WEIRGATE_BINARY"], *flags.split()], site.directory, admin):
        for _ in range(3):
            assert log_in("right") == 200
            wait_until(lambda: ask("peek", path="/login")["remaining"] == 2)
        assert [log_in("wrong"), log_in("wrong"), log_in("right")] == [401, 401, 429]
        assert ask("peek", path="/login")["reason"] == "locked_out"
        ask("reset", rules=["login"])
        assert log_in("right") == 200

        assert site.get("/complete", "alice").status == 200
        wait_until(lambda: ask("peek", path="/complete")["remaining"] == 30)
        assert json.loads(send(port, "/v1/check", {**alice, "path": "/complete", "costs": {"tokens": 30}}).body)[
            "allowed"
        ]
        assert site.get("/complete", "alice").status == 429


# Each framework's integration under two servers.
FRAMEWORKS = {
    "django": (f"{GUNICORN} --preload apps:django_wsgi()", f"{UVICORN} apps:django_asgi"),
    "flask": (f"{GUNICORN} apps:flask_site()", f"{GUNICORN} --preload --threads 2 apps:flask_site()"),
    "fastapi": (
        f"{UVICORN} apps:fastapi_site",
        f"{GUNICORN} --preload --worker-class uvicorn_worker.UvicornWorker apps:fastapi_site()",
    ),
}


@pytest.mark.parametrize("store", ["default directory", "redis"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_two_servers_admit_exactly_the_limit_through_a_kill(framework, store, tmp_path, request):
    settings = request.getfixturevalue("redis").settings if store == "redis" else {}
    with ExitStack() as stack:
        sites = []
        # The code of each lies in another place, as in a deploy.
        for number, command in enumerate(FRAMEWORKS[framework]):
            (directory := tmp_path / str(number)).mkdir()
            (directory / "policy.toml").write_text(POLICY + USERS)
            sites.append(stack.enter_context(serving(command, directory, SETTINGS=json.dumps(settings))))
        sites[0].kill_a_worker("/die")
        sites[1].kill_a_worker("/view?die=1")

        # The policy by address, a view's limit by address and by user, and the policy by user.
        for path, user, left in [("/", "", LIMIT - 1), ("/view", "", 49), ("/view", "al", 50), ("/api", "al", 30)]:
            with ThreadPoolExecutor(16) as crowd:
                requests = [crowd.submit(site.get, path, user) for site in sites * (left // 2 + 20)]
            statuses = [request.result().status for request in requests]
            assert (statuses.count(200), statuses.count(429)) == (left, len(statuses) - left), path
        for site in sites:
            assert list(site.ask_each_worker("/view").values()) == [429] * 4


@pytest.mark.parametrize(
    ("command", "spellings"),
    [
        ("uvicorn --port PORT --root-path /api --factory apps:fastapi_app", ["/login"]),
        ("hypercorn --bind 127.0.0.1:PORT --root-path /api apps:fastapi_app()", ["/login", "/api/login"]),
    ],
    ids=["uvicorn", "hypercorn"],
)
def test_a_rule_matches_under_the_servers_root_path(command, spellings, tmp_path):
    (tmp_path / "policy.toml").write_text(POLICY)
    with serving(command, tmp_path) as site:
        assert [site.get(f"{path}?password=no", "al").status for path in (spellings * 3)[:3]] == [401, 401, 429]


@pytest.mark.parametrize("app", ["flask_app", "flask_site", "django_wsgi"])
def test_a_script_name_from_a_header_escapes_no_rule_and_reaches_no_exemption(app, tmp_path):
    rules = (
        "rule = [{ name = 'r', by = ['ip'], paths = ['/'], limit = '2/day' }]\nexempt.paths = ['/static', '/x/{*a}']"
    )
    (tmp_path / "policy.toml").write_text(rules)
    with serving(f"{GUNICORN} --workers 1 apps:{app}()", tmp_path) as site:
        prefixes = ["/y", "/x/y", "/static", "/x/y", "/z"]
        statuses = [send(site.port, f"{prefix}/", headers={"SCRIPT_NAME": prefix}).status for prefix in prefixes]
        assert statuses == [200, 200, 429, 429, 429]


@pytest.mark.parametrize("flag", ["", "--no-clear-untrusted-proxy-headers"])
def test_waitress_is_named_when_it_drops_the_forwarded_address(flag, tmp_path):
    (tmp_path / "policy.toml").write_text(f"client.trusted_proxies = ['127.0.0.1']\n{POLICY}")
    with open(tmp_path / "log", "w") as log:
        with serving(f"waitress --listen=127.0.0.1:PORT {flag} --call apps:flask_app", tmp_path, stderr=log) as site:
            for _ in range(2):
                assert send(site.port, "/", headers={"x-forwarded-for": "192.0.2.1"}).status == 200
    lines = [line for line in (tmp_path / "log").read_text().splitlines() if "weirgate" in line]
    assert ["waitress removes" in line for line in lines] == ([] if flag else [True])
