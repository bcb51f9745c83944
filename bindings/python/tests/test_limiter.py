import asyncio
import enum
import os
import pathlib
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import weirgate
from weirgate import Limiter


@pytest.fixture(params=["memory", "file"])
def make(request, tmp_path):
    path = tmp_path / "limits" if request.param == "file" else None
    return lambda *limit, **settings: Limiter(*limit, path=path, **{"max_keys": 100, **settings})


def test_an_answer_has_the_figures(make):
    limiter = make("24/day burst 3")
    answer = limiter.check("alice", cost=2)
    assert answer and answer.allowed
    assert (answer.remaining, answer.capacity, answer.retry_after, answer.reason, answer.delay) == (1, 3, None, None, 0)
    assert answer.reset_after == pytest.approx(7200, abs=60)
    assert repr(answer) == "Answer(allowed=True, remaining=1, retry_after=None, reason=None)"

    answer = limiter.check("alice", 2)
    assert not answer and not answer.allowed
    assert (answer.remaining, answer.reason) == (1, "too_fast")
    assert answer.retry_after == pytest.approx(3600, abs=60)
    answer = limiter.check("bob", 4)
    assert (answer.reason, answer.retry_after) == ("never_fits", None)


def test_the_verbs(make):
    limiter = make("10/year")
    assert [limiter.peek("k", 10).allowed, limiter.peek("k").remaining] == [True, 10]
    assert limiter.charge("k", 13).overdrawn == 3
    limiter.refund("k", 5)
    assert limiter.peek("k").remaining == 2
    limiter.reset("k")

    answer, receipt = limiter.check_with_receipt("k", 8)
    assert answer.remaining == 2
    assert limiter.check_with_receipt("k", 8)[1] is None
    assert limiter.settle("k", receipt, 3).remaining == 7

    limiter.set_limit("20/year")
    assert (limiter.limit, limiter.peek("k").remaining) == (Limiter("20/year").limit, 17)
    assert limiter.stats() == {"max_keys": 100, "keys_in_debt": 1, "evictions": 0, "table_full": 0, "log_merges": 0}


def test_one_key_in_any_of_its_types(make):
    class Name(str, enum.Enum):
        SEVEN = "7"

    class Number(enum.IntEnum):
        SEVEN = 7

    limiter = make("9/year")
    assert [limiter.check(key).remaining for key in ("7", b"7", 7, Name.SEVEN, Number.SEVEN)] == [8, 7, 6, 5, 4]
    assert [limiter.check(key).remaining for key in ("é", "é".encode(), "\ud800", "\ud800", "")] == [8, 7, 8, 7, 8]
    for key in (None, 1.5, True, ("a",)):
        with pytest.raises(TypeError, match="str, bytes or int"):
            limiter.check(key)


@pytest.mark.parametrize("algorithm", ["token-bucket", "fixed-window", "sliding-window"])
def test_a_limit_for_each_key(make, algorithm):
    limiter = make("1/year", algorithm=algorithm, adjustable=True)
    assert [bool(limiter.check("acme", limit="3/year")) for _ in range(4)] == [True, True, True, False]
    assert [bool(limiter.check("bob")) for _ in range(2)] == [True, False]
    for limit in ("soon", 3):
        with pytest.raises(weirgate.RequestError) as raised:
            limiter.check("carol", limit=limit)
        assert raised.value.kind == "bad_limit"
    assert limiter.check("carol")


def test_places_come_back(make):
    limiter = make(concurrent=1, hold=3600, adjustable=True)
    _, receipt = limiter.check_with_receipt("k")
    assert not limiter.check("k")
    assert limiter.peek("k", limit=2)
    limiter.settle("k", receipt, 0)
    assert limiter.check("k")


def test_a_lockout_lasts(make):
    limiter = make(lockout=3600)
    assert limiter.peek("k") and limiter.check("k")
    assert limiter.peek("k").retry_after == pytest.approx(3600, abs=60)


def test_a_leaky_bucket_gives_a_delay(make):
    limiter = make("1/hour queue 1")
    assert [limiter.check("k").delay for _ in range(2)] == [0, pytest.approx(3600, abs=60)]


def test_a_full_table_refuses_a_charge_aloud(make):
    limiter = make("1/year", max_keys=1, when_full="deny")
    with pytest.raises(weirgate.Denied) as raised:
        for key in range(1000):
            limiter.charge(key)
    assert raised.value.kind == "table_full"


def test_threads_wait_their_turns(make):
    limiter, began = make("50/s burst 1"), time.monotonic()
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(limiter.wait, ["k"] * 6))
    assert time.monotonic() - began >= 0.099


def test_tasks_wait_in_order(make):
    limiter, order = make("50/s burst 1"), []

    async def take(number):
        await limiter.wait_async("k")
        order.append(number)

    async def main():
        await asyncio.gather(*map(take, range(6)))

    began = time.monotonic()
    asyncio.run(main())
    assert time.monotonic() - began >= 0.099
    assert order == list(range(6))


def test_a_wait_that_is_too_long_raises_and_charges_nothing(make):
    limiter = make("1/hour")
    limiter.wait("k")
    with pytest.raises(weirgate.Denied, match="retry after") as raised:
        limiter.wait("k", max_wait=60)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.kind, error.retry_after) == ("too_fast", pytest.approx(3600, abs=60))
    with pytest.raises(weirgate.Denied, match="never fit"):
        asyncio.run(limiter.wait_async("k", 2))
    assert limiter.reserve("k").delay == pytest.approx(3600, abs=60)


def test_an_interrupted_wait_gives_its_turn_back(make):
    limiter = make("1/hour")
    limiter.wait("k")
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(limiter.wait_async("k"), 0.05))

    old = signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        limiter.wait("k")
    signal.signal(signal.SIGALRM, old)
    assert limiter.reserve("k").delay == pytest.approx(3600, abs=60)


def test_a_crowd_of_processes_gets_exactly_the_limit_and_it_survives_them(tmp_path):
    program = """if True:
        import os, sys, weirgate
        limiter = weirgate.Limiter("20000/10years", path=sys.argv[1])
        print(sum(bool(limiter.check("k")) for _ in range(10000)), flush=True)
        os.kill(os.getpid(), 9)
    """
    crowd = [
        subprocess.Popen([sys.executable, "-c", program, tmp_path / "t"], stdout=subprocess.PIPE) for _ in range(4)
    ]
    assert sum(int(process.communicate()[0]) for process in crowd) == 20000
    assert not Limiter("20000/10years", path=tmp_path / "t").check("k")


@pytest.mark.parametrize(
    ("settings", "kind", "words"),
    [
        ({"limit": "10/fortnight"}, "invalid_limit", "fortnight"),
        ({"limit": "1/s", "algorithm": "guess"}, "invalid_limit", "token-bucket"),
        ({"limit": "1/s", "when_full": "grow"}, "invalid_setting", "when_full"),
        ({"limit": "1/s", "concurrent": 2}, "invalid_setting", "one of"),
        ({"lockout": float("nan")}, "invalid_setting", "lockout"),
        ({}, "invalid_setting", "one of"),
    ],
)
def test_a_wrong_setting_is_named(make, settings, kind, words):
    with pytest.raises(weirgate.ConfigError, match=words) as raised:
        make(**settings)
    assert raised.value.kind == kind


@pytest.mark.parametrize("settings", [{"max_keys": 2**63}, {"max_keys": 0}, {"hold": float("inf")}, {"hold": 0}])
def test_extreme_settings_are_errors_and_not_panics(make, settings):
    with pytest.raises(weirgate.Error):
        make(concurrent=1, **settings)


@pytest.mark.parametrize("cost", [-1, 2**64])
def test_a_cost_out_of_range_is_named(make, cost):
    with pytest.raises(weirgate.RequestError, match=str(cost)):
        make("1/s").check("k", cost)


def test_a_file_that_cannot_serve_is_named_and_left_alone(tmp_path):
    foreign = tmp_path / "notes"
    foreign.write_text("not a table")
    for path in (foreign, tmp_path / "missing" / "limits"):
        with pytest.raises(weirgate.StorageError, match=path.name):
            Limiter("1/s", path=path)
    assert foreign.read_text() == "not a table"
    with pytest.raises(weirgate.ConfigError, match="sliding.log"):
        Limiter("1/s", algorithm="sliding-log", path=tmp_path / "log")
    assert Limiter("1/s", algorithm="sliding-log").check("k")


def test_a_url_is_no_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for url in ("redis://host", pathlib.Path("redis://host")):
        with pytest.raises(weirgate.ConfigError, match="is a URL"):
            Limiter("1/s", path=url)
        with pytest.raises(weirgate.ConfigError, match="is a URL"):
            weirgate.Policy(text="rule = [{ name = 'r', by = ['ip'], limit = '1/s' }]", state=url)
    assert not os.listdir()


def test_a_full_table_says_so(make, caplog):
    limiter = make("1/day", max_keys=10, when_full="deny")
    assert not all(limiter.check(key) for key in range(5000))
    assert "full" in caplog.text


def test_a_file_that_forgot_its_usage_says_so(tmp_path, caplog):
    path = tmp_path / "limits"
    assert Limiter("1/day", path=path).state_warnings() == []
    # Another boot, and a change of the limit that was left half written.
    content = bytearray(path.read_bytes())
    content[256], content[288], content[536] = content[256] ^ 1, 1, content[536] ^ 1
    path.write_bytes(content)
    [warning] = Limiter("1/day", path=path).state_warnings()
    assert warning in caplog.text


def test_a_file_that_keeps_its_size_or_is_removed_says_so(tmp_path, caplog):
    path = tmp_path / "limits"
    Limiter("1/s", path=path, max_keys=10).verify_file()
    assert Limiter("1/s", path=path, max_keys=20).stats()["max_keys"] >= 20 and not caplog.text
    limiter = Limiter("1/s", path=path, max_keys=10)
    assert "keeps its size" in caplog.text
    os.remove(path)
    with pytest.raises(weirgate.StorageError):
        limiter.verify_file()
