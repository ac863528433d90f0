import pytest
from accelerate import Accelerator
from torch.optim.lr_scheduler import ExponentialLR

import zswarm
from tests.optim import kit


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
