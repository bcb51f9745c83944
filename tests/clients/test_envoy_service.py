"""Envoy's rate-limit service, as grpcio and grpcurl see it."""

import json
import signal
import subprocess
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from envoy.service.ratelimit.v3 import rls_pb2, rls_pb2_grpc
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_health.v1 import health_pb2, health_pb2_grpc
from harness import (
    OK,
    OVER_LIMIT,
    PATIENCE,
    SERVICE,
    descriptor,
    eventually,
    field,
    free_port,
    headers,
    http,
    refund,
    rule,
)

IP = {"remote_address": "203.0.113.7"}
Limit = rls_pb2.RateLimitResponse.RateLimit


def remaining(response):
    return response.overall_code, response.statuses[0].limit_remaining


def error_of(call):
    with pytest.raises(grpc.RpcError) as raised:
        call()
    return raised.value


def test_an_admission_and_a_denial(serve):
    server = serve(rule("ip", "2/hour"))
    stub = rls_pb2_grpc.RateLimitServiceStub(server.channel)
    request = rls_pb2.RateLimitRequest(domain="d", descriptors=[descriptor(**IP), descriptor(path="/")])
    first, _, denied = (stub.ShouldRateLimit(request, timeout=PATIENCE) for _ in range(3))

    assert [first.overall_code] + [status.code for status in first.statuses] == [OK] * 3
    assert headers(first) == {}
    status = first.statuses[0]
    assert status.current_limit == Limit(name="r", requests_per_unit=2, unit=Limit.HOUR)
    assert (status.limit_remaining, status.duration_until_reset.seconds) == (1, 1800)

    assert [denied.overall_code] + [status.code for status in denied.statuses] == [OVER_LIMIT] * 3
    told = headers(denied)
    wait = told.pop("retry-after")
    assert 1700 < int(wait) == denied.statuses[0].duration_until_reset.seconds <= 1800
    # Envoy makes X-RateLimit-* from the statuses, and would send ours beside its own.
    assert told == {
        "ratelimit-policy": '"r";q=2;w=3600',
        "ratelimit": f'"r";r=0;t={wait}',
    }
    assert (server.outcome("allowed"), server.outcome("denied")) == (2, 1)


@pytest.mark.parametrize(
    ("limit", "count", "unit"),
    [
        ("10/s", 10, Limit.SECOND),
        ("5/500ms", 10, Limit.SECOND),
        ("5/15min", 20, Limit.HOUR),
        ("7/month", 7, Limit.MONTH),
        ("10_000_000_000/day", 2**32 - 1, Limit.DAY),
        ("3/11days", 3, Limit.UNKNOWN),
    ],
)
def test_a_limit_is_stated_in_one_of_envoys_units(serve, limit, count, unit):
    stated = serve(rule("ip", limit)).ask(descriptor(**IP)).statuses[0].current_limit
    assert (stated.requests_per_unit, stated.unit) == (count, unit)


def test_it_shares_its_buckets_with_the_http_routes(serve):
    server = serve(rule("ip", "2/hour"))
    assert server.get("/check", **{"X-Forwarded-For": "203.0.113.7"}).status == 200
    assert server.letter(remote_address="::ffff:203.0.113.7") + server.letter(**IP) == "AD"
    with pytest.raises(urllib.error.HTTPError, match="429"):
        server.get("/check", **{"X-Forwarded-For": "203.0.113.7"})


def test_all_entries_describe_one_request(serve):
    server = serve(rule("header:x-api-key", "1/hour", "methods = ['POST']\npaths = ['/a']"))
    together = descriptor(method="POST", path="/a?b", **{"X-Api-Key": "k"})
    together.limit.requests_per_unit, together.limit.unit = 1000, 1
    assert server.ask(together, descriptor(method="POST")).overall_code == OK
    assert server.letter(path="/a", method="post", **{"x-api-key": "k"}) == "D"
    unmatched = server.ask(descriptor(path="/b"))
    assert (unmatched.overall_code, unmatched.statuses[0].HasField("current_limit")) == (OK, False)


def test_the_largest_hits_addend_is_the_cost(serve):
    server = serve(rule("ip", "100/day"))
    assert remaining(server.ask(descriptor(**IP))) == (OK, 99)
    assert remaining(server.ask(descriptor(**IP), hits=9)) == (OK, 90)
    assert remaining(server.ask(descriptor(2, **IP), hits=50)) == (OK, 88)
    assert remaining(server.ask(descriptor(2, **IP), descriptor(path="/"), descriptor(0, user="u"), hits=8)) == (OK, 80)
    never = server.ask(descriptor(2**64 - 1, **IP))
    assert (remaining(never), "retry-after" in headers(never)) == ((OVER_LIMIT, 80), False)


def test_an_explicit_zero_checks_without_charging(serve):
    server = serve(rule("ip", "2/day"))
    assert [remaining(server.ask(descriptor(0, **IP), hits=5)) for _ in range(3)] == [(OK, 2)] * 3
    assert remaining(server.ask(descriptor(2, **IP))) == (OK, 0)
    assert remaining(server.ask(descriptor(0, **IP))) == (OVER_LIMIT, 0)


def test_a_refund(serve):
    server = serve(rule("ip", "10/day"))
    assert remaining(server.ask(descriptor(10, **IP))) == (OK, 0)
    assert remaining(server.ask(refund(3, **IP), descriptor(0, path="/"))) == (OK, 3)
    assert remaining(server.ask(refund(None, **IP), hits=2)) == (OK, 5)
    assert remaining(server.ask(refund(2**64 - 1, **IP))) == (OK, 10)
    assert server.ask(descriptor(11, **IP)).overall_code == OVER_LIMIT


TOKENS = rule("ip", "1000/day", "unit = 'tokens'", name="tokens")


def left(server):
    """What remains under each rule, less any debt."""
    rules = server.post("/v1/peek", ip=IP["remote_address"])["rules"]
    return [each["remaining"] - each["overdrawn"] for each in rules]


@pytest.fixture(params=["memory", "files", "redis"])
def store(request, tmp_path):
    if request.param == "redis":
        return ["--redis", request.getfixturevalue("redis").url, "--redis-deadline", "10s"]
    return ["--state", tmp_path / "state"] if request.param == "files" else []


def test_what_was_used_is_charged_into_debt_and_nothing_else_is(serve, store):
    others = rule("ip", "5/day", "unit = 'tokens'\ncount_status = [200]", name="s")
    server = serve(rule("ip", "10/day") + TOKENS + others, *store)
    assert server.letter(**IP) == "A"
    report = server.ask(descriptor(**IP), descriptor(1200, used="tokens"), descriptor(7, unit="tokens"))
    assert [report.overall_code] + [status.code for status in report.statuses] == [OK] * 4
    assert left(server) == [9, -200, 5]
    denied = server.ask(descriptor(**IP))
    assert (denied.overall_code, denied.statuses[0].current_limit.name) == (OVER_LIMIT, "tokens")
    assert server.ask(descriptor(0, **IP)).overall_code == OVER_LIMIT
    assert server.ask(descriptor(**IP, used="tokens"), hits=50).overall_code == OK
    assert server.ask(descriptor(0, **IP, used="tokens")).overall_code == OK
    assert left(server) == [9, -250, 5]
    assert server.ask(descriptor(**IP), refund(300, used="tokens")).overall_code == OK
    assert left(server) == [9, 50, 5]


def test_each_rule_gets_the_hits_of_its_own_unit(serve, store):
    server = serve(rule("ip", "10/day") + TOKENS + rule("ip", "5/day", "unit = 'images'", name="images"), *store)
    call = [descriptor(1, **IP), descriptor(500, unit="tokens"), descriptor(2, Unit="images")]
    assert server.ask(*call).overall_code == OK
    assert left(server) == [9, 500, 3]
    assert server.ask(descriptor(400, **IP, unit="tokens"), descriptor(100, unit="tokens")).overall_code == OK
    assert left(server) == [8, 100, 3]
    assert server.ask(*call).overall_code == OVER_LIMIT
    assert server.ask(refund(250, **IP, unit="tokens")).overall_code == OK
    assert left(server) == [8, 350, 3]


def test_an_unknown_unit_is_reported_and_the_other_rules_hold(serve):
    server = serve(rule("ip", "1/day"))
    codes = [server.ask(descriptor(**IP), descriptor(500, unit="token")).overall_code for _ in range(2)]
    assert (codes, server.refused("invalid")) == ([OK, OVER_LIMIT], 2)
    eventually("it is logged", lambda: "no rule has the unit token" in server.log.read_text())


@pytest.mark.parametrize(
    ("key", "reader"),
    [
        ("generic_key", rule("header:generic_key", "9/day", name="g")),
        ("user", "deny.users = ['mallory']\n"),
        ("plan", rule("user", "9/day", "plans = { pro = '10/day' }", name="p")),
        ("method", "exempt.methods = ['OPTIONS']\n"),
        ("path", "exempt.paths = ['/healthz']\n"),
    ],
)
def test_two_values_are_a_fault_only_if_the_policy_reads_their_key(serve, key, reader):
    call = [descriptor(**IP), descriptor(**{key: "a"}), descriptor(**{key: "b"})]
    server = serve(rule("ip", "1/day"))
    assert [server.ask(*call).overall_code for _ in range(2)] == [OK, OVER_LIMIT]
    assert headers(serve(reader + rule("ip", "1/day")).ask(*call)) == {"weirgate-reason": "malformed"}


def test_a_wrong_set_up_is_an_error_and_charges_nothing(serve):
    server = serve(rule("ip", "10/day"))
    server.ask(descriptor(5, **IP))
    for call, complaint in [
        (lambda: server.ask(refund(1, **IP), descriptor(path="/")), "refund"),
        (lambda: server.ask(), "no descriptor"),
        (lambda: server.send(b"\xff"), "RateLimitRequest"),
        (lambda: server.ask(descriptor(path="/")), "remote_address"),
    ]:
        error = error_of(call)
        assert (error.code(), complaint in error.details()) == (grpc.StatusCode.INVALID_ARGUMENT, True), error
    assert (server.refused("malformed"), server.refused("no_address")) == (3, 1)
    assert remaining(server.ask(descriptor(0, **IP))) == (OK, 5)
    other = server.channel.unary_unary("/envoy.service.ratelimit.v2.RateLimitService/ShouldRateLimit")
    assert error_of(lambda: other(b"", timeout=PATIENCE)).code() == grpc.StatusCode.UNIMPLEMENTED


def test_what_a_client_can_cause_is_over_limit_and_charges_nothing(serve):
    server = serve(rule("ip", "10/day") + rule("header:key", "1/day", name="k") + rule("user", "1/day", name="u"))
    not_utf8 = rls_pb2.RateLimitRequest(descriptors=[descriptor(**IP)]).SerializeToString() + field(
        2, field(1, field(1, b"user") + field(2, b"\xff\xfe"))
    )
    for call, cause, statuses in [
        (lambda: server.ask(descriptor(remote_address="unknown")), "no_address", 1),
        (lambda: server.ask(descriptor(remote_address="")), "no_address", 1),
        (lambda: server.ask(descriptor(**IP), descriptor(remote_address="203.0.113.8")), "malformed", 2),
        (lambda: server.ask(descriptor(**IP, key="a"), descriptor(Key="b")), "malformed", 2),
        (lambda: server.send(not_utf8), "malformed", 2),
        (lambda: server.ask(descriptor(**IP), descriptor(path="/" * 200_000)), "too_large", 2),
        (lambda: server.ask(descriptor(**IP), descriptor(path="/" * 9_000_000)), "too_large", 0),
        (lambda: server.ask(descriptor(**IP), *[descriptor()] * 2047), "too_large", 0),
    ]:
        before = server.refused(cause)
        response = call()
        assert [response.overall_code] + [status.code for status in response.statuses] == [OVER_LIMIT] * (1 + statuses)
        assert (headers(response), server.refused(cause)) == ({"weirgate-reason": cause}, before + 1)
    assert remaining(server.ask(descriptor(**IP, path="/\0%zz\r\n" + "é" * 4000, method="?"))) == (OK, 9)


def test_deny_and_exempt(serve):
    server = serve("deny.users = ['mallory']\nexempt.users = ['billing']\n" + rule("ip", "1/day"))
    blocked = server.ask(descriptor(**IP, user="mallory"))
    assert (blocked.overall_code, headers(blocked)) == (OVER_LIMIT, {"weirgate-reason": "blocked"})
    assert server.outcome("blocked", rule="") == 1
    assert "".join(server.letter(**IP, user=user) for user in ["billing", "billing", "a", "a"]) == "AAAD"


@pytest.mark.parametrize("target", [{"ip": "203.0.113.0/24"}, {"user": "mallory"}])
def test_a_ban_reaches_every_server_until_it_is_lifted(serve, redis, target):
    admin, store = free_port(), ["--redis", redis.url, "--redis-deadline", "30s"]
    policy = rule("ip", "1000000/s")
    servers = [serve(policy, *store, "--admin-listen", f"127.0.0.1:{admin}"), serve(policy, *store)]

    def operator(route, **fields):
        body, kind = json.dumps({**target, **fields}).encode(), {"Content-Type": "application/json"}
        http.open(urllib.request.Request(f"http://127.0.0.1:{admin}{route}", body, kind), timeout=PATIENCE).close()

    def letters():
        return "".join(server.letter(**IP, user="mallory") for server in servers)

    assert letters() == "AA"
    operator("/v1/ban", **{"for": "1h"})
    eventually("both deny", lambda: letters() == "DD")
    for server in servers:
        banned = server.ask(descriptor(**IP, user="mallory"))
        assert headers(banned)["weirgate-reason"] == "blocked"
        assert server.letter(remote_address="198.51.100.1", user="alice") == "A"
    operator("/v1/unban")
    eventually("both admit", lambda: letters() == "AA")


def test_a_rule_that_has_to_be_settled_is_skipped_and_counted(serve):
    server = serve(rule("ip", "1/day", "count_status = [401]"))
    assert server.letter(**IP) + server.letter(**IP) == "AA"
    assert server.outcome("skipped") == 2


def test_a_leaky_bucket_denies_what_it_would_hold(serve):
    server = serve(rule("ip", "1/hour queue 5", "algorithm = 'leaky-bucket'"))
    assert server.letter(**IP) == "A"
    for _ in range(3):
        denied = server.ask(descriptor(**IP))
        assert (denied.overall_code, 3500 < int(headers(denied)["retry-after"]) <= 3600) == (OVER_LIMIT, True)


def test_a_crowd_gets_exactly_the_limit(serve):
    server = serve(rule("ip", "50/day"))
    with ThreadPoolExecutor(32) as crowd:
        assert list(crowd.map(lambda _: server.letter(**IP), range(300))).count("A") == 50


def test_only_trusted_peers_may_ask_but_anyone_may_probe(serve):
    server = serve("client.trusted_proxies = ['127.0.0.2']\n" + rule("ip", "1/day"))
    error = error_of(lambda: server.letter(**IP))
    assert (error.code(), "trusted_proxies" in error.details()) == (grpc.StatusCode.PERMISSION_DENIED, True)
    assert (server.refused("untrusted_peer"), server.outcome("allowed")) == (1, 0)
    answer = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
    assert answer.status == answer.SERVING


def test_health_follows_readyz_and_a_watcher_does_not_delay_the_stop(serve):
    server = serve(rule("ip", "1/day"))
    health = health_pb2_grpc.HealthStub(server.channel)
    unknown = error_of(lambda: health.Check(health_pb2.HealthCheckRequest(service="other"), timeout=PATIENCE))
    assert unknown.code() == grpc.StatusCode.NOT_FOUND
    watch = health.Watch(health_pb2.HealthCheckRequest(service=SERVICE), timeout=PATIENCE)
    assert (next(watch).status, server.get("/readyz").status) == (health_pb2.HealthCheckResponse.SERVING, 200)
    server.process.send_signal(signal.SIGTERM)
    assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
    assert server.process.wait(PATIENCE) == 0
    assert "under way" not in server.log.read_text()


def test_two_servers_share_one_limit_in_redis_and_an_outage_is_no_error(serve, redis):
    flags = ["--redis", redis.url, "--on-outage", "deny"]
    one, other = (serve(rule("ip", "3/day"), *flags, "--redis-deadline", "10s") for _ in range(2))
    assert "".join(server.letter(**IP) for server in [one, other, one, other]) == "AAAD"
    assert remaining(other.ask(refund(1, **IP))) == (OK, 1)
    assert other.letter(**IP) + one.letter(**IP) == "AD"

    hasty = serve(rule("ip", "3/day"), *flags)
    redis.send_signal(signal.SIGSTOP)
    response = hasty.ask(descriptor(remote_address="203.0.113.8"))
    assert (response.overall_code, headers(response)["weirgate-reason"]) == (OVER_LIMIT, "unavailable")
    assert hasty.ask(refund(1, **IP)).overall_code == OK


def test_grpcurl(serve, tmp_path):
    server = serve(rule("ip", "1/hour"))
    files = {}

    def add(file):
        if file.name not in files:
            for dependency in file.dependencies:
                add(dependency)
            files[file.name] = file.serialized_pb

    add(rls_pb2.DESCRIPTOR)
    add(health_pb2.DESCRIPTOR)
    protos = FileDescriptorSet()
    for file in files.values():
        protos.file.add().ParseFromString(file)
    (tmp_path / "protos").write_bytes(protos.SerializeToString())

    def call(method, request):
        command = ["grpcurl", "-plaintext", "-protoset", tmp_path / "protos", "-d", json.dumps(request)]
        return json.loads(subprocess.check_output([*command, f"127.0.0.1:{server.grpc_port}", method]))

    request = {"domain": "d", "descriptors": [{"entries": [{"key": "remote_address", "value": "203.0.113.7"}]}]}
    first, second = (call(f"{SERVICE}/ShouldRateLimit", request) for _ in range(2))
    assert (first["overall_code"], second["overall_code"]) == ("OK", "OVER_LIMIT")
    assert second["statuses"][0]["current_limit"] == {"name": "r", "requests_per_unit": 1, "unit": "HOUR"}
    assert "retry-after" in [header["key"] for header in second["response_headers_to_add"]]
    assert call("grpc.health.v1.Health/Check", {}) == {"status": "SERVING"}
