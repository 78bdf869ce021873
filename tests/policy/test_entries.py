import copy
import pickle
import re
from ipaddress import ip_address

import pytest
from pydantic import SecretStr, ValidationError

from agent_sandbox import InvalidArgumentError, Policy, Secret
from agent_sandbox._gateway.access import Access, Blocked
from agent_sandbox._policy import installs, network
from agent_sandbox._policy.addresses import classify_address
from agent_sandbox._policy.network import parse_rule

VALUE = "hunter2-hunter2-hunter2"


def test_the_defaults_deny_everything():
    policy = Policy()
    assert (policy.network, policy.allow_install, dict(policy.secrets)) == ((), (), {})


@pytest.mark.parametrize(
    ("entry", "meaning"),
    [
        ("API.Example.com.", "api.example.com"),
        ("*.example.com", "*.example.com"),
        ("db.example.com:5432", "db.example.com:5432"),
        ("get  example.com/v1/", "GET example.com/v1/"),
        ("[0:0::1]:80", "[::1]:80"),
    ],
)
def test_an_entry_has_one_meaning_however_it_is_spelled(entry, meaning):
    assert str(parse_rule(entry)) == meaning


@pytest.mark.parametrize(
    ("entry", "named"),
    [
        ("https://example.com/", "Write 'example.com'"),
        ("*a.com", "subdomains"),
        ("api.*.com", "subdomains"),
        ("example.com:70000", "port"),
        ("FETCH example.com", "method"),
        ("example.com/v1/*", "prefix"),
        ("example.com/a/../b", "prefix"),
        ("10.0.0.0/8", "range"),
        ("bücher.example", "xn--"),
        ("169.254.169.254:80", "never allowed"),
        ("[::ffff:169.254.169.254]", "never allowed"),
        ("0.0.0.0:80", "never allowed"),
        *(
            (spelling, "not a host")
            for spelling in ("2130706433", "127.1", "0x7f.0.0.1", "", "::1")
        ),
        (f"https://user:{VALUE}@example.com", "password"),
    ],
)
def test_a_bad_entry_is_refused_with_the_reason(entry, named):
    with pytest.raises(ValidationError) as raised:
        Policy(network=["example.org", entry])
    assert named in str(raised.value)
    assert "network.1" in str(raised.value)
    assert VALUE not in str(raised.value)


@pytest.mark.parametrize(
    "fields",
    [
        {"network": "example.com"},
        {"private_hosts": ["*.internal"]},
        {"private_hosts": ["db.internal:5432"]},
        {"allow_install": ["requests==2"]},
        {"allow_programs": ["ls -l"]},
        {"bandwidth_kbps": 0},
        {"secrets": {"A B": Secret(VALUE, ["example.com"])}},
    ],
)
def test_other_bad_fields_are_refused_by_name(fields):
    with pytest.raises(ValidationError, match=next(iter(fields))):
        Policy(**fields)


def test_a_wildcard_covers_subdomains_alone():
    rule = parse_rule("*.example.com")
    hosts = ["a.example.com", "a.b.example.com", "example.com", "notexample.com", "example.com.x"]
    assert [rule.matches_host(host) for host in hosts] == [True, True, False, False, False]


@pytest.mark.parametrize(
    "path",
    [
        "/v2/",
        "/v10",
        "/V1/a",
        "//v1/a",
        "/v1/../admin",
        "/v1/..",
        "/v1/%2e%2E/admin",
        "/v1/%252e%252e/admin",
        "/v1/..;/admin",
        "/v1/..\\admin",
        "/v1/a%2f..%2f..%2fadmin",
        "/v1/%c0%ae%c0%ae/admin",
        "/v1/.%09./admin",
        "/v1/%ef%bc%8e./admin",
        "/v1/%u002e./a",
    ],
)
def test_no_spelling_of_a_path_leaves_its_prefix(path):
    assert not parse_rule("example.com/v1").allows("GET", path)


@pytest.mark.parametrize("path", ["/v1", "/v1/", "/v1/a%2Fb", "/v1/a..b", "/v1/caf%C3%A9"])
def test_a_prefix_covers_what_is_beneath_it(path):
    rule = parse_rule("GET example.com/v1")
    assert rule.allows("GET", path)
    assert not rule.allows("POST", path)


@pytest.mark.parametrize(
    ("reach", "addresses"),
    [
        ("public", "93.184.216.34 2606:2800:220:1::1 ::ffff:93.184.216.34 64:ff9b::93.184.216.34"),
        (
            "private",
            "127.0.0.1 127.9.9.9 10.0.0.1 172.16.0.1 192.168.1.1 100.64.0.1 198.18.0.1 ::1 fd12::1 "
            "fec0::1 ::ffff:127.0.0.1 ::ffff:10.0.0.1 ::127.0.0.1 64:ff9b::10.0.0.1 2002:7f00:1::",
        ),
        (
            "forbidden",
            "169.254.169.254 169.254.170.2 100.100.100.200 168.63.129.16 192.0.0.192 0.0.0.0 :: "
            "224.0.0.1 255.255.255.255 fe80::1%eth0 fd00:ec2::254 ff02::1 ::ffff:169.254.169.254 "
            "64:ff9b::a9fe:a9fe 64:ff9b:1::a9fe:a9fe 2002:a9fe:a9fe::",
        ),
    ],
)
def test_an_address_is_judged_in_every_spelling(reach, addresses):
    judged = {address: classify_address(ip_address(address)) for address in addresses.split()}
    assert judged == dict.fromkeys(addresses.split(), reach)


def test_a_secret_shows_in_no_repr_or_dump():
    policy = Policy(secrets={"KEY": Secret(SecretStr(VALUE), hosts=["example.com"])})
    shown = [repr(policy), str(policy), policy.model_dump_json(), repr(policy.model_dump())]
    assert all("example.com" in text and VALUE not in text for text in shown)
    assert copy.deepcopy(policy) == policy != Policy(secrets={"KEY": Secret("x", ["example.com"])})
    assert hash(copy.deepcopy(policy)) == hash(policy)
    with pytest.raises(InvalidArgumentError, match="never pickled"):
        pickle.dumps(policy)
    with pytest.raises(ValidationError, match="lost their values"):
        Policy.model_validate_json(policy.model_dump_json())


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Policy(secrets={"KEY": VALUE}),
        lambda: Policy(api_key=VALUE),
        lambda: Secret(f"{VALUE}\n", ["example.com"]),
        lambda: Secret(VALUE, []),
        lambda: Secret(VALUE, "example.com"),
        lambda: Secret(VALUE, [f"https://{VALUE}"]),
        lambda: Secret(VALUE, ["example.com"], header="Host"),
        lambda: Secret(VALUE, ["example.com"], header=f"Bearer {VALUE}"),
    ],
)
def test_a_mistake_with_a_secret_does_not_quote_it(mistake):
    with pytest.raises(ValueError) as raised:
        mistake()
    assert VALUE not in str(raised.value)


def test_a_policy_without_secrets_survives_json_and_pickle():
    policy = Policy(network=["example.com"], allow_programs=None, bandwidth_kbps=64, secrets={})
    assert Policy.model_validate_json(policy.model_dump_json()) == policy
    assert pickle.loads(pickle.dumps(policy)) == policy
    assert "secrets" in Policy.model_json_schema()["properties"]


@pytest.mark.parametrize("host", ["127.0.0.1", "10.0.0.1", "::1", "169.254.169.254", "fd00::1"])
def test_a_star_covers_no_private_address_even_if_a_guest_asks_for_it_by_itself(host):
    access = Access(Policy(network=["*", "10.0.0.1:5432"]))
    with pytest.raises(Blocked):
        access.rules_for(host, 80)
    assert access.rules_for("93.184.216.34", 443)


def test_a_star_narrows_to_public_entries_and_takes_no_secret():
    inner = ["a.example.com", "*.example.org", "10.0.0.1", "db.example.com:5432"]
    assert network.intersection(["*"], inner) == ("a.example.com", "*.example.org")
    with pytest.raises(ValueError, match="would give the value to anyone"):
        Secret("a-long-value", hosts=["*"])


def test_each_installers_entries_narrow_apart():
    outer = ("*", "npm:@types/*", "npm:vite", "apt:*")
    inner = ("requests", "npm:*", "npm:left-pad", "apt:jq")
    assert installs.intersection(outer, inner) == ("requests", "npm:@types/*", "npm:vite", "apt:jq")
    assert not installs.matches("@anyone/a-loader", ["*-loader"])
    assert installs.intersection(("*",), ("npm:vite", "apt:*")) == ()


@pytest.mark.parametrize("entry", ["npm:", "npm:vite@5", "apt:jq=1.6", "apt:-x", "cargo:serde"])
def test_a_malformed_install_entry_is_named(entry):
    with pytest.raises(ValueError, match=re.escape(repr(entry))):
        Policy(allow_install=[entry])
