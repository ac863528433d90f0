import contextlib
import math

import pytest

from bench.convergence import trial
from bench.convergence.methods import METHODS, tune
from bench.harness import Run


@pytest.mark.parametrize(("lr", "momentum"), [(1e-3, 0.9), (8e-3, 0.5), (3.2e-2, 0.0)])
def test_the_search_finds_the_lowest_loss_on_either_side(lr, momentum):
    def loss(settings):
        return abs(math.log(settings["lr"] / lr)) + abs(settings["outer_momentum"] - momentum)

    assert tune({"lr": 8e-3, "outer_momentum": 0.5}, loss) == {"lr": lr, "outer_momentum": momentum}


@pytest.mark.netns
@pytest.mark.slow
def test_a_run_outlives_a_killed_peer_and_is_not_made_twice(tmp_path):
    size, options = trial.Size(width=64, rows=1, steps=80), METHODS["SparseLoCo"].options
    with contextlib.closing(Run()) as run:
        outcome = trial.stored_or_run(run, tmp_path, size, options | {"lr": 8e-3}, seed=0)
    assert outcome.losses[-1] < 0.9 * outcome.losses[0]
    assert outcome.download_bytes > 4 * outcome.weights
    assert trial.stored_or_run(None, tmp_path, size, options | {"lr": 8e-3}, seed=0) == outcome
