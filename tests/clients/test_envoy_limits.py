"""The limits of size, time and memory on the gRPC port, through a client that sends each frame itself."""

import contextlib
import re
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h2.connection
import h2.events
import h2.settings
import pytest
from envoy.service.ratelimit.v3.rls_pb2 import RateLimitRequest, RateLimitResponse
from harness import OK, OVER_LIMIT, PATIENCE, SERVICE, descriptor, eventually, headers, rule

IP = {"remote_address": "203.0.113.7"}
METHOD = f"/{SERVICE}/ShouldRateLimit"


def framed(*descriptors):
    message = RateLimitRequest(descriptors=descriptors).SerializeToString()
    return b"\0" + len(message).to_bytes(4, "big") + message


CALL = framed(descriptor(**IP))


class Connection:
    def __init__(self, server, window=65_535):
        self.socket = socket.create_connection(("127.0.0.1", server.grpc_port), PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.h2, self.data, self.status, self.ended = h2.connection.H2Connection(), {}, {}, set()
        self.h2.initiate_connection()
        self.h2.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: window})

    def pump(self):
        self.socket.sendall(self.h2.data_to_send())
        received = self.socket.recv(65_536)
        if not received:
            raise ConnectionResetError
        for event in self.h2.receive_data(received):
            if isinstance(event, h2.events.DataReceived):
                self.data[event.stream_id] = self.data.get(event.stream_id, b"") + event.data
                self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, (h2.events.ResponseReceived, h2.events.TrailersReceived)):
                self.status[event.stream_id] = dict(event.headers).get(b"grpc-status")
            elif isinstance(event, (h2.events.StreamEnded, h2.events.StreamReset)):
                self.ended.add(event.stream_id)
            elif isinstance(event, h2.events.ConnectionTerminated):
                raise ConnectionResetError

    def start(self, data=CALL, end=True, path=METHOD, **sent):
        stream = self.h2.get_next_available_stream_id()
        head = {":method": "POST", ":scheme": "http", ":authority": "a", ":path": path, "te": "trailers"}
        self.h2.send_headers(stream, {**head, "content-type": "application/grpc", **sent}.items())
        while data and stream not in self.ended:
            if room := min(self.h2.local_flow_control_window(stream), 16_384):
                self.h2.send_data(stream, data[:room], end_stream=end and room >= len(data))
                data = data[room:]
            else:
                self.pump()
        self.socket.sendall(self.h2.data_to_send())
        return stream

    def answer(self, stream):
        while stream not in self.ended:
            self.pump()
        return RateLimitResponse.FromString(self.data[stream][5:]) if self.status[stream] == b"0" else None

    def ask(self, *arguments, **keywords):
        return self.answer(self.start(*arguments, **keywords))


def await_close(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(65_536):
            pass


@pytest.mark.parametrize("size", [17_000, 60 << 10, 250 << 10])
def test_a_clients_trace_headers_do_not_cost_the_verdict(serve, size):
    connection = Connection(serve(rule("ip", "1/day")))
    # h2 takes seconds to apply Huffman's code to that much.
    encode = connection.h2.encoder.encode
    connection.h2.encoder.encode = lambda fields: encode(fields, huffman=False)
    assert [connection.ask(tracestate="a" * size).overall_code for _ in range(2)] == [OK, OVER_LIMIT]


def test_time_limits_close_all_but_a_connection_that_has_asked(serve):
    server = serve(rule("ip", "9/day"), "--max-connections", 20)
    envoy, deaf, greeting, unfinished = Connection(server), Connection(server, 0), *map(Connection, [server] * 2)
    assert envoy.ask().overall_code == OK
    stalled = envoy.start(CALL[:9], end=False)
    deaf.start()
    greeting.pump()
    unfinished.start(b"\0", end=False, path="/grpc.health.v1.Health/Check")
    silent = [socket.create_connection(("127.0.0.1", server.grpc_port), PATIENCE) for _ in range(16)]

    for connection in [*silent, greeting.socket, unfinished.socket, deaf.socket]:
        await_close(connection)
    assert (envoy.answer(stalled), envoy.status[stalled]) == (None, b"4")
    assert envoy.ask().overall_code == OK
    assert server.refused("stalled") >= 2


@pytest.mark.skipif(sys.platform != "linux", reason="NOT RUN: it reads /proc")
@pytest.mark.parametrize(
    ("connections", "calls", "data", "end", "mebibytes"),
    [
        (1, 1000, b"\0\0\4\0\0" + bytes(250_000), False, 16),
        (1, 200, b"\0\0\4\0\0" + b"\x12\0" * 131_072, True, 32),
        (1, 1000, framed(descriptor(**IP), *[descriptor()] * 2000), True, 16),
        (24, 40, b"\0\0\4\0\0" + bytes(250_000), False, 128),
    ],
    ids=["unfinished calls", "huge calls, unread", "many descriptors, unread", "many connections"],
)
def test_memory_is_bounded_and_a_neighbour_is_served(serve, connections, calls, data, end, mebibytes):
    server = serve(rule("ip", "9/day"), "--workers", 2, wrapper=["prlimit", f"--data={192 << 20}"])

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) >> 10

    def crowd(connection):
        # The server closes a connection that has not taken its answers in time.
        with contextlib.suppress(ConnectionError):
            for _ in range(calls):
                connection.start(data, end)
        return connection

    assert server.letter(remote_address="203.0.113.8") == "A"
    before = peak()
    with ThreadPoolExecutor(connections) as threads:
        kept = list(threads.map(lambda _: crowd(Connection(server, window=0)), range(connections)))
    assert server.letter(remote_address="203.0.113.8") == "A"
    assert server.refused("overloaded") + server.refused("too_large") > 0
    print(f"{len(kept)} connections added {peak() - before} MiB")
    assert peak() - before <= mebibytes


def test_a_call_that_finds_no_memory_is_denied_and_the_memory_comes_back(serve):
    connection = Connection(serve(rule("ip", "900/day")))
    large = framed(descriptor(**IP, path="/" * 60_000))
    for _ in range(2):
        streams = [connection.start(large[:-1], end=False) for _ in range(100)]
        # Once this is answered, the server has read all that came before.
        assert connection.ask().overall_code == OK
        for stream in set(streams) - connection.ended:
            connection.h2.send_data(stream, large[-1:], end_stream=True)
        reasons = [headers(connection.answer(stream)).get("weirgate-reason") for stream in streams]
        assert (set(reasons), reasons.count(None) > 50) == ({None, "overloaded"}, True)


def test_envoy_waits_for_redis_by_its_own_timeout_and_http_by_the_deadline(serve, redis):
    server = serve(rule("ip", "9/day"), "--redis", redis.url, "--on-outage", "deny", "--redis-deadline", "50s")
    connection = Connection(server)
    assert connection.ask().overall_code == OK
    redis.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as thread:
        over_http = thread.submit(server.post, "/v1/check", ip="203.0.113.7")
        patient, cancelled = (connection.start(**{"grpc-timeout": "2M"}) for _ in range(2))
        start = time.monotonic()
        assert headers(connection.ask(**{"grpc-timeout": "20m"}))["weirgate-reason"] == "unavailable"
        assert time.monotonic() - start < 40

        # Envoy gives up on a slow call and admits its request, so that must show in the metrics.
        connection.h2.reset_stream(cancelled)
        connection.socket.sendall(connection.h2.data_to_send())
        eventually("a cancelled call is counted", lambda: server.refused("abandoned") == 1)

        redis.send_signal(signal.SIGCONT)
        assert (over_http.result()["allowed"], connection.answer(patient).overall_code) == (True, OK)
