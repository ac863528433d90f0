"""A target that feeds decoded messages to a peer in the middle of a round and of two transfers.

An input is a byte that picks the peer and the moment, then a list of deliveries: sender, seconds
since the last, message and payload. The seeds are what that peer got next in a healthy swarm.
"""

from __future__ import annotations

import itertools
from collections import deque
from typing import Any

import msgpack
import msgspec
from msgspec import inspect

from bench.fuzzing import Target
from bench.fuzzing.wire import example
from zswarm.protocol.peer import LeaveSwarm, Tick
from zswarm.protocol.round import work
from zswarm.protocol.rpc import ValueArrived, ValueHandled
from zswarm.protocol.step_events import StepDone, StepFailed
from zswarm.protocol.transfer import events
from zswarm.testing import Machine, World
from zswarm.testing.sim.averager import CHUNK_BYTES
from zswarm.testing.sim.world import SimPeer
from zswarm.wire import codec
from zswarm.wire.base import Malformed
from zswarm.wire.link import (
    DirectLinkUp,
    Lane,
    LinkDown,
    PreparePunch,
    Punch,
    PunchPrepared,
    Received,
    Send,
)
from zswarm.wire.member import Mode
from zswarm.wire.punching import PunchPort
from zswarm.wire.rounds import GroupRequest
from zswarm.wire.transfer import HASH_BYTES, MIN_CHUNK_BYTES, Manifest

_MODES = (Mode.NODE, Mode.NODE, Mode.CLIENT)
# When the peer is taken out of its world, which one it is, and whether the round is an all-gather
_SCENES = list(itertools.product((0.0, 0.012, 0.025, 0.04, 0.06), range(len(_MODES)), [False]))
_SCENES += itertools.product((0.012,), range(len(_MODES)), [True])
_NAT_SCENES = range(len(_SCENES), len(_SCENES) + 4)  # the last two peers are opening a direct link
_SCENES += itertools.product((0.0, 0.009), (1, 2), [False])
_CHUNKS = 4
_STEP_TIMEOUT = 20.0
_LONGEST_PAUSE = 15.0
_SILENCE = 120.0  # after the last delivery; by then the step, the load and all leases must be over
_BYTES = b"chunk"  # a payload that passes for any chunk
_MANIFEST = Manifest(5 * MIN_CHUNK_BYTES, MIN_CHUNK_BYTES, bytes(5 * HASH_BYTES))
_deliveries = msgspec.msgpack.Decoder(list[tuple[int, float, msgspec.Raw, bytes | None]])


def _stage(scene: int) -> tuple[World, SimPeer, list[str]]:
    """All step, and all load the state from each other. Also gives the possible senders."""
    moment, victim, sparse = _SCENES[scene % len(_SCENES)]
    world = World(0, chunks=_CHUNKS)
    request = GroupRequest(dense_bytes=4 * _CHUNKS * CHUNK_BYTES * sparse)
    machines = [Machine(f"p{i}", mode) for i, mode in enumerate(_MODES)]
    if scene % len(_SCENES) in _NAT_SCENES:
        machines[1:] = [Machine(m.name, Mode.CLIENT, nat="preserving") for m in machines[1:]]
    peers = world.found(machines, request)
    for peer in peers:
        peer.averager.step(timeout=_STEP_TIMEOUT)
        peer.state.load(None)
    world.clock.run(moment)
    return world, peers[victim], [*world.by_id, "stranger"]


class _Driver:
    """Takes a peer out of its world, answers its requests for work, and checks its actions."""

    def __init__(self, world: World, victim: SimPeer) -> None:
        self.peer, self.now = victim.process.peer, world.clock.now
        self.stepping, self.loading = victim.averager.stepping, victim.state.loading
        self.snapshots, self.downloads = set(victim.state.snapshots), set(victim.state.downloads)

    @property
    def busy(self) -> bool:
        return self.stepping or self.loading or bool(self.snapshots)

    def handle(self, event: object) -> None:
        events = deque([event])
        while events:
            for action in self.peer.handle(events.popleft(), self.now):
                self._check(action)
                events.extend(self._answers(action))
        self.peer.donor.check()

    def wait(self, seconds: float, while_busy: bool = False) -> None:
        end = self.now + seconds
        for _ in range(100_000):
            if self.peer.wake_at > end or (while_busy and not self.busy):
                self.now = end
                return
            self.now = max(self.now, self.peer.wake_at)
            self.handle(Tick())
        raise AssertionError("the machines spin")

    def _check(self, action: object) -> None:
        match action:
            case Send():
                codec.decode(codec.encode(action.message))
            case StepDone() | StepFailed():
                assert self.stepping, "a step ended twice"
                self.stepping = False
                if isinstance(action, StepFailed):
                    _check_text(str(action.text), *action.setbacks)
            case events.Loaded() | events.LoadFailed():
                assert self.loading, "a load ended twice"
                self.loading = False
                if isinstance(action, events.Loaded):
                    self.downloads.remove(action.download)
                else:
                    _check_text(*itertools.chain(*action.peers))
            case events.MakeSnapshot():
                self.snapshots.add(action.snapshot)
            case events.DropSnapshot():
                self.snapshots.remove(action.snapshot)
            case events.OpenDownload():
                self.downloads.add(action.download)
            case events.DropDownload():
                self.downloads.remove(action.download)

    def _answers(self, action: object) -> list[Any]:
        match action:
            case work.Prepare(begin):
                return [work.Prepared(begin.round, [CHUNK_BYTES] * _CHUNKS)]
            case work.Encode(round_id, chunk):
                return [work.Encoded(round_id, chunk, _BYTES)]
            case work.Reduce(round_id, chunk, payloads):
                for index, payload in enumerate(payloads):
                    if payload not in (None, _BYTES) and isinstance(payload, bytes):
                        return [work.WorkFailed(round_id, "garbled", "bad", chunk, index)]
                return [work.Reduced(round_id, chunk, _BYTES)]
            case work.Stage(round_id, chunk, payload):
                if payload != _BYTES:
                    return [work.WorkFailed(round_id, "garbled", "bad", chunk)]
                return [work.Staged(round_id, chunk)]
            case events.MakeSnapshot(number):
                return [events.SnapshotMade(number, (0, 0), _MANIFEST)]
            case events.ReadChunks(_, peer, ticket, indices):
                return [events.ChunkRead(peer, ticket, i, _BYTES, len(_BYTES)) for i in indices]
            case events.StoreChunk(number, index, payload):
                return [events.ChunkStored(number, index, payload == _BYTES)]
            case PreparePunch(peer, attempt):
                return [PunchPrepared(peer, attempt, PunchPort("in:1", "out:1", bytes(16)))]
            case Punch(peer):
                return [DirectLinkUp(peer, self.peer.direct_links.pairs[peer].attempt)]
            case ValueArrived():
                return [ValueHandled(action.peer, action.value_id)]
        return []


def _check_text(*texts: str) -> None:
    for text in texts:
        assert text.replace("\n", "").isprintable(), f"an error with raw controls: {text!r}"


def _peer(data: bytes) -> bool:
    try:
        deliveries = _deliveries.decode(data[1:])
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return False
    world, victim, senders = _stage(data[0])
    driver, accepted = _Driver(world, victim), True
    for index, pause, encoded, payload in deliveries:
        sender = senders[index % len(senders)]
        driver.wait(min(pause, _LONGEST_PAUSE) if pause > 0 else 0.0)
        try:
            driver.handle(Received(sender, _decode(encoded), payload))
        except _Undecodable:
            accepted = False
            if sender != victim.process.id:  # so that mutations also break connections
                driver.handle(LinkDown(sender, Lane(len(encoded) % 2), "reset"))
    driver.wait(_SILENCE, while_busy=True)
    assert not driver.busy, f"still busy after {_SILENCE:g} s of silence: {vars(driver)}"
    driver.handle(LeaveSwarm())
    assert not driver.downloads, "a download outlived its peer"
    return accepted


class _Undecodable(Exception):
    """Unlike a `Malformed` from the driver, which is a message that we could not read back."""


def _decode(encoded: msgspec.Raw) -> Any:
    try:
        return codec.decode(bytes(encoded))
    except Malformed:
        raise _Undecodable from None


def _record(scene: int) -> list[list[Any]]:
    world, victim, senders = _stage(scene)
    deliveries, handle = [], victim.process.handle

    def listen(event: object) -> None:
        if isinstance(event, Received):
            payload = event.payload
            if payload is not None and not isinstance(payload, bytes):
                payload = _BYTES
            deliveries.append([senders.index(event.peer), 0.001, _tree(event.message), payload])
        handle(event)

    victim.process.handle = listen
    world.clock.run(0.5)
    return deliveries


def _tree(message: object) -> Any:
    return msgpack.unpackb(codec.encode(message))


def _seeds() -> list[bytes]:
    scripts = [(scene, _record(scene)) for scene in range(len(_SCENES))]
    # A healthy swarm sends only some kinds of message. These get the names that mean something.
    for scene, kind in enumerate(codec.MESSAGES):
        _, victim, senders = _stage(scene)
        sender = (senders.index(victim.process.id) + 1) % len(_MODES)
        message = example(inspect.type_info(kind))
        names = {"prefix": "model", "schema": "0", "target": senders[sender - 2]}
        names["round"] = next(iter(victim.process.peer.rounds.active), "a")
        fitting = {name: names[name] for name in kind.__struct_fields__ if name in names}
        tree = _tree(msgspec.structs.replace(message, **fitting))
        scripts.append((scene, [[sender, 0.001, tree, None], [sender, 0.001, tree, _BYTES]]))
    return [bytes([scene]) + msgpack.packb(script) for scene, script in scripts]


PEER = Target(_peer, _seeds, 1)
