"""A policy's entries, the names that a guest asks for, and its DNS packets."""

import socket
import struct
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from agent_sandbox._policy import network, packages
from agent_sandbox._policy.addresses import parse_ip
from runtime import dns
from tests.fuzz.strategies import any_text, damaged, mostly, spelled

hosts = spelled(
    "a",
    "B",
    ".",
    "test",
    "*.",
    "1",
    "127.",
    "0x7f",
    "[",
    "]",
    "::",
    "%",
    "-",
    "\n",
    "\u212a",
    "\u0661",
)
HOSTS = ["a.test", "b.a.test", "test"]
PATHS = ["/", "/v1", "/v1/a", "/v1a", "/v1/../a"]
entries = st.tuples(
    st.sampled_from(["", "GET ", "post "]),
    st.sampled_from([*HOSTS, "*.a.test", "*.test"]),
    st.sampled_from(["", ":443", ":81"]),
    st.sampled_from(["", "/", "/v1", "/v1/", "/v1/a"]),
).map("".join)
near_entries = st.tuples(
    spelled("GET", " ", "a://", "@", most=1), hosts, spelled(":", "0", "81", "/", "..", "%2e", "?")
).map("".join)


@given(near_entries | any_text | entries)
def test_an_entry_is_refused_in_words_or_reads_back_as_itself(entry):
    try:
        rule = network.parse_rule(entry)
    except ValueError as error:
        assert "entry" in str(error) or repr(entry) in str(error)
    else:
        assert network.parse_rule(str(rule)) == rule


@given(mostly(hosts, any_text))
def test_a_name_has_one_spelling_and_never_hides_an_address(text):
    host = network.canonical_host(text)
    if host is not None:
        assert network.canonical_host(host) == host and host.isascii() and host.isprintable()
        with suppress(OSError):
            socket.inet_aton(host)  # which only parses
            assert parse_ip(host)


@given(st.lists(entries, max_size=3), st.lists(entries, max_size=3))
def test_narrowed_entries_allow_just_what_both_lists_do(outer, inner):
    def allowed(listed):
        return {
            (host, port, method, path)
            for rule in map(network.parse_rule, listed)
            for host in HOSTS
            for port in (80, 81, 443)
            for method in ("GET", "POST")
            for path in PATHS
            if rule.matches_destination(host, port) and rule.allows(method, path)
        }

    assert allowed(network.intersection(outer, inner)) == allowed(outer) & allowed(inner)


@given(spelled("a", "B", "*", "-", "_", ".", "[", "]", ",", " ", "==1", "\xe9", most=8))
def test_a_package_is_refused_or_reads_back_as_itself(entry):
    try:
        wanted = packages.parse_entry(entry)
    except ValueError as error:
        assert repr(entry) in str(error)
    else:
        assert packages.parse_entry(str(wanted)) == wanted


def query_for(labels):
    name = b"".join(bytes([len(label)]) + label for label in labels)
    return struct.pack("!6H", 7, 0, 1, 0, 0, 0) + name + b"\0\0\1\0\1"


@given(damaged(st.lists(st.binary(min_size=1, max_size=63), max_size=4).map(query_for)))
def test_any_packet_is_ignored_or_answered_with_its_own_question(packet):
    query = dns.read_query(packet)
    if query:
        for reply in (query.answer("127.0.0.1"), query.answer(None), query.refusal()):
            assert dns.read_query(reply) == query
            assert len(reply) <= len(packet) + 16
