"""`Swarm`: this process's membership in a swarm, with shared records and messages to peers."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from zswarm import arguments
from zswarm.errors import ConfigError, JoinError, RemoteError, ZswarmError, ZswarmTimeout
from zswarm.net import descriptor_budget
from zswarm.net.invitation import OWNER, member_name
from zswarm.net.secret import Secret
from zswarm.protocol.bootstrap import JoinSwarm
from zswarm.protocol.digest import fingerprint
from zswarm.protocol.membership import StoreRecord
from zswarm.protocol.peer import Peer
from zswarm.runtime.bind_config import check_remote_allowed, choose_bind_config
from zswarm.runtime.engine import Engine
from zswarm.runtime.link_probe import LinkProbe
from zswarm.runtime.membership_watcher import MembershipWatcher
from zswarm.runtime.revocations import RevocationService
from zswarm.runtime.rpc import OWN_TOPICS, Handler, RpcService
from zswarm.runtime.signal_safety import Closer
from zswarm.runtime.status_report import StatusReporter
from zswarm.wire import limits
from zswarm.wire.address import parse_addresses
from zswarm.wire.base import Malformed
from zswarm.wire.member import AveragerInfo, Role
from zswarm.wire.values import decode_value, encode_value

logger = logging.getLogger("zswarm")

_FLUSH_SECONDS = 0.5
_open_swarms: set[Swarm] = set()


class Closable(Protocol):
    """Anything with a `close()`. See `Swarm.attach`."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class PeerInfo:
    """Another live peer, as `Swarm.peers()` lists it.

    Attributes:
        peer_id: Its id, which is new each time that it starts.
        name: Text that the peer has chosen. Use `Swarm.label` to get it safe to print.
        address: Where it listens. None for a client, which only dials others.
        role: "peer", "node" for a meeting point, or "observer".
        round_trip: In seconds, if we have talked to it.
        offers: Its averagers, each with `prefix`, `schema`, `auxiliary` and `helper`.
        member: In a swarm with an owner, the invited name, which nobody else can claim. `name`
            then starts with it and a slash.
        hole_punching: Whether it is a client that opens direct links to others, and can reduce.
        direct_link: Whether this peer, a client too, has such a link to it.
    """

    peer_id: str
    name: str
    address: str | None
    role: Role = "peer"
    round_trip: float | None = None
    offers: tuple[AveragerInfo, ...] = ()
    member: str | None = None
    hole_punching: bool = False
    direct_link: bool = False

    @property
    def client_mode(self) -> bool:
        return self.address is None


class Swarm:
    """Joins or founds a swarm: a set of peers that know each other, with no master.

    A process usually makes one, and passes it to its averagers and optimizers. The constructor
    returns once an initial peer has sent its member list. The network runs on a background thread,
    the I/O thread, until `close()`. Any thread may call the methods. After `close()`, those that
    need the swarm raise `ZswarmError`.

    Args:
        initial_peers: Addresses of any peers, as a list or one string. With none, this peer takes
            those of its invitation, or else founds a swarm.
        listen: Where to listen. By default a free port: on loopback, or on all interfaces if an
            initial peer is on another machine.
        announce: The address that others should dial, behind a port forward.
        port_mapping: Ask the router to forward a port, over UPnP, and announce that. It needs
            `zswarm[upnp]`. If the router does not, a warning says why.
        client_mode: Have no address that others can dial. Such a peer is a client.
        hole_punching: As a client, open direct links to other clients through NAT, and reduce for
            them. It is off where all initial peers are on loopback.
        name: How errors and the dashboard call this peer. By default host name and process id.
        secret: A key from `zswarm keygen`, an invitation, a passphrase, or the `pathlib.Path` of a
            file that holds one.
        insecure: Allow going beyond loopback without a secret.
        shared_memory: False forces TCP between peers of one machine.
        peer_timeout: The seconds of silence after which a peer counts as dead.
        join_timeout: For how many seconds the initial peers are tried.
        role: "node" or "observer" tells the others that this peer will never train.

    Attributes:
        peer_id: This peer's id. It is new for each `Swarm`.
        seed: A number derived from the id, to give each peer other data and noise.
        member: In a swarm with an owner, the invited name of this peer. Otherwise None.

    Raises:
        ConfigError: An argument is wrong, or an address is beyond this machine and there is neither
            a `secret` nor `insecure=True`.
        JoinError: This peer cannot listen, the process has too few file descriptors left, or no
            initial peer answered in time.
        AuthError: The secret is wrong or revoked, or only one side has one. If it is revoked later,
            the swarm stops, and every call raises this.
    """

    def __init__(
        self,
        initial_peers: str | Iterable[str] | None = (),
        *,
        listen: str | int | None = None,
        announce: str | None = None,
        port_mapping: bool = False,
        client_mode: bool = False,
        hole_punching: bool = True,
        name: str | None = None,
        secret: str | bytes | os.PathLike[str] | None = None,
        insecure: bool = False,
        shared_memory: bool = True,
        peer_timeout: float = 10.0,
        join_timeout: float = 30.0,
        role: Role = "peer",
    ) -> None:
        peers = parse_addresses(initial_peers, argument="initial_peers")
        if name is None:
            name = f"{socket.gethostname().partition('.')[0][:40]}-{os.getpid()}"
        self.name = arguments.name("name", name)
        self.peer_timeout = arguments.amount("peer_timeout", peer_timeout, zero=False, highest=1e6)
        join_timeout = arguments.timeout("join_timeout", join_timeout) or arguments.seconds(
            "join_timeout", join_timeout, zero=False
        )
        if role not in ("peer", "node", "observer"):
            raise arguments.refuse("role", "'peer', 'node' or 'observer'", role)
        shared_memory = arguments.flag("shared_memory", shared_memory)
        if shortage := descriptor_budget.shortage(descriptor_budget.TO_START):
            raise JoinError(f"cannot start a peer: {shortage}.")
        self._secret = key = None if secret is None else Secret(secret)
        invitation = None if key is None else key.invitation
        self.member = None if invitation is None else invitation.name
        if invitation is not None:
            self.name = f"{invitation.name}/{self.name}"[: limits.MAX_NAME]
            peers = peers or parse_addresses(invitation.peers, argument="the invitation")
            if not peers and listen is None and not port_mapping and invitation.name != OWNER:
                logger.warning(
                    "the invitation holds no address and no initial peer is given, so this peer "
                    "founds a swarm of its own. Ask the owner for the address of a peer."
                )
        self._remote_allowed = arguments.flag("insecure", insecure) or key is not None
        client = arguments.flag("client_mode", client_mode)
        port_mapping = arguments.flag("port_mapping", port_mapping)
        hole_punching = arguments.flag("hole_punching", hole_punching)
        binding = choose_bind_config(
            peers, listen, announce, client, self._remote_allowed, port_mapping
        )

        self.engine = Engine(
            name=self.name,
            role=role,
            listen=binding.listen,
            announce=binding.announce,
            port_mapping=port_mapping,
            hole_punching=hole_punching and not all(peer.is_loopback for peer in peers),
            secret=key,
            shared_memory=shared_memory,
            peer_timeout=self.peer_timeout,
        )
        self.peer_id: str = self.engine.peer_id
        self.seed: int = fingerprint(self.peer_id) % 2**31
        self._closer = Closer()
        self._closing_dependents = threading.RLock()
        self._dependents: list[Closable] = []
        self._membership = self.engine.service(MembershipWatcher)
        self._rpc = self.engine.service(RpcService)
        self._status = self.engine.service(StatusReporter)
        self.engine.service(LinkProbe)  # answers other peers' probes
        if invitation is not None:
            self.engine.service(RevocationService).load(invitation.owner)
        # The services above have their handlers in place before the first message arrives.
        _open_swarms.add(self)
        try:
            self.engine.reactor.start()
            self._membership.join(
                JoinSwarm(tuple(map(str, peers)), binding.dial_back), join_timeout
            )
        except BaseException:
            self.close()
            raise

    @property
    def address(self) -> str | None:
        """`tcp://host:port`, to give to others. None for a client."""
        return self.engine.peer.view.me.address

    @property
    def client_mode(self) -> bool:
        """Whether this peer does not listen: by choice, or because nobody could reach it."""
        return self.address is None

    @property
    def has_secret(self) -> bool:
        """Whether a peer needs a secret or an invitation to join."""
        return self._secret is not None

    @property
    def running(self) -> bool:
        """False once the swarm has closed or crashed, and in a forked child."""
        return self.engine.running

    def check_running(self) -> None:
        """Raise a `ZswarmError` that says why, unless the swarm is `running`."""
        self.engine.check()

    def label(self, peer_id: str) -> str:
        """Return the name of the peer with this id, safe to print."""
        return self.engine.peer.view.label(peer_id)

    def peers(self) -> list[PeerInfo]:
        """Return the other live peers, in the order of their ids. This sends nothing."""

        def collect(peer: Peer) -> list[PeerInfo]:
            view = peer.view
            return [
                PeerInfo(
                    *(m.id, m.name, m.address, m.role, view.round_trip.get(m.id), m.offers),
                    *(m.member, m.punches, m.id in view.direct),
                )
                for m in view.live.values()
                if m.id != self.peer_id
            ]

        return sorted(self.engine.query(collect), key=lambda info: info.peer_id)

    def wait_for_peers(self, n: int, timeout: float | None = 60.0) -> list[PeerInfo]:
        """Wait until at least `n` other peers are live. Observers do not count.

        Args:
            n: How many, not counting this one.
            timeout: In seconds. None waits without limit.

        Returns:
            All the other live peers that are not observers.

        Raises:
            ZswarmTimeout: Too few came in time. The message names those that did.
        """
        n = arguments.whole("n", n, 0, limits.MAX_MEMBERS)
        timeout = arguments.timeout("timeout", timeout)
        self.engine.check_may_block("wait_for_peers()")
        deadline = None if timeout is None else time.monotonic() + timeout
        view = self.engine.peer.view
        while True:
            # Read before the list, so that a change in between ends the wait below.
            version = view.version
            found = [info for info in self.peers() if info.role != "observer"]
            if len(found) >= n:
                return found
            left = None if deadline is None else deadline - time.monotonic()
            if not self._membership.wait(lambda seen=version: view.version != seen, left):  # type: ignore[misc]
                names = ", ".join(self.label(info.peer_id) for info in found[:20])
                raise ZswarmTimeout(
                    f"{n} other peers wanted, {len(found)} live after {timeout:g} s"
                    f"{': ' + names if names else ''}. Check the initial_peers of the missing "
                    "ones, or raise timeout."
                )

    def connect(self, initial_peers: str | Iterable[str]) -> None:
        """Add initial peers, and merge with their swarm once they answer. Does not wait.

        Args:
            initial_peers: Addresses, as for the constructor.

        Raises:
            ConfigError: An address cannot be read, or needs a secret that this swarm lacks.
        """
        peers = parse_addresses(initial_peers, argument="initial_peers")
        check_remote_allowed(peers, self._remote_allowed)
        self.engine.check()
        self.engine.post(JoinSwarm(tuple(map(str, peers))))

    def revoke(self, member: str, timeout: float = 30.0) -> None:
        """Remove a member for good. Only a peer with the owner's key can.

        It returns once another peer has the news, or at once if there is none.

        Args:
            member: The invited name, as in `PeerInfo.member`.
            timeout: In seconds.

        Raises:
            ConfigError: This peer's key is not the owner's, or the name is invalid.
            ZswarmTimeout: No other peer confirmed it in time. It holds all the same.
        """
        if self._secret is None:
            raise ConfigError("a swarm without a secret has no members to revoke.")
        revocation = self._secret.require_owner("revoke").revoke(member_name(member))
        timeout = arguments.seconds("timeout", timeout, zero=False)
        self.engine.check_may_block("revoke()")
        self.engine.service(RevocationService).revoke(revocation, timeout)

    def revoked(self) -> list[str]:
        """Return the names that the swarm's owner has revoked, in order. This sends nothing."""
        return self.engine.query(lambda peer: sorted(peer.view.revoked))

    def store(self, key: str, value: Any, ttl: float = 60.0, subkey: str | None = None) -> None:
        """Set a small record, which then spreads to all peers. The latest write wins.

        Args:
            key: The record's name.
            value: Up to 64 KiB of MessagePack types, tuples, numpy arrays and tensors.
            ttl: The seconds after which the record expires.
            subkey: Lets several values live under one key, such as one for each peer.

        Raises:
            ConfigError: The value is too large, or of a type that cannot be sent.
            ZswarmError: The swarm holds as many records as it can.
        """
        record = StoreRecord(
            arguments.name("key", key),
            None if subkey is None else arguments.name("subkey", subkey, empty=True),
            encode_value(value),
            arguments.amount("ttl", ttl, zero=False, highest=limits.MAX_RECORD_TTL),
        )
        if len(record.value) > limits.MAX_RECORD_BYTES:
            raise ConfigError(
                f"value takes {len(record.value)} bytes, and a record holds at most "
                f"{limits.MAX_RECORD_BYTES}: use send() or request()"
            )

        def write(_: Peer) -> bool:
            refused = self._membership.refused_stores
            self.engine.dispatch(record)
            return self._membership.refused_stores == refused

        if not self.engine.query(write):
            raise ZswarmError("the swarm's records are full: store fewer, or with a shorter ttl")

    def get(self, key: str) -> Any:
        """Read this peer's copy of a record. This sends nothing, so a new write may be missing.

        Returns:
            The value; `{subkey: value}` if the latest write had a subkey; or None if there is no
                such record.
        """
        key = arguments.name("key", key)
        records = self.engine.query(lambda peer: peer.records.read(key))
        records.sort(key=lambda record: (record.version, record.writer))
        values: dict[str | None, Any] = {}
        for record in records:
            with contextlib.suppress(Malformed):
                values[record.subkey] = decode_value(record.value)
        if not values or next(reversed(values)) is None:  # the kind that was written last counts
            return values.get(None)
        values.pop(None, None)
        return values

    def watch(self, key: str, callback: Callable[[], object]) -> Callable[[], None]:
        """Call back when a record of `key` changes, or when any peer comes, goes or changes.

        Args:
            key: The record to watch.
            callback: Takes no arguments. It runs on the I/O thread, so it must not block. Its
                exceptions are logged.

        Returns:
            A function that ends the watching.
        """
        if not callable(callback):
            raise arguments.refuse("callback", "a function", callback)
        return self._membership.watch(arguments.name("key", key), callback)

    def on(self, topic: str, handler: Handler | None) -> None:
        """Serve the values that other peers `send` or `request` under a topic.

        Handlers run on a thread pool: one sender's sends in order, and requests side by side.

        Args:
            topic: Any name. A new handler replaces the topic's old one.
            handler: `handler(sender_id, value) -> reply`. Its exception reaches a requester as a
                `RemoteError`. None removes the handler.

        Raises:
            ConfigError: The topic is one of zswarm's own.
        """
        if arguments.name("topic", topic) in OWN_TOPICS:
            raise ConfigError(f"topic {topic!r} is zswarm's own: choose another")
        if handler is None:
            self._rpc.handlers.pop(topic, None)
        elif callable(handler):
            self.engine.check()
            self._rpc.handlers[topic] = handler
        else:
            raise arguments.refuse("handler", "a function of (sender_id, value)", handler)

    def send(self, peer_id: str, topic: str, value: Any) -> None:
        """Pass a value to a peer's handler, at most once, without waiting for it.

        It blocks only while 64 MiB are queued for that peer. A failure after the return is logged
        and counted; use `request` to be sure of delivery.

        Args:
            peer_id: The receiver.
            topic: Selects the handler that the receiver has set with `on`.
            value: Up to 1 GiB of MessagePack types, tuples, numpy arrays and tensors.

        Raises:
            ConfigError: The value cannot be sent.
            RemoteError: That peer is not live.
            ZswarmTimeout: The queue stayed full for 30 times `peer_timeout`.
        """
        self._rpc.send(self._require_live(peer_id), arguments.name("topic", topic), value)

    def request(self, peer_id: str, topic: str, value: Any, timeout: float | None = 30.0) -> Any:
        """Call a peer's handler, and wait for its reply.

        Args:
            peer_id, topic, value: As for `send`.
            timeout: In seconds. None waits for as long as that peer lives.

        Returns:
            What the handler returned.

        Raises:
            ConfigError: The value cannot be sent.
            RemoteError: That peer is gone, it has no such handler, or the handler raised.
            ZswarmTimeout: No reply came in time.
        """
        topic, timeout = arguments.name("topic", topic), arguments.timeout("timeout", timeout)
        self.engine.check_may_block("request()")
        return self._rpc.request(self._require_live(peer_id), topic, value, timeout)

    def _require_live(self, peer_id: str) -> str:
        """Return the id once that peer is known to be live, or raise `RemoteError`."""
        if not isinstance(peer_id, str):
            raise arguments.refuse("peer_id", "the peer_id of one of swarm.peers()", peer_id)
        self.engine.check()
        live = self.engine.peer.view.live
        # Only the I/O thread can tell a missing card from one that is being replaced.
        if peer_id in live or self.engine.query(lambda _: peer_id in live):
            return peer_id
        if self._membership.wait(lambda: peer_id in live, self._join_grace(peer_id)):
            return peer_id
        raise RemoteError(f"{self.label(peer_id)} is not a live peer; see swarm.peers()")

    def _join_grace(self, peer_id: str) -> float:
        """How long to wait for an unknown id: our caller may hear of a new peer before we do."""
        known = peer_id in self.engine.peer.view.dead or self.engine.reactor.on_thread()
        return 0.0 if known else min(1.0, self.peer_timeout)

    def stats(self) -> dict[str, int]:
        """Return counters since the start, such as `bytes_sent`, `rounds` and `peers_lost`."""
        return self._status.stats()

    def attach(self, dependent: Closable) -> Callable[[], None]:
        """Have `dependent.close()` called before this swarm closes, the latest attached first.

        Returns:
            A function that undoes this.
        """
        self._dependents.append(dependent)

        def detach() -> None:
            with contextlib.suppress(ValueError):
                self._dependents.remove(dependent)

        return detach

    def close(self) -> None:
        """Close the averagers and optimizers on this swarm, and leave it.

        It may be called again, and from a signal handler. A swarm that is still open closes when
        the interpreter exits.

        Raises:
            ZswarmError: It was called from a callback of `watch`, on the I/O thread.
        """
        if self.engine.reactor.forked:
            return
        self.engine.check_may_block("close()")
        # Dependents go first, as they may still need the network. They are the user's code, so
        # they close on the caller's thread.
        with contextlib.ExitStack() as stack:  # last first, and each even if another raises
            stack.callback(self._closer.run, self._shut_down)
            for dependent in list(self._dependents):
                stack.callback(self._close_dependent, dependent)

    def _close_dependent(self, dependent: Closable) -> None:
        with self._closing_dependents:
            try:
                self._dependents.remove(dependent)
            except ValueError:  # another call of close() came first
                return
            dependent.close()

    def _shut_down(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(_open_swarms.discard, self)
            stack.callback(self.engine.close)
            self._rpc.flush(_FLUSH_SECONDS)

    def __enter__(self) -> Swarm:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Swarm {self.name!r} {self.peer_id} at {self.address or 'no address'}>"


@atexit.register
def _close_all() -> None:
    for swarm in list(_open_swarms):
        swarm.close()
