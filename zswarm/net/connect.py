"""One attempt to connect to one IP address and greet the peer there, with the cause if it fails."""

from __future__ import annotations

import errno
import os
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass

import zmq

from zswarm.net import descriptor_budget
from zswarm.net.context import TransportContext
from zswarm.net.dealer import Dealer
from zswarm.net.diagnose import FOREIGN, HUNG_UP, DialDiagnosis
from zswarm.net.link import Link, ignore_break
from zswarm.net.reactor import Timer
from zswarm.net.session import Session
from zswarm.net.stream.handover import Handover
from zswarm.net.stream.stream import Stream
from zswarm.text import printable
from zswarm.wire import limits
from zswarm.wire.address import Address
from zswarm.wire.base import Malformed
from zswarm.wire.greeting import (
    MAGIC,
    Hello,
    OtherVersion,
    Proof,
    Reject,
    Revoked,
    Welcome,
    decode_link_message,
    encode_link_message,
)
from zswarm.wire.link import Lane, RevocationFound

_DIAGNOSE_AFTER = 0.5


@dataclass(frozen=True, slots=True)
class ConnectFailure:
    """Why an attempt failed. `reason` is shown to the user, so it includes the remedy."""

    reason: str
    refused: bool = False  # nothing listens there, or another peer does
    denied: bool = False


_NOT_ZSWARM = ConnectFailure(
    "something listens there, but it is not a zswarm port; check the port number"
)
_HUNG_UP = ConnectFailure(
    "it accepted the connection and closed it; the peer may be restarting, "
    "or a port forward leads nowhere"
)
_ONLY_THERE = ConnectFailure(
    "that swarm has a secret and this peer has none; pass the swarm's secret", denied=True
)
_ONLY_HERE = ConnectFailure(
    "this peer has a secret and that swarm has none; give the same secret to both", denied=True
)
_WRONG_SECRET = ConnectFailure(
    "wrong secret: that swarm uses another one; copy its key file again, or check that no "
    "passphrase has kept its quotes",
    denied=True,
)
_OTHER_SWARM = ConnectFailure(
    "wrong secret: this key belongs to another swarm than the one there; check the address, or "
    "ask that swarm's owner for an invitation",
    denied=True,
)


def _os_failure(code: int | None) -> ConnectFailure:
    if code == errno.ECONNREFUSED:
        return ConnectFailure(
            "connection refused: nothing listens there; check the port, and that the peer is "
            "running and listens on that interface",
            refused=True,
        )
    if code in (errno.EMFILE, errno.ENFILE):
        return ConnectFailure(
            "this process is out of file descriptors; raise the limit with `ulimit -n`"
        )
    cause = os.strerror(code).lower() if code else "unknown error"
    return ConnectFailure(f"cannot connect ({cause}); check the address and this machine's network")


class ConnectAttempt:
    """The dialling side of a greeting. `Dial` makes one for each IP address that it tries.

    It calls `done` once, never from the constructor, with a `ConnectFailure` or with None. After
    None the listener has proven its id, and the caller must either `accept` or `close`. A bulk
    connection has by then been taken over from ZeroMQ. If it `joins` a stream, it is accepted by
    `accept_connection`. With a `source` it dials from that address and port.
    """

    def __init__(
        self,
        context: TransportContext,
        address: Address,
        ip: str,
        lane: Lane,
        expected: str | None,
        joins: bytes | None,
        done: Callable[[ConnectAttempt, ConnectFailure | None], None],
        source: Address | None = None,
    ) -> None:
        self.address, self._source = address, source
        self.seen: str | None = None  # our end of the connection, as the listener says
        self._context, self._lane, self._expected, self._done = context, lane, expected, done
        self._target, self._joins = Address(ip, address.port), joins
        self._handover: Handover | None = None
        self._link: Dealer | None = None
        self._diagnosis: DialDiagnosis | None = None
        self._timer: Timer | None = None
        self._unconfirmed: ConnectFailure | None = None
        self._connect()

    def accept(self) -> Link:
        """Prove our own id, which ends the greeting, and hand over the link."""
        link: Link
        if self._handover is not None:
            self._handover.write(self._session.proof)
            sock, round_trip = self._handover.take(), self._handover.round_trip
            link = Stream(self._context, sock, self.member, self._session, round_trip, dialled=True)
        else:
            assert self._link is not None
            link, self._link = self._link, None
            link.on_broken = ignore_break
            link.send_link_message(Proof(self._session.proof))
            link.establish(self.member, self._session)
        link.address, link.host = str(self.address), self._target.host
        return link

    def accept_connection(self) -> tuple[socket.socket, Session]:
        """The same for a further connection of a stream."""
        assert self._handover is not None
        self._handover.write(self._session.proof)
        return self._handover.take(), self._session

    def leave_open(self) -> None:
        """Neither accept nor close a control connection yet, and take no notice if it ends."""
        assert self._link is not None
        self._link.on_message, self._link.on_broken = lambda *_: None, ignore_break

    def close(self) -> None:
        self._stop_diagnosis()
        if self._handover is not None:
            self._handover.cancel()
        if self._link is not None:
            self._link.close()

    def timeout_failure(self, seconds: float) -> ConnectFailure:
        """What to report if the attempt is still running after `seconds`."""
        if self._link is not None and self._link.connected:
            return ConnectFailure(
                f"it accepts connections but stayed silent for {seconds:.3g} s; the peer may be "
                "frozen or overloaded, or the port belongs to another program"
            )
        return ConnectFailure(
            f"no answer within {seconds:.3g} s; the machine may be down, "
            "or a firewall drops this port"
        )

    def _connect(self) -> None:
        context = self._context
        context.counters.dials += 1
        if shortage := context.descriptor_shortage(descriptor_budget.TO_DIAL):
            self._fail_soon(ConnectFailure(shortage))
            return
        try:
            self._link = link = Dealer(context, self._target, self._lane, self._source)
        except (zmq.ZMQError, OSError) as error:
            self._fail_soon(_os_failure(error.errno))
            return
        link.on_message, link.on_broken = self._on_message, self._on_broken
        nonce = secrets.token_bytes(16)
        hello = Hello(
            self._lane, context.card(), self._expected, str(self.address), nonce, self._joins
        )
        self._hello = encode_link_message(hello)
        self._timer = context.reactor.call_later(_DIAGNOSE_AFTER, self._on_slow)
        link.send(self._hello)

    def _on_message(self, link: Link, header: bytes, payload: memoryview | None) -> None:
        try:
            message = decode_link_message(header, limits.MAX_GREETING_BYTES)
            if isinstance(message, Reject):
                self._fail(ConnectFailure(printable(message.reason), refused=message.other_peer))
                return
            if isinstance(message, Revoked):
                self._context.emit(RevocationFound(message.revocation))
                self._fail(ConnectFailure("it says that this peer's invitation is revoked"))
                return
            if not isinstance(message, Welcome) or self._expected not in (None, message.card.id):
                raise Malformed("an unexpected answer")
            identity = self._context.identity
            self._session = Session(
                identity, message.card, self._hello, message.nonce, dialling=True
            )
            self._session.check(message.proof)
        except OtherVersion as error:
            self._fail(ConnectFailure(str(error)))
        except Malformed as error:
            self._context.malformed(link.host, error)
            bad = ConnectFailure(f"its greeting is invalid: {printable(str(error))}")
            self._fail(bad if header.startswith(MAGIC) else _NOT_ZSWARM)
        else:
            if self._context.revocation_of(message.card.certificate) is not None:
                self._fail(ConnectFailure("the member that listens there is revoked; use another"))
                return
            self.member, self.seen = message.card, message.seen
            self._stop_diagnosis()
            if self._lane is Lane.BULK:
                self._begin_handover()
            else:
                self._done(self, None)

    def _begin_handover(self) -> None:
        link = self._link
        assert link is not None
        link.on_message = lambda *_: self._fail(_NOT_ZSWARM)
        link.read_events()
        if not link.open:
            return
        try:
            self._handover = handover = Handover(self._context, link.descriptor)
        except OSError as error:
            self._fail(_os_failure(error.errno) if error.errno == errno.EMFILE else _HUNG_UP)
            return

        def on_dropped(link: Link, reason: str) -> None:
            # If the listener has hung up instead, the stream finds that out with its first read.
            handover.on_dropped()
            self._done(self, None)

        link.on_broken = on_dropped
        handover.drop_remote_zeromq()

    def _on_slow(self) -> None:
        """TCP has connected but ZeroMQ has not: find out early whether another program listens."""
        if self._link is not None and self._link.connected and not self._link.speaks_zmtp:
            self._diagnosis = DialDiagnosis(
                self._context.reactor, self._target, self._on_early_finding
            )

    def _on_early_finding(self, finding: OSError | str) -> None:
        if finding == FOREIGN:
            self._fail(_NOT_ZSWARM)

    def _on_broken(self, link: Link, reason: str) -> None:
        self._stop_diagnosis()
        self._diagnosis = DialDiagnosis(self._context.reactor, self._target, self._on_finding)

    def _on_finding(self, finding: OSError | str) -> None:
        assert self._link is not None
        ours = "NULL" if self._context.secret is None else "CURVE"
        if isinstance(finding, OSError):
            self._fail(_os_failure(finding.errno))
        elif finding == FOREIGN:
            self._fail(_NOT_ZSWARM)
        elif finding not in (ours, HUNG_UP):
            self._fail(_ONLY_THERE if ours == "NULL" else _ONLY_HERE)
        elif finding == HUNG_UP or self._link.speaks_zmtp or not self._link.connected:
            self._fail_if_repeated(_HUNG_UP)
        elif (secret := self._context.secret) is None:
            self._fail_if_repeated(_NOT_ZSWARM)
        else:
            self._fail_if_repeated(_WRONG_SECRET if secret.invitation is None else _OTHER_SWARM)

    def _fail_if_repeated(self, failure: ConnectFailure) -> None:
        """Try once more first: a peer that is starting or ending fails the same way, but once."""
        if failure is self._unconfirmed:
            self._fail(failure)
        else:
            self._unconfirmed = failure
            self._connect()

    def _stop_diagnosis(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._diagnosis is not None:
            self._diagnosis.close()

    def _fail_soon(self, failure: ConnectFailure) -> None:
        self._timer = self._context.reactor.call_later(0, lambda: self._fail(failure))

    def _fail(self, failure: ConnectFailure) -> None:
        self.close()
        self._done(self, failure)
