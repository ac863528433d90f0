"""An error in one step reaches those who must know, and is not raised again later."""

import copy
import time

import pytest
import torch

import zswarm
from tests.training.peers import call_all, each_method
from tests.waiting import until


@each_method
@pytest.mark.parametrize("engine", ["ddp", pytest.param("fsdp", marks=pytest.mark.fsdp2)])
@pytest.mark.parametrize("failing", [0, 1], ids=["rank 0", "rank 1"])
def test_an_error_in_one_ranks_wrapped_step_reaches_all_ranks(
    run, tmp_path, method, engine, failing
):
    ranks = run.open_site(engine, tmp_path / "rendezvous", method)
    call_all(ranks, "train_to", epoch=2)
    ranks[failing].call("raise_once", place="wrapped step")

    def errors_of_a_step():
        errors = [call.error for call in call_all(ranks, "step", catch=Exception)]
        return any(errors) and errors

    errors = until(errors_of_a_step, what="step() raises", every=0.05)
    assert all(errors)
    assert errors[failing] == "ValueError"

    before = len(ranks[0].seen("calls"))
    call_all(ranks, "train_to", epoch=6)
    assert not any(call.error for rank in ranks for call in rank.seen("calls")[before:])
    assert ranks[0].steps[-1].head == ranks[1].steps[-1].head
    if engine == "ddp":
        assert ranks[0].steps[-1].weights == ranks[1].steps[-1].weights
        assert ranks[0].call("weights") == ranks[1].call("weights")


def test_a_checkpoint_loads_after_a_background_round_has_failed(stack):
    swarm, timeout = stack.enter_context(zswarm.Swarm()), 0.2
    weight = torch.nn.Parameter(torch.zeros(3))
    options = {"sync_every": 4, "overlap_steps": 2, "min_group_size": 2, "timeout": timeout}
    opt = zswarm.DiLoCo(swarm, torch.optim.SGD([weight], lr=1), run_id="alone", **options)
    checkpoint = copy.deepcopy(opt.state_dict())
    weight.grad = torch.ones(3)
    for _ in range(4):  # the last starts a round, for which no second peer comes
        opt.step()
    time.sleep(5 * timeout)  # only the next step() would show that the round has failed

    opt.load_state_dict(checkpoint)
    assert weight.tolist() == [0, 0, 0]
    opt.step()
    assert weight.tolist() == [-1, -1, -1]
