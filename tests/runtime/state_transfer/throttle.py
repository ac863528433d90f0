"""A loopback TCP proxy in front of a donor, which slows down or holds back what the donor sends."""

import contextlib
import math
import socket
import threading
import time


class Throttle:
    """Each new connection gets `rate` bytes a second, and stands still after `hold_after` bytes.

    Control and bulk have connections of their own, so pings pass while a download is held.
    """

    def __init__(self, rate=math.inf, hold_after=math.inf):
        self.rate, self.hold_after = rate, hold_after
        self.holding = threading.Event()
        self._opened = threading.Event()
        self._server = socket.create_server(("127.0.0.1", 0))
        # Bound but not listening, this keeps the donor's port from being given to another test.
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self._target = self._reserved.getsockname()
        self.swarm_options = {
            "listen": f"127.0.0.1:{self._target[1]}",
            "announce": f"127.0.0.1:{self._server.getsockname()[1]}",
        }
        self._sockets = []
        self._threads = []
        self._spawn(self._accept)

    def open(self):
        self._opened.set()

    def reset(self):
        """Break all connections, and hold back no new one."""
        for connection in list(self._sockets):
            _shut(connection)
        self.open()

    def close(self):
        _shut(self._server)
        self._threads[0].join()
        self.reset()
        for thread in self._threads:
            thread.join()
        for connection in (*self._sockets, self._server, self._reserved):
            connection.close()

    def _spawn(self, target, *args):
        self._threads.append(threading.Thread(target=target, args=args, daemon=True))
        self._threads[-1].start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                outer, inner = self._server.accept()[0], socket.socket()
                self._sockets += [outer, inner]
                if inner.connect_ex(self._target):
                    _shut(outer)
                    continue
                for connection in (outer, inner):
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._spawn(self._pump, outer, inner, math.inf, math.inf)
                self._spawn(self._pump, inner, outer, self.rate, self.hold_after)

    def _pump(self, source, sink, rate, hold_after):
        passed = 0
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                passed += len(data)
                if passed > hold_after and not self._opened.is_set():
                    allowed = len(data) - (passed - hold_after)
                    sink.sendall(data[:allowed])
                    data = data[allowed:]
                    self.holding.set()
                    self._opened.wait()
                if rate < math.inf:
                    time.sleep(len(data) / rate)  # the link's speed, not a wait for a condition
                sink.sendall(data)
        _shut(source)
        _shut(sink)


def _shut(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
