"""Waiting for a turn, and pausing, from tasks, threads and processes."""

import asyncio
import time

import pytest
from support import python, result_of, start_together, wait_until

import weirgate
from weirgate import Limiter, ManualClock, Policy

LLM = """
rule = [
    { name = 'calls', by = ['user'], limit = '100/min' },
    { name = 'tokens', by = ['user'], limit = '6000/min', unit = 'tokens' },
    { name = 'places', by = ['user'], concurrent = 1 },
]
"""


def remaining(policy):
    return [rule.remaining for rule in policy.peek(user="api").rules]


def test_a_call_is_settled_on_every_way_out(store):
    policy = Policy(text=LLM, clock=ManualClock(), **store)
    with policy.acquire(user="api", costs={"tokens": 1500}, max_wait=60) as call:
        assert remaining(policy) == [99, 4500, 0] and call.decision
        call.set("tokens", 1700)
        call.add("tokens", 20)
        with pytest.raises(weirgate.RequestError, match="tokns"):
            call.set("tokns", 1)
        with pytest.raises(weirgate.Denied), policy.acquire(user="api", max_wait=0):
            pass
    assert remaining(policy) == [99, 4280, 1]
    with pytest.raises(weirgate.RequestError, match="settled"):
        call.set("tokens", 1)

    with pytest.raises(ZeroDivisionError), policy.acquire(user="api", costs={"tokens": 280}):
        raise ZeroDivisionError
    assert remaining(policy) == [98, 4000, 1]

    async def hang(entered):
        async with policy.acquire(user="api", costs={"tokens": 1000}) as call:
            call.set("tokens", 10)
            entered.set()
            await asyncio.Event().wait()

    async def main():
        entered = asyncio.Event()
        holder = asyncio.ensure_future(hang(entered))
        await entered.wait()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(hang(entered), 0.2)
        holder.cancel()
        await asyncio.wait([holder])

    asyncio.run(main())
    assert remaining(policy) == [97, 3990, 1]


def test_a_pause_holds_a_task_that_waits_already(store):
    clock = ManualClock()
    policy = Policy(text=LLM, clock=clock, **store)

    async def call():
        async with policy.acquire(user="api"):
            return clock.now

    async def main():
        async with policy.acquire(user="api"):
            waiter = asyncio.ensure_future(call())
            await asyncio.sleep(0.1)
            await policy.pause_async(30, user="api", rules=["calls"])
        assert not (await asyncio.wait([waiter], timeout=0.3))[0]
        with pytest.raises(weirgate.Denied) as raised, policy.acquire(user="api", max_wait=29):
            pass
        assert raised.value.retry_after == 30
        clock.advance(30)
        return await waiter

    assert asyncio.run(main()) == 30


def test_processes_share_the_places_and_the_pause_and_do_not_starve_a_large_call(shared_store):
    rules = LLM.replace("100/min", "1000/s").replace("6000/min", "1000/s").replace("= 1 }", "= 2 }")
    program = """
        import json, sys, threading, time, weirgate
        policy, calls, stop = weirgate.Policy(text=rules, **store), [], threading.Event()

        def work():
            while not stop.is_set():
                with policy.acquire(user="api", costs={"tokens": 200}):
                    began = time.monotonic()
                    time.sleep(0.005)
                    calls.append((began, time.monotonic()))

        print(); input()
        threads = [threading.Thread(target=work, daemon=True) for _ in range(3)]
        [thread.start() for thread in threads]
        sys.stdin.read(), stop.set()
        [thread.join() for thread in threads]
        print(json.dumps(calls))
    """
    policy, crowd = (
        Policy(text=rules, **shared_store),
        [python(program, rules=rules, store=shared_store) for _ in "123"],
    )
    try:
        start_together(crowd)
        wait_until(lambda: remaining(policy)[1] < 200)
        with policy.acquire(user="api", costs={"tokens": 1000}, max_wait=60):
            # The bucket is empty, so the others wait already.
            began = time.monotonic()
            policy.pause(1.5, user="api")
    finally:
        calls = [call for process in crowd for call in result_of(process)]
    assert not [start for start, _ in calls if began + 0.5 < start < began + 1.499]
    assert sum(start > began + 1.499 for start, _ in calls) >= 3
    assert max(sum(start <= moment < end for start, end in calls) for moment, _ in calls) <= 2


@pytest.mark.parametrize("processes", [1, 4])
def test_callers_that_time_out_leave_no_debt(tmp_path, processes):
    """The clock is real, so the bounds leave room for a loaded machine. With the fault, no call goes after 2 s."""
    program = """
        import asyncio, json, time, weirgate
        limiter, went = weirgate.Limiter("50/s burst 1", path=path), []

        async def call():
            await asyncio.wait_for(limiter.wait_async("k"), 1)
            went.append(time.monotonic() - began)

        async def main():
            calls = []
            for number in range(500 // processes):
                await asyncio.sleep(began + number * processes / 100 - time.monotonic())
                calls.append(asyncio.ensure_future(call()))
            await asyncio.gather(*calls, return_exceptions=True)

        print(); input()
        began = time.monotonic()
        asyncio.run(main())
        print(json.dumps(went))
    """
    crowd = [python(program, path=str(tmp_path / "limits"), processes=processes) for _ in range(processes)]
    start_together(crowd)
    went = [moment for process in crowd for moment in result_of(process)]
    print([sum(int(moment) == second for moment in went) for second in range(6)])
    assert 100 <= sum(2 <= moment < 5 for moment in went) <= 170
    assert Limiter("50/s burst 1", path=tmp_path / "limits").reserve("k").delay < 2.5


def test_a_wait_for_a_place_names_acquire():
    limiter = Limiter(concurrent=1)
    with pytest.raises(weirgate.RequestError, match="acquire"):
        limiter.wait("k")
    assert limiter.check("k")


def test_greenlets_wait_side_by_side():
    program = """
        from gevent import monkey; monkey.patch_all()
        import gevent, json, weirgate
        clock, order = weirgate.ManualClock(), []
        policy, limiter = weirgate.Policy(text=rules), weirgate.Limiter("1/hour", clock=clock)

        def call(number):
            with policy.acquire(user="api"):
                gevent.sleep(0.02)
                order.append(number)

        limiter.wait("k")
        waiter = gevent.spawn(limiter.wait, "k")
        gevent.joinall([gevent.spawn(call, number) for number in range(5)], raise_error=True)
        assert not waiter.ready()
        clock.advance(3600)
        waiter.get()
        print(json.dumps(order))
    """
    assert result_of(python(program, rules=LLM)) == list(range(5))
