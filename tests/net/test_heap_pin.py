from tests.waiting import until
from zswarm.net import heap_pin
from zswarm.wire.link import Lane, Received


def test_few_frames_are_held_while_bulk_flows_and_none_afterwards(start, monkeypatch):
    monkeypatch.setattr(heap_pin, "IDLE_SECONDS", 0.05)
    a, b = start(), start()
    held, counts = b.transport._heap_pin._highest, []
    b.handler = lambda event: isinstance(event, Received) and counts.append(len(held))
    for _ in range(50):
        a.send(b, 0, bytes(100_000), Lane.BULK)
    until(lambda: len(counts) == 50)
    assert 1 <= max(counts) <= 4
    until(lambda: not held)


def test_only_large_frames_may_be_kept_and_only_up_to_a_bound(start):
    a, b = start(), start()
    for size in (100_000, 20_000):
        a.send(b, 0, bytes(size), Lane.BULK)
    large, small = (b.expect(Received).payload for _ in range(2))
    assert b.transport.may_keep(large, 0)
    assert not b.transport.may_keep(large, 2**28)
    assert not b.transport.may_keep(small, 0)
