import torch

import zswarm
from tests.optim.kit import assert_same, network
from zswarm.runtime.state_transfer import joiner_driver


def test_the_limit_on_an_optimizers_state_grows_with_its_model(cluster, monkeypatch):
    monkeypatch.setattr(joiner_driver, "STATE_EXTRA_BYTES", 0)
    models = [network(seed, width=4096) for seed in (0, 1)]
    for model in models:
        adam = torch.optim.Adam(model.parameters())
        options = {"run_id": "run", "target_batch_size": 8, "timeout": 10}
        cluster.stack.enter_context(zswarm.Optimizer(cluster.swarm(), adam, model=model, **options))
    assert_same(*models)
