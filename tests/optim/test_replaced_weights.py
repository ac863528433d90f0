"""A script that puts other weights in the model between steps, for a while or for good."""

import copy
import pickle

import pytest
import torch

import zswarm
from tests.optim import kit
from tests.waiting import until

METHODS = pytest.mark.parametrize("method", [{"target_batch_size": 4}, {"sync_every": 1}])


def load(model, weights):
    model.load_state_dict(weights)


def write_data(model, weights):
    for name, p in model.named_parameters():
        p.data.copy_(weights[name])


WAYS = pytest.mark.parametrize("put", [load, write_data])
# Under DiLoCo a change in place is local progress, and the run's weights are kept elsewhere.
REPLACEMENTS = pytest.mark.parametrize(
    ("method", "put"),
    [
        ({"target_batch_size": 4}, load),
        ({"target_batch_size": 4}, write_data),
        ({"sync_every": 1}, load),
    ],
)


def trained(yard, **options):
    """A peer at step 3, its weights, and those of step 1."""
    peer = yard.peer(**options)
    peer.train_to(1)
    old = kit.values(peer.model)
    peer.train_to(3)
    return peer, kit.values(peer.model), old


@REPLACEMENTS
@pytest.mark.parametrize("put_back", [load, write_data])
def test_a_joiner_waits_until_the_runs_weights_are_back(yard, method, put, put_back, caplog):
    peer, latest, old = trained(yard, **method)
    head = peer.history.head
    put(peer.model, old)
    joining = kit.background(lambda: yard.peer(**method))
    until(lambda: "has replaced the run's weights" in caplog.text)
    put_back(peer.model, latest)
    joiner = joining.result(30)
    kit.assert_same(joiner.model, latest)
    peer.opt.step(batch_size=0)
    assert peer.history.head == joiner.history.head == head


def test_a_joiner_that_gives_up_is_told_why(yard, caplog):
    peer, _, old = trained(yard, target_batch_size=4)
    load(peer.model, old)
    with pytest.raises(zswarm.NoDonorError, match="has replaced the run's weights"):
        yard.peer(target_batch_size=4, timeout=1.3)
    assert caplog.text.count("cannot share") == 1


@WAYS
def test_a_joiner_loads_from_the_peer_that_still_has_the_runs_weights(yard, put):
    peer, latest, old = trained(yard, target_batch_size=4)
    yard.peer(target_batch_size=4)
    put(peer.model, old)
    kit.assert_same(yard.peer(target_batch_size=4).model, latest)


@REPLACEMENTS
def test_a_checkpoint_of_replaced_weights_does_not_pass_for_the_runs(yard, method, put):
    peer, latest, old = trained(yard, **method)
    put(peer.model, old)
    saved = copy.deepcopy(peer.opt.state_dict())
    put(peer.model, latest)
    resumed = yard.peer(**method)
    resumed.opt.load_state_dict(saved)
    kit.converge(peer, resumed)
    kit.assert_same(latest, peer.model, resumed.model)


@METHODS
def test_a_peer_that_steps_on_after_loading_one_layer_gets_the_runs_weights_back(yard, method):
    peer, latest, _ = trained(yard, **method)
    other = yard.peer(**method)
    kit.acquainted(peer, other)
    peer.model[2].load_state_dict(kit.network(9)[2].state_dict())
    kit.converge(peer, other)
    kit.assert_same(latest, peer.model, other.model)


@WAYS
def test_replaced_weights_are_not_contributed_as_local_progress(yard, put):
    busy, idle = yard.peers(2, sync_every=2, patience=0)
    idle.step()
    put(idle.model, kit.values(kit.network(9)))
    busy.train_to(1)
    assert busy.opt.last_round.weights == {busy.id: 8, idle.id: 0}


def test_a_script_that_clips_its_weights_after_each_step_can_be_joined(yard):
    peer = yard.peer(target_batch_size=4)
    for _ in range(3):
        peer.step()
        with torch.no_grad():
            for p in peer.model.parameters():
                p.clamp_(-0.01, 0.01)
    kit.assert_same(yard.peer(target_batch_size=4).model, peer.model)
    assert peer.opt.state_dict()["zswarm"]["fingerprint"] is None


def test_copies_of_the_model_are_no_part_of_the_run(yard):
    peer, _, old = trained(yard, target_batch_size=4)
    pickled = pickle.dumps(peer.model)
    assert b"zswarm" not in pickled
    for twin in (copy.deepcopy(peer.model), pickle.loads(pickled)):
        twin.load_state_dict(old)
        kit.assert_same(twin, old)
    assert peer.opt.state_dict()["zswarm"]["fingerprint"] is None


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_load_into_a_scripted_model_is_noticed_without_a_hook(yard):
    peer, _, old = trained(yard, model=torch.jit.script(kit.network()), target_batch_size=4)
    load(peer.model, old)
    assert peer.opt.state_dict()["zswarm"]["fingerprint"] is not None
