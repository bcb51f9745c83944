"""A limiter and a policy on a real Redis, and the async twins on every store."""

import asyncio
import json
import os
import signal
import threading
import time

import pytest
from support import free_port, python, result_of, running, send, wait_until

import weirgate
from weirgate import Limiter, ManualClock, Policy

RULES = """
rule = [
    { name = 'calls', by = ['user'], limit = '3/day' },
    { name = 'tokens', by = ['user'], limit = '100/day', unit = 'tokens' },
]
"""


@pytest.fixture(params=["blocking", "async"])
def call(request):
    """Calls a verb, or its twin."""
    if request.param == "blocking":
        return lambda target, verb, *arguments, **keywords: getattr(target, verb)(*arguments, **keywords)
    return lambda target, verb, *arguments, **keywords: asyncio.run(
        getattr(target, f"{verb}_async")(*arguments, **keywords)
    )


def test_a_limiters_verbs_on_a_manual_clock(store, call, tmp_path):
    where = {"path": tmp_path / "limits"} if "state" in store else store
    clock = ManualClock()
    limiter = Limiter("10/hour", name="uploads", adjustable=True, clock=clock, **where)
    assert call(limiter, "check", "k", 4).remaining == 6
    assert call(limiter, "charge", "k", 8).overdrawn == 2
    assert call(limiter, "peek", "k").retry_after == 3 * 360
    assert call(limiter, "refund", "k", 3) is None
    clock.advance(360)
    answer, receipt = call(limiter, "check_with_receipt", "k", 2)
    assert (answer.remaining, call(limiter, "check_with_receipt", "k")[1]) == (0, None)
    assert call(limiter, "settle", "k", receipt, 1).remaining == 1
    assert call(limiter, "reset", "k") is None
    assert call(limiter, "check", "k", limit="50/hour").remaining == 49
    assert call(limiter, "wait", "other", 10) is None
    with pytest.raises(weirgate.Denied):
        call(limiter, "wait", "other", max_wait=359)
    threading.Timer(0.1, clock.advance, [360]).start()
    call(limiter, "wait", "other")
    assert clock.now == 720 and call(limiter, "stats")


def test_a_policys_verbs_on_a_manual_clock(store, call):
    clock = ManualClock()
    policy = Policy(text=RULES, clock=clock, **store)
    decision = call(policy, "check", user="al", costs={"tokens": 50})
    assert (decision.headers["x-ratelimit-remaining"], decision.outage) == ("50", False)
    assert call(policy, "settle", user="al", permit=decision.permit, used={"tokens": 100}) is None
    assert call(policy, "peek", user="al").headers["retry-after"] == "864"
    clock.advance(864)
    assert call(policy, "peek", user="al")
    assert call(policy, "reset", user="al", rules=["tokens"]) is None
    assert "kept" in call(policy, "reload", text=RULES.replace("3/day", "9/day"))
    assert [rule.remaining for rule in call(policy, "peek", user="al").rules] == [8, 100]
    assert call(policy, "stats")["calls"]["allowed"] == 1
    series = f'weirgate_requests_total{{worker="{os.getpid()}",rule="calls",outcome="allowed"}} 1\n'
    assert series in call(policy, "metrics")
    assert ("weirgate_redis_up 1\n" in policy.metrics({})) == ("redis" in store)
    with pytest.raises(weirgate.RequestError, match="cals"):
        call(policy, "check", rules=["cals"])
    with pytest.raises(weirgate.ConfigError, match="label"):
        policy.metrics({"worker": 'a"} 1'})


def test_a_lockout_and_places_on_redis(redis):
    lockouts = Limiter(lockout=60, name="lockouts", **redis.settings)
    assert lockouts.check("k") and lockouts.peek("k").retry_after == pytest.approx(60, abs=30)
    places = Limiter(concurrent=1, name="places", **redis.settings)
    _, receipt = places.check_with_receipt("k")
    assert not places.check("k")
    places.settle("k", receipt, 0)
    assert places.check("k")


def test_what_redis_cannot_do_is_refused_by_name(redis, tmp_path):
    limiter = Limiter("1/s", name="n", **redis.settings)
    for words, attempt in {
        "use `wait`": lambda: limiter.reserve("k"),
        "set_limit": lambda: limiter.set_limit("2/s"),
        "receipt": lambda: limiter.settle("k", (1, 1), 0),
        "`name`": lambda: Limiter("1/s", redis=redis.url),
        "not both": lambda: Policy(text=RULES, redis=redis.url, state=tmp_path),
        "outage setting": lambda: Policy(text=RULES, redis=redis.url, on_outage="open"),
        "redis://": lambda: Policy(text=RULES, redis="127.0.0.1"),
    }.items():
        with pytest.raises(weirgate.Error, match=words):
            attempt()
    with pytest.raises(TypeError, match="reddis"):
        Policy(text=RULES, reddis=redis.url)


def test_it_shares_its_keys_with_the_server(redis, tmp_path):
    (tmp_path / "policy.toml").write_text(RULES)
    port, policy = free_port(), Policy(tmp_path / "policy.toml", prefix="shop", **redis.settings)
    flags = f"serve --policy policy.toml --listen 127.0.0.1:{port} --redis {redis.url} --redis-prefix shop"
    with running([os.environ["WEIRGATE_BINARY"], *flags.split(), "--redis-deadline", "30s"], tmp_path, port):
        assert policy.check(user="al", cost=2)
        assert [json.loads(send(port, "/v1/check", {"user": "al"}).body)["allowed"] for _ in "12"] == [True, False]
        assert not policy.check(user="al")


def test_forked_children_and_their_parent_share_exactly_the_limit(redis):
    program = """
        import asyncio, os, sys, threading, weirgate
        limiter = weirgate.Limiter("300/10years", name="n", **settings)
        policy = weirgate.Policy(text="rule = [{ name = 'r', by = [], limit = '1/10years' }]", **settings)
        policy.reload(text="rule = [{ name = 'r', by = [], limit = '300/10years' }]")
        assert len(os.listdir("/proc/self/task")) == 1

        def spend():
            return sum(bool(limiter.check("k")) + bool(asyncio.run(policy.check_async())) for _ in range(100))

        def keep_busy():
            while True:
                limiter.peek("k"), policy.peek()

        threading.Thread(target=keep_busy, daemon=True).start()
        admitted, children = spend(), []
        for _ in range(4):
            if not (child := os.fork()):
                sys.exit(spend())
            children.append(child)
        admitted += spend() + sum(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children)
        assert limiter.stats()["outage_answers"] == 0
        print(admitted)
    """
    assert result_of(python(program, settings=redis.settings)) == 600


def test_a_forked_child_can_go_on_with_its_parents_event_loop(redis):
    program = """
        import asyncio, os, sys, weirgate
        limiter, loop = weirgate.Limiter("30/10years", name="n", **settings), asyncio.new_event_loop()

        def spend():
            return sum(bool(loop.run_until_complete(limiter.check_async("k"))) for _ in range(10))

        admitted = spend()
        if not (child := os.fork()):
            os._exit(spend())
        print(admitted + os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) + spend() + spend())
    """
    assert result_of(python(program, settings=redis.settings)) == 30


@pytest.mark.parametrize("platform", ["linux", "win32"])
def test_the_loops_of_several_threads_get_every_answer_and_leave_no_file_open(redis, platform):
    program = """
        import asyncio, gc, os, types, weirgate
        from concurrent.futures import ThreadPoolExecutor
        weirgate._calls.sys = types.SimpleNamespace(platform=platform)
        limiter = weirgate.Limiter("5000/10years", name="n", cached_keys=0, **settings)

        async def spend():
            return sum(map(bool, await asyncio.gather(*(limiter.check_async("k") for _ in range(300)))))

        gc.disable()
        admitted, files = asyncio.run(spend()), len(os.listdir("/proc/self/fd"))
        with ThreadPoolExecutor(3) as threads:
            admitted += sum(threads.map(lambda _: asyncio.run(spend()), range(18)))
        assert len(os.listdir("/proc/self/fd")) == files
        print(admitted)
    """
    assert result_of(python(program, settings=redis.settings, platform=platform)) == 5000


def test_a_silent_redis_blocks_neither_other_threads_nor_the_loop_nor_ctrl_c(redis):
    limiter, policy = Limiter("9/day", name="n", **redis.settings), Policy(text=RULES, **redis.settings)
    assert limiter.check("k") and policy.check(user="al")
    redis.freeze()

    async def main():
        waiting = [
            asyncio.ensure_future(limiter.check_async("k")),
            asyncio.ensure_future(policy.check_async(user="al")),
        ]
        assert not (await asyncio.wait(waiting, timeout=0.2))[0]

    asyncio.run(main())
    # The timer's thread needs the GIL to send the signal.
    old, began = signal.signal(signal.SIGUSR1, signal.default_int_handler), time.monotonic()
    for blocked in (lambda: limiter.check("k"), lambda: policy.check(user="al"), lambda: limiter.wait("k")):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGUSR1]).start()
            blocked()
    signal.signal(signal.SIGUSR1, old)
    assert time.monotonic() - began < redis.settings["deadline"]


def test_a_dead_redis_is_met_by_the_outage_setting_and_logged(redis, caplog):
    local, allow, deny = (Policy(text=RULES, on_outage=what, **redis.settings) for what in ("local", "allow", "deny"))
    assert local.check(user="al") and allow.peek(user="al") and deny.peek(user="al")
    redis.kill()
    assert [bool(local.check(user="al")) for _ in range(3)] == [True, True, False]
    assert all(allow.check(user="al").outage for _ in range(5)) and allow.check(user="al")
    assert deny.check(user="al").reason == "unavailable"
    with pytest.raises(weirgate.StorageError) as raised:
        local.reset(user="al", rules=["calls"])
    assert raised.value.kind == "unavailable"
    wait_until(lambda: "Redis is failing" in caplog.text)

    born_dead = Limiter("2/day", name="n", outage_share=0.5, **redis.settings)
    assert [bool(born_dead.check("k")) for _ in range(2)] == [True, False]
    redis.start()
    # Checks that the outage setting answers at once must not keep the store from reconnecting.
    deadline = time.monotonic() + 60
    while not deny.check(user="al"):
        assert time.monotonic() < deadline
