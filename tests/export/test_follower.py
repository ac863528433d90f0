import copy

import pytest
import torch
from torch import nn

import zswarm
from tests.optim.kit import assert_same, background, network, train_to, values
from tests.waiting import until

BATCHES = {"target_batch_size": 4}
each_method = pytest.mark.parametrize(
    "method",
    [BATCHES, {"sync_every": 3, "fragments": 2}, {"sync_every": 3, "density": 1 / 64}],
    ids=["optimizer", "diloco", "sparseloco"],
)


def follow(yard, model=None, run_id="run", check_frozen=True, **options):
    swarm = yard.swarm(**{"shared_memory": False, **options})
    model = network(99) if model is None else model
    return zswarm.Follower(swarm, model, run_id=run_id, check_frozen=check_frozen)


def reaches(follower, trainer):
    """Update until the trainer's latest record has arrived. Returns the bytes that it took."""
    before, trainer.opt.follower_share = follower.swarm.stats()["bytes_received"], 1
    until(lambda: [follower.update()] and follower._reader.machine.held == trainer.history)
    return follower.swarm.stats()["bytes_received"] - before


def snapshots(swarm):
    return swarm.engine.query(lambda p: sum(len(s.snapshots) for s in p.donor.prefixes.values()))


class Sparse(nn.Module):
    """Each step changes another hundredth of its weights."""

    def __init__(self, dtype=torch.bfloat16, size=1_000_000):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(size).to(dtype))


def sparse_step(trainer, share=0.01):
    weight = trainer.model.weight
    weight.grad = (torch.rand(weight.shape) < share).to(weight.dtype)
    trainer.opt.step()


def sparse_trainer(yard, model=None, **options):
    return yard.peer(model or Sparse(), lambda p: torch.optim.SGD(p, 0.5), **(options or BATCHES))


@each_method
def test_it_gets_the_runs_weights_and_buffers_and_says_whether_they_changed(yard, method):
    trainer = yard.peer(network(0, norm=True), **method)
    follower = follow(yard, network(1, norm=True))
    assert (follower.local_epoch, follower.finished) == (0, False)
    trainer.train_to(2)
    assert follower.update()
    for step in (2, 3, 7):
        trainer.train_to(step)
        reaches(follower, trainer)
        assert follower.local_epoch == step
        if method is BATCHES:
            assert_same(follower.model, trainer.model)
        else:
            with trainer.opt.global_weights():
                assert_same(follower.model, trainer.model)
        assert not follower.update()


def test_diloco_gives_the_runs_weights_without_local_steps_in_the_models_precision(yard):
    trainer = sparse_trainer(yard, Sparse(size=100_000), sync_every=3)
    for _ in range(4):
        sparse_step(trainer)
    follower = follow(yard, Sparse(size=100_000))
    assert reaches(follower, trainer) < 220_000
    assert not torch.equal(follower.model.weight, trainer.model.weight)
    with trainer.opt.global_weights():
        assert_same(follower.model, trainer.model)


def test_it_fetches_no_optimizer_state(yard):
    trainer = yard.peer(Sparse(torch.float32, 100_000), torch.optim.Adam, **BATCHES)
    sparse_step(trainer, 1.0)
    assert 350_000 < reaches(follow(yard, Sparse(torch.float32, 100_000)), trainer) < 450_000


def test_followers_at_different_steps_all_get_small_exact_differences(yard):
    trainer = sparse_trainer(yard)
    quick, slow = follow(yard, Sparse()), follow(yard, Sparse())
    assert min(reaches(quick, trainer), reaches(slow, trainer)) > 2_000_000
    for _ in range(3):
        sparse_step(trainer)
        assert reaches(quick, trainer) < 2_000_000 / 20
        assert_same(quick.model, trainer.model)
    assert reaches(slow, trainer) < 3 * 2_000_000 / 20
    assert_same(slow.model, trainer.model)
    assert snapshots(trainer.swarm) == 1

    with torch.no_grad():
        quick.model.weight.zero_()  # differences do not rest on the script's model
    sparse_step(trainer, 1.0)
    assert 1_900_000 < reaches(quick, trainer) < 2_100_000
    assert_same(quick.model, trainer.model)

    quick.close()
    slow.swarm.close()
    until(lambda: snapshots(trainer.swarm) == 0)


def test_a_trainer_pauses_between_copies_by_its_follower_share(yard):
    trainer, follower = yard.peer(**BATCHES), follow(yard)
    with pytest.raises(zswarm.ConfigError, match="follower_share must be"):
        trainer.opt.follower_share = 0
    trainer.opt.follower_share = 1e-9
    assert follower.update()
    trainer.train_to(1)
    with pytest.raises(zswarm.ZswarmTimeout, match="follower_share"):
        until(lambda: follower.update(timeout=0.3))
    reaches(follower, trainer)
    assert_same(follower.model, trainer.model)


def test_a_step_that_changes_no_weight_is_no_change(yard):
    trainer = sparse_trainer(yard)
    follower = follow(yard, Sparse())
    reaches(follower, trainer)
    sparse_step(trainer, 0.0)
    changes = []
    until(lambda: changes.append(follower.update()) or follower.local_epoch == 1)
    assert not any(changes)


def test_no_group_waits_for_followers_and_each_update_is_one_whole_step(yard):
    trainers = yard.peers(2, target_batch_size=8)
    known = {}
    trainers[0].opt.wrapped.register_step_post_hook(
        lambda *_: known.update({trainers[0].opt.local_epoch + 1: values(trainers[0].model)})
    )
    train_to(1, *trainers)
    for trainer in trainers:
        trainer.opt.follower_share = 1
    idle, busy = follow(yard), follow(yard)
    idle.update()
    seen = {}

    def evaluate():
        while busy.local_epoch < 40:
            if busy.update():
                seen[busy.local_epoch] = values(busy.model)

    evaluating = background(evaluate)
    train_to(40, *trainers)
    evaluating.result(30)
    assert len(seen) > 1
    for step in seen.keys() & known.keys():
        assert_same(seen[step], known[step])
    assert trainers[0].run.others.keys() == {trainers[1].id}
    assert set(trainers[0].opt.last_round.peers) <= {trainer.id for trainer in trainers}


def test_it_goes_on_with_another_trainer_when_its_own_leaves(yard):
    first = yard.peer(**BATCHES)
    first.train_to(2)
    follower = follow(yard, peer_timeout=1.0)
    reaches(follower, first)
    second = yard.peer(**BATCHES)
    first.swarm.close()
    second.train_to(4)
    reaches(follower, second)
    assert_same(follower.model, second.model)

    second.opt.close()
    with pytest.raises(zswarm.NoDonorError, match="peers have left.*still has step 4"):
        until(lambda: follower.update() and False)


@each_method
def test_a_finished_trainer_stays_until_the_follower_has_the_final_model(yard, method, caplog):
    trainer = yard.peer(max_steps=3, **method)
    follower = follow(yard)
    follower.update()
    until(lambda: follower.swarm.peer_id in trainer.swarm.get("zswarm/run/run"))
    while not trainer.opt.finished:
        trainer.step()
    closing = background(trainer.swarm.close)
    until(lambda: [follower.update()] and follower.finished)
    closing.result(30)
    assert "leaves before" not in caplog.text
    assert follower.local_epoch == 3
    assert_same(follower.model, trainer.model)
    assert not follower.update()


def test_an_unknown_run_is_an_error_that_lists_the_known_ones(yard):
    yard.peer(**BATCHES)
    follower = follow(yard, run_id="rnu", peer_timeout=1.0)
    before = values(follower.model)
    until(lambda: follower.swarm.get("zswarm/training"))
    for timeout in (None, 0.05):
        with pytest.raises(zswarm.NoDonorError, match="the run 'rnu'.*the swarm has 'run'"):
            follower.update(timeout)
    assert_same(follower.model, before)


def test_a_timeout_waits_for_a_run_that_starts_later(yard):
    follower = follow(yard)
    updating = background(lambda: follower.update(timeout=30))
    trainer = yard.peer(**BATCHES)
    assert updating.result(30)
    assert_same(follower.model, trainer.model)


def test_a_timeout_or_close_ends_a_download_and_leaves_the_model_untouched(yard):
    trainer = yard.peer(**BATCHES)
    follower = follow(yard)
    before = values(follower.model)
    with trainer.opt._replica.lock:
        with pytest.raises(zswarm.ZswarmTimeout, match="'run' took over 0.3 s"):
            follower.update(timeout=0.3)
        until(lambda: snapshots(trainer.swarm) == 0)
        updating = background(follower.update)
        until(lambda: snapshots(trainer.swarm))
        follower.close()
        with pytest.raises(zswarm.ZswarmError, match="closed"):
            updating.result(30)
    assert_same(follower.model, before)
    with pytest.raises(zswarm.ZswarmError, match="closed"):
        follower.update()
    assert zswarm.Follower(follower.swarm, follower.model, run_id="run").update()


def tied(model):
    model[1].weight = model[0].weight
    return model


def squares(count=2):
    return nn.Sequential(*(nn.Linear(6, 6) for _ in range(count)))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 5)), r"'1.weight' is \(5, 6\) here"),
        (lambda: squares(1), "'1.weight' is in the run, but not here"),
        (lambda: squares(3), "'2.weight' is here, but not in the run"),
        (lambda: tied(squares()), "'1.weight' is tied to '0.weight' here"),
    ],
)
def test_a_model_that_does_not_fit_is_named_and_untouched(yard, model, message):
    yard.peer(squares(), **BATCHES)
    follower = follow(yard, model())
    before = values(follower.model)
    with pytest.raises(zswarm.SchemaMismatchError, match=message):
        follower.update()
    assert_same(follower.model, before)


def test_frozen_parameters_must_be_the_runs_unless_its_script_changes_them(yard):
    model = network(0)
    model[0].requires_grad_(False)
    alike = copy.deepcopy(model).bfloat16()
    trainer = yard.peer(model, **BATCHES)
    trainer.train_to(1)
    reaches(follow(yard, alike), trainer)
    assert_same(alike, copy.deepcopy(model).bfloat16())

    other = follow(yard, network(1))
    with pytest.raises(zswarm.SchemaMismatchError, match="'0.weight' is frozen"):
        other.update()
    reaches(own := follow(yard, network(1), check_frozen=False), trainer)
    assert_same(own.model[0], network(1)[0])
    assert_same(own.model[2], model[2])

    for parameter in model[0].parameters():
        parameter.add_(1)  # as an EMA teacher's
    trainer.train_to(2)
    until(lambda: other.swarm.get("zswarm/run/run") and own.update() and own.local_epoch == 2)
    reaches(other, trainer)
    assert_same(other.model, model)


class Odd(nn.Module):
    def __init__(self, fill):
        super().__init__()
        self.linear, self.again = nn.Linear(6, 2), nn.Linear(6, 2)
        self.again.weight = self.linear.weight
        self.phase = nn.Parameter(torch.randn(3, dtype=torch.complex64))
        self.image = nn.Parameter(torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last))
        self.scalar, self.empty = nn.Parameter(torch.randn(())), nn.Parameter(torch.ones(0, 3))
        self.register_buffer("mask", torch.rand(5) < 0.5)
        self.register_buffer("narrow", torch.randn(5).to(torch.float8_e4m3fn))
        self.register_buffer("expanded", torch.randn(1).expand(4))
        self.register_buffer("own", torch.full((2,), fill), persistent=False)
        self.note = {"seen": fill}

    def forward(self, x):
        return self.linear(x) * self.phase.abs().sum() + self.image.mean() + self.scalar

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


def test_tensors_of_any_kind_and_extra_state_arrive_through_any_wrapper(yard):
    trainer = yard.peer(Odd(1.0), **BATCHES)
    trainer.train_to(2)
    with torch.inference_mode():
        model = Odd(2.0)
    reaches(follow(yard, nn.DataParallel(model)), trainer)
    assert model.note == {"seen": 1.0} and model.own.eq(2).all()
    ours, theirs = (m.state_dict() for m in (model, trainer.model))
    for state in (ours, theirs):
        state["narrow"] = state["narrow"].float()
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"allow_state_sharing": False}, "allow_state_sharing off"), ({}, "without model=")],
)
def test_a_trainer_that_cannot_give_its_weights_is_named_with_the_reason(yard, options, message):
    model = network()
    inner = torch.optim.SGD(model.parameters(), 0.1)
    options = {"model": model, **options} if options else {}
    zswarm.Optimizer(yard.swarm(), inner, run_id="run", **BATCHES, **options)
    with pytest.raises(zswarm.NoDonorError, match=f"peer-0.*{message}"):
        follow(yard).update(timeout=0.6)


def test_weights_that_a_script_has_swapped_in_are_never_given_as_the_runs(yard):
    trainer = yard.peer(**BATCHES)
    trainer.train_to(2)
    own = values(trainer.model)
    trainer.model.load_state_dict(network(5).state_dict())
    follower = follow(yard)
    with pytest.raises(zswarm.NoDonorError, match="replaced the run's weights"):
        follower.update(timeout=0.6)
    trainer.model.load_state_dict(own)
    reaches(follower, trainer)
    assert_same(follower.model, own)


def test_wrong_arguments_and_a_swarm_that_is_in_the_run_already_are_refused(yard):
    trainer, follower = yard.peer(**BATCHES), follow(yard)
    for swarm, model, run_id, message in [
        ("host:1", network(), "run", "swarm must be"),
        (follower.swarm, {}, "other", "model must be"),
        (follower.swarm, network().to("meta"), "other", "'0.weight' has no values"),
        (follower.swarm, network(), "a\nb", "run_id must be"),
        (follower.swarm, network(), "run", "already has an open"),
        (trainer.swarm, network(), "run", "already has an open"),
    ]:
        with pytest.raises(zswarm.ConfigError, match=message):
            zswarm.Follower(swarm, model, run_id=run_id)
    with pytest.raises(zswarm.ConfigError, match="timeout must be"):
        follower.update(-1)
    with pytest.raises(zswarm.ConfigError, match="has an open Follower"):
        yard.peer(swarm=follower.swarm, **BATCHES)
    assert follower.update()
