"""The transfer machines of a few peers on a virtual clock, with labels in place of bytes."""

import hashlib
import heapq
import itertools
import math
import random
from collections import Counter

from zswarm.protocol.machine import Context
from zswarm.protocol.transfer import Donor, Joiner
from zswarm.protocol.transfer import events as do
from zswarm.protocol.view import View
from zswarm.wire import codec
from zswarm.wire.link import Lane, Send
from zswarm.wire.member import AveragerInfo, Member
from zswarm.wire.transfer import Manifest, StateChunk

MIB = 2**20
PREFIX = "run"


def manifest_of(content, chunks):
    hashes = (hashlib.md5(f"{content}{i}".encode()).digest() for i in range(chunks))
    return Manifest(chunks * MIB, MIB, b"".join(hashes))


class Node:
    def __init__(self, rig, member, rate, delay, content, version, chunks):
        self.rig, self.id, self.member = rig, member.id, member
        self.rate, self.delay, self.busy_until = rate, delay, 0.0
        self.content, self.version, self.chunks = content, version, chunks
        self.ctx = Context(View(member), 10.0, random.Random(member.id))
        self.donor, self.joiner = Donor(self.ctx), Joiner(self.ctx)
        self.machines = (self.donor, self.joiner)
        self.frozen = self.corrupt = False
        self.copy_time = 0.01
        self.handle = ""
        self.snapshots, self.downloads = {}, {}
        self.made = self.sent = self.on_wire = self.most_on_wire = 0
        self.outcome = None
        self.compared = []  # for each snapshot, the one that it was compared with

    def share(self, sharing=True, schema="s", **options):
        description = f"schema {schema}"
        self.command(
            do.Share(PREFIX, schema, lambda: self.version, sharing, description, **options)
        )

    def load(self, timeout=None, **options):
        self.outcome = None
        self.command(do.Load(1, PREFIX, "s", 2**32, timeout, **options))

    def finish(self):
        self.rig.run(until=lambda: self.outcome)
        return self.outcome

    def fetch(self, timeout=None, **options):
        self.load(timeout, **options)
        return self.finish()

    def command(self, command):
        self.act(lambda m: type(command) in m.commands and m.commands[type(command)](command))

    def receive(self, sender, message, payload=None):
        kind = type(message)
        self.act(lambda m: kind in m.messages and m.messages[kind](sender, message, payload))

    def act(self, step):
        if self.frozen:
            return
        self.ctx.now = self.ctx.real = self.rig.now
        for machine in self.machines:
            step(machine)
        self.donor.check()
        actions, self.ctx.actions = self.ctx.actions, []
        for action in actions:
            self.perform(action)

    def soon(self, command, delay=0.0002):
        self.rig.at(self.rig.now + delay, lambda: self.command(command))

    def perform(self, action):
        match action:
            case Send():
                self.rig.carry(self, action)
            case do.MakeSnapshot(number, _, previous):
                self.made += 1
                self.compared.append(self.snapshots[previous] if previous else None)
                self.snapshots[number] = manifest = manifest_of(self.content, self.chunks)
                made = do.SnapshotMade(number, self.version, manifest, self.handle, self.copy_time)
                self.soon(made, self.copy_time)
            case do.DropSnapshot(number):
                del self.snapshots[number]
            case do.ReadChunks(number, peer, ticket, indices):
                for index in indices:
                    label = b"bad" if self.corrupt else self.snapshots[number].hash_of(index)
                    self.soon(do.ChunkRead(peer, ticket, index, label, MIB))
            case do.OpenDownload(number, _, manifest):
                self.downloads[number] = (manifest, Counter())
            case do.StoreChunk(number, index, label):
                self.store(number, index, label == self.downloads[number][0].hash_of(index))
            case do.CopyChunks(number, handle, indices):
                for index in indices:
                    self.store(number, index, handle == "near")
            case do.DropDownload(number):
                del self.downloads[number]
            case do.Loaded():
                self.manifest, stored = self.downloads[action.download]
                if not action.kept:
                    del self.downloads[action.download]
                assert stored == Counter(range(self.manifest.chunks))
                self.outcome = action
            case do.LoadFailed():
                self.outcome = action

    def store(self, number, index, ok):
        if ok:
            self.downloads[number][1][index] += 1
        self.soon(do.ChunkStored(number, index, ok))


class Rig:
    def __init__(self):
        self.now = 0.0
        self.nodes = {}
        self.events = []
        self.order = itertools.count()
        self.lose = lambda sender, action: False
        self.log = []

    def add(self, name, *, rate=10 * MIB, delay=0.001, content="a", version=(1, 0), **options):
        address = None if options.get("client") else f"tcp://{name}:1"
        offers = tuple(AveragerInfo(prefix, "s") for prefix in options.get("offers", ()))
        member = Member(name, name=name, address=address, offers=offers)
        node = Node(self, member, rate, delay, content, version, options.get("chunks", 30))
        for other in self.nodes.values():
            other.ctx.view.put(member)
            node.ctx.view.put(other.member)
        self.nodes[name] = node
        return node

    def donor(self, name, **options):
        node = self.add(name, **options)
        node.share()
        return node

    def kill(self, node):
        node.frozen = True
        del self.nodes[node.id]
        for other in self.nodes.values():
            other.ctx.view.remove(node.id)
            other.act(lambda machine: machine.peer_lost(node.id, "killed"))

    def at(self, when, event):
        heapq.heappush(self.events, (when, next(self.order), event))

    def carry(self, sender, action):
        receiver = self.nodes.get(action.peer)
        self.log.append((sender.id, action.peer, action.message))
        if receiver is None or self.lose(sender, action):
            return
        message, leaves = codec.decode(codec.encode(action.message)), self.now
        bulk = MIB if isinstance(message, StateChunk) else 0
        if action.lane is Lane.BULK:
            leaves = sender.busy_until = max(sender.busy_until, self.now) + bulk / sender.rate
        sender.sent += bulk
        receiver.on_wire += bulk
        receiver.most_on_wire = max(receiver.most_on_wire, receiver.on_wire)

        def arrive():
            receiver.on_wire -= bulk
            receiver.receive(sender.id, message, action.payload)

        self.at(leaves + sender.delay + receiver.delay, arrive)

    def run(self, seconds=1000.0, until=None):
        end = self.now + seconds
        for _ in range(200_000):
            if until is not None and until():
                return
            awake = [node for node in self.nodes.values() if not node.frozen]
            sleeper = min(awake, key=lambda node: node.ctx.wake_at)
            event_at = self.events[0][0] if self.events else math.inf
            when = min(event_at, sleeper.ctx.wake_at)
            if when > end:
                assert until is None, "it never happened"
                self.now = end
                return
            self.now = max(self.now, when)
            if event_at <= when:
                heapq.heappop(self.events)[2]()
            else:
                sleeper.ctx.wake_at = math.inf
                sleeper.act(lambda machine: machine.tick())
        raise AssertionError("the machines spin")

    def assert_nothing_is_held(self, after=0.5):
        self.run(after)
        for node in self.nodes.values():
            if not node.frozen:
                assert not (node.snapshots or node.donor.leases or node.ctx.watched), node.id
