"""Fixtures that start processes, and kill them when the test ends."""

import pytest
from harness import BINARY, Server, eventually, free_port, listens, spawn


@pytest.fixture
def run(tmp_path):
    """Starts a program, and gives it with the file of its output."""
    started = []

    def start(*command):
        log = tmp_path / f"{len(started)}.log"
        started.append((spawn(command, log), log))
        return started[-1]

    yield start
    for process, log in started:
        process.kill()
        process.wait()
        print(log.read_text())


@pytest.fixture
def redis(run):
    """The process of a Redis, with its `url`."""
    port = free_port()
    process, _ = run("redis-server", "--port", port, "--bind", "127.0.0.1", "--save", "")
    eventually("Redis listens", lambda: listens(port))
    process.url = f"redis://127.0.0.1:{port}"
    return process


@pytest.fixture
def serve(run, tmp_path):
    """Starts `weirgate serve` with a policy's text and further flags."""
    servers = []

    def start(policy, *flags, wrapper=()):
        file = tmp_path / f"{len(servers)}.toml"
        file.write_text(policy)
        port, grpc_port = free_port(), free_port()
        listen = ["--listen", f"127.0.0.1:{port}", "--grpc-listen", f"127.0.0.1:{grpc_port}"]
        process, log = run(*wrapper, BINARY, "serve", "--policy", file, *listen, *flags)
        eventually("weirgate listens", lambda: process.poll() is not None or "listening" in log.read_text())
        assert process.poll() is None, log.read_text()
        servers.append(Server(process, log, port, grpc_port))
        return servers[-1]

    yield start
    for server in servers:
        server.channel.close()
