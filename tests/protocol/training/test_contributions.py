"""Each name's samples and steps are exact, bounded, and not a member's to give away."""

import random

import msgspec
import pytest

from zswarm.protocol.training import contributions, history
from zswarm.protocol.training.step_due import GlobalBatch
from zswarm.protocol.training.tasks import Update
from zswarm.testing.sim.training.world import TrainingWorld
from zswarm.wire import limits, training
from zswarm.wire.training import MAX_CONTRIBUTORS, MAX_TALLY, Contribution, History, RoundMetadata

START = History("0" * 32)


def after(before, credits, samples=None):
    samples = sum(credits.values()) if samples is None else samples
    tip = history.extended(before, "round", samples, 1)
    update = Update(before, tip, RoundMetadata(samples, credits=credits), None, False)
    return contributions.credited(before, update)


def test_the_card_outranks_what_a_peer_calls_itself():
    parts = {"a": RoundMetadata(name="bob", credits={"bob": 4}), "b": RoundMetadata(name="carol")}
    cards = {"a": "alice", "b": ""}
    credits = contributions.of_members(parts, {"a": 4.0, "b": 2.0}, cards.__getitem__)
    assert credits == {"alice": 4, "carol": 2}


def test_nobody_gives_out_more_samples_than_a_step_has():
    parts = {"a": RoundMetadata(credits={"alice": 9}), "b": RoundMetadata(credits={"bob": 2})}
    assert contributions.of_delegates(parts, {"a": 4.0, "b": 2.0}) == {"bob": 2}
    assert after(START, {"alice": 9}, samples=4).unattributed == 4


def test_a_full_table_stays_exact_and_fits_in_a_record():
    names = [contributions.listed_name(f"{'é' * 190}{n}") for n in range(MAX_CONTRIBUTORS + 3)]
    each = MAX_TALLY // 1024
    full = after(START, dict.fromkeys(names, each))
    assert len(full.contributions) == MAX_CONTRIBUTORS and full.unattributed == 3 * each
    known = full.contributions[0].name
    later = after(full, {known: 1, "late": 5})
    assert later.contributions[0] == Contribution(known, each + 1, 2)
    assert later.unattributed == 3 * each + 5
    assert training.decode_contributions(training.encode_contributions(later)) == later
    assert later.for_progress() == msgspec.structs.replace(later, contributions=())


def test_a_delegate_passes_on_the_largest_credits():
    credits = {f"{n:020}": n + 1 for n in range(limits.MAX_MEMBERS)}
    carried = contributions.carried(credits)
    assert len(msgspec.msgpack.encode(carried)) <= training.MAX_CARRIED_CREDIT_BYTES
    assert len(carried) >= 450 and min(carried.values()) == len(credits) - len(carried) + 1


@pytest.mark.parametrize(
    "table", [[("a", 5, 1)], [("a", 1, 1), ("a", 1, 1)], [("a" * 81, 1, 1)], [("a", -1, 1)]]
)
def test_a_table_that_no_run_could_have_is_refused(table):
    record = {"head": START.head, "samples": 4, "contributions": [("a", 4, 1)]}
    assert training.decode_contributions(msgspec.msgpack.encode(record))
    record["contributions"] = table
    assert training.decode_contributions(msgspec.msgpack.encode(record)) is None


def test_one_peer_tells_observers_and_another_takes_over_at_its_death():
    world = TrainingWorld(random.Random(1), GlobalBatch(12, drift_tolerance=1e-4))
    first, second, third = sorted((world.spawn() for _ in range(3)), key=lambda s: s.driver.name)
    world.clock.run(10.0)
    for script in world.live:
        world.pause(script, 100.0)
    world.clock.run(6.0)
    final = first.driver.model.history
    assert first.driver.announced == final and final.contributions
    assert final not in (second.driver.announced, third.driver.announced)
    world.crash(first)
    world.clock.run(6.0)
    assert second.driver.announced == second.driver.model.history != third.driver.announced
