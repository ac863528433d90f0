import concurrent.futures
import contextlib
import gc
import random
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.averaging import LARGE, PATIENCE, assert_averaged, muted, outcomes, step_all, values
from tests.runtime.state_transfer.throttle import Throttle
from tests.waiting import until
from zswarm import (
    Codec,
    NoGroupError,
    RoundError,
    RoundTimeout,
    Swarm,
    ZswarmError,
    ZswarmTimeout,
)
from zswarm.protocol.round.work import Stage
from zswarm.protocol.step_events import StartStep
from zswarm.testing import local_swarm


def test_a_cancelled_search_leaves_no_seat_behind(swarms, team):
    members = team(swarms[3:5])
    future = members[0].start(weight=100)
    assert future.cancel()
    assert future.cancelled()
    assert not concurrent.futures.wait([future], PATIENCE).not_done
    results = step_all(members)
    assert_averaged(members, results)
    assert set(results[0].weights.values()) == {1}


@pytest.mark.parametrize("ending", ["cancel", "timeout", "close", "leave"])
def test_the_others_regroup_when_a_member_walks_out_of_a_round(swarms, team, stack, ending):
    swarm = stack.enter_context(Swarm(swarms[0].address, name="quitter"))
    quitter, *others = members = team([swarm, *swarms[3:5]], size=LARGE)
    with muted(swarm):
        futures = [member.start() for member in others]
        others[0].wait_for_ready(2)
        future = quitter.start(timeout=1 if ending == "timeout" else None)
        quitter.wait_for_round()
        if ending == "cancel":
            assert future.cancel()
        elif ending == "timeout":
            assert isinstance(future.exception(PATIENCE), RoundTimeout)
        else:
            (quitter.averager if ending == "close" else swarm).close()
            assert isinstance(future.exception(0), ZswarmError)
        results = outcomes(futures)
    assert quitter.untouched
    assert_averaged(others, results)
    assert [(len(r.peers), r.attempts) for r in results] == [(2, 2)] * 2
    assert results[0].setbacks[0].startswith("quitter ")
    if ending in ("cancel", "timeout"):
        for member in others:
            member.reset()
        assert_averaged(members, step_all(members))


def test_cancel_is_refused_once_the_result_is_held(swarms, team):
    slow, fast = team(swarms[:2], size=LARGE)
    engine, delayed = slow.swarm.engine, []
    stage = engine._handlers[Stage]
    engine.on(Stage, delayed.append)
    try:
        futures = [slow.start(), fast.start()]
        until(lambda: "confirm" in fast.averager.waiting_for())
        assert not futures[1].cancel()
        assert fast.untouched
    finally:
        engine.on(Stage, stage)
        engine.query(lambda _: [stage(work) for work in delayed])
    assert_averaged([slow, fast], outcomes(futures))


def test_a_cancel_that_races_the_commit_takes_the_peer_out_whole_or_not_at_all(swarms, team):
    members, rng = team(swarms[2:5], size=50_000), random.Random(0)
    usual = max(result.seconds for result in step_all(members))
    for _ in range(40):
        for member in members:
            member.reset()
        racer = rng.choice(members)
        others = [member for member in members if member is not racer]
        futures, future = [member.start() for member in others], racer.start()
        time.sleep(rng.uniform(0, usual) ** 2 / usual)  # picks the moment, and waits for nothing
        if future.cancel():
            assert racer.untouched
            future = racer.start(weight=7)
        # Told of a walk-out the others go on alone. Otherwise they wait for the racer's next step.
        results = outcomes(futures)
        assert_averaged(others, results)
        if racer.id in results[0].peers:
            assert_averaged(members, [*results, *outcomes([future])])
        else:
            assert future.cancel()
            assert racer.untouched


def test_a_member_that_answers_pings_but_moves_no_data_is_left_out(team):
    with local_swarm(3, peer_timeout=1.0) as trio, muted(trio[1]):
        first, mute, last = team(trio, size=LARGE, bandwidth=10_000)
        future = mute.start()
        results = step_all([first, last])
        assert_averaged([first, last], results)
        assert mute.id not in results[0].peers
        assert "peer-1 moved no data" in results[0].setbacks[0]
        assert len(trio[0].peers()) == 2
        assert future.cancel()
        assert mute.untouched


def test_a_round_is_repeated_with_everyone_after_its_connections_are_reset(team, stack):
    proxy = Throttle(hold_after=200_000)
    stack.callback(proxy.close)
    node = stack.enter_context(Swarm(shared_memory=False, **proxy.swarm_options))
    clients = [stack.enter_context(Swarm(node.address, client_mode=True)) for _ in range(2)]
    members = team([node, *clients], size=LARGE, min_group_size=3)
    futures = [member.start() for member in members]
    assert proxy.holding.wait(PATIENCE)
    assert all(member.untouched for member in members)
    proxy.reset()
    results = outcomes(futures)
    assert_averaged(members, results)
    assert min(result.attempts for result in results) > 1


class Copying(Codec):
    name, lossless = "copying", True

    def __init__(self, broken):
        self.broken = broken

    def encode(self, values):
        if self.broken:
            raise ArithmeticError("out of order")
        return values.numpy().tobytes()

    def decode(self, payload, out):
        out.copy_(torch.frombuffer(payload, dtype=out.dtype))


def test_a_codec_that_raises_fails_only_its_own_peer(swarms, team):
    broken, *others = [
        team.add(swarms[i], size=LARGE, compression=Copying(not i)) for i in range(3)
    ]
    futures = [member.start() for member in others]
    with pytest.raises(RoundError, match="out of order") as caught:
        broken.step()
    assert isinstance(caught.value.__cause__, ArithmeticError)
    assert broken.untouched
    assert_averaged(others, outcomes(futures))


def test_the_tensors_belong_to_a_step_until_it_is_done(swarms, team):
    members = first, second = team(swarms[:2])
    future = first.start()
    with pytest.raises(ZswarmError, match="still under way"):
        first.step()

    def read():
        with first.averager.get_tensors() as (tensor,):
            return tensor.clone()

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        until(lambda: first.averager._tensor_lock._queued)
        assert_averaged(members, outcomes([future, second.start()]))
        assert torch.equal(reading.result(PATIENCE), second.tensor)


def test_a_step_waits_for_get_tensors_in_another_thread_and_raises_inside_it(swarms, team):
    first, second = team(swarms[:2])
    with ThreadPoolExecutor(1) as pool:
        with first.averager.get_tensors() as (tensor,):
            with pytest.raises(ZswarmError, match="inside get_tensors"):
                first.step()
            with pytest.raises(ZswarmTimeout, match="another thread"):
                pool.submit(first.step, timeout=0.01).result()
            futures = [pool.submit(first.step), second.start()]
            tensor.fill_(4)
        outcomes(futures)
    torch.testing.assert_close(second.tensor, (4 + values(2)) / 2)


def test_a_waiting_get_tensors_goes_before_the_next_step(swarms, team):
    member, _ = team(swarms[:2])

    def edit():
        with member.averager.get_tensors() as (tensor,):
            tensor.zero_()

    with ThreadPoolExecutor(1) as pool:
        for _ in range(20):
            member.reset()
            future = member.start()
            pool.submit(edit)
            until(lambda: member.averager._tensor_lock._queued)
            assert future.cancel()
            future = member.start()
            edited = not member.tensor.any()
            assert future.cancel()
            assert edited


def test_a_done_callback_may_start_the_next_step(swarms, team):
    members, finished = team(swarms[3:5]), threading.Semaphore(0)

    def chain(member, left):
        if not left:
            return finished.release()
        member.start().add_done_callback(lambda f: f.result() and chain(member, left - 1))

    for member in members:
        chain(member, 20)
    assert all(finished.acquire(timeout=PATIENCE) for _ in members)
    assert torch.equal(members[0].tensor, members[1].tensor)


def test_steps_end_while_every_handler_is_stuck(team, stack):
    pair, release, stuck = stack.enter_context(local_swarm(2)), threading.Event(), []
    stack.callback(release.set)
    for topic in map(str, range(40)):
        pair[0].on(topic, lambda *_: (stuck.append(None), release.wait()))
        pair[1].send(pair[0].peer_id, topic, None)
    until(lambda: len(stuck) >= 32)
    members = team(pair, size=LARGE)
    assert_averaged(members, step_all(members))


def test_a_close_that_overtakes_a_step_leaves_the_swarm_alive(swarms, team, monkeypatch):
    member, _ = team(swarms[:2])
    reactor = member.swarm.engine.reactor
    call, closer = reactor.call, threading.Thread(target=member.averager.close)

    def close_first(fn):
        monkeypatch.undo()
        closer.start()
        closer.join(0.2)  # it must not get through, so this only gives it the chance
        call(fn)

    monkeypatch.setattr(reactor, "call", close_first)
    with pytest.raises(ZswarmError, match="closed"):
        member.step()
    closer.join()
    assert len(member.swarm.peers()) == 5
    with pytest.raises(ZswarmError, match="closed"):
        member.step()


def test_ctrl_c_at_any_line_of_starting_a_step_leaves_the_averager_usable(swarms, team):
    member = team.add(swarms[0], min_group_size=1)
    files = ("averager.py", "step_driver.py", "tensor_lock.py")

    def interrupt(frame, event, _):
        nonlocal countdown
        if not frame.f_code.co_filename.endswith(files):
            return None
        # A signal is handled between calls, and never as a `with` block lets go of its lock.
        if event in ("call", "return"):
            countdown -= 1
            if countdown == 0:
                raise KeyboardInterrupt
        return interrupt

    usual, interrupted = sys.gettrace(), 0
    for point in range(1, 100):
        countdown = point
        sys.settrace(interrupt)
        try:
            member.step()
            break
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.settrace(usual)
        with member.averager.get_tensors():
            pass
        member.step()
    assert 5 < interrupted < 99


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer that signals")
@pytest.mark.timeout(method="thread")  # its usual method needs the same timer
def test_a_signal_at_any_moment_of_a_loop_of_steps_is_just_an_interrupt(swarms, team, stack):
    member, rng = team.add(swarms[0], min_group_size=1), random.Random(0)
    stack.callback(signal.signal, signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    stack.callback(signal.setitimer, signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in range(500):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 5e-4))
            for _ in range(100):  # Python drops an interrupt that lands in a finalizer
                member.averager.step()
                member.swarm.peers()
            signal.setitimer(signal.ITIMER_REAL, 0)
        member.reset()
    assert member.step().peers == (member.id,)


def test_ctrl_c_before_the_io_thread_hears_of_a_step_frees_the_tensors(swarms, team, monkeypatch):
    members = team(swarms[:2])

    def interrupt(_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(swarms[0].engine.reactor, "call", interrupt)
    with pytest.raises(KeyboardInterrupt):
        members[0].step()
    assert_averaged(members, step_all(members))


def test_a_failed_step_does_not_keep_its_callers_tensors_alive(swarms, team):
    member, _ = team(swarms[:2])

    def train():
        activations = torch.zeros(3)
        try:
            member.step(timeout=0)
        except NoGroupError:
            return weakref.ref(activations)

    gc.disable()
    try:
        activations = train()
        until(lambda: activations() is None, seconds=5)
    finally:
        gc.enable()


def test_the_switch_interval_is_short_only_while_a_background_round_moves(swarms, team):
    usual, members = sys.getswitchinterval(), team(swarms[:2], size=LARGE)
    with muted(swarms[0]):
        futures = [members[0].start()]
        members[0].wait_for_ready(1)
        assert sys.getswitchinterval() == usual
        futures.append(members[1].start())
        until(lambda: sys.getswitchinterval() < usual)
        assert all(future.cancel() for future in futures)
    assert sys.getswitchinterval() == usual
    for _ in range(20):
        step_all(members)
    assert sys.getswitchinterval() == usual


def test_a_bug_on_the_io_thread_reaches_every_caller_and_the_others_go_on(swarms, team, caplog):
    with Swarm(swarms[0].address) as swarm, ThreadPoolExecutor(2) as pool:
        victim, *others = team([swarm, *swarms[:2]])
        idle, release, entered = (
            team.add(swarm, prefix="idle"),
            threading.Event(),
            threading.Event(),
        )
        swarms[0].on("stuck", lambda *_: (entered.set(), release.wait()))
        waiting = [
            idle.start(timeout=None),
            pool.submit(swarm.wait_for_peers, 100, timeout=None),
            pool.submit(swarm.request, swarms[0].peer_id, "stuck", None, timeout=None),
        ]
        assert entered.wait(PATIENCE)
        futures = [member.start() for member in others]
        swarm.engine.peer._events[StartStep] = lambda event: 1 / 0
        for future in [victim.start(), *waiting]:
            error = future.exception(PATIENCE)
            assert isinstance(error, ZswarmError)
            assert isinstance(error.__cause__, ZeroDivisionError)
        release.set()
        for call in (swarm.peers, victim.step):
            with pytest.raises(ZswarmError, match="internal error"):
                call()
        assert_averaged(others, outcomes(futures))
    assert "ZeroDivisionError" in caplog.text
