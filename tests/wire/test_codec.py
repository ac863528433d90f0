import contextlib
import tracemalloc

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from zswarm.wire import codec
from zswarm.wire.base import Malformed
from zswarm.wire.gossip import Ping
from zswarm.wire.rounds import Chunk, GroupRequest, Join

pack = msgspec.msgpack.encode


def test_fields_that_a_later_version_appends_are_ignored():
    assert codec.decode(pack(["Chunk", "a.1", 7, {"new": [1]}])) == Chunk("a.1", 7)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        pack(["NoSuchMessage"]),
        pack(["Chunk", "a.1", -1]),
        pack(["Chunk", "\x1b[2J", 1]),
        pack(Ping(float("nan"))),
        pack(Join("p", 1, GroupRequest(weight=float("inf")))),
        b"\x93\xa4Ping\xc0" + b"\x91" * 1_000_000 + b"\xc0",
        b"\x92\xa6Gossip\xdd\xff\xff\xff\xff",
    ],
    ids=["empty", "unknown", "negative", "control", "nan", "inf", "deep", "announced"],
)
def test_bad_messages_are_refused_in_little_memory(data):
    tracemalloc.start()
    try:
        with pytest.raises(Malformed):
            codec.decode(data)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


@given(st.integers(0, 40), st.integers(0, 8), st.binary(max_size=8))
def test_a_damaged_message_is_refused_or_decodes_to_a_valid_one(at, cut, junk):
    data = pack(Join("prefix", 1, GroupRequest(expect=("a", "b"))))
    with contextlib.suppress(Malformed):
        message = codec.decode(data[:at] + junk + data[at + cut :])
        assert codec.decode(codec.encode(message)) == message
