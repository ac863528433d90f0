import math
import random

import pytest
from msgspec.structs import replace

from zswarm.protocol.following import (
    MAX_DONORS,
    Fetch,
    Following,
    GiveUp,
    KeeperSchedule,
    UpToDate,
    Wait,
    following_progress,
    keeping_progress,
)
from zswarm.wire.training import History, PeerProgress, Phase

PEER_TIMEOUT, GRACE = 10.0, 2.0


def at(step, origin="a", **fields):
    return History(f"{origin}{step:031x}", step, step, 8 * step, origin=origin, **fields)


def peer(tip, applied=None, phase=Phase.TRAINING, **fields):
    return PeerProgress("c", "", phase, tip, (applied or tip).head, **fields)


def machine(peers, held=None, donor="", keeps=False, timeout=None, unreachable=()):
    made = Following(PEER_TIMEOUT, random.Random(0), str, keeps)
    if held is not None:
        made.adopted(held, donor)
    made.learn(peers, unreachable)
    made.begin(0.0, timeout)
    return made


def donors(decision):
    assert isinstance(decision, Fetch), decision
    return set(decision.donors)


def test_a_first_download_has_several_donors_of_the_best_history_and_a_sharded_one_has_one():
    level = {f"p{index}": peer(at(5)) for index in range(6)}
    others = {
        "behind": peer(at(4)),
        "backlog": peer(at(5), at(4)),
        "private": peer(at(5), sharing=False),
        "joining": peer(at(9), phase=Phase.CATCHING_UP),
        "left": peer(at(9), phase=Phase.LEFT),
        "follower": following_progress(at(9)),
    }
    chosen = donors(machine(level | others).decide(0))
    assert len(chosen) == MAX_DONORS and chosen < level.keys()
    jobs = {name: replace(record, shards=(name, "x")) for name, record in level.items()}
    assert len(donors(machine(jobs).decide(0))) == 1


def test_the_last_donor_is_waited_for_briefly_and_only_while_it_is_in_the_rounds():
    peers = {"old": peer(at(4)), "new": peer(at(5))}
    waiting = machine(peers, at(3), "old")
    assert waiting.decide(0) == Wait(GRACE)
    assert donors(waiting.decide(GRACE)) == {"new"}
    waiting.learn({"old": peer(at(5)), "new": peer(at(6))}, ())
    assert donors(waiting.decide(0.1)) == {"old"}
    peers["old"] = keeping_progress("old", at(4), 1, "c", "", False)
    assert donors(machine(peers, at(3), "old").decide(0)) == {"new"}


def test_rounds_that_wait_in_every_backlog_are_no_reason_to_wait_or_to_fail():
    waiting = machine({"p": peer(at(5), at(4))}, at(4), "p")
    assert waiting.decide(GRACE) == UpToDate()
    assert donors(machine({"p": peer(at(5), at(4))}, at(3), "p").decide(GRACE)) == {"p"}


@pytest.mark.parametrize(
    ("best", "follower", "keeper"),
    [
        (peer(at(6)), True, True),
        (peer(at(4)), False, False),
        (peer(at(4, finished=True)), True, False),
        (peer(at(2, "b")), True, False),
        (peer(at(2, "b"), protects=True), True, True),
        (peer(at(0, "b")), False, False),
    ],
)
def test_who_takes_which_history_in_place_of_step_5(best, follower, keeper):
    for keeps, wanted in ((False, follower), (True, keeper)):
        assert isinstance(machine({"p": best}, at(5), keeps=keeps).decide(0), Fetch) == wanted


def test_a_history_that_the_run_refuses_is_not_taken():
    peers = {"ours": peer(at(6), protects=True), "foreign": peer(at(90, "b"))}
    assert donors(machine(peers).decide(0)) == {"ours"}
    keeper = machine({}, keeps=True)
    keeper.adopted(at(6), protects=True)
    keeper.learn({"foreign": peers["foreign"]}, ())
    assert keeper.wanted() is None


def test_giving_up_names_each_peers_reason():
    peers = {
        "far": peer(at(5)),
        "private": peer(at(5), sharing=False),
        "stuck": peer(at(5), phase=Phase.STUCK),
    }
    waiting = machine(peers, timeout=7.0, unreachable=["far"])
    assert waiting.decide(6.9) == Wait(7.0)
    assert waiting.decide(7.0).reasons == {
        "far": "cannot be reached from here",
        "private": "has allow_state_sharing off",
        "stuck": "is stuck",
    }
    assert waiting.is_hopeless(Fetch({name: peers[name] for name in ("far", "stuck")}))
    assert machine({}).decide(GRACE) == GiveUp({})
    assert machine({}, at(5, finished=True)).decide(0) == UpToDate()


def test_a_keeper_rests_between_downloads_but_fetches_the_end_at_once():
    schedule = KeeperSchedule(60.0, PEER_TIMEOUT)
    assert schedule.due_at(None) == math.inf and schedule.due_at(at(1)) <= 0
    schedule.ended(0.0, 1.0, kept=True)
    assert schedule.due_at(at(2)) == 60.0
    schedule.ended(60.0, 160.0, kept=True)
    assert schedule.due_at(at(3)) == 560.0
    assert schedule.due_at(at(3, finished=True)) == 160.0
    schedule.ended(160.0, 160.0, kept=False)
    assert schedule.due_at(at(3, finished=True)) == 162.0
    for _ in range(10):
        schedule.ended(200.0, 200.0, kept=False)
    assert schedule.due_at(at(3)) == 260.0


@pytest.mark.parametrize("timeout", [None, 3.0])
def test_whatever_the_peers_do_an_update_ends_and_never_goes_back(timeout):
    for seed in range(300):
        rng, now, step = random.Random(seed), 0.0, 3
        following, failing = machine({}, keeps=seed % 2 == 0), rng.choice([0, 0.5, 1])
        for _ in range(10):
            following.begin(began := now, timeout)
            before = following.held
            while True:
                step += rng.random() < 0.3
                peers = {
                    name: peer(
                        tip := at(step - rng.choice([0, 0, 1, 2])),
                        at(tip.step - rng.choice([0, 0, 1])),
                        rng.choice([*Phase, *[Phase.TRAINING] * 8]),
                        sharing=rng.random() < 0.9,
                    )
                    for name in rng.sample("pqrs", rng.randrange(5))
                }
                following.learn(peers, unreachable := rng.sample("pqrsxyzw", 1))
                decision = following.decide(now)
                assert now <= began + (timeout or GRACE + 2 * PEER_TIMEOUT) + 0.2, seed
                if isinstance(decision, Wait):
                    assert decision.until > now, seed
                    now = min(decision.until, now + rng.expovariate(2))
                    continue
                if not isinstance(decision, Fetch):
                    break
                for name, record in decision.donors.items():
                    assert record.sharing and name not in unreachable, seed
                    assert record.phase not in (Phase.CATCHING_UP, Phase.STUCK, Phase.LEFT), seed
                now += 0.1
                got = at(int(record.applied[1:], 16))
                if rng.random() < failing:
                    following.failed(decision, "failed", now)
                elif following.accepts(decision, got):
                    following.adopted(got, name)
                    assert before is None or got.step > before.step, seed
                    break
