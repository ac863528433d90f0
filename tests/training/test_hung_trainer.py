"""A trainer hangs while its swarm stays alive and goes on answering."""

import time

import pytest

from tests.training.peers import each_method, pauses, wait_for_step_of, wait_for_steps

PEER_TIMEOUT = 2.0


@each_method
@pytest.mark.parametrize("count", [2, 3])
def test_a_peer_that_hangs_in_its_wrapped_step_is_left_out_once_and_by_name(run, method, count):
    *others, hung = run.start(count, method, peer_timeout=PEER_TIMEOUT)
    since = time.monotonic()
    hung.hang("wrapped step")

    def warnings():
        return [line for peer in others for line in peer.logged("WARNING", hung.name)]

    wait_for_steps(others, 10)
    assert (at_first := warnings())
    wait_for_steps(others, 40)
    assert warnings() == at_first
    for peer in others:
        assert len(pauses(peer, PEER_TIMEOUT, since)) <= 1
        assert not any(call.error for call in peer.seen("calls"))

    hung.call("release", place="wrapped step")
    wait_for_step_of([*others, hung])
    run.assert_one_model_for_each_history()


@each_method
def test_a_peer_that_hangs_in_its_own_loop_holds_nobody_up(run, method):
    *others, hung = run.start(3, method, peer_timeout=PEER_TIMEOUT)
    since = time.monotonic()
    hung.hang("loop")
    wait_for_steps(others, 80)  # more than its backlog holds
    assert all(len(pauses(peer, PEER_TIMEOUT, since)) <= 1 for peer in others)

    hung.call("release", place="loop")
    wait_for_step_of([*others, hung])
    run.assert_one_model_for_each_history()
