"""A simulated swarm: its peers, and the faults that a test can inflict on them."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from zswarm.protocol import overlay
from zswarm.protocol.bootstrap import JoinSwarm
from zswarm.protocol.peer import Tick
from zswarm.protocol.view import View
from zswarm.testing.sim.averager import SimAverager
from zswarm.testing.sim.clock import Clock, Violation
from zswarm.testing.sim.invariants import Disturbance, InvariantChecker
from zswarm.testing.sim.nat import SimHolePuncher
from zswarm.testing.sim.network import Network
from zswarm.testing.sim.process import Machine, Process
from zswarm.testing.sim.state import SimState
from zswarm.wire.link import Connect, Lane, PreparePunch, Punch, RevocationFound
from zswarm.wire.member import Revocation
from zswarm.wire.rounds import GroupRequest


@dataclass(eq=False)
class SimPeer:
    """A simulated process, with its stand-ins for tensors and for shared state."""

    process: Process
    averager: SimAverager
    state: SimState


class World:
    """A simulated swarm. Start peers with `found`, act on them, and pass time with `clock.run`.

    All times are virtual seconds. A fault with a duration ends by itself, or at `heal`.

    Args:
        seed: Decides every random choice.
        peer_timeout: As for `Swarm`.
        chunks: How many chunks each averager's tensors have.

    Attributes:
        clock: The virtual clock.
        network: The simulated network.
        ledger: Checks every step as it ends, and raises `Violation` out of `clock.run`.
        peers: Every peer that was ever started. `by_id` has them by peer id.
        faults_in_force: How many faults have yet to end.
        has_owner: Set it before the first peer starts, to be able to `revoke`.
    """

    def __init__(self, seed: int, *, peer_timeout: float = 10.0, chunks: int = 4) -> None:
        self.rng = random.Random(seed)
        self.peer_timeout = peer_timeout
        self.chunks = chunks
        self.clock = Clock()
        self.network = Network(self.clock, self.rng, dial_timeout=peer_timeout / 2)
        self.ledger = InvariantChecker(self.clock, peer_timeout)
        self.peers: list[SimPeer] = []
        self.by_id: dict[str, SimPeer] = {}
        self.faults_in_force = 0
        self.has_owner = False
        self._puncher = SimHolePuncher(self.clock, self.network, peer_timeout)
        self._endings: dict[Callable[[], None], None] = {}
        self._stopped_at: dict[str, float] = {}

    @property
    def live(self) -> list[SimPeer]:
        """The peers whose process is running, frozen or not."""
        return [peer for peer in self.peers if peer.process.running]

    def spawn(self, machine: Machine, wish: GroupRequest) -> SimPeer:
        """Start a peer that knows nobody, and return it. Its steps ask for `wish`."""
        process = Process(
            self.clock, self.network, self.rng, machine, self.peer_timeout, self.has_owner
        )
        process.handlers[PreparePunch] = lambda action: self._puncher.prepare(process, action)
        process.handlers[Punch] = lambda action: self._puncher.punch(process, action)
        averager = SimAverager(process, self.ledger, wish, self.chunks)
        peer = self.by_id[process.id] = SimPeer(process, averager, SimState(averager))
        self.peers.append(peer)
        return peer

    def join(self, peer: SimPeer, addresses: Iterable[str]) -> None:
        """Have a spawned peer join through these addresses, or with none, found a swarm."""
        peer.process.handle(JoinSwarm(tuple(addresses)))

    def found(
        self,
        machines: Sequence[Machine],
        wish: GroupRequest,
        *,
        offers: bool = True,
        slots: bool = True,
    ) -> list[SimPeer]:
        """Start peers that already know each other, without the traffic of joining.

        Args:
            machines: One for each peer.
            wish: What their steps ask of a group.
            offers: Whether their averagers are open already.
            slots: Whether those have already taken their places in a large swarm's grid.

        Returns:
            The peers, in the order of `machines`.
        """
        peers = [self.spawn(machine, wish) for machine in machines]
        cards = [
            replace(
                peer.process.peer.view.me,
                incarnation=1,
                offers=(replace(peer.averager.offer, slot=slot if slots else None),) * offers,
            )
            for slot, peer in enumerate(peers)
        ]
        known = View(cards[0])
        for card in cards:
            known.put(card)
        for card in [card for card in cards if card.address is None]:
            known.me = card
            known.put(replace(card, relays=overlay.choose_relays(known)))
        for peer in peers:
            _adopt(peer.process.peer.view, known)
            peer.process.peer.joining.joined = True
            peer.process.peer.direct_links.view_changed()
            peer.state.share()
            peer.process.later(
                self.rng.random() * self.peer_timeout / 50, peer.process.handle, Tick()
            )
            for relay in peer.process.peer.view.me.relays:
                self.network.perform(peer.process, Connect(relay, Lane.CONTROL))
        return peers

    # Faults

    def crash(self, peer: SimPeer, vanish: bool = False) -> None:
        """Kill a peer. `vanish`: as by a power cut, which closes no connection."""
        self._stop(peer, "vanishes" if vanish else "crashes")
        peer.process.crash(vanish)

    def leave(self, peer: SimPeer) -> None:
        """Have a peer close its swarm and say goodbye, unless it is frozen."""
        if not peer.process.frozen:
            self._stop(peer, "leaves")
            peer.process.leave()

    def revoke(self, peer: SimPeer, told: SimPeer, seconds: float) -> None:
        """Tell one peer that another is revoked. That one tries to go on for `seconds`."""
        self.clock.note(f"! {told.process.name} hears that {peer.process.name} is revoked")
        told.process.handle(RevocationFound(Revocation(peer.process.id, bytes(64))))
        self._for(seconds, self.ledger.disturb(peer.process), lambda: self.crash(peer))

    def freeze(self, peer: SimPeer, seconds: float) -> None:
        """Stop a whole process for a while, as SIGSTOP does."""
        process = peer.process
        if process.running and not process.frozen:
            self.clock.note(f"! {process.name} freezes for {seconds:.3g}")
            process.frozen = True
            self._for(seconds, self.ledger.disturb(process), process.thaw)

    def hang(self, peer: SimPeer, seconds: float) -> None:
        """Stop a peer's arithmetic for a while. It goes on answering pings."""
        self.clock.note(f"! {peer.process.name} hangs for {seconds:.3g}")
        peer.averager.hung = True
        self._for(seconds, None, lambda: setattr(peer.averager, "hung", False))

    def cut(
        self, one: SimPeer, other: SimPeer, seconds: float, *, both: bool = True, bulk: bool = False
    ) -> None:
        """Hold back what `one` sends to `other`, and deliver it when the cut ends.

        `both` cuts the other direction too. `bulk` spares the control connection.
        """
        a, b = one.process, other.process
        lane = (Lane.BULK,) if bulk else ()
        keys = [(a.id, b.id, *lane), (b.id, a.id, *lane)][: 1 + both]
        what = "bulk" if bulk else "link"
        self.clock.note(f"! {what} {a.name} {'<' * both}-> {b.name} is cut for {seconds:.3g}")
        self._hold(keys, seconds, None if bulk else self.ledger.disturb(a, b))

    def _hold(
        self, keys: Sequence[tuple[object, ...]], seconds: float, disturbance: Disturbance | None
    ) -> None:
        self.network.cuts.update(keys)

        def mend() -> None:
            self.network.cuts.subtract(keys)
            self.network.mend()

        self._for(seconds, disturbance, mend)

    def lag(self, peer: SimPeer, seconds: float) -> None:
        """Hold back all that a peer sends. Keep it brief: the checks count it as connected."""
        self.clock.note(f"! {peer.process.name} lags for {seconds:.3g}")
        keys = [(peer.process.id, other.process.id, lane) for other in self.peers for lane in Lane]
        self._hold(keys, seconds, None)
        self.ledger.lags.append((peer.process.id, self.clock.now, self.clock.now + seconds))

    def block_dials(self, one: SimPeer, other: SimPeer, seconds: float) -> None:
        """Act as a firewall: close their connections, and let only `other` open new ones."""
        a, b = one.process, other.process
        self.clock.note(f"! {a.name} cannot dial {b.name} for {seconds:.3g}")
        self.network.undialable[a.id, b.id] += 1
        for lane in Lane:
            self.network.reset(a, b, lane)
        self._for(
            seconds,
            self.ledger.disturb(a, b),
            lambda: self.network.undialable.subtract([(a.id, b.id)]),
        )

    def reset(self, one: SimPeer, other: SimPeer, lane: Lane) -> None:
        """Break one connection between two peers, losing what is on its way."""
        self.clock.note(f"! {lane.name} {one.process.name} - {other.process.name} resets")
        self.network.reset(one.process, other.process, lane)
        self.ledger.resets.append(({one.process.id, other.process.id}, self.clock.now))

    def expire_mappings(self, peer: SimPeer) -> None:
        """Have a client's NAT forget its direct links. They fall silent for good."""
        self.clock.note(f"! the NAT of {peer.process.name} forgets its direct links")
        self.network.expire_direct_links(peer.process)

    def _stop(self, peer: SimPeer, how: str) -> None:
        if peer.process.running:
            self.clock.note(f"! {peer.process.name} {how}")
            # The clients that it relayed for are cut off until they have found other relays.
            self.ledger.disturb(peer.process).end = self.clock.now + 2 * self.peer_timeout
            self._stopped_at[peer.process.id] = self.clock.now

    def heal(self) -> None:
        """End all lasting faults now, ahead of their time."""
        for end in list(self._endings):
            end()

    def _for(
        self, seconds: float, disturbance: Disturbance | None, undo: Callable[[], object]
    ) -> None:
        """Count a fault as in force, and undo it after `seconds`."""

        def end() -> None:
            if end in self._endings:
                del self._endings[end]
                self.faults_in_force -= 1
                if disturbance is not None:
                    disturbance.end = self.clock.now
                undo()

        self._endings[end] = None
        self.faults_in_force += 1
        self.clock.after(seconds, end)

    # Checks

    def check_revocations(self) -> None:
        """Raise `Violation` if a peer counts a member as live that it knows to be revoked."""
        for peer in self.live:
            view = peer.process.peer.view
            if any(name in view.live and name != view.me.id for name in view.revoked):
                raise Violation(f"{peer.process.name} has let a revoked member back in")

    def check_leases(self) -> None:
        """Raise `Violation` if a lease has outlived its joiner for longer than noticing takes."""
        now = self.clock.now
        for donor in self.peers:
            process = donor.process
            if not process.peer.donor.leases or not process.running:
                continue
            process.peer.donor.check()
            for joiner_id, _ in process.peer.donor.leases:
                joiner = self.by_id[joiner_id]
                since = self._stopped_at.get(joiner_id, now)
                if not joiner.state.loading:
                    since = min(since, joiner.state.idle_since)
                # Renewals that a fault held up may still arrive when it ends.
                faults = (f for f in self.ledger.disturbances if process.id in f.peers)
                since = max([since, *(fault.end for fault in faults)])
                if now - since > 1.5 * self.peer_timeout:
                    raise Violation(f"{process.name} still lends to {joiner.process.name}")


def _adopt(view: View, known: View) -> None:
    """Copy a member list into a peer's view, which is far cheaper than putting each card."""
    view.live, view.clients = dict(known.live), dict(known.clients)
    view.listeners = list(known.listeners)
    view.offers = {prefix: dict(offers) for prefix, offers in known.offers.items()}
    view.digest.buckets, view.digest.total = list(known.digest.buckets), known.digest.total
    view.me = known.live[view.me.id]
