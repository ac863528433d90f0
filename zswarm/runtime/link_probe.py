"""Measures the link to one peer, for `zswarm doctor` and `zswarm bench`."""

from __future__ import annotations

import concurrent.futures
import os
import statistics
import threading
import time
from dataclasses import dataclass
from typing import Any

import msgspec

from zswarm.errors import RemoteError, ZswarmTimeout
from zswarm.runtime.engine import Engine
from zswarm.runtime.rpc import RpcService
from zswarm.wire import limits
from zswarm.wire.link import TcpReport

# A count -> that many bytes; `_ASK_TCP` -> the fields of a `TcpReport`; anything else -> nothing.
PROBE_TOPIC = "zswarm/gauge"
LARGEST_PROBE = limits.MIB

_ASK_TCP = "tcp"
_FIRST_PROBE = 20 * limits.KIB  # large enough to take the bulk connection
_IN_FLIGHT = 8
_MOST_BYTES = 128 * limits.MIB  # each way, in one measurement
_PINGS = 5
_RAMP_ROUND_TRIPS = 30  # TCP needs about half of them to fill a long link
_QUEUE_SECONDS = 0.1  # probes grow until they queue for this long


@dataclass(frozen=True)
class LinkSpeed:
    """A measured link: `round_trip` in seconds, `upload` and `download` in Mbit/s.

    `upload_tcp` and `download_tcp` are the sender's view of TCP while the link was filled, or None
    if its system does not say.
    """

    round_trip: float
    upload: float
    download: float
    upload_tcp: TcpReport | None = None
    download_tcp: TcpReport | None = None


class LinkProbe:
    """Sends probes to measure a link, and answers the probes of others. One for each swarm."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._rpc = engine.service(RpcService)
        self._rpc.handlers[PROBE_TOPIC] = self._answer

    def stop(self, error: BaseException) -> None:
        """Nothing to do: a measurement waits in `RpcService`, which fails it."""

    def _answer(self, sender: str, value: Any) -> object:
        if type(value) is str and value == _ASK_TCP:
            return msgspec.to_builtins(self._own_tcp(sender))
        if type(value) is not int:
            return None
        if not 0 <= value <= LARGEST_PROBE:
            raise ValueError(f"a probe has at most {LARGEST_PROBE} bytes")
        if self._rpc.backlog(sender) > 4 * _IN_FLIGHT * LARGEST_PROBE:
            raise ValueError("earlier probes have not been taken")
        return bytes(value)

    def measure(self, peer: str, seconds: float, timeout: float) -> LinkSpeed:
        """See `zswarm.diagnostics.measure_link`. Blocks the calling thread."""
        self._rpc.request(peer, PROBE_TOPIC, None, timeout)  # this one may have to dial
        pings: list[float] = []
        while len(pings) < _PINGS and sum(pings) < seconds:
            began = time.monotonic()
            self._rpc.request(peer, PROBE_TOPIC, None, timeout)
            pings.append(time.monotonic() - began)
        round_trip = statistics.median(pings)
        seconds = min(max(seconds, _RAMP_ROUND_TRIPS * round_trip), 3 * seconds)
        self._rpc.request(peer, PROBE_TOPIC, bytes(_FIRST_PROBE), timeout)  # dials for bulk
        (upload, upload_tcp), (download, download_tcp) = (
            self._fill(peer, upward, seconds, round_trip, timeout) for upward in (True, False)
        )
        return LinkSpeed(round_trip, upload, download, upload_tcp, download_tcp)

    def _own_tcp(self, peer: str) -> TcpReport | None:
        return self._engine.query(lambda _: self._engine.transport.tcp_report(peer))

    def _remote_tcp(self, peer: str, timeout: float) -> TcpReport | None:
        try:
            return msgspec.convert(
                self._rpc.request(peer, PROBE_TOPIC, _ASK_TCP, timeout), TcpReport
            )
        except (msgspec.ValidationError, ZswarmTimeout):
            return None

    def _fill(
        self, peer: str, upward: bool, seconds: float, round_trip: float, timeout: float
    ) -> tuple[float, TcpReport | None]:
        """Keep the link full in one direction. Return its rate in Mbit/s, and how TCP fared."""
        noise = os.urandom(LARGEST_PROBE if upward else 0)
        arrivals: list[tuple[float, int]] = []
        lock = threading.Lock()
        began, budget = time.monotonic(), _MOST_BYTES

        def stream() -> None:
            nonlocal budget
            size = _FIRST_PROBE
            while True:
                with lock:
                    if (budget := budget - size) < 0:
                        return
                sent = time.monotonic()
                try:
                    probe = noise[:size] if upward else size
                    reply = self._rpc.request(peer, PROBE_TOPIC, probe, timeout)
                except ZswarmTimeout:
                    if arrivals:  # a very slow link
                        return
                    raise
                if not upward and not (isinstance(reply, bytes) and len(reply) == size):
                    raise RemoteError("the answer to a probe has the wrong size")
                arrivals.append((now := time.monotonic(), size))
                if now - began >= seconds:
                    return
                if now - sent < _QUEUE_SECONDS + 2 * round_trip:
                    size = min(2 * size, LARGEST_PROBE)

        with concurrent.futures.ThreadPoolExecutor(_IN_FLIGHT, "zswarm-probe") as pool:
            futures = [pool.submit(stream) for _ in range(_IN_FLIGHT)]
            # While the others still send, as afterwards no queue would be left to see.
            concurrent.futures.wait(futures, return_when=concurrent.futures.FIRST_COMPLETED)
            tcp = self._own_tcp(peer) if upward else self._remote_tcp(peer, timeout)
            for future in futures:
                future.result()
        return _steady_rate(began, sorted(arrivals)) * 8e-6, tcp


def _steady_rate(began: float, arrivals: list[tuple[float, int]]) -> float:
    """Bytes a second, without the first half of the time, in which TCP speeds up."""
    end = arrivals[-1][0]
    start = max((at for at, _ in arrivals if at < began + (end - began) / 2), default=began)
    return sum(size for at, size in arrivals if at > start) / max(end - start, 1e-6)
