"""The parts of the data machines by themselves, and scripted schedules of whole runs."""

import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zswarm.protocol.training.data import ledger, ranges, sample_order
from zswarm.protocol.training.step_due import GlobalBatch, LocalSteps
from zswarm.testing.sim.training.keeper import SimKeeper
from zswarm.testing.sim.training.loader_script import LoaderScript
from zswarm.testing.sim.training.world import TrainingWorld
from zswarm.wire import limits, training
from zswarm.wire.training import DataPlan, DataReport, History, Leases, Ledger, PeerProgress, Phase

METHODS = {"Optimizer": lambda: GlobalBatch(32, 1e-4), "DiLoCo": lambda: LocalSteps(4, 1, 0)}
methods = pytest.mark.parametrize("method", METHODS)
some_positions = st.sets(st.integers(0, 30))


def as_ranges(positions):
    return tuple(sorted(positions ^ {position + 1 for position in positions}))


@settings(derandomize=True, deadline=None, database=None)
@given(some_positions, some_positions, st.integers(0, 31))
def test_ranges_behave_as_sets(one, other, count):
    a, b = as_ranges(one), as_ranges(other)
    assert ranges.union(a, b) == as_ranges(one | other)
    assert ranges.minus(a, b) == as_ranges(one - other)
    assert ranges.common(a, b) == as_ranges(one & other)
    assert ranges.first(a, count) == as_ranges(set(sorted(one)[:count]))
    assert ranges.after(a, count) == as_ranges(set(sorted(one)[count:]))
    assert ranges.size(a) == len(one)


@pytest.mark.parametrize("length", [1, 2, 3, 17, 16_384, 16_385, 40_001])
def test_each_epoch_is_a_permutation(length):
    order = sample_order.indices(DataPlan(length, seed=3), (0, 2 * length))
    assert sorted(order[:length]) == sorted(order[length:]) == list(range(length))


def test_the_order_mixes_well_and_never_changes_since_checkpoints_rely_on_it():
    firsts = Counter(sample_order.indices(DataPlan(10, seed=s), (0, 1))[0] for s in range(2000))
    assert len(firsts) == 10 and all(140 < count < 260 for count in firsts.values())
    order = sample_order.indices(DataPlan(10**9), (5 * 10**8, 5 * 10**8 + 2000))
    assert all(140 < count < 260 for count in Counter(i // 10**8 for i in order).values())
    assert sample_order.indices(DataPlan(1000), (0, 3, 1000, 1003)) == [
        513,
        733,
        797,
        686,
        380,
        288,
    ]


def test_a_round_clashes_over_shared_positions_other_data_and_too_many_pieces():
    plan = DataPlan(10**6)
    known, own = Ledger(plan, (0, 10)), DataReport(plan, (10, 20), (30, 40))
    assert not ledger.clash(known, [own, DataReport(plan, (20, 30))])
    for other in (
        DataReport(plan, (9, 10)),
        DataReport(plan, (19, 21)),
        DataReport(plan, (), (39, 41)),
    ):
        assert "same samples" in ledger.clash(known, [own, other])
    assert "different data" in ledger.clash(None, [own, DataReport(DataPlan(7))])
    scattered = DataReport(plan, tuple(range(100, 100 + 2 * training.MAX_REPORT_RANGES)))
    assert "more pieces" in ledger.clash(known, [own, scattered])


@pytest.mark.parametrize("bad", [(1,), (2, 1), (1, 1), (0, 2, 2, 3), tuple(range(4098))])
def test_positions_that_are_no_set_or_too_many_are_refused(bad):
    plan, start = DataPlan(5), History("0" * 32)
    record = PeerProgress("c", "", Phase.TRAINING, start, start.head, leases=Leases(plan, bad))
    assert training.decode_progress(training.encode(record)) is None
    metadata = training.RoundMetadata(4, data=DataReport(plan, bad))
    assert training.decode_metadata(training.encode(metadata)) == training.RoundMetadata()
    with pytest.raises(ValueError, match="positions"):
        Ledger(plan, bad)


def test_the_largest_ledger_and_leases_fit_in_a_record():
    def scattered(count):
        return tuple(range(2**58, 2**58 + 2 * count))

    plan, each = DataPlan(2**59), scattered(training.MAX_LEASE_RANGES)
    tip = History("0" * 32, ledger=Ledger(plan, scattered(training.MAX_LEDGER_RANGES)))
    record = PeerProgress("c", "", Phase.READY, tip, tip.head, leases=Leases(plan, *[each] * 4))
    assert len(training.encode(record)) < limits.MAX_RECORD_BYTES * 0.75


def world_of(method, seed=0):
    return TrainingWorld(random.Random(seed), METHODS[method](), peer_timeout=10.0)


def spawn(world, plan, seconds=0.05, batch_size=4, **settings):
    script = world.spawn(seconds, batch_size, LoaderScript, **settings)
    script.plan, script.driver.work_seconds = plan, 0.0
    world.clock.run(0.1)
    return script


def history_of(script):
    return script.driver.model.history


@methods
def test_the_ledger_stays_small_on_a_billion_samples_while_peers_come_and_go(method):
    world, plan, sizes = world_of(method), DataPlan(10**9, 2 * 10**9), []
    scripts = [spawn(world, plan, seconds) for seconds in (0.05, 0.05, 0.07, 1.0)]
    for turn in range(60):
        world.clock.run(0.5)
        sizes.append(
            ranges.pieces(max(map(history_of, scripts), key=lambda h: h.order).ledger.done)
        )
        if turn % 10 == 9:
            world.crash(scripts.pop(turn % 3))
            scripts.insert(0, spawn(world, plan))
    assert history_of(scripts[1]).step > 50 and max(sizes) <= 3 * len(scripts)
    assert world.checks.tally["batches refused as duplicate"] <= 4


@methods
def test_a_very_slow_peer_s_leases_do_not_hold_up_the_end(method):
    world, plan = world_of(method), DataPlan(400, 400)
    slow = spawn(world, plan, seconds=300.0)
    slow.ahead = 4
    fast = spawn(world, plan)
    assert slow.driver.coordinator.run.data.drawn
    assert world.clock.run(1.5 * 100 * 0.05 + 3, lambda: fast.finished)
    assert history_of(fast).samples == 400


@methods
@pytest.mark.parametrize("seed", range(4))
def test_the_last_samples_of_all_peers_go_into_one_short_step(method, seed):
    world, plan = world_of(method, seed), DataPlan(410, 410)
    scripts = [spawn(world, plan, seconds) for seconds in (0.05, 0.05, 0.08)]
    steps = {}
    while not scripts[0].finished:
        world.clock.run(0.005)
        steps[history_of(scripts[0]).step] = history_of(scripts[0]).samples
    sizes = [steps[step] - steps[step - 1] for step in range(max(steps) - 3, max(steps))]
    assert min(sizes) >= 16


@methods
def test_trainers_never_wait_for_a_keeper_and_go_on_from_it_after_a_night(method):
    world, plan = world_of(method), DataPlan(2000, 2000)
    keeper = SimKeeper(world.clock, world.rng, world.net, "keeper", shards=1)
    first = [spawn(world, plan, min_group_size=2) for _ in range(2)]
    assert world.clock.run(4, lambda: keeper.state is not None and keeper.state.history.step > 5)
    assert all("keeper" not in members for members in world.checks.members.values())
    for script in first:
        world.crash(script)
    world.clock.run(1000)
    kept, morning = keeper.state.history, spawn(world, plan, batch_size=7)
    morning.leaves = True
    assert world.clock.run(1, lambda: morning.joined) and history_of(morning) == kept
    assert world.clock.run(60, lambda: not world.live)
    assert keeper.state.history == history_of(morning) and keeper.state.history.finished
    late = spawn(world, plan)
    assert world.clock.run(1, lambda: late.joined) and late.finished
