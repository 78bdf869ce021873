import pytest

from agent_sandbox import Policy, Secret
from agent_sandbox._agents import lease_requests
from agent_sandbox._agents.narrowing import RULES, narrowed


def under(*policies):
    limits = None
    for policy in policies:
        limits = narrowed(limits, policy)
    return limits


def test_every_field_of_a_policy_has_a_rule():
    assert RULES.keys() == Policy.model_fields.keys()


@pytest.mark.parametrize(
    ("name", "narrow", "wide"),
    [
        ("timeout", 5, 500),
        ("cpus", 2, 4),
        ("memory_mb", 256, 4096),
        ("disk_mb", 8, 64),
        ("max_processes", 8, 999),
        ("max_output_bytes", 100, 1000),
        ("max_outputs_mb", 0, 1),
        ("max_lifetime", 5, None),
        ("min_isolation", "microvm", "userspace-kernel"),
        ("min_isolation", "shared-kernel", None),
        ("bandwidth_kbps", 64, None),
        ("network", [], ["example.com"]),
        ("network", ["GET a.example.com/v1/x/"], ["*.example.com/v1", "example.org"]),
        ("network", ["*.a.example.com"], ["*.example.com"]),
        ("private_hosts", ["db.internal"], ["db.internal", "cache.internal"]),
        ("allow_install", ["types-re*", "httpx[http2]"], ["*"]),
        ("allow_programs", ["ls"], None),
        ("secrets", {"A": Secret("a", ["a.example.com"])}, {"A": Secret("a", ["*.example.com"])}),
        ("secrets", {}, {"A": Secret("a", ["example.com"])}),
    ],
)
def test_the_narrower_value_holds_whichever_side_sets_it(name, narrow, wide):
    narrow = Policy(**{name: narrow})
    wide = Policy(**{name: wide})
    assert under(narrow, wide).policy == under(wide, narrow).policy
    assert under(narrow, wide).policy.model_dump() == narrow.model_dump()


@pytest.mark.parametrize(
    ("name", "one", "other", "both"),
    [
        ("network", ["GET example.com"], ["example.com/v1/"], ["GET example.com/v1/"]),
        ("network", ["GET example.com"], ["POST example.com"], []),
        ("network", ["example.com/v1"], ["example.com/v10"], []),
        ("network", ["example.com"], ["example.com:22"], []),
        ("network", ["example.com"], ["example.com:443"], ["example.com:443/"]),
        ("allow_install", ["httpx[http2]", "a*"], ["HTTPX", "*b"], ["httpx"]),
        ("secrets", {"A": Secret("a", ["a.org"])}, {"A": Secret("b", ["a.org"])}, {}),
    ],
)
def test_lists_that_overlap_allow_only_what_both_do(name, one, other, both):
    one = Policy(**{name: one})
    other = Policy(**{name: other})
    assert under(one, other).policy == under(other, one).policy
    assert under(one, other).policy.model_dump() == Policy(**{name: both}).model_dump()


def test_a_field_that_is_unset_narrows_nothing():
    assert under(Policy(timeout=500), Policy()).policy == Policy(timeout=500)
    assert under(Policy(), Policy(timeout=500)).policy == Policy(timeout=500)


def test_the_disk_shrinks_with_the_memory_only_where_it_is_held_in_memory():
    policy = under(Policy(disk_mb=600), Policy(memory_mb=256)).policy
    assert lease_requests._fitted(policy, "gvisor").disk_mb == 600
    assert lease_requests._fitted(policy, "bubblewrap").disk_mb == 128


@pytest.mark.parametrize("limit", [{"max_processes": 9}, {"allow_programs": ("ls",)}])
def test_a_limit_that_root_could_lift_takes_root_away(limit):
    for pair in [
        (Policy(**limit), Policy(allow_root=True)),
        (Policy(allow_root=True), Policy(**limit)),
    ]:
        assert under(*pair).policy == Policy(**limit, allow_root=False)
    assert not under(Policy(allow_root=False), Policy(allow_root=True)).policy.allow_root


def test_an_input_must_match_every_policys_patterns():
    limits = under(Policy(visible_inputs=["*.csv"]), Policy(), Policy(visible_inputs=["sales*"]))
    inputs = dict.fromkeys(["sales.csv", "sales.key", "staff.csv"], b"")
    assert list(limits.visible_inputs(inputs)) == ["sales.csv"]


def test_no_inner_policy_turns_a_star_into_a_private_host():
    named = Policy(network=["db.internal"], private_hosts=["db.internal"])
    star = Policy(network=["*"])
    assert under(star, named).policy.private_hosts == under(named, star).policy.private_hosts == ()
    one_port = Policy(network=["*", "db.internal:5432"], private_hosts=["db.internal"])
    assert under(one_port, named).policy.network == ()
    assert under(one_port, one_port).policy.network == ("*", "db.internal:5432")
