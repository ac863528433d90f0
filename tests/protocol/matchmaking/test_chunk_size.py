import pytest
import torch

from tests.tensors.group import workspace
from zswarm.protocol.matchmaking.grouping import Seeker
from zswarm.protocol.matchmaking.plan import plan
from zswarm.wire.member import Mode
from zswarm.wire.rounds import Wish

FLOATS = 25_000_000


def chunk_bytes(in_place, bandwidth=1e9):
    size = {"elements": FLOATS, "wire_bytes": 4 * FLOATS, "bandwidth": bandwidth}
    wishes = [Wish(in_place=flag, **size) for flag in in_place]
    group = [Seeker(str(n), 1, wish, Mode.NODE, 0, 0, 0) for n, wish in enumerate(wishes)]
    return 4 * plan("prefix", "round", group).chunk_elements


def test_one_peer_that_copies_its_chunks_halves_them_for_all():
    assert chunk_bytes([True] * 4) == 8 * 2**20
    assert chunk_bytes([True, True, False, True]) == 4 * 2**20


def test_a_slow_link_gets_small_chunks_either_way():
    assert chunk_bytes([True] * 4, 12.5e6) == chunk_bytes([False] * 4, 12.5e6) == 256 * 1024


@pytest.mark.parametrize(
    ("shape_up", "compression", "in_place"),
    [
        (lambda flat: [flat], "none", True),
        (lambda flat: [flat], "int8", False),
        (lambda flat: list(flat.chunk(100)), "none", False),
        (lambda flat: [flat.view(5000, -1).T], "none", False),
    ],
    ids=["flat", "compressed", "many", "strided"],
)
def test_only_large_plain_tensors_are_sent_in_place(shape_up, compression, in_place):
    assert workspace(shape_up(torch.empty(FLOATS)), compression).in_place is in_place
