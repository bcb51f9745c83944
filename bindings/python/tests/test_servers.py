"""FastAPI under uvicorn and Flask under gunicorn, with four workers each."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest

HERE = Path(__file__).parent
LIMIT = 200
PATIENCE = 120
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


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def send(port, path, body=None, headers=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers or {})
        response = connection.getresponse()
        response.body = response.read()
        return response


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def running(command, directory, port):
    environment = {**os.environ, "PYTHONPATH": str(HERE)}
    process = subprocess.Popen(command, cwd=directory, env=environment, start_new_session=True)

    def listens():
        assert process.poll() is None, "the server has exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(listens)
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Site:
    def __init__(self, process, port, directory):
        self.process, self.port, self.directory = process, port, directory

    def get(self, path="/", user=""):
        return send(self.port, path, headers={"x-user": user})

    def ask_each_worker(self):
        """The status that each worker gives. One that has answered is stopped, so that another must be next."""
        statuses = {}
        try:
            while len(statuses) < 4:
                response = self.get()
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
    directory, port = tmp_path_factory.mktemp("site"), free_port()
    (directory / "policy.toml").write_text(POLICY)
    command = [sys.executable, "-m", *SERVERS[request.param].replace("PORT", str(port)).split()]
    with running(command, directory, port) as process:
        yield Site(process, port, directory)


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
