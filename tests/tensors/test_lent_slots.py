"""Results that the network writes straight into the staging."""

import pytest
import torch

from tests.tensors.group import CHUNK, run_round, workspace
from zswarm.tensors.errors import BadPayload

SIZE = 4 * CHUNK


def values(number):
    return torch.full((CHUNK,), float(number)).numpy().tobytes()


def test_a_slot_is_lent_once_and_only_for_the_result_of_a_chunk_that_was_sent():
    tensor = torch.zeros(CHUNK)
    attempt = workspace([tensor]).begin(CHUNK, [1, 1], 0)
    assert attempt.lend_slot(0, SIZE) is None
    attempt.encode(0)
    assert attempt.lend_slot(0, SIZE + 4) is attempt.lend_slot(7, SIZE) is None
    slot = attempt.lend_slot(0, SIZE)
    assert attempt.lend_slot(0, SIZE) is None
    slot[:] = values(3)
    with pytest.raises(BadPayload, match="twice"):
        attempt.store(0, values(4))
    with pytest.raises(RuntimeError):
        attempt.commit()
    attempt.store(0, slot)
    attempt.commit()
    assert tensor.eq(3).all()


def test_a_late_result_of_an_abandoned_attempt_cannot_reach_the_next():
    tensor = torch.zeros(CHUNK)
    space = workspace([tensor])
    first = space.begin(CHUNK, [1, 1], 0)
    first.encode(0)
    late = first.lend_slot(0, SIZE)
    second = space.begin(CHUNK, [1, 1], 0)
    second.store(0, values(5))
    late[:] = values(9)
    second.commit()
    assert tensor.eq(5).all()


def test_warming_up_prepares_the_staging_once_and_not_after_a_release():
    tensors = [torch.full((4 * CHUNK,), value) for value in (1.0, 3.0)]
    warm, released = (workspace([tensor]) for tensor in tensors)
    released.release()
    for space in (warm, released):
        space.warm_up()
    assert warm._buffers.staging and not released._buffers.staging
    warm.undo_warm_up()
    assert not warm._buffers.staging
    run_round([warm, released])
    assert all(tensor.eq(2).all() for tensor in tensors)
