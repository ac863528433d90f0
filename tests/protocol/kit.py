"""Short ways to script the real machines on the simulated network."""

from zswarm.protocol.step_events import StepDone
from zswarm.testing import Machine, World
from zswarm.wire.member import Mode
from zswarm.wire.rounds import GroupRequest

TIMEOUT = 10.0


def swarm(modes, *, seed=0, chunks=8, machine=None, **wish):
    """A world and its peers in rank order, so that the first hosts and leads."""
    if isinstance(modes, int):
        modes = [Mode.NODE] * modes
    world = World(seed, peer_timeout=TIMEOUT, chunks=chunks)
    machines = [Machine(f"p{i}", mode, **(machine or {})) for i, mode in enumerate(modes)]
    peers = world.found(machines, GroupRequest(**wish))
    world.clock.run(0.5)
    return world, sorted(peers, key=lambda p: (p.process.address is None, p.process.id))


def finish(world, within=60 * TIMEOUT):
    """Run until no live peer is in a step, and return how long that took."""
    began = world.clock.now
    assert world.clock.run(within, lambda: not any(p.averager.stepping for p in world.live))
    world.ledger.check_agreement()
    return world.clock.now - began


def step(world, peers, **options):
    for peer in peers:
        peer.averager.step(**options)
    return finish(world)


def group(peer):
    """The ids in this peer's last round, which must have committed."""
    assert isinstance(peer.averager.last, StepDone), peer.averager.last
    return {member.peer for member in peer.averager.last.begin.members}


def ids(peers):
    return {peer.process.id for peer in peers}


def when(world, matches, act):
    """Act once, just after the first message for which matches(sender id, send) holds."""
    earlier = world.network.spy
    fired = []

    def spy(source, send):
        if earlier is not None:
            earlier(source, send)
        if not fired and matches(source.id, send):
            fired.append(send)
            world.clock.after(0.0, act)

    world.network.spy = spy
    return fired
