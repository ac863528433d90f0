"""`timeout` bounds a call whatever it waits for. No other deadline passes in these tests."""

import concurrent.futures
import time

import pytest
import torch

import zswarm
from tests.training.peers import (
    FOREVER,
    METHODS,
    call_all,
    each_method,
    until,
    wait_for_steps,
)
from tests.training.trainer import BATCH
from tests.waiting import PATIENCE
from zswarm.testing import local_swarm

TIMEOUT = 3.0
LONGEST = 1.8 * TIMEOUT  # room for a busy machine, but not for a deadline that starts again

# One batch of each of two peers completes a global step, so each waits for the other's.
each_method_in_lockstep = pytest.mark.parametrize(
    "method", [{"target_batch_size": 2 * BATCH}, {"sync_every": 1}], ids=METHODS
)


def assert_calls_end_in_time(peers):
    """Follow these peers, which train, for one timeout and then for two more calls of step()."""
    before = {peer: len(peer.seen("calls")) for peer in peers}
    since = time.monotonic()

    def calls(peer):
        return peer.seen("calls")[before[peer] :]

    until(lambda: time.monotonic() > since + TIMEOUT, what="a timeout has passed", every=0.05)
    marks = {peer: len(calls(peer)) for peer in peers}
    until(
        lambda: all(len(calls(p)) >= marks[p] + 2 for p in peers),
        what="step() returns or raises",
        every=0.05,
    )
    assert max(call.seconds for peer in peers for call in calls(peer)) < LONGEST


@each_method_in_lockstep
def test_timeout_bounds_the_wait_for_a_peer_that_hangs_in_its_wrapped_step(run, method):
    other, hung = run.start(2, {**method, "timeout": TIMEOUT, "patience": TIMEOUT / 3})
    hung.hang("wrapped step")
    assert_calls_end_in_time([other])


@each_method_in_lockstep
def test_timeout_bounds_a_greater_patience(run, method):
    other, slow = run.start(2, {**method, "timeout": TIMEOUT, "patience": FOREVER})
    slow.hang("loop")
    assert_calls_end_in_time([other])


@each_method
@pytest.mark.parametrize("stalled", [0, 1], ids=["rank 0", "rank 1"])
def test_timeout_bounds_a_stalled_transfer_between_fsdp_sites(run, tmp_path, method, stalled):
    options = {**method, "timeout": TIMEOUT, "min_group_size": 2, "compression": "gated"}
    meeting_point = run.spawn()
    ours = run.open_site("fsdp", tmp_path / "ours", options, [meeting_point])
    theirs = run.open_site("fsdp", tmp_path / "theirs", options, [meeting_point])
    call_all([*ours, *theirs], "start")
    wait_for_steps([*ours, *theirs], 2)
    theirs[stalled].hang("codec")
    assert_calls_end_in_time(ours)


@each_method
@pytest.mark.parametrize("stall", ["freeze", "codec"])
def test_timeout_bounds_the_wait_for_a_stalled_delegate(run, method, stall):
    options = {**method, "timeout": TIMEOUT, "max_group_size": 2, "compression": "gated"}
    # The lowest id is the delegate of its group at every stage.
    delegate, *others = sorted(run.start(5, options), key=lambda peer: peer.id)
    if stall == "freeze":
        delegate.worker.process.suspend()
    else:
        delegate.call("hang", place="codec")
    assert_calls_end_in_time(others)


def test_timeout_bounds_a_load_that_waits_for_the_tensors(stack):
    pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor(1))
    first, second = stack.enter_context(local_swarm(2))
    zswarm.Averager(first, [torch.ones(3)], prefix="weights")
    tensor = torch.zeros(3)
    joiner = zswarm.Averager(second, [tensor], prefix="weights")
    with joiner.get_tensors():
        load = pool.submit(joiner.load_state_from_peers, timeout=TIMEOUT)
        assert concurrent.futures.wait([load], PATIENCE).done
    assert isinstance(load.exception(), zswarm.ZswarmError)
    with joiner.get_tensors():
        assert not tensor.any()
