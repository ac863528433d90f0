import pytest
import torch
from accelerate import Accelerator
from torch.optim.lr_scheduler import ExponentialLR

import zswarm
from tests.optim import kit
from tests.optim.test_sites import site_batch, torchrun


def test_settings_reach_the_optimizer_through_accelerates_wrapper(yard):
    peer = yard.peer(target_batch_size=12)
    wrapper = Accelerator(cpu=True).prepare(peer.opt)
    wrapper.batch_size_per_step, wrapper.allow_state_sharing = 12, False
    wrapper.scheduler = ExponentialLR(wrapper, 0.5)
    kit.plain_step(peer.model, wrapper, kit.batch(0, 12))
    assert (peer.opt.local_epoch, peer.opt.allow_state_sharing) == (1, False)
    assert wrapper.scheduler.get_last_lr() == [0.025]
    with pytest.raises(zswarm.ConfigError, match="batch_size_per_step"):
        wrapper.batch_size_per_step = -1


def test_the_wrapper_of_a_plain_optimizer_keeps_its_own_attributes(yard):
    wrapper = Accelerator(cpu=True).prepare(yard.peer(target_batch_size=12).opt.wrapped)
    assert not hasattr(wrapper, "scheduler")
    wrapper.scheduler = "its own"
    assert wrapper.scheduler == "its own" and not hasattr(wrapper.optimizer, "scheduler")


@pytest.mark.fsdp2
def test_fsdp2_with_cpu_offload_or_through_accelerate_equals_one_process(tmp_path):
    [ranks] = torchrun(tmp_path, "fsdp-variants", sites=1)
    for method, max_norm in (("optimizer", 0.5), ("diloco", float("inf"))):
        model = kit.network(width=7)
        plain = kit.adam(model.parameters())
        for step in range(3):
            plain.zero_grad()
            kit.loss_of(model, site_batch(0, step)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            plain.step()
        for way in ("offload", "accelerate"):
            epoch, weights = ranks[0][f"{way} {method}"]
            assert epoch == 3
            kit.assert_same(model, weights, atol=1e-5)
    for seen in ranks:
        torch.testing.assert_close(*seen["gradient"])
        assert "cpu:gloo" in seen["nccl alone"]
        assert "prepare_optimizer()" in seen["wrapped first"]
