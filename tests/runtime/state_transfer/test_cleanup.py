"""However a download ends, the donor frees its snapshot and the joiner's tensors stay whole."""

import contextlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from tests.runtime.state_transfer.peers import ELEMENTS, MIB, SIZE, linux_only, segments, weights
from tests.waiting import until
from zswarm import ConfigError, NoDonorError, ZswarmError, ZswarmTimeout

pytestmark = linux_only


@pytest.fixture
def link(cluster):
    return cluster.throttle(hold_after=SIZE // 2)


def load_halfway(joiner, link, **options):
    future = joiner.load(wait=False, **options)
    assert link.holding.wait(30)
    return future


def untouched(joiner):
    return not joiner.tensors[0].any()


def no_load_runs():
    return not any(thread.name == "zswarm-load" for thread in threading.enumerate())


def test_a_timeout_frees_the_snapshot_and_the_retry_resumes(cluster, link):
    donor, joiner = cluster.donor(behind=link), cluster.joiner()
    while not link.holding.is_set():
        with pytest.raises(ZswarmTimeout) as caught:
            joiner.load(timeout=0.5)
    caught.match(r"\d MB of 8.4 MB had arrived(?s:.*)retry within 120 s resumes")
    until(lambda: not segments())
    assert untouched(joiner)
    link.open()
    assert joiner.load().bytes_received < 0.6 * SIZE
    assert joiner.holds(weights())
    assert donor.count("bytes_sent") < 1.1 * SIZE


def test_a_cancel_frees_both_sides_and_stops_the_sending(cluster, link):
    donor, joiner = cluster.donor(behind=link), cluster.joiner()
    future = load_halfway(joiner, link)
    assert segments()
    with pytest.raises(ConfigError, match="already"):
        joiner.load()
    assert future.cancel() and future.cancelled()
    until(lambda: not segments() and no_load_runs())
    assert untouched(joiner) and donor.count("bytes_sent") < SIZE
    link.open()
    assert joiner.load().bytes_received >= SIZE


@pytest.mark.parametrize("what", ["averager", "swarm"])
def test_closing_the_joiner_ends_its_load_and_its_lease(cluster, link, what):
    cluster.donor(behind=link)
    joiner = cluster.joiner()
    future = load_halfway(joiner, link)
    getattr(joiner, what).close()
    with pytest.raises(ZswarmError, match="closed"):
        future.result(30)
    until(lambda: not segments() and no_load_runs(), 5)
    assert untouched(joiner)


@pytest.mark.parametrize(
    "stop",
    [
        lambda donor: setattr(donor.averager, "allow_state_sharing", False),
        lambda donor: donor.averager.close(),
        lambda donor: donor.swarm.close(),
    ],
    ids=["sharing off", "averager closed", "swarm closed"],
)
def test_a_donor_that_stops_frees_its_snapshot_and_the_joiner_is_told(cluster, link, stop):
    donor, joiner = cluster.donor(behind=link), cluster.joiner()
    future = load_halfway(joiner, link)
    stop(donor)
    with pytest.raises(NoDonorError, match="no donor is left"):
        future.result(30)
    until(lambda: not segments(), 5)
    assert untouched(joiner)


def test_a_progress_function_that_raises_fails_the_load(cluster, link):
    cluster.donor(behind=link)
    joiner = cluster.joiner()
    with pytest.raises(ZeroDivisionError):
        joiner.load(progress=lambda done, total: done / 0)
    until(lambda: not segments(), 5)
    assert untouched(joiner)


def test_ctrl_c_cancels_a_load(cluster, link):
    cluster.donor(behind=link)
    joiner = cluster.joiner()
    main = threading.main_thread().ident
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(lambda: link.holding.wait(30) and signal.pthread_kill(main, signal.SIGINT))
        joiner.load(timeout=30)
    until(lambda: not segments() and no_load_runs(), 5)


def test_requests_to_a_donor_whose_tensors_are_locked_do_not_pile_up(cluster):
    donor, joiner = cluster.donor(), cluster.joiner()
    with donor.averager.get_tensors():
        while donor.count("snapshots") < 10:
            with pytest.raises(ZswarmTimeout, match="no donor had begun"):
                joiner.load(timeout=0.05)
        assert sum(thread.name == "zswarm-snapshot" for thread in threading.enumerate()) == 1
        assert not segments()
    joiner.load()
    assert joiner.holds(weights())


def test_a_third_version_gets_no_third_snapshot(cluster, link):
    donor = cluster.donor(behind=link)
    joiners, futures = [cluster.joiner() for _ in range(3)], []
    for joiner in joiners:
        link.holding.clear()
        futures.append(load_halfway(joiner, link))
        with donor.averager.get_tensors():
            donor.tensors[0].mul_(2)
    assert len(segments()) == 2
    link.open()
    for joiner, future, factor in zip(joiners, futures, (1, 2, 2), strict=True):
        future.result(30)
        assert joiner.holds(factor * weights())
    until(lambda: not segments(), 5)


def test_killed_donors_are_replaced_or_reported_and_leave_nothing(cluster):
    def shared_files():
        return {path.name for path in Path("/dev/shm").iterdir() if "zswarm" in path.name}

    before = shared_files()
    links = [cluster.throttle(hold_after=SIZE // 4) for _ in "ab"]
    first, second = [p.ready() for p in [cluster.process(behind=link) for link in links]]
    joiner = cluster.joiner()

    future = load_halfway(joiner, links[0])
    assert links[1].holding.wait(30)
    first.kill()
    links[1].open()
    assert set(future.result(30).donors) == {first.id, second.id}
    assert joiner.holds(weights())

    last = cluster.throttle(hold_after=SIZE // 4)
    third, late = cluster.process(behind=last, name="third"), cluster.joiner()
    second.kill()
    third.ready()
    until(lambda: third.id in {peer.peer_id for peer in late.swarm.peers()})
    future = load_halfway(late, last)
    third.kill()
    with pytest.raises(NoDonorError, match="third +is gone"):
        future.result(30)
    assert untouched(late) and shared_files() == before


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=lambda blow: blow.name)
def test_a_killed_or_frozen_joiner_loses_its_lease(cluster, link, blow):
    cluster.options["peer_timeout"] = 3.0 if blow == signal.SIGSTOP else 60.0
    cluster.donor(behind=link)
    joiner = cluster.process(seed=2, client_mode=True).ready()
    joiner.tell("load")
    assert link.holding.wait(30) and segments()
    os.kill(joiner.pid, blow)
    until(lambda: not segments(), 10)


def test_a_frozen_donor_is_left_behind(cluster):
    links = [cluster.throttle(hold_after=SIZE // 4) for _ in "ab"]
    frozen, alive = cluster.process(behind=links[0]).ready(), cluster.donor(behind=links[1])
    joiner = cluster.joiner(peer_timeout=60.0)
    future = load_halfway(joiner, links[0])
    os.kill(frozen.pid, signal.SIGSTOP)
    links[1].open()
    assert future.result(20).donors[0] == alive.id
    assert joiner.load(timeout=20).donors == (alive.id,)
    assert joiner.holds(weights())


class Gauge:
    """Watches a donor from outside. Its snapshots are mapped nowhere, so they add to its RSS."""

    def __init__(self, pid):
        self.process = psutil.Process(pid)
        self.most_snapshots = self.most_memory = self.most_descriptors = 0

    def read(self):
        snapshots = segments(self.process.pid)
        memory = self.process.memory_info().rss + sum(snapshots)
        descriptors = self.process.num_fds()
        self.most_snapshots = max(self.most_snapshots, len(snapshots))
        self.most_memory = max(self.most_memory, memory)
        self.most_descriptors = max(self.most_descriptors, descriptors)
        return memory, descriptors, self.process.num_threads(), len(snapshots)


@pytest.mark.slow
@pytest.mark.long
def test_fifty_timeouts_leave_the_donors_as_they_were(cluster):
    elements, size = 4 * ELEMENTS, 4 * SIZE
    links = [cluster.throttle(rate=16 * MIB) for _ in "ab"]  # a download takes a second
    donors = [p.ready() for p in [cluster.process(1, elements, behind=link) for link in links]]
    joiner, gauges = cluster.joiner(elements), [Gauge(donor.pid) for donor in donors]
    joiner.load()  # so that connections and worker threads are part of the start
    joiner.tensors[0].zero_()
    until(lambda: not any(segments(donor.pid) for donor in donors))
    starts = [gauge.read() for gauge in gauges]
    stop = threading.Event()

    def watch():
        while not stop.wait(0.005):
            for gauge in gauges:
                gauge.read()

    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        watching = pool.submit(watch)
        stack.callback(stop.set)
        for _ in range(50):
            for donor in donors:
                donor.tell("edit")  # or the retries would resume, and soon finish
            with pytest.raises(ZswarmTimeout):
                joiner.load(timeout=0.2)
            assert untouched(joiner)
    watching.result()

    def back_at_the_start(gauge, start):
        memory, descriptors, threads, snapshots = gauge.read()
        same = descriptors <= start[1] and threads <= start[2] + 2  # the pool starts lazily
        return same and not snapshots and memory < start[0] + size / 4

    until(lambda: all(map(back_at_the_start, gauges, starts)), 2)
    for gauge, start in zip(gauges, starts, strict=True):
        assert 1 <= gauge.most_snapshots <= 2
        assert size / 2 < gauge.most_memory - start[0] < 2.5 * size
        assert gauge.most_descriptors <= start[1] + 4

    loaded = None
    while loaded is None:
        with contextlib.suppress(ZswarmTimeout):
            loaded = joiner.load(timeout=0.5)
    assert loaded.bytes_received < size
    expected = weights(1, elements)
    for _ in range(50):
        expected.add_(1)
    assert torch.equal(joiner.tensors[0], expected)


@pytest.mark.parametrize("end", ["cancel", "close"])
def test_a_whole_download_that_waits_for_the_tensors_is_dropped_by_a_cancel_or_close(cluster, end):
    cluster.donor()
    joiner = cluster.joiner()
    with joiner.averager.get_tensors():
        future = joiner.load(wait=False)
        until(lambda: joiner.averager._tensor_lock._queued - {threading.get_ident()})
        if end == "cancel":
            assert future.cancel()
        else:
            joiner.averager.close()
    until(no_load_runs)
    assert future.cancelled() if end == "cancel" else "closed" in str(future.exception())
    assert untouched(joiner)


@pytest.mark.parametrize("holder", ["get_tensors", "step"])
def test_the_timeout_bounds_the_wait_for_the_tensors(cluster, holder):
    cluster.peer([weights(1, 100)])
    joiner = cluster.joiner(100)
    with contextlib.ExitStack() as stack:
        if holder == "step":
            stack.callback(joiner.averager.step(wait=False).cancel)
        else:
            stack.enter_context(joiner.averager.get_tensors())
        error = joiner.load(wait=False, timeout=2).exception(20)
    assert isinstance(error, ZswarmTimeout)
    assert f"all of it had arrived, but a {holder}" in str(error)
    assert untouched(joiner)
    joiner.load()
    assert joiner.holds(weights(1, 100))
