import pytest

from tests.protocol.transfer.rig import PREFIX, Rig
from zswarm.protocol.transfer.events import SnapshotFailed, Unshare
from zswarm.wire.base import Malformed
from zswarm.wire.transfer import (
    MAX_LEASES,
    Borrow,
    Decline,
    Grant,
    Inquire,
    Pull,
    Release,
    Renew,
)


@pytest.fixture
def rig():
    return Rig()


@pytest.fixture
def donor(rig):
    return rig.donor("d")


def borrow(donor, peer, ticket=1):
    donor.receive(peer, Borrow(ticket, PREFIX, "s"))


def last_to(rig, peer):
    return [message for _, to, message in rig.log if to == peer][-1]


def test_an_inquiry_makes_no_snapshot(rig, donor):
    donor.receive("j", Inquire(1, PREFIX, "s"))
    assert last_to(rig, "j").version == (1, 0)
    assert donor.made == 0


def test_joiners_share_a_snapshot_that_ends_with_its_last_lease(rig, donor):
    borrow(donor, "a")
    borrow(donor, "a")
    rig.run(1)
    borrow(donor, "b")
    donor.receive("a", Release(1))
    assert (donor.made, len(donor.snapshots)) == (1, 1)
    donor.receive("b", Release(1))
    rig.assert_nothing_is_held(after=0)


def test_with_two_snapshots_alive_a_new_joiner_gets_the_newer(rig, donor):
    for rounds, peer in enumerate("abc", 1):
        donor.version = (rounds, 0)
        borrow(donor, peer)
        rig.run(1)
    assert [last_to(rig, peer).version for peer in "abc"] == [(1, 0), (2, 0), (2, 0)]
    assert donor.made == 2


def test_a_joiner_that_comes_during_the_copy_of_an_older_state_gets_its_own(rig, donor):
    borrow(donor, "a")
    donor.version = (2, 0)
    borrow(donor, "b")
    rig.run(1)
    assert [last_to(rig, peer).version for peer in "ab"] == [(1, 0), (2, 0)]


def test_a_snapshot_that_nobody_waits_for_is_dropped_while_it_is_made(rig, donor):
    borrow(donor, "a")
    donor.receive("a", Release(1))
    assert not donor.snapshots
    rig.assert_nothing_is_held()


def test_a_borrow_that_its_release_overtook_starts_no_lease(rig, donor):
    donor.receive("a", Release(1))
    borrow(donor, "a")
    assert donor.made == 0


def test_a_new_ticket_replaces_the_lease_whose_release_was_lost(donor):
    for ticket in (1, 3, 2):
        borrow(donor, "a", ticket)
    assert list(donor.donor.leases) == [("a", 3)]


def test_a_lease_lasts_while_it_is_renewed_and_expires_in_silence(rig, donor):
    borrow(donor, "a")
    for _ in range(5):
        rig.run(9)
        donor.receive("a", Renew(1))
    assert donor.snapshots
    rig.assert_nothing_is_held(after=10.1)
    assert last_to(rig, "a") == Decline(1, "ended")


@pytest.mark.parametrize(
    ("end", "why"),
    [
        (lambda donor: donor.share(sharing=False), "private"),
        (lambda donor: donor.command(Unshare(PREFIX)), "absent"),
        (lambda donor: donor.act(lambda machine: machine.leave()), "absent"),
        (lambda donor: donor.command(SnapshotFailed(1, "no memory")), "failed"),
    ],
)
def test_a_donor_that_stops_sharing_tells_its_joiners_and_frees_the_snapshot(rig, donor, end, why):
    borrow(donor, "a")
    rig.run(1)
    end(donor)
    rig.assert_nothing_is_held(after=0)
    assert last_to(rig, "a").why == why


def test_no_chunk_is_sent_after_the_release(rig, donor):
    borrow(donor, "a")
    rig.run(1)
    donor.receive("a", Pull(1, (0, 1), False))
    donor.receive("a", Release(1))
    rig.run(1)
    assert isinstance(last_to(rig, "a"), Grant)


@pytest.mark.parametrize(("wait", "indices"), [(0, (0,)), (1, (30,)), (1, (0,) * 33)])
def test_an_early_impossible_or_oversized_pull_is_malformed(rig, donor, wait, indices):
    borrow(donor, "a")
    rig.run(wait)
    with pytest.raises(Malformed):
        donor.receive("a", Pull(1, indices, False))


def test_the_number_of_leases_is_bounded(rig, donor):
    for number in range(MAX_LEASES + 1):
        borrow(donor, f"j{number}")
    assert last_to(rig, f"j{MAX_LEASES}").why == "busy"
