"""The shipped Envoy and Istio configs: against Envoy's protos, and in Envoy itself where there is one."""

import base64
import hashlib
import hmac
import importlib
import json
import re
import shutil
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml
from envoy.config.bootstrap.v3.bootstrap_pb2 import Bootstrap
from envoy.config.route.v3.route_components_pb2 import VirtualHost
from envoy.extensions.filters.network.http_connection_manager.v3.http_connection_manager_pb2 import HttpFilter
from google.protobuf import descriptor_pool, json_format, message_factory
from google.protobuf.message import Message
from harness import OK, OVER_LIMIT, PATIENCE, ROOT, descriptor, eventually, free_port, http, listens, rule
from validate import validate_pb2

# The types that the configs name in "@type" have to be loaded before they can be parsed.
for module in [
    "filters.http.header_to_metadata.v3.header_to_metadata_pb2",
    "filters.http.jwt_authn.v3.config_pb2",
    "filters.http.ratelimit.v3.rate_limit_pb2",
    "filters.http.router.v3.router_pb2",
    "upstreams.http.v3.http_protocol_options_pb2",
]:
    importlib.import_module(f"envoy.extensions.{module}")

ENVOY = (ROOT / "deploy/envoy.yaml").read_text()
TOKENS = (ROOT / "deploy/envoy-tokens.yaml").read_text()
ISTIO = list(yaml.safe_load_all((ROOT / "deploy/istio.yaml").read_text()))
PLANS = rule("user", "1/hour", "plans = { pro = '2/hour' }", name="user")


def unpack(packed):
    described = descriptor_pool.Default().FindMessageTypeByName(packed.TypeName())
    return message_factory.GetMessageClass(described).FromString(packed.value)


def check(message):
    """No field is deprecated, and none is missing that Envoy's validation rules require."""
    if message.DESCRIPTOR.full_name == "google.protobuf.Any":
        message = unpack(message)
    for choice in message.DESCRIPTOR.oneofs:
        if choice.GetOptions().Extensions[validate_pb2.required]:
            assert message.WhichOneof(choice.name), f"{choice.full_name} is required"
    present = dict(message.ListFields())
    for field in message.DESCRIPTOR.fields:
        rules = field.GetOptions().Extensions[validate_pb2.rules]
        required = rules.message.required or rules.duration.required or rules.string.min_len or rules.repeated.min_items
        if required and not field.containing_oneof:
            assert field in present, f"{field.full_name} is required"
    for field, value in present.items():
        assert not field.GetOptions().deprecated, f"{field.full_name} is deprecated"
        if field.message_type:
            is_map = field.message_type.GetOptions().map_entry
            children = value.values() if is_map else [value] if isinstance(value, Message) else value
            for child in children:
                check(child)


def parse(value, kind):
    """An unknown field or type, or a value of the wrong type, is an error."""
    message = json_format.ParseDict(value, kind())
    check(message)
    return message


def envoy_form(text=ENVOY):
    """The rate-limit filter's settings and the virtual host."""
    resources = parse(yaml.safe_load(text), Bootstrap).static_resources
    manager = unpack(resources.listeners[0].filter_chains[0].filters[0].typed_config)
    assert [each.name.split(".")[-1] for each in manager.http_filters] == ["jwt_authn", "ratelimit", "router"]
    assert manager.use_remote_address.value
    settings = unpack(manager.http_filters[1].typed_config)
    clusters = {cluster.name: cluster for cluster in resources.clusters}
    cluster = clusters[settings.rate_limit_service.grpc_service.envoy_grpc.cluster_name]
    (protocol,) = cluster.typed_extension_protocol_options.values()
    assert unpack(protocol).explicit_http_config.HasField("http2_protocol_options")
    return settings, manager.route_config.virtual_hosts[0]


def istio_form():
    patches = {each["applyTo"]: each["patch"]["value"] for each in ISTIO[0]["spec"]["configPatches"]}
    assert list(patches) == ["HTTP_FILTER", "VIRTUAL_HOST"]
    # The patch is merged into a host that already has these.
    host = {"name": "app", "domains": ["*"], **patches["VIRTUAL_HOST"]}
    return unpack(parse(patches["HTTP_FILTER"], HttpFilter).typed_config), parse(host, VirtualHost)


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("failure_mode_deny", "fail_mode_deny", "fail_mode_deny"),
        ("timeout: 1s\n                      #", "timeout: 20ms\n                      #", "20ms"),
        ("domain: weirgate", "stage: 0", "domain is required"),
        ("- metadata:", "- dynamic_metadata:", "deprecated"),
    ],
)
def test_a_mistake_is_found(right, wrong, complaint):
    with pytest.raises((json_format.ParseError, AssertionError), match=complaint):
        envoy_form(ENVOY.replace(right, wrong))


def test_the_two_forms_agree():
    (ours, our_host), (theirs, their_host) = envoy_form(), istio_form()
    assert our_host.rate_limits == their_host.rate_limits
    for settings in (ours, theirs):
        settings.rate_limit_service.ClearField("grpc_service")
    assert ours == theirs
    assert ours.enable_x_ratelimit_headers


def test_the_application_is_not_told_the_claims_that_the_shipped_policy_would_believe():
    user, plan = re.findall(r'_header = "(.*)"', (ROOT / "deploy/policy.toml").read_text())
    assert envoy_form()[1].request_headers_to_remove == [user, plan]


def test_istios_filter_selects_the_gateway_of_istioctl_and_that_of_helm():
    assert [each["spec"]["workloadSelector"]["labels"] for each in ISTIO] == [
        {"istio": "ingressgateway"},
        {"istio": "ingress"},
    ]
    assert {each["metadata"]["namespace"] for each in ISTIO} == {"istio-system"}, "only that reaches other namespaces"
    assert ISTIO[0]["metadata"]["name"] != ISTIO[1]["metadata"]["name"]
    assert ISTIO[0]["spec"]["configPatches"] == ISTIO[1]["spec"]["configPatches"]


def test_the_counter_of_the_alert_on_unchecked_requests_can_be_scraped():
    admin = parse(yaml.safe_load(ENVOY), Bootstrap).admin.address.socket_address
    assert (admin.address, admin.port_value) == ("127.0.0.1", 9901)
    patch = yaml.safe_load((ROOT / "deploy/istio-gateway.yaml").read_text())
    (suffix,) = patch["spec"]["template"]["metadata"]["annotations"].values()
    assert f"increase(envoy_cluster_{suffix.replace('.', '_')}[" in (ROOT / "deploy/alerts.yml").read_text()


def entry(action, sent, claims):
    """The key and the value that an action takes from a request."""
    kind = action.WhichOneof("action_specifier")
    if kind == "remote_address":
        return "remote_address", "203.0.113.7"
    if kind == "generic_key":
        return action.generic_key.descriptor_key, action.generic_key.descriptor_value
    if kind == "request_headers":
        assert action.request_headers.descriptor_key not in ("user", "plan", "remote_address", "unit", "used")
        sent = {":method": "GET", ":path": "/", **sent}
        return action.request_headers.descriptor_key, sent.get(action.request_headers.header_name)
    source = action.metadata.metadata_key
    payload, claim = (segment.key for segment in source.path)
    assert (source.key, payload) == ("envoy.filters.http.jwt_authn", "payload")
    return action.metadata.descriptor_key, claims.get(claim)


def descriptors(limits, sent, claims, formats=None):
    """Those of a request or, given what `formats` stand for, of its end. One that lacks a value is left out."""
    made = []
    for limit in limits:
        entries = dict(entry(action, sent, claims) for action in limit.actions)
        hits = (formats or {}).get(limit.hits_addend.format)
        is_whole = all(entries.values()) and (hits is not None or not limit.HasField("hits_addend"))
        if is_whole and limit.apply_on_stream_done == (formats is not None):
            made.append(descriptor(hits, **entries))
    return made


@pytest.mark.parametrize("form", [envoy_form, istio_form])
def test_its_descriptors_reach_every_kind_of_rule(form, serve):
    login = rule("ip", "1/hour", "methods = ['POST']\npaths = ['/login']", name="login")
    login += rule("ip", "1/hour", "methods = ['DELETE']", name="delete")
    server = serve(PLANS + login + rule("header:x-api-key", "1/hour", name="key"))
    limits = form()[1].rate_limits

    def thrice(sent, claims):
        codes = [server.ask(*descriptors(limits, sent, claims)).overall_code for _ in range(3)]
        return "".join({OK: "A", OVER_LIMIT: "D"}[code] for code in codes)

    assert thrice({}, {}) == "AAA"
    assert thrice({":method": "POST", ":path": "/login?next=1"}, {}) == "ADD"
    assert thrice({":method": "POST", "x-http-method-override": "DELETE"}, {}) == "ADD"
    assert thrice({"x-api-key": "k"}, {}) == "ADD"
    assert thrice({}, {"sub": "alice"}) == "ADD"
    assert thrice({}, {"sub": "bob", "plan": "pro"}) == "AAD"


def test_the_config_for_tokens_charges_what_each_response_used(serve):
    def manager(config):
        return config["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"]

    config, plain = yaml.safe_load(TOKENS), yaml.safe_load(ENVOY)
    parsed = unpack(parse(config, Bootstrap).static_resources.listeners[0].filter_chains[0].filters[0].typed_config)
    limits = unpack(parsed.route_config.virtual_hosts[0].typed_per_filter_config[parsed.http_filters[1].name])
    limits, stored = limits.rate_limits, unpack(parsed.http_filters[2].typed_config).response_rules[0].on_header_present

    # All the rest is envoy.yaml.
    host = manager(config)["route_config"]["virtual_hosts"][0]
    (own,) = host.pop("typed_per_filter_config").values()
    host["rate_limits"] = [each for each in own["rate_limits"] if "apply_on_stream_done" not in each]
    del manager(config)["http_filters"][2]
    assert config == plain

    tokens = rule("user", "1000/hour", "unit = 'tokens'\npaths = ['/chat']\nplans = { pro = '2000/hour' }", name="t")
    server = serve(tokens + rule("ip", "100/hour"))

    def request(used, **claims):
        code = server.ask(*descriptors(limits, {":path": "/chat"}, claims)).overall_code
        count = {f"%DYNAMIC_METADATA({stored.metadata_namespace}:{stored.key})%": used if code == OK else None}
        if report := descriptors(limits, {":path": "/chat"}, claims, count):
            assert server.ask(*report).overall_code == OK
        return {OK: "A", OVER_LIMIT: "D"}[code]

    assert "".join(request(1200, sub="alice") for _ in range(3)) == "ADD"
    assert "".join(request(1200, sub="bob", plan="pro") for _ in range(3)) == "AAD"
    assert request(None, sub="carol") == "A"
    assert server.outcome("allowed") == 4


def encode(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def bearer(secret, **claims):
    parts = [{"alg": "HS256", "typ": "JWT"}, {"iss": "https://auth.example.com", **claims}]
    signed = ".".join(encode(json.dumps(part).encode()) for part in parts)
    return {"Authorization": f"Bearer {signed}.{encode(hmac.digest(secret, signed.encode(), hashlib.sha256))}"}


class Application(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(204)
        self.end_headers()


@pytest.mark.skipif(not shutil.which("envoy"), reason="NOT RUN: the end-to-end test needs `envoy` on PATH")
def test_through_envoy(serve, run, tmp_path, request):
    server = serve(PLANS + rule("ip", "1/hour", "paths = ['/once']"))
    application = ThreadingHTTPServer(("127.0.0.1", 0), Application)
    threading.Thread(target=application.serve_forever, daemon=True).start()
    request.addfinalizer(application.shutdown)

    secret, port, keys, config = b"s" * 32, free_port(), tmp_path / "jwks.json", tmp_path / "envoy.yaml"
    keys.write_text(json.dumps({"keys": [{"kty": "oct", "alg": "HS256", "k": encode(secret)}]}))
    config.write_text(
        ENVOY.replace("0.0.0.0, port_value: 8000 ", f"127.0.0.1, port_value: {port} ")
        .replace("port_value: 9901 ", f"port_value: {free_port()} ")
        .replace("port_value: 8081 ", f"port_value: {server.grpc_port} ")
        .replace("port_value: 3000 ", f"port_value: {application.server_port} ")
        .replace("/etc/envoy/jwks.json", str(keys))
    )
    envoy, log = run("envoy", "-c", config, "--disable-hot-restart", "--concurrency", 1)
    eventually("Envoy listens", lambda: envoy.poll() is not None or listens(port))
    assert envoy.poll() is None, log.read_text()

    def get(path, sent):
        try:
            return http.open(urllib.request.Request(f"http://127.0.0.1:{port}{path}", headers=sent), timeout=PATIENCE)
        except urllib.error.HTTPError as error:
            return error

    first, second = (get("/once", {"X-Forwarded-For": forged}) for forged in ["192.0.2.1", "192.0.2.2"])
    assert (first.status, second.status) == (204, 429)
    assert 3500 < int(second.headers["Retry-After"]) <= 3600
    for sent, statuses in [
        ({**bearer(secret, sub="alice"), "X-Plan": "pro", "Plan": "pro"}, [204, 429, 429]),
        (bearer(secret, sub="bob", plan="pro"), [204, 204, 429]),
        ({**bearer(b"w" * 32, sub="alice"), "X-User-Id": "alice", "User": "alice"}, [204, 204, 204]),
    ]:
        assert [get("/", sent).status for _ in statuses] == statuses
