import pytest

from bench import training


def log(*steps, **same):
    return [{"step": step, "end": float(end), **same} for end, step in enumerate(steps)]


def test_the_blocked_share_leaves_out_warm_up_and_the_wrapped_optimizer():
    batches = log(0, 1, 1, 2, inside=0.3, adam=0.1)
    batches[1]["inside"] = 100.0
    assert training.blocked_share(batches) == pytest.approx((20.0, 2.0))


def test_samples_are_each_peers_batches_unless_the_system_counts_them():
    assert training._samples_until([log(0, 1, 1, 2), log(0, 0, 2)], 1, batch=8) == 5 * 8
    assert training._samples_until([log(0, 1, samples=7), log(0, 1, samples=7)], 1, batch=8) == 7


def test_only_a_step_that_moved_no_global_step_counts_as_accumulating():
    batches = log(0, 0, 1, 1, 2)
    for index, batch in enumerate(batches):
        batch["inside"] = index
    assert training._idle([batches]) == [3]
