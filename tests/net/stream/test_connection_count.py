import itertools

import pytest

from zswarm.net.stream.connection_count import ConnectionCount
from zswarm.wire import limits

TICKS = itertools.count()


def run(count, seconds, rate_of, *, full=False, most=99):
    """Send for so long, at the rate that each number of connections gives. Returns the counts."""
    seen = []
    for _ in range(seconds * 20):
        connections = min(count.wanted, most)
        count.on_connected(connections)
        if count.on_written(int(rate_of(connections) / 20), True, next(TICKS) / 20):
            count.end_period(link_is_full=full)
        seen.append(count.wanted)
    return seen


@pytest.mark.parametrize(
    ("each", "usual"), [(20e6, 1), (4e6, 4), (1e6, 16), (1e5, limits.MAX_STREAM_CONNECTIONS)]
)
def test_it_keeps_as_many_connections_as_fill_the_link(each, usual):
    seen = run(ConnectionCount(0.05), 120, lambda n: min(n * each, 12e6))
    assert seen.count(usual) > 0.95 * len(seen)


def test_a_link_that_is_known_to_be_full_gets_no_trial():
    assert set(run(ConnectionCount(0.05), 60, lambda n: 12e6, full=True)) == {1}


def test_loss_that_begins_later_is_answered_at_once():
    count = ConnectionCount(0.05)
    assert run(count, 5, lambda n: 12e6)[-1] == 1
    assert run(count, 4, lambda n: min(n * 1e6, 12e6))[-1] == 16


def test_a_trial_whose_connections_never_come_is_given_up():
    assert run(ConnectionCount(0.05), 10, lambda n: n * 1e6, most=1)[-1] == 1


def test_time_without_waiting_frames_is_not_measured():
    count = ConnectionCount(0.05)
    assert not any(count.on_written(100, False, float(now)) for now in range(100))
