"""A signal may arrive anywhere inside zswarm, and its handler may raise or call `close()`."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.averaging import PATIENCE, Member, same_bits
from tests.waiting import until
from zswarm import Swarm, ZswarmError, ZswarmTimeout
from zswarm.protocol.peer import Tick
from zswarm.runtime import signal_safety

pytestmark = pytest.mark.timeout(120, method="thread")  # a deadlock here ignores signals


def interrupt(call, handler, point):
    """Run `call`, and `handler` on top of it at its point-th call or return inside zswarm.

    Returns whether `call` got that far.
    """
    points, reached = itertools.count(1), False

    def profile(frame, event, _):
        nonlocal reached
        # Python handles a signal when a function begins, and after one that is built in returns.
        ours = frame.f_globals.get("__name__", "").startswith("zswarm")
        if ours and event in ("call", "c_return") and next(points) == point:
            reached = True
            handler()

    sys.setprofile(profile)
    try:
        call()
    except (KeyboardInterrupt, ZswarmError):
        if not reached:
            raise
    finally:
        sys.setprofile(None)
    return reached


def ctrl_c():
    raise KeyboardInterrupt


def ask_idle(swarm):
    """Make a call that has to wake the I/O thread."""
    until(lambda: swarm.engine.reactor._asleep)
    return swarm.peers()


@pytest.fixture
def short_reentrant_wait(monkeypatch):
    monkeypatch.setattr(signal_safety, "REENTRANT_WAIT_SECONDS", 0.05)


def test_a_handler_that_interrupts_a_query_closes_the_swarm_at_once(monkeypatch):
    monkeypatch.setattr(signal_safety, "REENTRANT_WAIT_SECONDS", 1000.0)
    for point in itertools.count(1):
        with Swarm() as swarm:
            if not interrupt(lambda: ask_idle(swarm), swarm.close, point):
                break
            assert not swarm.engine.reactor.running
    assert point > 10


@pytest.mark.parametrize("raises", [False, True])
def test_the_io_thread_still_wakes_in_and_after_a_handler(raises):
    def handler():
        if raises:
            ctrl_c()
        assert swarm.peers() == []

    with Swarm(peer_timeout=1e5) as swarm:  # no timer comes to the rescue
        for point in itertools.count(1):
            if not interrupt(lambda: ask_idle(swarm), handler, point):
                break
            assert swarm.peers() == []
    assert point > 10


@pytest.mark.parametrize("closed", ["averager", "swarm"])
def test_a_handler_may_close_at_any_point_of_a_step(closed, short_reentrant_wait):
    def close_during_step(point):
        def handler():
            getattr(member, closed).close()
            saved.append(member.tensor.clone())

        saved = []
        with Swarm(host.address) as swarm:
            member = Member(swarm, 2, f"run-{point}")
            with Member(host, 1, member.prefix).averager as partner:
                partner.step(wait=False)
                if not interrupt(member.step, handler, point):
                    return False
            with pytest.raises(ZswarmError, match="closed"):
                member.step()
        assert same_bits(member.tensor, saved[0])
        assert not swarm.engine.reactor.running
        return True

    with Swarm() as host:
        assert len(list(itertools.takewhile(close_during_step, itertools.count(1)))) > 30


def test_a_handler_may_close_at_any_point_of_a_send(short_reentrant_wait):
    for point in itertools.count(1):
        with Swarm() as swarm:
            swarm.on("topic", lambda *_: None)
            if not interrupt(lambda: swarm.send(swarm.peer_id, "topic", 1), swarm.close, point):
                break
            until(lambda: not swarm.engine.running)
    assert point > 10


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize("closed", ["averager", "swarm"])
def test_an_interrupted_close_is_completed_by_the_next(closed, raises, short_reentrant_wait):
    for point in itertools.count(1):
        with Swarm() as swarm:
            member = Member(swarm, 1, "run")
            step, close = member.start(), getattr(member, closed).close
            if not interrupt(close, ctrl_c if raises else close, point):
                break
            close()
            assert isinstance(step.exception(PATIENCE), ZswarmError)
            if closed == "swarm":
                assert not swarm.engine.reactor.running
            else:
                Member(swarm, 1, "run")  # the prefix is free again
    assert point > 10


def test_a_query_that_the_interrupted_call_blocks_raises(short_reentrant_wait):
    release = threading.Event()

    def handler():
        with pytest.raises(ZswarmTimeout, match="signal handler"):
            swarm.peers()
        release.set()

    with Swarm() as swarm:
        swarm.engine.reactor.call(release.wait)
        assert interrupt(lambda: swarm.engine.post(Tick()), handler, 2)
        assert swarm.peers() == []


def test_every_close_returns_only_once_the_swarm_has_stopped():
    def close(_):
        swarm.close()
        return swarm.engine.reactor.running

    with Swarm() as swarm, ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(close, range(4)))
