"""The methods for thin links in real processes, which have unlike numbers of threads."""

import pytest

from tests.training.peers import FOREVER, call_all

METHODS = {
    "SparseLoCo": {"sync_every": 2, "density": 1 / 64},
    "int2": {"sync_every": 2, "compression": "int2"},
    "low_rank": {"target_batch_size": 16, "low_rank": 4},
}


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_all_hold_the_same_bits_through_a_kill_and_a_join(run, method):
    peers = []

    def join(threads):
        peers.append(run.spawn(peers, actor="tests.training.wide_trainer:WideTrainer"))
        peers[-1].call("widen", threads=threads)
        peers[-1].call("open", patience=FOREVER, **method)

    for threads in (2, 1, 3):
        join(threads)
    call_all(peers, "train_to", epoch=2)
    peers.pop(0).kill()
    join(5)
    call_all(peers, "train_to", epoch=4)
    assert len({peer.steps[-1].head for peer in peers}) == 1
    run.assert_one_model_for_each_history()
