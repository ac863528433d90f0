"""Joiners that come back for later versions, and what donors keep for them."""

import random

import pytest

from tests.protocol.transfer.rig import PREFIX, Rig, manifest_of
from zswarm.protocol.transfer.donor import FOLLOWER_TTL, MAX_SNAPSHOTS, WORK_PER_COPY
from zswarm.protocol.transfer.events import CancelLoad, Loaded
from zswarm.wire.base import Malformed
from zswarm.wire.transfer import Borrow, Pull


@pytest.fixture
def rig():
    return Rig()


def followed(rig, name="d", **options):
    node = rig.add(name, chunks=3)
    node.share(differences=True, **options)
    return node


def step(donor):
    donor.version = (donor.version[0] + 1, 0)
    donor.content = str(donor.version)


def test_a_follower_names_its_old_chunks_and_the_donor_compares_with_its_last_snapshot(rig):
    donor, follower = followed(rig), rig.add("f")
    follower.fetch(follows=True)
    rig.run(1)
    step(donor)
    rig.log.clear()
    assert follower.fetch(follows=True).kept
    pulls = [message for _, _, message in rig.log if isinstance(message, Pull)]
    assert b"".join(pull.old_hashes for pull in pulls) == manifest_of("a", 3).hashes
    assert donor.compared == [None, manifest_of("a", 3)]
    rig.run(1)
    assert len(donor.snapshots) == len(follower.downloads) == 1


@pytest.mark.parametrize("how", ["closes", "dies", "stays away", "moves on", "is turned away"])
def test_the_snapshot_is_kept_only_while_it_has_a_follower(rig, how):
    donor, follower = followed(rig), rig.add("f")
    follower.fetch(follows=True)
    rig.run(FOLLOWER_TTL / 2)
    assert donor.snapshots
    if how == "closes":
        follower.command(CancelLoad(PREFIX, stop_following=True))
        assert not follower.downloads
    elif how == "dies":
        rig.kill(follower)
    elif how == "stays away":
        rig.run(FOLLOWER_TTL / 2)
    elif how == "moves on":
        step(followed(rig, "other"))
        follower.fetch(follows=True, donors=frozenset(["other"]))
    else:
        donor.share(False, differences=True)
    rig.run(1)
    assert not donor.snapshots


def test_nothing_is_kept_for_a_plain_joiner_a_neighbour_or_an_ordinary_prefix(rig):
    donor, joiner = followed(rig), rig.add("j")
    joiner.fetch()
    rig.assert_nothing_is_held()
    donor.handle = "near"
    joiner.fetch(follows=True, direct=True)
    rig.assert_nothing_is_held()
    donor.share()
    joiner.fetch(follows=True)
    rig.assert_nothing_is_held()


def test_eager_followers_take_a_bounded_share_of_the_donors_time(rig):
    donor = followed(rig, pause=lambda: 32.0)
    donor.rate, donor.copy_time = 2**40, 0.01
    followers, loads = [rig.add(f"f{index}") for index in range(8)], 0
    for follower in followers:
        follower.load(follows=True, donors=frozenset("d"))
    while rig.now < 60:
        step(donor)
        rig.run(0.02)
        for follower in followers:
            if follower.outcome:
                assert isinstance(follower.outcome, Loaded)
                loads += 1
                follower.load(follows=True, donors=frozenset("d"))
    assert 0.025 < WORK_PER_COPY * (donor.made + loads) * donor.copy_time / rig.now < 0.036
    assert loads > 7 * donor.made


def test_a_pull_with_the_wrong_number_of_old_hashes_is_malformed(rig):
    donor = followed(rig)
    donor.receive("f", Borrow(1, PREFIX, "s"))
    rig.run(1)
    with pytest.raises(Malformed):
        donor.receive("f", Pull(1, (0, 1), True, bytes(16)))


@pytest.mark.parametrize("seed", range(25))
def test_under_loss_timeouts_and_deaths_memory_stays_bounded_and_is_freed(rig, seed):
    rng = random.Random(seed)
    donors = [followed(rig, name, pause=lambda: 8.0) for name in "de"]
    followers = [rig.add(f"f{index}") for index in range(4)]
    rig.lose = lambda sender, action: rng.random() < 0.05
    for _ in range(150):
        follower, donor, choice = rng.choice(followers), rng.choice(donors), rng.random()
        if choice < 0.4:
            step(donor)
        elif choice < 0.9:
            follower.load(rng.choice([None, 0.1, 1]), follows=True, donors=frozenset(donor.id))
        elif choice < 0.99 or len(followers) == 1:
            follower.command(CancelLoad(PREFIX, stop_following=rng.random() < 0.5))
        else:
            followers.remove(follower)
            rig.kill(follower)
        rig.run(rng.expovariate(5))
        assert len(donor.snapshots) <= MAX_SNAPSHOTS + 1 and len(follower.downloads) <= 2
    for follower in followers:
        follower.command(CancelLoad(PREFIX, stop_following=True))
        assert not follower.downloads
    rig.assert_nothing_is_held(after=FOLLOWER_TTL + 20)
