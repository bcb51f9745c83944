import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

PATIENCE = 120
LOGIN = """
[[rule]]
name = "login"
by = ["user", "ip"]
limit = "5/15min"
count_status = [401]
reset_status = [200]
lockout = "1h"
"""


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
def running(command, directory, port, stderr=None, **variables):
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), **variables}
    process = subprocess.Popen(command, cwd=directory, env=environment, stderr=stderr, start_new_session=True)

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


def python(program, **values):
    """Starts `program` with `values` as its variables, and with pipes to its input and output."""
    start = "".join(f"{name} = {value!r}\n" for name, value in values.items())
    command = [sys.executable, "-uc", start + textwrap.dedent(program)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def result_of(process):
    """The JSON that a process prints before it ends."""
    try:
        output = process.communicate(timeout=PATIENCE)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return json.loads(output)


def start_together(processes):
    """Each has `print(); input()` where it is ready."""
    for process in processes:
        assert process.stdout.readline() == "\n"
    for process in processes:
        print(file=process.stdin, flush=True)
