import logging
import shutil
import signal
import subprocess
import tempfile

import pytest
from support import free_port

STOPPED = set()
"""A policy that outlives its test goes on to report the end of that test's Redis."""
logging.getLogger("weirgate").addFilter(lambda line: not any(address in line.getMessage() for address in STOPPED))


class Redis:
    def __init__(self, directory):
        self.directory, self.port = directory, free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        assert shutil.which("redis-server"), "these tests need redis-server"
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen(command, cwd=self.directory, stdout=subprocess.PIPE)
        next(line for line in self.process.stdout if b"Ready to accept" in line)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def kill(self):
        self.process.kill()
        self.process.communicate()

    @property
    def settings(self):
        """A loaded machine must not look like an outage."""
        return {"redis": self.url, "deadline": 30}


@pytest.fixture
def redis(tmp_path):
    server = Redis(tmp_path)
    STOPPED.discard(f":{server.port}")
    yield server
    STOPPED.add(f":{server.port}")
    if server.process.returncode is None:
        server.kill()


@pytest.fixture(params=["memory", "files", "redis"])
def store(request, tmp_path):
    """The keywords that put a policy on each store."""
    if request.param == "redis":
        return request.getfixturevalue("redis").settings
    return {"state": tmp_path / "state"} if request.param == "files" else {}


@pytest.fixture(params=["files", "redis"])
def shared_store(request, tmp_path):
    return request.getfixturevalue("redis").settings if request.param == "redis" else {"state": str(tmp_path / "state")}


@pytest.fixture(autouse=True)
def own_temporary_directory(tmp_path_factory, monkeypatch):
    """So that each test has default directories of its own."""
    directory = tmp_path_factory.mktemp("tmp")
    monkeypatch.setenv("TMPDIR", str(directory))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return directory
