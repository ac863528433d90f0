"""Of three trainers, two cannot reach each other. Both reach the third."""

import time

import pytest

from bench.netlab import Lab
from tests.training.peers import (
    METHODS,
    call_all,
    pauses,
    until,
    wait_for_step_of,
    wait_for_steps,
)

pytestmark = [pytest.mark.netns, pytest.mark.slow]

PEER_TIMEOUT = 3.0


# Peers are ranked by id, and what a cut does depends on the ranks at its ends.
@pytest.mark.parametrize(
    ("method", "middle"), [("Optimizer", 0), ("Optimizer", 1), ("Optimizer", 2), ("DiLoCo", 1)]
)
def test_a_cut_link_neither_slows_the_run_nor_outlasts_its_repair(run, stack, method, middle):
    lab, hosts = stack.enter_context(Lab()), {}
    swarm = {"secret": "k" * 64, "shared_memory": False, "peer_timeout": PEER_TIMEOUT}
    for host in (lab.host() for _ in range(3)):
        hosts[run.spawn(hosts, host, listen=f"{host.address}:7000", **swarm)] = host
        run.peers[-1].call("open", **METHODS[method])
    peers = sorted(hosts, key=lambda peer: peer.id)
    call_all(peers, "start")
    wait_for_step_of(peers)

    def downloads():
        return sum(len(peer.logged("INFO", "loaded step")) for peer in peers)

    downloads_before, cut_at = downloads(), time.monotonic()
    lab.cut(*(hosts[peer] for peer in peers if peer is not peers[middle]))
    until(
        lambda: time.monotonic() > cut_at + 3 * PEER_TIMEOUT,
        what="all have noticed the cut",
        every=0.05,
    )
    wait_for_steps([peers[middle]], 60)
    assert len(pauses(peers[middle], PEER_TIMEOUT, cut_at)) <= 2
    assert downloads() - downloads_before <= (time.monotonic() - cut_at) / PEER_TIMEOUT

    lab.heal()
    healed_at = time.monotonic()
    assert wait_for_step_of(peers).at - healed_at <= 2 * PEER_TIMEOUT
    run.assert_one_model_for_each_history()
