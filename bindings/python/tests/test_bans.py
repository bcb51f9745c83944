import asyncio
import ipaddress
import time

import pytest

from weirgate import ManualClock, Policy, RequestError

TEXT = "rule = [{ name = 'r', by = ['user'], limit = '100/s' }]"


def test_a_ban_is_enforced_listed_and_lifted(store):
    clock = ManualClock()
    policy = Policy(text=TEXT, clock=clock, **store)
    network = ipaddress.ip_network("203.0.113.0/24")
    assert policy.ban(ip=network, seconds=3600) == {"ip": "203.0.113.0/24", "ends_in": 3600}
    asyncio.run(policy.ban_async(user=7, seconds=60))
    assert [policy.check(ip="203.0.113.9").reason, policy.check(user="7").reason] == ["blocked"] * 2
    clock.advance(60)
    assert policy.check(user=7)
    assert asyncio.run(policy.bans_async()) == [{"ip": "203.0.113.0/24", "ends_in": 3540}]
    assert [policy.unban(ip=network), asyncio.run(policy.unban_async(ip=network))] == [True, False]
    assert policy.check(ip="203.0.113.9")


def test_a_ban_reaches_the_other_policies_on_its_store(shared_store):
    early = Policy(text=TEXT, **shared_store)
    assert early.check(user="mallory")
    Policy(text=TEXT, **shared_store).ban(user="mallory", seconds=3600)
    assert Policy(text=TEXT, **shared_store).check(user="mallory").reason == "blocked"
    deadline = time.monotonic() + 30
    while early.check(user="mallory").reason != "blocked":
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(("target", "cause"), [({}, "either"), ({"ip": "0.0.0.0/0"}, "wider than")])
def test_a_mistaken_ban_is_refused(target, cause):
    with pytest.raises(RequestError, match=cause):
        Policy(text=TEXT).ban(seconds=60, **target)
