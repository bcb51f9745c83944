"""schemathesis holds both addresses to the description that the server serves."""

import json
import re

import hypothesis
import pytest
import schemathesis
from harness import PATIENCE, ROOT, free_port, rule
from schemathesis.specs.openapi.checks import positive_data_acceptance

DESCRIPTION = json.loads((ROOT / "src/cli/serve/http/openapi.json").read_text())
POLICY = (
    "deny.users = ['mallory']\n"
    + rule("ip", "3/day", "adjustable = true", name="calls")
    + rule("user", "2000/day", "unit = 'tokens'", name="tokens")
    + rule("user", "1/day", "shadow = true", name="trial")
)
# Text that means something to that policy. Random text gets little but refusals.
MEANINGFUL = {
    "ip": {"enum": ["203.0.113.7", "203.0.113.8", "[2001:db8::1]:80"]},
    "user": {"enum": ["alice", "mallory", 7]},
    "cost": {"enum": [0, 1, 4]},
    "costs": {"enum": [{"tokens": 1500}]},
    "used": {"enum": [{"tokens": 3000}]},
    "limits": {"enum": [{"calls": "5/day"}]},
    "rules": {"enum": [["calls"], ["calls", "tokens", "trial"]]},
    "permit": {"enum": [None]},
}
OPERATIONS = [
    (tag, method.upper(), path)
    for path, methods in DESCRIPTION["paths"].items()
    for method, operation in methods.items()
    for tag in operation["tags"]
]


def meaningful(description):
    description = json.loads(json.dumps(description))
    for name in ["Request", "Settlement", "Reset"]:
        schema = description["components"]["schemas"][name]
        schema["properties"].update((key, value) for key, value in MEANINGFUL.items() if key in schema["properties"])
        schema["required"] = sorted({"ip", "user", *schema.get("required", [])})
    for name, example in [("NewBan", {"ip": "203.0.113.0/24", "for": "1h"}), ("Unban", {"user": "alice"})]:
        description["components"]["schemas"][name] = {"enum": [example]}
    return description


@pytest.mark.parametrize(("site", "method", "path"), OPERATIONS)
def test_the_server_keeps_to_its_description(serve, monkeypatch, tmp_path, site, method, path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    admin = free_port()
    server = serve(POLICY, *(["--admin-listen", f"127.0.0.1:{admin}"] if site == "admin" else []))
    url = f"http://127.0.0.1:{admin if site == 'admin' else server.port}"
    served = json.load(server.get("/openapi.json"))
    assert served == DESCRIPTION
    exact, statuses = schemathesis.openapi.from_dict(served)[path][method], set()

    def run(operation, mode, examples):
        @hypothesis.seed(1)
        @hypothesis.settings(
            max_examples=examples,
            phases=[hypothesis.Phase.generate],
            database=None,
            deadline=None,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(operation.as_strategy(generation_mode=mode))
        def each(case):
            # The policy decides whether a well-formed request is valid, so the check below replaces that one.
            response = case.call_and_validate(url, excluded_checks=[positive_data_acceptance], timeout=PATIENCE)
            statuses.add(response.status_code)
            if mode.is_positive and response.status_code != 200:
                assert response.headers["weirgate-reason"] in (["invalid"], ["no_address"]), response.text

        each()

    run(schemathesis.openapi.from_dict(meaningful(served))[path][method], schemathesis.GenerationMode.POSITIVE, 30)
    if method == "POST":
        run(exact, schemathesis.GenerationMode.POSITIVE, 30)
        run(exact, schemathesis.GenerationMode.NEGATIVE, 30)
    assert 200 in statuses


def test_no_field_is_missing_from_the_description(serve):
    """The description lets answers gain fields, and a request need not use all, so schemathesis cannot tell."""
    server, schemas = serve(POLICY), DESCRIPTION["components"]["schemas"]
    for _ in range(2):
        decision = server.post("/v1/check", ip="203.0.113.7", user="alice")
    denied = json.load(server.get("/v1/denied"))
    for name, answers in [
        ("Decision", [decision, server.post("/v1/check", ip="203.0.113.7", cost=3)]),
        ("Standing", decision["rules"]),
        ("MostDenied", [denied]),
        ("DeniedClient", denied["users"]),
    ]:
        assert set() < {field for answer in answers for field in answer} <= set(schemas[name]["properties"])

    with pytest.raises(OSError, match="400") as refused:
        server.post("/v1/settle", unknown=1)
    accepted = re.findall(r"`(\w+)`", json.load(refused.value)["detail"])[1:]
    assert set(accepted) == set(schemas["Settlement"]["properties"])


def test_an_integer_may_be_written_as_a_float(serve):
    server = serve(POLICY)
    for user, tokens, left in [(7.0, 1500.0, [2, 500]), (7, 400, [1, 100])]:
        rules = server.post("/v1/check", ip="203.0.113.7", user=user, cost=1.0, costs={"tokens": tokens})["rules"]
        assert [each["remaining"] for each in rules[:2]] == left
