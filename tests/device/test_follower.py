import contextlib

import pytest

import zswarm
from tests.device.kit import peer_on, train_to, weights
from tests.optim.kit import assert_same, network
from tests.waiting import until


@pytest.mark.parametrize("options", [{"target_batch_size": 4}, {"sync_every": 2}])
def test_a_follower_on_a_device_gets_the_weights_of_a_trainer_on_one(yard, device, options):
    trainer = peer_on(yard, device, **options)
    model = network(1, norm=True).to(device)
    follower = zswarm.Follower(yard.swarm(shared_memory=False), model, run_id="run")
    for step in (1, 2):
        train_to(trainer, step)
        until(lambda step=step: follower.update() and follower.local_epoch == step)
        with getattr(trainer.opt, "global_weights", contextlib.nullcontext)():
            assert_same(weights(follower), weights(trainer))
    assert all(tensor.device == device for tensor in model.state_dict().values())
