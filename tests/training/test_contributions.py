"""Real processes count who has added what, through a kill, a restart and a resume."""

from collections import Counter

import pytest

from tests.training.peers import FOREVER, METHODS, call_all
from tests.waiting import until
from zswarm import Swarm, keys
from zswarm.wire import training

CASES = {**METHODS, "in stages": {**METHODS["Optimizer"], "max_group_size": 2}}


def counted_from_rounds(peers, last):
    """Each name's samples and steps, from the weights that `last_round` gave for each step."""
    rounds = {step.epoch: step.samples for peer in peers for step in peer.steps if step.samples}
    names, samples, steps = {peer.id: peer.name for peer in peers}, Counter(), Counter()
    for epoch in range(1, last + 1):
        for peer, count in rounds[epoch].items():
            samples[names[peer]] += count
        steps.update({names[peer] for peer in rounds[epoch]})
    return {name: (samples[name], steps[name]) for name in samples}


def observed(observer):
    records = (observer.get(training.contributions_key("run")) or {}).values()
    latest = max(map(training.decode_contributions, records), key=lambda h: h.order, default=None)
    return latest and ({c.name: (c.samples, c.steps) for c in latest.contributions}, latest.samples)


@pytest.mark.parametrize("method", CASES.values(), ids=CASES)
def test_contributions_add_up_after_kills_and_a_resume(run, stack, tmp_path, method):
    options = {**method, "patience": FOREVER}
    peers = run.open(3, options)
    call_all(peers, "train_to", epoch=4)
    peers.pop(0).kill()
    call_all(peers, "train_to", epoch=7)
    peers += run.open(1, options, known=peers, name="peer-0")  # it is restarted
    call_all(peers, "train_to", epoch=10)
    peers[-1].call("save", path=tmp_path / "run.pt")
    for peer in peers:
        peer.kill()

    peers = run.open(1, options, name="peer-1")
    peers[0].call("load", path=tmp_path / "run.pt")
    peers += run.open(1, options, known=peers, name="peer-1")  # a second machine of that name
    peers += run.open(1, options, known=peers, name="newcomer")
    call_all(peers, "train_to", epoch=14)

    expected = counted_from_rounds(run.peers, 14)
    total = sum(samples for samples, _ in expected.values())
    assert expected.keys() == {"peer-0", "peer-1", "peer-2", "newcomer"}
    assert call_all(peers, "contributions") == [(expected, total)] * 3
    observer = stack.enter_context(Swarm([peers[0].address], role="observer"))
    until(lambda: observed(observer) == (expected, total), what="an observer has the counts")


def test_invited_peers_count_under_their_member_whatever_they_call_themselves(run):
    owner_key = keys.generate_owner_key()
    options, peers = {**METHODS["Optimizer"], "patience": FOREVER}, []
    for member, name in [("alice", "desk"), ("alice", "laptop"), ("mallory", "alice")]:
        peers += run.open(1, options, peers, name=name, secret=keys.invite(owner_key, member))
    call_all(peers, "train_to", epoch=4)
    for peer, member in zip(peers, ("alice", "alice", "mallory"), strict=True):
        peer.name = member
    expected = counted_from_rounds(peers, 4)
    assert expected.keys() == {"alice", "mallory"}
    assert [counts for counts, _ in call_all(peers, "contributions")] == [expected] * 3
