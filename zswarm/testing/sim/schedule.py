"""One seeded fault schedule: a swarm steps under faults, and must recover once they stop."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from zswarm.protocol.step_events import CloseAverager, StepDone
from zswarm.testing.sim.averager import CHUNK_BYTES, PREFIX
from zswarm.testing.sim.clock import Violation
from zswarm.testing.sim.faults import Faults
from zswarm.testing.sim.network import Nat
from zswarm.testing.sim.process import Machine
from zswarm.testing.sim.training.schedule import TrainingSchedule
from zswarm.testing.sim.training.whole_run import WholeRunSchedule
from zswarm.testing.sim.world import SimPeer, World
from zswarm.wire.member import Mode
from zswarm.wire.rounds import GroupRequest

_TIMEOUT = 10.0
_LINES = 400
# Small groups reach the rare orderings soonest, and cost least.
_SIZES = {2: 30, 3: 90, 4: 60, 5: 20, 6: 8, 7: 3, 8: 3} | dict.fromkeys(range(9, 17), 0.5)


@dataclass(frozen=True)
class Report:
    """What happened in a schedule that kept every promise.

    Attributes:
        seed: Its seed.
        peers: How many peers it started with.
        tally: Counts of its faults, rounds, and steps by outcome.
        timeline: Its events, each with its virtual time.
    """

    seed: int
    peers: int
    tally: Counter[str]
    timeline: list[tuple[float, str]]


def simulate(
    seed: int,
    *,
    peers: int | None = None,
    training: bool = False,
    whole_run: bool = False,
    overlap: bool = False,
) -> Report:
    """Run the real protocols through one schedule of faults.

    Args:
        seed: Decides the peers, their work and the faults. One seed gives one history.
        peers: The size of the swarm. By default the seed picks 2 to 16, or 2 to 8 in training.
        training: Attack the machines of `Optimizer` and `DiLoCo`, and not those of `Averager`.
        whole_run: Attack those with loaders, and up to the end of the run.
        overlap: Attack only those of `Optimizer(overlap=True)`, with `whole_run` or without.

    Returns:
        What happened.

    Raises:
        Violation: A promise was broken. The message has the timeline and the command to replay it.
    """
    trainers = WholeRunSchedule if whole_run else TrainingSchedule
    training = training or whole_run or overlap
    schedule = trainers(seed, peers, overlap) if training else Schedule(seed, peers)
    try:
        tally = schedule.run()
    except Exception as error:
        kind = "" if isinstance(error, Violation) else f"{type(error).__name__}: "
        flags = "" if peers is None else f" --peers {peers}"
        flags += " --whole-run" if whole_run else " --training" * training
        flags += " --overlap" * overlap
        raise Violation(
            f"seed {seed}: {kind}{error}\n{format_timeline(schedule.timeline()[:_LINES])}\n"
            f"Replay with: python -m zswarm.testing --seed {seed}{flags}"
        ) from error
    return Report(seed, schedule.size, tally, schedule.timeline())


def format_timeline(timeline: list[tuple[float, str]]) -> str:
    return "\n".join(f"{at:10.4f}  {text}" for at, text in timeline)


class Schedule:
    """Each peer takes two steps under faults. Then the faults stop, and all must recover."""

    def __init__(self, seed: int, size: int | None) -> None:
        self.world = world = World(seed, peer_timeout=_TIMEOUT)
        rng = self._rng = world.rng
        drawn = rng.choices(list(_SIZES), list(_SIZES.values()))[0]
        self.size = size or drawn
        world.chunks = rng.choice((1, 2, 3, 4, 8, 24) if self.size < 6 else (1, 4, 8))
        world.has_owner = seed % 5 == 1
        world.network.encode = seed % 16 in (0, 6)
        # Most peers are behind NAT. Half the time the first is a meeting point that never steps.
        self._nat, self._meeting_point = seed % 4 == 2, seed % 8 == 2 and self.size > 2
        self._lockstep = rng.random() < 0.3  # equal clocks, equal delays, and calls at one instant
        self._loads = rng.random() < 0.3
        self._steps_left: dict[SimPeer, int] = {}
        self._busy = 0
        self._wish = GroupRequest(
            target=rng.choice((0, self.size, self.size, rng.randint(2, self.size))),
            patience=rng.choice((0.5, 2.0, 5.0)),
            # One seed in three has sparse chunks. Its groups gather, but for some large ones.
            dense_bytes=0 if seed % 3 else 4 * world.chunks * CHUNK_BYTES,
        )

    def timeline(self) -> list[tuple[float, str]]:
        lines = list(self.world.clock.timeline)
        for process in (peer.process for peer in self.world.peers):
            machine = process.machine
            lines += [
                ((at - machine.clock_offset) / machine.clock_rate, f"  {process.name}: {text}")
                for at, text, _ in process.peer.ctx.log
            ]
        return sorted(lines, key=lambda line: line[0])

    def run(self) -> Counter[str]:
        """Returns counts of what happened."""
        world, rng = self.world, self._rng
        machines = [self._machine(index) for index in range(self.size)]
        if rng.random() < 0.15:
            for machine in machines:
                self._start(machine, [str(machines[0].address)])
        else:
            for peer in world.found(machines, self._wish):
                self._assign_work(peer)
        count, sparse = rng.choice((1, 1, 2, 2, 3, 4)), bool(self._wish.dense_bytes)
        faults = Faults(world, count, self._loads, self._restart, sparse=sparse)
        self._run_until(lambda: not self._busy, 100 * _TIMEOUT, "a step or a download hangs")
        faults.stop()
        self._run_until(lambda: not world.faults_in_force, 10 * _TIMEOUT, "a fault never ends")
        world.clock.note("the faults have stopped")
        self._recover()
        world.ledger.check_agreement()
        self._check_tidy()
        tally = world.ledger.tally
        tally["events"] = world.clock.events
        tally["states loaded"] = sum(peer.state.loaded for peer in world.peers)
        return tally

    def _machine(self, index: int) -> Machine:
        rng = self._rng
        modes = [Mode.NODE, Mode.AUX, Mode.CLIENT][: 3 if index else 2]
        mode = rng.choices(modes, (6, 1, 40 if self._nat else 2)[: len(modes)])[0]
        kinds: list[Nat | None] = ["preserving", "random", None]
        nat = None
        if self._nat and mode is Mode.CLIENT:
            nat = rng.choices(kinds, (8, 2, 1))[0]
        if self._lockstep:
            return Machine(f"p{index}", mode, nat=nat)
        return Machine(
            f"p{index}",
            mode,
            latency=rng.choice((0.0002, 0.002, 0.02, 0.05)) * rng.uniform(0.5, 1.5),
            bandwidth=rng.choice((5e5, 5e6, 1e8)),
            clock_offset=rng.uniform(0, 1e5),
            clock_rate=rng.uniform(0.98, 1.02),
            work_seconds=rng.choice((0.0, 0.01)),
            nat=nat,
        )

    # The workload

    def _start(self, machine: Machine, addresses: list[str]) -> None:
        peer = self.world.spawn(machine, self._wish)
        process = peer.process

        def once_joined(tries: int) -> None:
            if process.joined_at is not None:
                peer.averager.open()
                peer.state.share()
                self._assign_work(peer)
            elif tries:
                process.later(_TIMEOUT / 20, once_joined, tries - 1)
            else:
                self.world.crash(peer)  # as a script does on a JoinError

        self._steps_left[peer] = 1
        self._count_busy()
        self.world.join(peer, addresses)
        process.later(_TIMEOUT / 20, once_joined, 60)

    def _restart(self, victim: SimPeer) -> None:
        def start() -> None:
            self.world.faults_in_force -= 1
            if addresses := [p.process.address for p in self.world.live if p.process.address]:
                self._start(victim.process.machine, addresses[:3])

        self.world.faults_in_force += 1
        self.world.clock.after(self._rng.uniform(0, _TIMEOUT / 2), start)

    def _assign_work(self, peer: SimPeer) -> None:
        """Give a peer its work: two steps, and perhaps a load of the state."""
        rng = self._rng
        self.world.clock.note(f"{peer.process.name} starts as {peer.process.machine.mode.name}")
        if not self._steps(peer):
            peer.process.handle(CloseAverager(PREFIX))
            self._steps_left[peer] = 0
            return
        self._steps_left[peer] = 2
        self._count_busy()
        peer.averager.on_end = lambda: self._next_step(peer)
        peer.process.later(self._pause(), self._step, peer)
        if self._loads and rng.random() < 0.5:
            timeout = rng.choice((None, None, 0.05, 0.5, _TIMEOUT))
            peer.process.later(rng.uniform(0, 0.5), peer.state.load, timeout)

    def _steps(self, peer: SimPeer) -> bool:
        return not (self._meeting_point and peer.process.machine.name == "p0")

    def _pause(self) -> float:
        return 0.1 if self._lockstep else self._rng.uniform(0, 0.3)

    def _step(self, peer: SimPeer) -> None:
        rng = self._rng
        peer.averager.train()
        if rng.random() < 0.01:
            peer.averager.values[rng.randrange(self.world.chunks)] = math.inf
        timeout = rng.choices((1.6 * _TIMEOUT, None, rng.uniform(0, 1)), (18, 3, 1))[0]
        peer.averager.step(rng.choices((1.0, 0.0, rng.uniform(0.1, 9)), (5, 1, 5))[0], timeout)

    def _next_step(self, peer: SimPeer) -> None:
        peer.averager.train()
        self._steps_left[peer] -= 1
        if self._steps_left[peer]:
            peer.process.later(self._pause(), self._step, peer)
        self._count_busy()

    def _count_busy(self) -> None:
        """Count the live peers that have steps left or a load under way."""
        busy = [peer for peer, left in self._steps_left.items() if left and peer.process.running]
        self._busy = len(busy) + sum(peer.state.loading for peer in self.world.live)

    def _run_until(self, done: Callable[[], object], seconds: float, otherwise: str) -> None:
        clock = self.world.clock
        end = clock.now + seconds
        while not done():
            if clock.now > end:
                raise Violation(otherwise)
            clock.run(_TIMEOUT / 20)
            self._count_busy()
            if self.world.has_owner:
                self.world.check_revocations()
            if self._loads:
                self.world.check_leases()

    # After the faults

    def _recover(self) -> None:
        """Check that all live peers get into one round again."""
        world = self.world
        self._run_until(lambda: not self._busy, 100 * _TIMEOUT, "a step hangs")
        self._connect_islands()
        end = world.clock.now + 60 * _TIMEOUT
        while True:
            live = [peer for peer in world.live if self._steps(peer)]
            has_relay = any(peer.process.address for peer in world.live)
            has_reducer = any(peer.process.address or peer.process.nat for peer in live)
            if len(live) < 2 or not (has_relay and has_reducer):
                return
            for peer in live:
                averager = peer.averager
                averager.on_end, averager.wish = self._count_busy, replace(averager.wish, target=0)
                averager.train()
                averager.step()
            self._run_until(
                lambda: not any(p.averager.stepping for p in world.live),
                30 * _TIMEOUT,
                "a step hangs",
            )
            ends = [peer.averager.last for peer in live]
            if all(isinstance(e, StepDone) and len(e.begin.members) == len(live) for e in ends):
                return
            if world.clock.now > end:
                raise Violation("no group of all live peers formed after the faults had stopped")
            world.clock.run(_TIMEOUT / 4)

    def _connect_islands(self) -> None:
        """Introduce peers whose only common acquaintance died, as they cannot find each other."""
        live = self.world.live
        listener = next((peer for peer in live if peer.process.address), None)
        for peer in live if listener else ():
            assert listener is not None
            a, b = peer.process, listener.process
            if (a.card(b.id) is None and b.card(a.id) is None) or (
                a.address is None and a.card(b.id) is None
            ):
                self.world.join(peer, [str(b.address)])

    def _all_are_linked(self) -> bool:
        """Whether the clients whose NATs allow it have direct links, and no others think so."""
        clients = [peer.process for peer in self.world.live if peer.process.nat]
        able = {client.id for client in clients if client.nat == "preserving"}
        return all(
            client.peer.view.direct == (able - {client.id} if client.id in able else set())
            for client in clients
        )

    def _check_tidy(self) -> None:
        """Check that nothing is left over, and that no honest message was refused."""
        world = self.world

        def lends() -> bool:
            return any(peer.state.snapshots for peer in world.live)

        self._run_until(lambda: not lends(), 2 * _TIMEOUT, "a snapshot was left behind")
        self._run_until(
            lambda: not any(peer.process.peer.view.unreachable for peer in world.live),
            2 * _TIMEOUT,
            "a link that works is still taken for broken",
        )
        if any(peer.process.address for peer in world.live):
            self._run_until(
                lambda: len({frozenset(peer.process.revoked) for peer in world.live}) == 1,
                2 * _TIMEOUT,
                "a revocation has not reached every peer",
            )
            self._run_until(self._all_are_linked, 70 * _TIMEOUT, "a direct link is missing")
        for peer in world.live:
            machines = peer.process.peer
            if machines.rounds.active or machines.steps.steps:
                raise Violation(f"{peer.process.name} still holds a round or a step")
            if machines.ctx.counters["malformed"]:
                raise Violation(f"{peer.process.name} took an honest message for a malformed one")
