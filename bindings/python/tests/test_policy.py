import ipaddress

import pytest

import weirgate
from weirgate import Policy

TEXT = """
[client]
trusted_proxies = ["10.0.0.0/8"]

[deny]
users = ["mallory"]

[[rule]]
name = "login"
by = ["user", "ip"]
methods = ["POST"]
paths = ["/login"]
limit = "2/day"
count_status = [401]
lockout = "1h"

[[rule]]
name = "tokens"
by = ["user"]
paths = ["/complete"]
limit = "100/year"
unit = "tokens"
adjustable = true
plans = { pro = "500/year" }

[[rule]]
name = "exports"
by = ["header:x-api-key"]
paths = ["/export"]
concurrent = 1
adjustable = true

[[rule]]
name = "trial"
by = ["ip"]
paths = ["/export"]
limit = "1/day"
shadow = true
"""
ALICE = {"ip": "203.0.113.7", "user": "alice"}
LOGIN = {**ALICE, "method": "POST", "path": "/login"}


@pytest.fixture(params=["memory", "directory"])
def policy(request, tmp_path):
    (tmp_path / "policy.toml").write_text(TEXT)
    return Policy(tmp_path / "policy.toml", state=tmp_path / "state" if request.param == "directory" else None)


def test_check_settle_peek_and_reset(policy):
    decision = policy.check(**LOGIN)
    assert decision and (decision.rule, decision.remaining, decision.retry_after) == ("login", 1, None)
    policy.settle(**LOGIN, status=200, permit=decision.permit)
    assert policy.peek(**LOGIN).remaining == 2

    *attempts, third = [policy.check(**LOGIN) for _ in range(3)]
    for attempt in attempts:
        policy.settle(permit=attempt.permit, status=401)
    assert (third.reason, policy.check(**LOGIN).reason) == ("too_fast", "locked_out")
    [rule] = policy.peek(**LOGIN).rules
    assert (rule.name, rule.limit, rule.allowed, rule.remaining) == ("login", "2/day", False, 0)
    assert rule.retry_after > 3000
    policy.reset(**ALICE, rules=["login"])
    assert policy.check(**LOGIN)
    assert (policy.stats()["login"]["allowed"], policy.stats()["login"]["denied"]) == (4, 2)


def test_units_plans_and_limits(policy):
    request = {**ALICE, "path": "/complete", "costs": {"tokens": 10}}
    policy.settle(**request, used={"tokens": 130}, permit=policy.check(**request).permit)
    assert policy.peek(**request).rules[0].overdrawn == 30
    assert policy.check(**{**request, "user": "bob"}, plan="pro").remaining == 490
    assert policy.check(**{**request, "user": "carol"}, limits={"tokens": "50/year"}).remaining == 40


def test_places_headers_and_shadows(policy):
    request = {**ALICE, "path": "/export", "headers": {"X-Api-Key": "k"}}
    first = policy.check(**request)
    assert (first.shadow_denied, policy.check(**request).rule) == ([], "exports")
    assert policy.peek(**request, limits={"exports": 2})
    policy.settle(**request, permit=first.permit)
    again = policy.check(**request)
    assert again and again.shadow_denied == ["trial"]


def test_a_blocked_user_and_a_request_without_rules(policy):
    blocked = policy.check(ip="::1", user="mallory")
    assert (bool(blocked), blocked.reason, blocked.retry_after, blocked.remaining) == (False, "blocked", None, None)
    free = policy.check(ip="::1", user=None)
    assert (free.allowed, free.rule, free.rules, free.permit) == (True, None, [], None)


def test_one_client_in_any_spelling(policy):
    policy.check(**{**LOGIN, "user": 7})
    for ip in (ipaddress.ip_address("203.0.113.7"), "203.0.113.7:443", "::ffff:203.0.113.7", "203.0.113.7, 10.0.0.1"):
        assert policy.peek(**{**LOGIN, "ip": ip, "user": "7"}).remaining == 1


@pytest.mark.parametrize(
    ("verb", "fields", "kind"),
    [
        ("check", {"ip": None}, "no_address"),
        ("check", {"ip": "localhost"}, "no_address"),
        ("check", {"cost": -1}, "bad_request"),
        ("check", {"rules": ["nope"]}, "unknown_rule"),
        ("check", {"costs": {"nope": 1}}, "unknown_unit"),
        ("check", {"limits": {"tokens": "many"}}, "bad_limit"),
        ("check", {"limits": {"login": "9/day"}}, "bad_limit"),
        ("settle", {"permit": "forged"}, "bad_permit"),
        ("settle", {"status": 7}, "bad_request"),
        ("reset", {}, "bad_request"),
        ("reset", {"user": None, "rules": ["login"]}, "missing_key"),
    ],
)
def test_a_wrong_request_names_its_cause_and_charges_nothing(policy, verb, fields, kind):
    with pytest.raises(weirgate.RequestError) as raised:
        getattr(policy, verb)(**{**LOGIN, **fields})
    assert raised.value.kind == kind
    assert policy.peek(**LOGIN).remaining == 2


@pytest.mark.parametrize("fields", [{"usr": "alice"}, {"status": 200}, {"rules": "login"}, {"user": 1.5}, {"costs": 3}])
def test_a_misspelt_or_mistyped_field_is_named(policy, fields):
    with pytest.raises(TypeError, match=next(iter(fields))):
        policy.check(**{**LOGIN, **fields})


def test_a_reload_keeps_usage_and_a_broken_one_changes_nothing(policy, tmp_path):
    policy.check(**LOGIN)
    (tmp_path / "policy.toml").write_text(TEXT.replace("2/day", "5/day"))
    assert policy.reload() == "4 rules are kept with their state"
    with pytest.raises(weirgate.ConfigError, match="fortnight"):
        policy.reload(text=TEXT.replace("2/day", "5/fortnight"))
    assert policy.peek(**LOGIN).remaining == 4


def test_a_permit_is_good_in_every_policy_on_the_directory(tmp_path):
    one, other = (Policy(text=TEXT, state=tmp_path) for _ in range(2))
    request = {**ALICE, "path": "/export", "headers": {"x-api-key": "k"}}
    permit = one.check(**request).permit
    assert not other.check(**request)
    other.settle(**request, permit=permit)
    assert one.check(**request)


def test_what_is_wrong_with_a_policy_is_raised_or_logged(tmp_path, caplog):
    with pytest.raises(weirgate.StorageError, match="missing.toml"):
        Policy(tmp_path / "missing.toml")
    with pytest.raises(weirgate.ConfigError, match="either"):
        Policy()
    rule = "rule = [{{ name = 'r', by = ['ip'], limit = '1/M', max_keys = {} }}]".format
    Policy(text=rule(2000), state=tmp_path)
    assert "/M" in caplog.text
    [warning] = Policy(text=rule(20), state=tmp_path).state_warnings()
    assert "max_keys = 2000" in warning and warning in caplog.text


def test_a_permit_is_enough_and_settles_once(store):
    rules = "rule = [{ name = 'r', by = ['ip'], limit = '100/year', unit = 'tokens' }]"
    policy = Policy(text=rules, **store)
    permit = policy.check(ip="192.0.2.1", costs={"tokens": 50}).permit
    for _ in range(2):
        policy.settle(permit=permit, used={"tokens": 70})
    assert (policy.peek(ip="192.0.2.1").remaining, policy.stats()["r"]["unrecorded"]) == (30, 0)


def test_a_fair_rule_cuts_only_the_flooder():
    policy = Policy(text='rule = [{ name = "all", by = [], limit = "100/day", fair_by = ["user"] }]')
    assert [policy.check(user="loud").reason for _ in range(100)][-1] == "over_share"
    assert policy.check(user="calm")
