"""The Express recipe, run by Node in front of a real server."""

import signal
import socket
import urllib.error
import urllib.request

import pytest
from harness import PATIENCE, ROOT, eventually, free_port, http, listens, rule

EXAMPLE = ROOT / "examples/express"
POLICY = (EXAMPLE / "policy.toml").read_text()
TOKENS = rule("ip", "10000/day", "unit = 'tokens'", name="tokens")


class App:
    def __init__(self, run, server, fail_open=False):
        assert (EXAMPLE / "node_modules").exists(), f"run `npm install` in {EXAMPLE}"
        self.port = free_port()
        variables = [f"PORT={self.port}", f"WEIRGATE_URL=http://127.0.0.1:{server.port}"]
        variables.append(f"FAIL_OPEN={str(fail_open).lower()}")
        process, self.log = run("env", *variables, "node", EXAMPLE / "app.mjs")
        eventually("Node listens", lambda: process.poll() is not None or listens(self.port))
        assert process.poll() is None, self.log.read_text()

    def send(self, path="/", data=None, **sent):
        try:
            request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", data, sent)
            return http.open(request, timeout=PATIENCE)
        except urllib.error.HTTPError as error:
            return error

    def begin(self, line):
        connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE)
        connection.sendall(f"{line} HTTP/1.1\r\nHost: a\r\n\r\n".encode())
        return connection


def remaining(server, path, name):
    rules = server.post("/v1/peek", ip="127.0.0.1", path=path)["rules"]
    return next(each["remaining"] for each in rules if each["name"] == name)


def test_a_denial_has_the_limit_headers_and_a_client_cannot_choose_its_address_or_path(serve, run):
    app = App(run, serve(rule("ip", "1/hour", "paths = ['/chat']") + TOKENS))
    first, second = (app.send("/chat", b"", **{"X-Forwarded-For": ip}) for ip in ["192.0.2.1", "192.0.2.2"])
    assert (first.status, first.headers["X-RateLimit-Remaining"], second.status) == (200, "0", 429)
    assert (3500 < int(second.headers["Retry-After"]) <= 3600, second.headers["X-RateLimit-Limit"]) == (True, "1")
    for target in ["/chat/?a", "http://elsewhere.example/chat"]:
        assert app.begin(f"POST {target}").recv(12) == b"HTTP/1.1 429"
    assert App(run, serve("deny.networks = ['127.0.0.1']\n" + TOKENS)).send().status == 403


def test_the_estimate_is_corrected_and_a_hang_up_gives_its_place_back(serve, run):
    server = serve(POLICY.replace("10000/hour", "10000/month"))
    app = App(run, server)
    assert app.send("/chat", b"").status == 200
    eventually("it is settled", lambda: remaining(server, "/chat", "tokens") == 9800)

    export = app.send("/export")
    assert (export.status, app.send("/export").status) == (200, 429)
    export.close()
    eventually("the place is back", lambda: remaining(server, "/export", "exports") == 1)
    assert app.log.read_text() == ""


def test_a_client_that_leaves_while_it_waits_uses_nothing_and_counts_as_a_failure(serve, run):
    queue = rule("ip", "1/hour queue 5", "algorithm = 'leaky-bucket'", name="queue")
    failures = rule("ip", "5/month", "count_status = [401]", name="failures")
    server = serve(queue + failures + TOKENS.replace("/day", "/month"))
    app = App(run, server)
    assert app.send("/chat", b"").status == 200
    eventually("the first is settled", lambda: remaining(server, "/", "tokens") == 9800)
    waiting = app.begin("POST /chat")
    eventually("the second is charged", lambda: remaining(server, "/", "tokens") == 8300)
    waiting.close()
    eventually("the second is settled", lambda: remaining(server, "/", "tokens") == 9800)
    assert remaining(server, "/", "failures") == 4


def test_a_settlement_that_gets_no_answer_is_sent_again_and_logged(serve, run):
    server = serve(POLICY)
    app = App(run, server)
    export = app.send("/export")
    server.process.send_signal(signal.SIGSTOP)
    export.close()
    eventually("both tries have failed", lambda: app.log.read_text().count("/v1/settle did not answer") == 2)


@pytest.mark.parametrize(("fail_open", "status"), [(False, 503), (True, 200)])
def test_a_server_that_is_silent_or_down_is_logged(serve, run, fail_open, status):
    server = serve(POLICY)
    app = App(run, server, fail_open)
    for stop in [signal.SIGSTOP, signal.SIGKILL]:
        server.process.send_signal(stop)
        assert app.send().status == status
    assert app.log.read_text().count("/v1/check did not answer") == 2


def test_a_refusal_never_fails_open(serve, run):
    app = App(run, serve("client.trusted_proxies = ['192.0.2.1']\n" + TOKENS), fail_open=True)
    assert (app.send().status, "trusted_proxies" in app.log.read_text()) == (500, True)
