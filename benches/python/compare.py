"""A check and a request through weirgate and other Python limiters, in interleaved rounds on one thread.

Every call is admitted. A contestant is a function that makes some calls, and gives the seconds that each took.
"""

import asyncio
import logging
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version

import limits
import limits.aio.strategies
import pyrate_limiter as pyrate
import slowapi
import slowapi.middleware
import slowapi.util
import weirgate
from fastapi import FastAPI

ROUNDS = 15
LIMIT = "1000000/hour"
KEYS = [f"user-{number}" for number in range(1000)]
# The rivals' cheapest strategy comes first.
STRATEGIES = {
    "fixed window": limits.strategies.FixedWindowRateLimiter,
    "sliding window": limits.strategies.SlidingWindowCounterRateLimiter,
}


def timed(loop, calls):
    keys = (KEYS * (calls // len(KEYS) + 1))[:calls]

    def run():
        began = time.perf_counter()
        loop(keys)
        return (time.perf_counter() - began) / calls

    return run


def ours(calls=200_000, **settings):
    limiter = weirgate.Limiter(LIMIT, **settings)

    def loop(keys):
        for key in keys:
            assert limiter.check(key)

    return timed(loop, calls)


def our_policy(calls, **store):
    policy = weirgate.Policy(text=f"rule = [{{ name = 'r', by = ['user'], limit = '{LIMIT}' }}]", **store)

    def loop(keys):
        for key in keys:
            assert policy.check(user=key)

    return timed(loop, calls)


def awaited(check):
    async def loop(keys):
        for key in keys:
            assert await check(key)

    runner = asyncio.new_event_loop()
    return timed(lambda keys: runner.run_until_complete(loop(keys)), 1000)


def with_limits_async(url):
    storage = limits.storage.storage_from_string(f"async+{url}", implementation="redispy")
    return awaited(partial(limits.aio.strategies.FixedWindowRateLimiter(storage).hit, limits.parse(LIMIT)))


def with_limits(strategy, url, calls):
    limiter, item = strategy(limits.storage.storage_from_string(url)), limits.parse(LIMIT)

    def loop(keys):
        for key in keys:
            assert limiter.hit(item, key)

    return timed(loop, calls)


def with_pyrate():
    limiter = pyrate.Limiter(pyrate.MultiprocessBucket.init([pyrate.Rate(1_000_000, pyrate.Duration.HOUR)]))

    def loop(keys):
        for key in keys:
            assert limiter.try_acquire(key, blocking=False)

    return timed(loop, 200)


def requests(protect):
    """Calls a FastAPI application as a server would, with no socket."""
    app = FastAPI()

    @app.get("/")
    async def index():
        return "hello"

    protect(app)
    headers = [(b"host", b"example.com"), (b"user-agent", b"bench"), (b"accept", b"*/*"), (b"accept-encoding", b"gzip")]
    scope = {"type": "http", "method": "GET", "path": "/", "query_string": b"", "headers": headers}
    clients = [(f"10.0.{number // 256}.{number % 256}", 1) for number in range(len(KEYS))]

    async def receive():
        return {"type": "http.request"}

    async def send(message):
        if message["type"] == "http.response.start":
            assert message["status"] == 200
            assert (protect is unprotected) != (b"x-ratelimit-limit" in dict(message["headers"]))

    async def loop():
        for client in clients:
            await app({**scope, "client": client}, receive, send)

    return timed(lambda _: asyncio.run(loop()), len(clients))


def unprotected(app):
    pass


def our_middleware(state):
    policy = weirgate.Policy(text=f"rule = [{{ name = 'r', by = ['ip'], limit = '{LIMIT}' }}]", state=state)
    return lambda app: app.add_middleware(weirgate.asgi.RateLimitMiddleware, policy=policy)


def with_slowapi(middleware, url):
    def protect(app):
        key = slowapi.util.get_remote_address
        app.state.limiter = slowapi.Limiter(key, default_limits=[LIMIT], headers_enabled=True, storage_uri=url)
        app.add_middleware(middleware)

    return protect


@contextmanager
def redis(directory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE) as server:
        try:
            next(line for line in server.stdout if b"Ready to accept" in line)
            yield f"redis://127.0.0.1:{port}"
        finally:
            # The limiters outlive it, and would report its end.
            logging.disable()
            server.terminate()


def interleave(contestants):
    rounds = []
    for _ in range(1 + ROUNDS):
        rounds.append({})
        for name, run in contestants.items():
            rounds[-1][name] = run()
            # limits expires its keys on a timer's thread, which must not slow the next contestant.
            time.sleep(0.03)
    return rounds[1:]


def report(rounds, base):
    """The median time, and the median and range of each round's ratio to `base`."""
    for name in rounds[0]:
        ratios = [times[name] / times[base] for times in rounds]
        median = statistics.median(times[name] for times in rounds)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name:46} {median * 1e6:9.3f} µs {statistics.median(ratios):8.2f} times ({spread})")


def main():
    print(sys.version.split()[0], *(f"{name} {version(name)}" for name in ("limits", "pyrate-limiter", "slowapi")))
    with tempfile.TemporaryDirectory() as directory, redis(directory) as url:
        checks = {
            "weirgate, on a path": ours(path=f"{directory}/limits"),
            "weirgate, in memory": ours(),
            "weirgate, a policy on a directory": our_policy(50_000, state=f"{directory}/policy"),
            **{
                f"limits in memory, {name}": with_limits(kind, "memory://", 20_000) for name, kind in STRATEGIES.items()
            },
            "pyrate-limiter, multi-process": with_pyrate(),
        }
        print("\nOne check")
        report(interleave(checks), "weirgate, on a path")

        # An outage answer would be quicker than a real one.
        store = {"redis": url, "on_outage": "deny", "deadline": 5}
        checks = {
            "weirgate": ours(1000, name="blocking", **store),
            "weirgate, a policy": our_policy(1000, **store),
            **{f"limits, {name}": with_limits(kind, url, 1000) for name, kind in STRATEGIES.items()},
            "weirgate, async": awaited(weirgate.Limiter(LIMIT, name="async", **store).check_async),
            "limits, async, fixed window": with_limits_async(url),
        }
        print("\nOne check on Redis")
        report(interleave(checks), "weirgate")

        plain, lean = slowapi.middleware.SlowAPIMiddleware, slowapi.middleware.SlowAPIASGIMiddleware
        protections = {
            "bare": unprotected,
            "weirgate, on a directory": our_middleware(f"{directory}/middleware"),
            "SlowAPIASGIMiddleware, in memory": with_slowapi(lean, "memory://"),
            "SlowAPIMiddleware, in memory": with_slowapi(plain, "memory://"),
            "SlowAPIASGIMiddleware, on Redis": with_slowapi(lean, url),
        }
        rounds = interleave({name: requests(protect) for name, protect in protections.items()})
        bare = [times.pop("bare") for times in rounds]
        print(f"\nAdded to a FastAPI request of {statistics.median(bare) * 1e6:.1f} µs")
        added = [{name: took - own for name, took in times.items()} for times, own in zip(rounds, bare)]
        report(added, "weirgate, on a directory")


if __name__ == "__main__":
    main()
