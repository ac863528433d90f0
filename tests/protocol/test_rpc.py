from tests.protocol.kit import TIMEOUT, swarm
from zswarm.protocol.rpc import SendFinished, SendValue, ValueArrived, ValueHandled
from zswarm.wire.limits import MIB


def pair():
    world, peers = swarm(2)
    sender, receiver = (peer.process for peer in peers)
    settled, arrived = [], []
    sender.handlers[SendFinished] = settled.append
    receiver.handlers[ValueArrived] = arrived.append
    return world, peers, settled, arrived


def test_a_handler_that_does_not_finish_holds_the_sender_back():
    world, (sender, receiver), settled, arrived = pair()
    for value_id in range(1, 21):
        sender.process.handle(SendValue(value_id, receiver.process.id, "send", "t", bytes(MIB)))
    world.clock.run(TIMEOUT)
    assert [value.value_id for value in arrived] == list(range(1, 9))
    receiver.process.handle(ValueHandled(sender.process.id, 1))
    world.clock.run(1)
    assert (len(arrived), settled) == (9, [SendFinished(1)])


def test_a_reply_to_a_peer_that_has_died_is_not_kept():
    world, (sender, receiver), settled, _ = pair()
    world.crash(receiver)
    world.clock.run(2 * TIMEOUT)
    sender.process.handle(SendValue(1, receiver.process.id, "reply", "t", b"late", answers=7))
    assert [outcome.value_id for outcome in settled if outcome.error] == [1]
