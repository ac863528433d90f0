"""A peer in a process of its own, which a test drives, kills and freezes."""

import contextlib
import gc
import os
import signal
import threading
import time

import psutil

from tests.averaging import LARGE, PATIENCE, Member, muted
from zswarm import NoGroupError, RoundError, Swarm, ZswarmError
from zswarm.wire.link import Received, Send
from zswarm.wire.rounds import Chunk, Result

_PHASES = {
    "transfer": lambda _, event: (
        isinstance(event, Received) and isinstance(event.message, Chunk | Result)
    ),
    "holding": lambda round_, _: round_.held,
    "commit": lambda round_, _: round_.commit.ready,
}


class Actor:
    def __init__(self, seed, averager, **options):
        self.swarm = Swarm(**options)
        self.member = Member(self.swarm, seed, "field", **{"size": LARGE, **averager})

    def card(self):
        return self.swarm.peer_id, self.swarm.address

    def step(self, reset=True, **options):
        """The result or the error, and the tensor afterwards."""
        if reset:
            self.member.reset()
        try:
            outcome = self.member.step(**options)
        except ZswarmError as error:
            outcome = error
        return outcome, self.member.tensor.numpy()

    def start(self, ready):
        """Step in the background, until the group's host has seen so many peers."""
        self.member.start()
        self.member.wait_for_ready(ready)

    def strike_in(self, phase, signal_number):
        """Signal this process as a round reaches the phase, before it has said so to all."""
        engine = self.swarm.engine
        peer, handle = engine.peer, engine.peer.handle

        def strike():
            os.kill(os.getpid(), signal_number)

        def watchful(event, now):
            rounds = list(peer.rounds.active.values())
            actions = handle(event, now)
            if any(_PHASES[phase](round_, event) for round_ in rounds):
                peer.handle = handle
                sends = [action for action in actions if isinstance(action, Send)]
                if phase == "commit" and len(sends) > 1:
                    actions.remove(sends[0])
                    engine.transport.perform(sends[0])
                    time.sleep(0.05)  # ZeroMQ's own thread gets that one message out
                strike()
            return actions

        peer.handle = watchful

    def fork_worker(self):
        """Start a child that lives on, as a data loader's would. Returns its process id."""
        if (pid := os.fork()) == 0:
            signal.alarm(int(2 * PATIENCE))
            signal.pause()
        return pid

    def stall_forever(self):
        """Join every round that is offered, and move no data in it."""

        def run():
            with muted(self.swarm):
                while True:
                    with contextlib.suppress(NoGroupError, RoundError):
                        self.member.step()

        threading.Thread(target=run, daemon=True).start()

    def give_up(self, rounds):
        """Cancel or time out so many rounds under way. Returns whether the tensor is untouched."""
        while rounds:
            if rounds % 2:
                future = self.member.start()
                self.member.wait_for_round()
                rounds -= future.cancel()
            else:
                rounds -= isinstance(self.member.start(timeout=0.03).exception(), RoundError)
        return self.member.untouched

    def usage(self):
        gc.collect()
        process = psutil.Process()
        return process.memory_info().rss, process.num_threads(), process.num_fds()

    def call_swarm(self, name, arguments=()):
        return getattr(self.swarm, name)(*arguments)

    def close(self):
        self.swarm.close()
