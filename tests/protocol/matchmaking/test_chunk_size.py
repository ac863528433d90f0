import pytest
import torch

from tests.tensors.group import workspace
from zswarm.protocol.matchmaking.grouping import WaitingSeeker
from zswarm.protocol.matchmaking.plan import plan
from zswarm.protocol.round.bandwidth import BandwidthMeter
from zswarm.wire.member import Mode
from zswarm.wire.rounds import GroupRequest

FLOATS = 25_000_000


def begin(in_place, **speeds):
    wishes = [
        GroupRequest(in_place=it, elements=FLOATS, wire_bytes=4 * FLOATS, **speeds)
        for it in in_place
    ]
    group = [WaitingSeeker(str(n), 1, wish, Mode.NODE, 0, 0, 0) for n, wish in enumerate(wishes)]
    return plan("prefix", "round", group)


def chunk_bytes(in_place, bandwidth=1e9):
    return 4 * begin(in_place, bandwidth=bandwidth).chunk_elements


def measured(rates):
    """What a peer asks for after a round in which its partners' chunks came at these rates."""
    meter = BandwidthMeter(window=3)
    for rank, rate in enumerate(rates):
        for chunk in range(3):
            meter.arrived(rank, 2**20, chunk * 2**20 / rate)
        meter.reported[rank] = rate
    return {"bandwidth": meter.bandwidth(min(rates)), "narrowest": meter.narrowest(min(rates))}


def test_a_neighbour_on_the_same_machine_does_not_make_a_slow_link_look_fast():
    mixed = begin([True] * 4, **measured([2e9, 625e3, 625e3]))
    slow = begin([True] * 4, **measured([625e3] * 3))
    assert mixed.chunk_elements == slow.chunk_elements
    assert mixed.chunk_seconds == pytest.approx(4 * mixed.chunk_elements / 625e3)


def test_fast_flows_that_differ_a_little_keep_their_large_chunks():
    assert 4 * begin([True] * 4, **measured([150e6, 100e6, 50e6])).chunk_elements == 8 * 2**20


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
        (lambda flat: list(flat.chunk(100)), "none", True),
        (lambda flat: [flat.view(5000, -1).T], "none", False),
    ],
    ids=["flat", "compressed", "many", "strided"],
)
def test_only_contiguous_plain_tensors_are_sent_in_place(shape_up, compression, in_place):
    assert workspace(shape_up(torch.empty(FLOATS)), compression).in_place is in_place
