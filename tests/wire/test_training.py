"""What peers say about a run is decoded within its limits, whatever the bytes."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from zswarm.wire import training
from zswarm.wire.training import History, PeerProgress, Phase, RoundMetadata

PROGRESS = PeerProgress("c", "", Phase.TRAINING, History("0" * 32), "0" * 32, samples=4)


def test_each_message_survives_the_wire():
    metadata = RoundMetadata(4, b"\x01", {"betas": [(0.9, 0.99)]}, weights={"a": 4.0})
    assert training.decode_progress(training.encode(PROGRESS)) == PROGRESS
    assert training.decode_metadata(training.encode(metadata)) == metadata
    assert training.decode_config(training.encode([[("a", "b")]])) == [[("a", "b")]]


@pytest.mark.parametrize(
    "field",
    [
        {"pace": float("nan")},
        {"samples": -1},
        {"applied": "\n"},
        {"unreachable": ("a",) * (training.MAX_UNREACHABLE + 1)},
        {"shards": ("a",) * (training.MAX_RANKS + 1)},
    ],
    ids=lambda field: next(iter(field)),
)
def test_progress_beyond_a_limit_is_dropped(field):
    assert training.decode_progress(training.encode(replace(PROGRESS, **field))) is None


def test_deeply_nested_metadata_reads_as_empty():
    fields = training.encode(RoundMetadata(samples=1))
    nested = bytes([fields[0] + 1]) + fields[1:] + b"\x91" * 20_000 + b"\0"
    assert training.decode_metadata(nested) == RoundMetadata()


@given(st.binary(max_size=40) | st.none() | st.integers())
def test_any_gathered_value_reads_as_metadata(gathered):
    assert isinstance(training.decode_metadata(gathered), RoundMetadata)


def test_a_difference_of_settings_is_named_as_text():
    theirs = training.decode_config(msgspec.msgpack.encode([[["", "8\x1b[2J"]]]))
    found = training.config_difference([[("target_batch_size", "4")]], theirs)
    assert found.startswith("target_batch_size is 4 here, 8") and "\x1b" not in found
    assert training.config_difference(theirs, theirs) is None
