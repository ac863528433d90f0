"""What a peer puts on its card when the network reports a change of its machine's addresses."""

import random

from zswarm.protocol.bootstrap import JoinSwarm
from zswarm.protocol.own_address import BecameClient
from zswarm.protocol.peer import Peer, Tick
from zswarm.wire.gossip import Ping
from zswarm.wire.link import (
    AddressesChanged,
    FirstDialled,
    Greet,
    Greeted,
    GreetFailed,
    Lane,
    LinkUp,
    Send,
)
from zswarm.wire.member import Member

OLD, NEW, DOCKER = "tcp://10.0.0.1:7", "tcp://10.0.0.9:7", "tcp://172.17.0.1:7"
OTHER = Member("other", address="tcp://10.0.0.2:7", incarnation=1)
CHECK = Greet(OTHER.address, dial_back=True)


class Founder:
    def __init__(self, *addresses, others=(OTHER,)):
        address, *alternates = addresses or (None,)
        card = Member("me", address=address, alternates=tuple(alternates))
        self.now = 0.0
        self.peer = Peer(card, peer_timeout=10, rng=random.Random(0), now=self.now)
        self.handle(JoinSwarm(()))
        for other in others:
            self.handle(LinkUp(other, Lane.CONTROL))

    @property
    def card(self):
        return self.peer.view.me

    @property
    def addresses(self):
        return (self.card.address, *self.card.alternates)

    def handle(self, event):
        return self.peer.handle(event, self.now)

    def wait(self, seconds):
        actions, end = [], self.now + seconds
        while self.peer.wake_at <= end:
            self.now = max(self.now, self.peer.wake_at)
            actions += self.handle(Tick())
        self.now = end
        return actions


def test_a_new_address_is_announced_at_once_and_then_narrowed_by_a_dial_back():
    me = Founder(OLD, DOCKER)
    assert CHECK in me.handle(AddressesChanged((NEW, DOCKER), moved=True))
    assert (me.addresses, me.card.moves) == ((NEW, DOCKER), 1)
    me.handle(Greeted(OTHER.address, OTHER, (NEW,)))
    assert me.addresses == (NEW,)
    assert CHECK not in me.wait(5)


def test_a_guess_made_between_two_leases_gives_way_to_the_new_address():
    me = Founder(OLD, DOCKER)
    me.handle(AddressesChanged((DOCKER,), moved=False))
    me.handle(AddressesChanged((NEW, DOCKER), moved=True))
    assert me.addresses == (NEW, DOCKER)


def test_an_unrelated_interface_changes_nothing():
    me = Founder(OLD)
    card = me.card
    assert me.handle(AddressesChanged((OLD, DOCKER), moved=False)) == []
    assert me.handle(AddressesChanged((OLD,), moved=False)) == []
    assert me.card == card


def test_an_announced_address_is_kept_without_a_dial_back():
    me = Founder("tcp://home.example:7")
    assert CHECK not in me.handle(AddressesChanged(me.addresses, moved=True))
    assert (me.addresses, me.card.moves) == (("tcp://home.example:7",), 1)


def test_a_name_that_the_first_caller_used_stays_first():
    me = Founder(OLD)
    me.handle(FirstDialled("tcp://lab-a:7"))
    me.handle(AddressesChanged((NEW,), moved=True))
    assert me.addresses == ("tcp://lab-a:7", NEW)


def test_a_dial_back_that_gives_no_answer_is_asked_for_again():
    me = Founder(OLD)
    me.handle(AddressesChanged((NEW,), moved=True))
    for no_answer in (GreetFailed(OTHER.address, "no answer"), Greeted(OTHER.address, OTHER)):
        me.handle(no_answer)
        assert me.wait(1).count(CHECK) == 1
    assert me.addresses == (NEW,)


def test_a_peer_on_the_same_machine_is_not_asked_for_the_dial_back():
    me = Founder(OLD, others=[Member("sibling", address="tcp://10.0.0.9:8", incarnation=1)])
    actions = me.handle(AddressesChanged((NEW,), moved=True))
    assert not any(isinstance(action, Greet) for action in actions)
    me.handle(LinkUp(OTHER, Lane.CONTROL))
    assert CHECK in me.wait(3)


def test_a_listener_that_nobody_can_dial_is_a_client_until_somebody_can():
    me = Founder(OLD)
    me.handle(AddressesChanged((NEW,), moved=True))
    assert BecameClient("no answer") in me.handle(Greeted(OTHER.address, OTHER, (), "no answer"))
    assert (me.card.address, me.card.relays) == (None, ("other",))
    assert CHECK in me.handle(AddressesChanged((OLD,), moved=True))
    assert me.card.address is None
    me.handle(Greeted(OTHER.address, OTHER, (OLD,)))
    assert (me.card.address, me.card.relays, me.card.moves) == (OLD, (), 2)


def test_a_client_replaces_a_relay_that_has_become_a_client():
    others = [Member(name, address=f"tcp://{name}:7", incarnation=1) for name in "abc"]
    me = Founder(others=others)
    assert me.card.relays == ("a", "b")
    me.handle(LinkUp(Member("a", incarnation=2, relays=("b",)), Lane.CONTROL))
    assert me.card.relays == ("b", "c")


def test_peers_given_up_during_a_long_outage_are_pinged_as_soon_as_it_ends():
    me = Founder(OLD)
    me.wait(600)
    assert "other" in me.peer.view.dead
    me.handle(AddressesChanged((OLD,), moved=False))
    sends = [action for action in me.wait(0.1) if isinstance(action, Send)]
    assert [(send.peer, type(send.message)) for send in sends] == [("other", Ping)]
