"""Real transports on loopback, with the events that they deliver."""

import contextlib
import queue
import threading
from concurrent.futures import Future

from zswarm.net.identity import Identity
from zswarm.net.reactor import Reactor
from zswarm.net.secret import Secret
from zswarm.net.transport import Transport
from zswarm.wire.address import Address
from zswarm.wire.link import Lane, Received, Send
from zswarm.wire.member import Member
from zswarm.wire.rpc import Credit

PATIENCE = 20.0
LOOPBACK = Address("127.0.0.1", 0)


class Peer:
    def __init__(
        self,
        directory,
        *,
        listen=LOOPBACK,
        announce=None,
        secret=None,
        shared_memory=False,
        peer_timeout=10.0,
        relays=(),
    ):
        self.directory = directory
        self.identity = Identity()
        self.id = self.identity.peer_id
        self.events = queue.SimpleQueue()
        self.passed = []  # events that `expect` did not want
        self.crashes = []
        self.handler = self.events.put
        self.reactor = Reactor("test-io", self.crashes.append)
        self.transport = Transport(
            self.reactor,
            identity=self.identity,
            listen=listen,
            announce=announce,
            secret=secret and Secret(secret),
            shared_memory=shared_memory,
            peer_timeout=peer_timeout,
            card=lambda: self.card,
            directory=directory.get,
            deliver=lambda event: self.handler(event),
        )
        self.address = next(iter(self.transport.addresses), None)
        self.publish(address=self.address, relays=tuple(relay.id for relay in relays))
        self.reactor.start()

    def publish(self, **fields):
        self.card = self.directory[self.id] = self.identity.sign(Member(self.id, **fields))

    def run(self, fn):
        """Call `fn` on the I/O thread and return its result."""
        result = Future()
        self.reactor.call(lambda: result.set_result(fn()))
        return result.result(PATIENCE)

    def perform(self, *actions):
        self.run(lambda: [self.transport.perform(action) for action in actions])

    def send(self, other, number=0, payload=None, lane=Lane.CONTROL):
        self.perform(Send(other.id, Credit(number, 0), payload, lane))

    @contextlib.contextmanager
    def frozen(self):
        """Keep the I/O thread from doing anything."""
        stopped, thaw = threading.Event(), threading.Event()
        self.reactor.call(lambda: (stopped.set(), thaw.wait(PATIENCE)))
        assert stopped.wait(PATIENCE)
        try:
            yield
        finally:
            thaw.set()

    def expect(self, kind):
        for event in self.passed:
            if isinstance(event, kind):
                self.passed = [other for other in self.passed if other is not event]
                return event
        while not isinstance(event := self.events.get(timeout=PATIENCE), kind):
            self.passed.append(event)
        return event

    def numbers(self, count):
        return [self.expect(Received).message.value_id for _ in range(count)]

    def seen(self, kind):
        """The events of this kind so far that nobody has expected."""
        self.run(lambda: None)
        while not self.events.empty():
            self.passed.append(self.events.get())
        return [event for event in self.passed if isinstance(event, kind)]

    def stat(self, name):
        return self.transport.stats()[name]

    def close(self, flush=0.0):
        self.transport.close(flush)
