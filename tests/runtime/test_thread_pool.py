import queue
import threading

import pytest

from tests.averaging import PATIENCE
from tests.waiting import until
from zswarm.runtime import thread_pool as pool_module
from zswarm.runtime.thread_pool import ThreadPool


def threads():
    return sum(thread.name == "tested" for thread in threading.enumerate())


@pytest.fixture
def errors():
    return queue.SimpleQueue()


@pytest.fixture
def pool(errors):
    pool = ThreadPool("tested", 3, errors.put)
    yield pool
    pool.close(PATIENCE)


def test_threads_start_on_demand_up_to_the_limit_and_end_when_idle(pool, monkeypatch):
    monkeypatch.setattr(pool_module, "_IDLE_SECONDS", 0.01)
    release, done = threading.Event(), []
    for count in range(1, 6):
        pool.submit(lambda: done.append(release.wait(PATIENCE)))
        assert threads() == min(count, 3)
    release.set()
    until(lambda: threads() == 0)
    assert done == [True] * 5
    pool.submit(done.clear)
    until(lambda: not done)


def test_an_error_is_handed_on_and_the_thread_goes_on(pool, errors):
    for _ in range(4):
        pool.submit(lambda: 1 / 0)
    assert all(type(errors.get(timeout=PATIENCE)) is ZeroDivisionError for _ in range(4))


def test_no_task_is_lost_to_close(pool):
    done = []
    for index in range(100):
        pool.submit(lambda index=index: done.append(index))
    pool.close(PATIENCE)
    pool.submit(lambda: done.append(100))
    assert (sorted(done), threads()) == (list(range(101)), 0)
