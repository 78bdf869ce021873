"""Guards that are a decision of the host's alone."""

import pytest

from agent_sandbox import Policy
from agent_sandbox._client.listings import Listing
from agent_sandbox._gateway.access import Access, Blocked
from agent_sandbox._protocol.codec import ProtocolError, decode_message, encode_message
from agent_sandbox._protocol.frames import MAX_PAYLOAD, Kind
from agent_sandbox._protocol.messages import FileBatch
from agent_sandbox._protocol.stream import WINDOW, Stream


def received_batch(name):
    return decode_message(encode_message(FileBatch(files=[(name, 1, 0o100644, 0)])), FileBatch)


@pytest.mark.parametrize("name", ["../a", "a/../../b", "/a", "a//b", ".", "", "a\0"])
def test_a_name_from_a_guest_cannot_leave_its_folder(name):
    listing = Listing(5)
    listing.add(received_batch("a/b"))
    with pytest.raises(ProtocolError, match="no folder can hold"):
        listing.add(received_batch(name))
    assert listing.entries == ["a/b"]


def test_a_stream_takes_no_more_than_its_window():
    stream = Stream(transport=None, stream_id=1)
    with pytest.raises(ProtocolError, match="flow control"):
        for _ in range(WINDOW // MAX_PAYLOAD + 1):
            stream.deliver(Kind.DATA, bytes(MAX_PAYLOAD))


def test_a_name_leads_to_a_private_address_only_if_listed_and_to_metadata_never():
    names = ["open.example.com", "inner.example.com"]
    access = Access(Policy(network=names, private_hosts=names[1:]))
    resolved = ["93.184.216.34", "10.0.0.1", "127.0.0.1", "169.254.169.254", "fd00:ec2::254"]
    assert access.permitted_addresses(names[0], resolved) == resolved[:1]
    assert access.permitted_addresses(names[1], resolved) == resolved[:3]
    with pytest.raises(Blocked, match="never allowed"):
        access.permitted_addresses(names[1], resolved[3:])
