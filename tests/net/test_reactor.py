import functools
import queue
import threading

import pytest

from tests.net.peers import PATIENCE
from zswarm.net.reactor import Reactor


@pytest.fixture
def reactor():
    reactor = Reactor("test-io", pytest.fail)
    reactor.start()
    yield reactor
    reactor.stop()


def test_calls_of_each_thread_run_in_order_before_it_stops(reactor):
    ran = [[] for _ in range(4)]

    def call_many(mine):
        for number in range(2000):
            reactor.call(functools.partial(mine.append, number))

    threads = [threading.Thread(target=call_many, args=(mine,)) for mine in ran]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    reactor.stop()
    assert ran == [list(range(2000))] * 4
    assert not reactor.running


def test_no_wake_up_is_lost(reactor):
    answers = queue.SimpleQueue()
    for _ in range(2000):
        reactor.call(lambda: answers.put(reactor.on_thread()))
        assert answers.get(timeout=PATIENCE)
    assert not reactor.on_thread()


def test_timers_fire_in_order_of_time_unless_cancelled(reactor):
    fired = queue.SimpleQueue()

    def book():
        now = reactor.now()
        reactor.call_at(float("inf"), lambda: fired.put("never"))
        reactor.call_at(now + 0.02, lambda: fired.put(reactor.now() >= now + 0.02))
        for _ in range(1000):
            reactor.call_at(now, lambda: fired.put("cancelled")).cancel()
        reactor.call_at(now + 0.01, lambda: fired.put("first"))

    reactor.call(book)
    assert [fired.get(timeout=PATIENCE) for _ in range(2)] == ["first", True]


def test_an_exception_cleans_up_and_is_then_reported():
    log = queue.SimpleQueue()
    reactor = Reactor("test-io", log.put)
    reactor.at_exit(lambda: log.put("cleaned"))
    reactor.start()
    reactor.call(lambda: 1 / 0)
    assert log.get(timeout=PATIENCE) == "cleaned"
    assert isinstance(log.get(timeout=PATIENCE), ZeroDivisionError)
    reactor.stop()
