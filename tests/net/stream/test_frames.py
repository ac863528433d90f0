import itertools
import random

import pytest

from zswarm.net.session import Cipher
from zswarm.net.stream.receiving import FrameReader, Reassembler
from zswarm.net.stream.sending import FrameWriter, Outbox
from zswarm.wire import limits
from zswarm.wire.base import Malformed
from zswarm.wire.frames import SMALLEST_PIECE, Shape
from zswarm.wire.scattered import Scattered


def feed(reader, data):
    while data and not reader.paused:
        room = reader.room()
        count = min(len(room), len(data))
        room[:count], data = data[:count], data[count:]
        reader.received(count)
    return data


def scattered(rng, data):
    cuts = sorted({0, len(data), *(rng.randrange(len(data)) for _ in range(20))})
    return Scattered([memoryview(data)[a:b] for a, b in itertools.pairwise(cuts)])


@pytest.mark.parametrize("sealed", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_messages_come_whole_and_in_order_however_connections_run(monkeypatch, seed, sealed):
    monkeypatch.setattr(limits, "MAX_REASSEMBLY_BYTES", 60_000)
    rng, outbox, messages = random.Random(seed), Outbox(SMALLEST_PIECE), Reassembler()
    sizes = [rng.choice([None, 0, 1, 4096, 8192, rng.randrange(50_000)]) for _ in range(40)]
    sent = [(rng.randbytes(rng.randrange(2000)), n and rng.randbytes(n)) for n in sizes]
    sent = [(header, b"" if payload == 0 else payload) for header, payload in sent]
    for header, payload in sent:
        view = None if payload is None else memoryview(payload)
        outbox.add(header, scattered(rng, payload) if payload and rng.random() < 0.5 else view)
    keys = [rng.randbytes(32) for _ in range(1 + seed % 4)]
    writers = [FrameWriter(Cipher(key) if sealed else None) for key in keys]
    readers = [FrameReader(messages, Cipher(key) if sealed else None) for key in keys]
    wires, received = [b""] * len(keys), []
    while len(received) < len(sent):
        [index] = rng.choices(range(len(keys)), [4**n for n in range(len(keys))])
        writer, outbox.piece = writers[index], rng.choice([SMALLEST_PIECE, 10_000])
        if not writer.pieces:
            writer.load(outbox.take(rng.randrange(1, 20_000)))
        data = b"".join(writer.pieces)[: rng.randrange(1, 9000)]
        writer.sent(len(data))
        wires[index] = feed(readers[index], wires[index] + data)
        assert messages.held <= 60_000 + 55_000
        while message := messages.pop():
            received.append(message)
            for reader in readers:
                if reader.paused:
                    reader.received(0)
    assert received == sent and messages.held == 0


WHOLE = Shape(0, 1, 8192, 4096)


@pytest.mark.parametrize(
    "data",
    [
        Shape(0, limits.MAX_STREAM_HEADER_BYTES + 1, -1, 4096).head(0),
        Shape(0, 1, limits.MAX_WIRE_PAYLOAD_BYTES + 1, 4096).head(0),
        Shape(0, 1, -2, 4096).head(0),
        Shape(0, 1, 8192, 1).head(0),
        WHOLE.head(3),
        2 * (WHOLE.head(1) + bytes(4096)),
        WHOLE.head(1) + bytes(4096) + WHOLE._replace(piece=5000).head(2),
    ],
    ids=["header", "payload", "negative", "tiny pieces", "index", "twice", "another shape"],
)
def test_a_frame_out_of_bounds_or_one_that_would_leave_a_hole_is_refused(data):
    with pytest.raises(Malformed):
        feed(FrameReader(Reassembler(), None), data)


def test_messages_behind_one_that_never_comes_take_bounded_memory():
    messages = Reassembler()
    reader = FrameReader(messages, None)
    frames = (
        Shape(n, 0, limits.MAX_PAYLOAD_BYTES, 4096).head(1) + bytes(4096) for n in range(1, 9)
    )
    assert feed(reader, b"".join(frames))
    assert reader.paused and messages.held <= limits.MAX_REASSEMBLY_BYTES
