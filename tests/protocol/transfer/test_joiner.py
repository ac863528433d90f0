import random

import pytest

from tests.protocol.transfer.rig import MIB, PREFIX, Rig, manifest_of
from zswarm.protocol.transfer.candidates import SAMPLE
from zswarm.protocol.transfer.events import CancelLoad, Loaded, Share
from zswarm.protocol.transfer.joiner import PARTIAL_TTL
from zswarm.protocol.transfer.load_attempt import MAX_DONORS
from zswarm.wire.base import Malformed
from zswarm.wire.link import Lane
from zswarm.wire.transfer import Grant, Inquire, Manifest, Release, StateChunk


@pytest.fixture
def rig():
    return Rig()


@pytest.fixture
def joiner(rig):
    return rig.add("j")


def test_donors_give_in_proportion_to_their_speed(rig, joiner):
    for name, rate in (("a", 10), ("b", 10), ("c", 30)):
        rig.donor(name, rate=rate * MIB, chunks=200)
    given = joiner.fetch().given
    assert given["c"] / given["a"] == pytest.approx(3, rel=0.15)
    assert rig.now < 1.08 * 200 / 50
    rig.assert_nothing_is_held()


def test_the_window_fills_a_long_fat_link(rig, joiner):
    rig.donor("a", rate=100 * MIB, delay=0.05, chunks=1000)
    assert isinstance(joiner.fetch(), Loaded)
    assert rig.now < 1.1 * 1000 / 100


def test_little_is_queued_on_a_slow_link(rig, joiner):
    donor = rig.donor("a", rate=MIB // 8, chunks=10)
    assert isinstance(joiner.fetch(), Loaded)
    assert joiner.most_on_wire <= 4 * MIB
    assert donor.sent <= 12 * MIB


def test_a_slow_donor_does_not_hold_up_the_end(rig, joiner):
    rig.donor("fast", rate=30 * MIB)
    rig.donor("slow", rate=MIB // 10)
    assert list(joiner.fetch().given) == ["fast"]
    assert rig.now < 1.3


def test_a_relay_holds_a_bounded_amount(rig):
    joiner = rig.add("j", client=True)
    for name in "abc":
        rig.donor(name, client=True, rate=200 * MIB, delay=0.1, chunks=300)
    assert isinstance(joiner.fetch(), Loaded)
    assert 12 * MIB <= joiner.most_on_wire <= 16 * MIB


def test_the_newest_version_wins_and_older_donors_copy_nothing(rig, joiner):
    old = [rig.donor(name, version=(1, 9), content="old") for name in "ab"]
    rig.donor("c", version=(2, 0), content="new", delay=0.1)
    assert joiner.fetch().version == (2, 0)
    assert [donor.made for donor in old] == [0, 0]


def test_the_largest_set_of_equal_manifests_wins_whatever_the_edit_counts(rig, joiner):
    rig.donor("odd", version=(1, 99), content="odd")
    rig.donor("a", version=(1, 1)).copy_time = 0.3
    rig.donor("b", version=(1, 2)).copy_time = 0.4
    assert set(joiner.fetch().given) == {"a", "b"}
    assert rig.nodes["odd"].made == 1


def test_a_frozen_candidate_delays_the_start_only_briefly(rig, joiner):
    rig.donor("a", rate=300 * MIB)
    rig.donor("frozen").frozen = True
    assert isinstance(joiner.fetch(), Loaded)
    assert rig.now < 1.5
    assert isinstance(joiner.fetch(timeout=0.3), Loaded)


def test_a_newer_donor_that_answers_late_still_wins(rig, joiner):
    rig.donor("old", rate=MIB)
    rig.donor("new", version=(5, 0), content="new", delay=1.0)
    assert joiner.fetch().version == (5, 0)
    assert joiner.manifest == manifest_of("new", 30)


def test_the_leased_snapshot_is_finished_while_the_donors_move_on(rig, joiner):
    donors = [rig.donor("a", rate=MIB), rig.donor("b", version=(0, 0), content="old")]
    joiner.load()
    for rounds in range(2, 20):
        rig.run(1)
        for donor in donors:
            donor.version, donor.content = (rounds, 0), f"v{rounds}"
    assert joiner.finish().version == (1, 0)
    assert [donor.made for donor in donors] == [1, 0]


def test_a_donor_that_catches_up_joins_in(rig, joiner):
    rig.donor("a", rate=MIB)
    late = rig.donor("b", version=(0, 0), content="old")
    joiner.load()
    rig.run(1)
    late.version, late.content = (1, 0), "a"
    assert joiner.finish().given["b"] > 20 * MIB


def test_a_timeout_frees_the_donor_and_the_retry_resumes(rig, joiner):
    donor = rig.donor("a")
    failed = joiner.fetch(timeout=2)
    assert (failed.cause, failed.total) == ("timeout", 30 * MIB)
    assert failed.done >= 18 * MIB
    rig.assert_nothing_is_held(after=0.01)
    assert isinstance(joiner.fetch(timeout=2), Loaded)
    assert donor.sent == 30 * MIB


def test_retries_shorter_than_a_chunk_pile_nothing_up_and_still_finish(rig, joiner):
    donor = rig.donor("a", rate=MIB, chunks=10)
    assert any(isinstance(joiner.fetch(timeout=0.1), Loaded) for _ in range(130))
    assert joiner.most_on_wire <= 3 * MIB
    assert donor.sent == 10 * MIB


def test_a_retry_starts_afresh_if_equal_versions_differ_in_bytes(rig, joiner):
    donor = rig.donor("a")
    joiner.fetch(timeout=2)
    donor.content = "b"
    assert joiner.fetch().wire_bytes == 30 * MIB
    assert not joiner.downloads


def test_a_partial_download_ends_by_expiry_or_cancel(rig, joiner):
    rig.donor("a")
    joiner.fetch(timeout=1)
    rig.run(PARTIAL_TTL - 1)
    assert joiner.downloads
    rig.run(2)
    assert not joiner.downloads
    joiner.load()
    rig.run(1)
    joiner.command(CancelLoad(PREFIX))
    rig.assert_nothing_is_held()
    assert not joiner.downloads and joiner.outcome is None


@pytest.mark.parametrize("fault", ["killed", "frozen", "corrupt"])
def test_other_donors_finish_the_job_of_a_faulty_one(rig, joiner, fault):
    bad, _ = rig.donor("bad"), rig.donor("good")
    joiner.load()
    rig.run(0.5)
    rig.kill(bad) if fault == "killed" else setattr(bad, fault, True)
    assert 0 < joiner.finish().given["bad"] < 8 * MIB
    assert rig.now < 3.5


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("killed", "is gone: killed"), ("frozen", "sent no data"), ("corrupt", "match its hash")],
)
def test_the_fault_of_the_only_donor_is_named(rig, joiner, fault, reason):
    bad = rig.donor("bad")
    joiner.load()
    rig.run(0.5)
    rig.kill(bad) if fault == "killed" else setattr(bad, fault, True)
    failed = joiner.finish()
    assert failed.cause == "no donor" and failed.done > 0
    assert reason in dict(failed.peers)["bad"]


def test_an_older_donor_serves_once_the_newest_is_gone(rig, joiner):
    newest = rig.donor("new", version=(2, 0), content="new")
    rig.donor("old")
    joiner.load()
    rig.run(1)
    rig.kill(newest)
    assert joiner.finish().given == {"old": 30 * MIB}


def test_each_peer_that_does_not_qualify_is_explained(rig, joiner):
    rig.add("plain")
    rig.add("aux").command(Share(PREFIX, "", None))
    rig.add("private").share(sharing=False)
    rig.donor("huge", chunks=5000)
    rig.donor("silent").frozen = True
    rig.donor("locked").copy_time = 1e6
    assert dict(joiner.fetch().peers) == {
        "plain": "has nothing under this prefix",
        "aux": "is an auxiliary peer, which holds no state",
        "private": "has allow_state_sharing off",
        "huge": "has a state of 5000 MiB; this model's limit is 4096 MiB",
        "silent": "did not answer for 20 s",
        "locked": "made no snapshot in 300 s",
    }
    assert not joiner.downloads


def test_another_schema_fails_before_any_snapshot_unless_a_donor_fits(rig, joiner):
    other = rig.add("other")
    other.share(schema="t")
    failed = joiner.fetch()
    assert (failed.cause, failed.other_schema, other.made) == ("schema", ("other", "schema t"), 0)
    rig.donor("a")
    assert isinstance(joiner.fetch(), Loaded)


def test_only_the_given_donors_are_asked(rig, joiner):
    rig.donor("a")
    rig.donor("b", version=(9, 0))
    assert list(joiner.fetch(donors=frozenset("a")).given) == ["a"]
    assert joiner.fetch(donors=frozenset("x")).peers == (("x", "is not in the swarm"),)


def test_in_a_large_swarm_a_bounded_sample_is_asked_and_few_copy(rig, joiner):
    donors = [rig.donor(f"d{n}", offers=[f"{PREFIX}/grads"]) for n in range(50)]
    for n in range(20):
        rig.add(f"x{n}", offers=[f"{PREFIX}2"])
    assert isinstance(joiner.fetch(), Loaded)
    asked = {to for _, to, message in rig.log if isinstance(message, Inquire)}
    assert len(asked) == SAMPLE and all(name.startswith("d") for name in asked)
    assert sum(donor.made for donor in donors) == MAX_DONORS


@pytest.mark.parametrize(("handle", "sent"), [("near", 0), ("far", 30 * MIB)])
def test_a_snapshot_within_reach_is_read_without_the_network(rig, joiner, handle, sent):
    donor = rig.donor("a")
    donor.handle = handle
    assert joiner.fetch(direct=True).wire_bytes == 30 * MIB
    assert donor.sent == sent


def test_a_joiner_that_was_frozen_past_its_lease_takes_a_new_one(rig, joiner):
    donor = rig.donor("a")
    joiner.load()
    rig.run(1)
    joiner.frozen = True
    rig.assert_nothing_is_held(after=10.5)
    joiner.frozen = False
    assert joiner.finish().wire_bytes == 30 * MIB
    assert donor.made == 2


def test_a_reset_link_is_made_good_at_once(rig, joiner):
    rig.donor("a")
    joiner.load()
    rig.run(1)
    rig.lose = lambda sender, action: isinstance(action.message, StateChunk | Release)
    rig.run(0.5)
    rig.lose = lambda sender, action: True
    joiner.act(lambda machine: machine.link_down("a", Lane.BULK, "reset"))
    rig.lose = lambda sender, action: isinstance(action.message, Release)
    joiner.act(lambda machine: machine.link_down("a", Lane.CONTROL, "reset"))
    assert isinstance(joiner.finish(), Loaded) and rig.now < 3.7
    rig.lose = lambda sender, action: False
    joiner.act(lambda machine: machine.link_down("a", Lane.CONTROL, "reset"))
    rig.assert_nothing_is_held()


@pytest.mark.parametrize("seed", range(25))
def test_silent_loss_of_any_message_delays_a_load_and_leaks_nothing(rig, joiner, seed):
    rng = random.Random(seed)
    for name in "abc"[: rng.randint(1, 3)]:
        rig.donor(name, rate=rng.uniform(1, 50) * MIB, delay=rng.uniform(0, 0.1))
    rig.lose = lambda sender, action: rng.random() < 0.15
    assert any(isinstance(joiner.fetch(rng.uniform(0.5, 8)), Loaded) for _ in range(60))
    rig.assert_nothing_is_held(after=11)
    assert not joiner.downloads and not joiner.joiner.leases()


def test_impossible_grants_and_chunks_are_malformed(rig, joiner):
    rig.donor("a")
    joiner.load()
    rig.run(0.5)
    ((_, ticket),) = joiner.joiner.leases()
    for message, payload in [
        (Grant(ticket, 1.0, (1, 0), Manifest(2 * MIB, MIB, bytes(16))), None),
        (StateChunk(ticket, 30, False, MIB), b"x"),
        (StateChunk(ticket, 29, False, MIB), None),
    ]:
        with pytest.raises(Malformed):
            joiner.receive("a", message, payload)
    assert isinstance(joiner.finish(), Loaded)
