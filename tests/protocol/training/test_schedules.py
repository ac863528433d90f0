"""Scripted faults on the real training machines. Time is virtual, so it can be asserted on."""

import itertools
import random

import pytest

from zswarm import NoGroupError, NonFiniteError
from zswarm.protocol.training import events, tasks
from zswarm.protocol.training.step_due import GlobalBatch, LocalSteps
from zswarm.testing.sim.training.world import TrainingWorld

PEER_TIMEOUT = 10.0
BATCH = 0.2
METHODS = {"Optimizer": lambda: GlobalBatch(8, 1e-4), "DiLoCo": lambda: LocalSteps(2, 1, 0)}

methods = pytest.mark.parametrize("method", METHODS)
seeds = pytest.mark.parametrize("seed", range(3))


def running(method, count, seed=0, shards=1, **settings):
    """A run whose peers have all taken a few steps together."""
    rule = METHODS[method]()
    world = TrainingWorld(random.Random(seed), rule, shards=shards, peer_timeout=PEER_TIMEOUT)
    scripts = []
    for _ in range(count):
        scripts.append(world.spawn(BATCH, **settings))
        scripts[-1].driver.work_seconds = 0.0
        world.clock.run(0.1)
    assert world.clock.run(30, lambda: min(map(step_of, scripts)) >= 3 and together(world, scripts))
    for script in scripts:
        script.errors.clear()
    return world, scripts


def step_of(script):
    return script.driver.model.history.step


def together(world, scripts):
    """Whether all hold the result of one round, which had them all."""
    names = {script.driver.name for script in scripts}
    head, *others = {script.driver.model.history.head for script in scripts}
    return not others and world.checks.members.get(head, set()) >= names


def pauses(world, scripts, seconds):
    """The times between the run's global steps, over so many seconds."""
    times, end = [world.clock.now], world.clock.now + seconds
    while world.clock.now < end:
        step = max(map(step_of, scripts))
        world.clock.run(end - times[-1], lambda step=step: max(map(step_of, scripts)) > step)
        times.append(world.clock.now)
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def when(script, kind, act):
    """Act once, just as this script's driver starts a task of that kind."""

    def spy(driver, task):
        if isinstance(task, kind):
            driver.spy = lambda *_: None
            act()

    script.driver.spy = spy


@methods
@pytest.mark.parametrize(("count", "group"), [(2, 32), (3, 32), (5, 2)])
@pytest.mark.parametrize("shards", [1, 2])
def test_a_hung_trainer_is_left_out_once_by_name_and_comes_back(method, count, group, shards):
    world, (hung, *others) = running(method, count, shards=shards, max_group_size=group)
    world.hang(hung, 100.0)
    longest, *rest = sorted(pauses(world, others, 90.0), reverse=True)
    assert 0.95 * PEER_TIMEOUT < longest < PEER_TIMEOUT + 2
    assert rest[0] < 1.5
    for script in others:
        assert sum(f"without {hung.driver.name}" in text for text in script.driver.logs) == 1
    assert world.clock.run(30, lambda: together(world, [hung, *others]))


@methods
def test_a_trainer_that_hangs_in_its_own_loop_costs_one_short_wait(method):
    world, (hung, *others) = running(method, 3, backlog_limit=4)
    world.pause(hung, 100.0)
    assert max(pauses(world, others, 60.0)) < 1.5


def test_a_step_that_is_always_slower_than_peer_timeout_is_not_taken_for_a_hang():
    world, (slow, fast) = running("Optimizer", 2)

    def slow_down(driver, task):
        driver.hang_for = 1.5 * PEER_TIMEOUT * isinstance(task, tasks.ApplyUpdate)

    slow.driver.spy = slow_down
    world.clock.run(100)  # until its three fast steps are forgotten
    installs, step = slow.driver.installs, step_of(slow)
    world.clock.run(100)
    assert slow.driver.installs == installs and step_of(slow) >= step + 5
    assert step_of(fast) - step_of(slow) <= 1


@methods
@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("delay", [0.001, 0.005, 0.01, 0.015, 0.02, 0.03])
def test_an_interrupt_at_any_moment_of_a_round_leaves_a_peer_that_can_go_on(method, shards, delay):
    world, scripts = running(method, 2, shards=shards)
    victim = scripts[0]
    for _ in range(5):
        when(victim, tasks.StartRound, lambda: victim.driver.later(delay, victim.interrupt))
        step = step_of(victim)
        assert world.clock.run(30, lambda step=step: step_of(victim) > step + 2)
    assert all(isinstance(error, KeyboardInterrupt) for error in victim.errors)
    assert victim.errors or delay > 0.001
    assert world.clock.run(30, lambda: together(world, scripts))


@methods
def test_an_interrupted_call_does_not_wait_for_a_commit_that_is_in_doubt(method):
    world, (victim, other) = running(method, 2)

    def freeze_the_other(moment, hosts):
        if moment == "commit":
            world.rounds.spy = lambda *_: None
            world.freeze(other, 30.0)
            victim.driver.later(0.001, victim.interrupt)

    world.rounds.spy = freeze_the_other
    assert world.clock.run(10, lambda: other.driver.frozen)
    assert world.clock.run(1.2, lambda: victim.errors)
    assert world.clock.run(60, lambda: not other.driver.frozen and together(world, [victim, other]))


@methods
@pytest.mark.parametrize("shards", [1, 2])
def test_a_step_that_raises_reaches_its_script_once_and_harms_nobody(method, shards):
    world, scripts = running(method, 2, shards=shards)
    scripts[0].driver.raises = True
    world.clock.run(5)
    assert [type(error) for error in scripts[0].errors] == [ValueError] and not scripts[1].errors
    assert world.clock.run(5, lambda: together(world, scripts))


def fails_within(world, script, seconds):
    began = world.clock.now
    assert world.clock.run(3 * seconds, lambda: script.errors)
    assert isinstance(script.errors[0], NoGroupError)
    return world.clock.now - began <= seconds


def test_timeout_bounds_a_wait_for_a_batch_however_patient_the_peer_is():
    world, (waiting, slow) = running("DiLoCo", 2, patience=1000.0, timeout=2.0)
    world.pause(slow, 100.0)
    assert fails_within(world, waiting, 2.0 + 4 * BATCH + 0.1)


def test_timeout_bounds_a_transfer_of_shards_that_stalls():
    world, (one, other) = running("Optimizer", 2, shards=2, timeout=2.0)
    when(one, tasks.AverageShards, lambda: world.cut([one], [other], 100.0, bulk=True))
    assert world.clock.run(5, lambda: world.net.bulk_cuts)
    assert fails_within(world, one, 2.1)


@seeds
def test_timeout_bounds_the_wait_for_a_delegate_that_stalls(seed):
    world, scripts = running("Optimizer", 4, seed, max_group_size=2, timeout=2.0)
    delegate, *others = sorted(scripts, key=lambda script: script.driver.name)
    when(delegate, tasks.StartRound, lambda: world.clock.after(0.03, world.freeze, delegate, 9.0))
    assert world.clock.run(5, lambda: delegate.driver.frozen)
    assert world.clock.run(2.0 + 3 * BATCH + 0.6, lambda: all(script.errors for script in others))


def test_a_load_succeeds_after_a_background_round_has_failed():
    world, (idle, _) = running("DiLoCo", 2)
    driver, saved = idle.driver, idle.driver.model.checkpoint()
    world.pause(idle, 5.0)
    assert world.clock.run(2, lambda: not idle.pause_for)

    def fail_the_round():
        driver.later(0.0, driver.handle, events.RoundEnded(error=NonFiniteError("NaN")))
        driver.later(0.0, driver._cancel_round, None)

    when(idle, tasks.StartRound, fail_the_round)
    assert world.clock.run(3, lambda: driver.coordinator.run.background_error)
    ends = []
    driver.on_call_ended = ends.append
    driver.handle(events.LoadCalled(saved))
    assert world.clock.run(0.1, lambda: ends)
    assert ends[0].error is None and driver.model.history == saved.history
    assert driver.coordinator.run.background_error is None


@methods
@seeds
@pytest.mark.parametrize("both", [True, False])
def test_a_broken_link_costs_one_wait_and_one_download(method, seed, both):
    world, scripts = running(method, 3, seed)
    installs = sum(script.driver.installs for script in scripts)
    world.cut(scripts[:1], scripts[1:2], 60.0, both=both)
    longest, *rest = sorted(pauses(world, scripts, 60.0), reverse=True)
    assert longest < PEER_TIMEOUT and rest[0] < 1.0
    assert sum(script.driver.installs for script in scripts) == installs
    assert world.clock.run(PEER_TIMEOUT, lambda: together(world, scripts))
    assert sum(script.driver.installs for script in scripts) == installs + 1
    assert not any(script.errors for script in scripts)


@methods
@seeds
def test_two_peers_that_change_their_address_in_turn_are_soon_back(method, seed):
    world, scripts = running(method, 3, seed)
    for moving in scripts[:2]:  # nobody reaches it until it has announced its new address
        world.cut([moving], [script for script in scripts if script is not moving], 2.0)
        assert max(pauses(world, scripts, 20.0)) < PEER_TIMEOUT / 2
        assert world.clock.run(1.0, lambda: together(world, scripts))


@methods
@seeds
def test_a_peer_whose_bulk_data_is_blocked_does_not_download_in_a_loop(method, seed):
    world, scripts = running(method, 3, seed)
    downloads = []
    for script in scripts:
        script.driver.spy = lambda _, task: downloads.append(type(task) is tasks.StartDownload)
    world.cut(scripts[:1], scripts[1:], 100.0, bulk=True)
    steps = len(pauses(world, scripts, 100.0))
    assert steps > 100 and sum(downloads) < 10
    assert world.clock.run(3 * PEER_TIMEOUT, lambda: together(world, scripts))
