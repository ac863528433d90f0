"""A TCP proxy in front of one peer, which records each connection and may alter its frames."""

import contextlib
import socket
import threading
from dataclasses import dataclass, field

from zswarm.net.session import TAG_BYTES
from zswarm.net.stream.handover import OVERSIZED, TICKET_BYTES
from zswarm.wire.frames import HEAD_BYTES, decode_head


def _flip(frame, at):
    return frame[:at] + bytes([frame[at] ^ 1]) + frame[at + 1 :]


# What goes on in place of the first two frames of payload. After None the connection ends.
ATTACKS = {
    "changed": lambda one, two: [_flip(one, 1000), two],
    "head changed": lambda one, two: [_flip(one, 0), two],
    "replayed": lambda one, two: [one, one, two],
    "body replayed": lambda one, two: [one, two[:HEAD_BYTES] + one[HEAD_BYTES:]],
    "reordered": lambda one, two: [two, one],
    "dropped": lambda one, two: [two],
    "shortened": lambda one, two: [one[:-1], two],
    "truncated": lambda one, two: [one, two[:-1], None],
}


@dataclass
class Recording:
    """`frames` are those of both directions. A connection with a `ticket` carried a stream."""

    data: bytearray = field(default_factory=bytearray)
    ticket: bytes | None = None
    frames: list = field(default_factory=list)


class Wiretap:
    """For swarms with a secret. Set `target` to the peer's port before anybody dials `address`."""

    def __init__(self):
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        self.address = f"tcp://127.0.0.1:{self.port}"
        self.target = 0
        self.recordings = []
        self.attack = None  # (towards the listener?, one of ATTACKS), for each new stream
        self.attacks_made = 0
        self.forge_ticket = lambda ticket: ticket
        self._sockets = [self._server]
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def streams(self):
        return [recording for recording in self.recordings if recording.ticket]

    def cut(self):
        _end(self._sockets[1:])

    def close(self):
        _end(self._sockets)
        for sock in self._sockets:
            sock.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._sockets.append(near := self._server.accept()[0])
                self._sockets.append(far := socket.create_connection(("127.0.0.1", self.target)))
                self.recordings.append(recording := Recording())
                for ends in ((near, far, True), (far, near, False)):
                    ends[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(
                        target=self._pump, args=(*ends, recording), daemon=True
                    ).start()

    def _pump(self, source, sink, inward, recording):
        def read(count):
            data = source.recv(count, socket.MSG_WAITALL)
            if len(data) < count:
                raise OSError("the connection has ended")
            recording.data += data
            return data

        with contextlib.suppress(OSError):
            tail = b""
            while not tail.endswith(OVERSIZED) and (data := source.recv(65536)):
                recording.data += data
                sink.sendall(data)
                tail = (tail + data)[-len(OVERSIZED) :]
            if inward:
                recording.ticket = read(TICKET_BYTES)
                sink.sendall(self.forge_ticket(recording.ticket))
            self._pump_frames(read, sink, inward, recording)
        _end([source, sink])

    def _pump_frames(self, read, sink, inward, recording):
        attack, held = self.attack, []
        while True:
            shape, index = decode_head(head := read(HEAD_BYTES), sealed=True)
            start, stop = shape.bounds(index) if index else (0, shape.header_bytes)
            recording.frames.append(frame := head + read(stop - start + TAG_BYTES))
            out = [frame]
            if attack and attack[0] == inward and shape.frames > 2 and index in (1, 2):
                held.append(frame)
                if index == 1:
                    continue
                out, attack = attack[1](*held), None
                self.attacks_made += 1
            for data in out:
                if data is None:
                    return
                sink.sendall(data)


def _end(sockets):
    for sock in list(sockets):
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
