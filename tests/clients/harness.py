"""A running `weirgate serve`, and calls to it through grpcio with Envoy's own protos."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import grpc
from envoy.extensions.common.ratelimit.v3.ratelimit_pb2 import RateLimitDescriptor
from envoy.service.ratelimit.v3.rls_pb2 import RateLimitRequest, RateLimitResponse

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug" / "weirgate"
SERVICE = "envoy.service.ratelimit.v3.RateLimitService"
OK, OVER_LIMIT = RateLimitResponse.OK, RateLimitResponse.OVER_LIMIT

# Seconds to wait for what must happen. Only a failing test waits this long.
PATIENCE = 60

# A proxy named in the environment must not get requests that are meant for loopback.
http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(what, done):
    deadline = time.monotonic() + PATIENCE
    while not done():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.01)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def rule(by, limit, rest="", name="r"):
    return f"[[rule]]\nname = '{name}'\nby = ['{by}']\nlimit = '{limit}'\nmax_keys = 1000\n{rest}\n"


def descriptor(hits=None, **entries):
    made = RateLimitDescriptor(entries=[{"key": key, "value": value} for key, value in entries.items()])
    if hits is not None:
        made.hits_addend.value = hits
    return made


def field(number, payload):
    """One length-delimited protobuf field, for what the generated classes refuse to encode."""
    length, prefix = len(payload), bytearray([number << 3 | 2])
    while length > 127:
        prefix.append(length & 127 | 128)
        length >>= 7
    return bytes(prefix) + bytes([length]) + payload


def refund(hits, **entries):
    """A descriptor with `is_negative_hits`, field 4, which the published Python protos lack."""
    made = descriptor(hits, **entries)
    made.MergeFromString(bytes([4 << 3, 1]))
    return made


def headers(response):
    return {header.key: header.value for header in response.response_headers_to_add}


class Server:
    def __init__(self, process, log, port, grpc_port):
        self.process, self.log, self.port, self.grpc_port = process, log, port, grpc_port
        self.channel = grpc.insecure_channel(f"127.0.0.1:{grpc_port}", [("grpc.enable_http_proxy", 0)])

    def send(self, message):
        """Sends bytes as they are."""
        call = self.channel.unary_unary(f"/{SERVICE}/ShouldRateLimit", None, RateLimitResponse.FromString)
        return call(message, timeout=PATIENCE)

    def ask(self, *descriptors, hits=0):
        return self.send(RateLimitRequest(domain="any", descriptors=descriptors, hits_addend=hits).SerializeToString())

    def letter(self, **entries):
        """A or D, for one descriptor an attribute, as the shipped configs send them."""
        response = self.ask(*(descriptor(**{key: value}) for key, value in entries.items()))
        return {OK: "A", OVER_LIMIT: "D"}[response.overall_code]

    def get(self, route, **sent):
        return http.open(urllib.request.Request(f"http://127.0.0.1:{self.port}{route}", headers=sent), timeout=PATIENCE)

    def post(self, route, **fields):
        return json.load(http.open(f"http://127.0.0.1:{self.port}{route}", json.dumps(fields).encode(), PATIENCE))

    def metric(self, series):
        lines = self.get("/metrics").read().decode().splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(series + " "))

    def refused(self, cause):
        return self.metric(f'weirgate_refused_total{{cause="{cause}"}}')

    def outcome(self, name, rule="r"):
        return self.metric(f'weirgate_requests_total{{rule="{rule}",outcome="{name}"}}')


def spawn(command, log):
    with log.open("w") as output:
        return subprocess.Popen([str(part) for part in command], stdin=subprocess.DEVNULL, stdout=output, stderr=output)
