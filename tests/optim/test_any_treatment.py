"""What scripts do to a plain model, optimizer or scheduler works on ours, or says why not."""

import copy
import io
import pickle
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.optim import lr_scheduler, swa_utils

import zswarm
from tests.optim.kit import (
    LOCKSTEP,
    acquainted,
    adam,
    assert_same,
    batch,
    converge,
    joined,
    lockstep,
    loss_of,
    network,
    plain_step,
    sgd,
    values,
)
from tests.optim.test_checkpoint import KINDS, feed, through_a_file
from zswarm import ConfigError


class ScheduleFree(torch.optim.Optimizer):
    """Schedule-free SGD. The model holds y in training, and the average x in evaluation."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05, "beta": 0.9, "k": 0, "train_mode": False})

    def _move(self, train_mode, weight):
        for group in self.param_groups:
            if group["train_mode"] != train_mode:
                for p in filter(self.state.get, group["params"]):
                    p.data.lerp_(self.state[p]["z"], weight(group["beta"]))
                group["train_mode"] = train_mode

    def eval(self):
        self._move(False, lambda beta: 1 - 1 / beta)

    def train(self):
        self._move(True, lambda beta: 1 - beta)

    def step(self, closure=None):
        for group in self.param_groups:
            assert group["train_mode"]
            group["k"] += 1
            share, rate = 1 / group["k"], group["lr"]
            for p in group["params"]:
                z = self.state[p].setdefault("z", p.data.clone())
                p.data.lerp_(z, share).add_(p.grad, alpha=rate * (group["beta"] * (1 - share) - 1))
                z.sub_(p.grad, alpha=rate)


def test_eval_shows_the_average_as_in_plain_torch_and_train_undoes_it_exactly(yard):
    reference, peer = network(), yard.peer(network(), ScheduleFree, target_batch_size=4)
    plain = ScheduleFree(reference.parameters())
    for optimizer in (plain, peer.opt):
        optimizer.train()
    for seed in range(4):
        plain_step(reference, plain, batch(seed, 4))
    feed(peer, range(4))
    training = values(peer.model)
    plain.eval()
    for holder in (peer.opt, peer.opt.wrapped):
        holder.eval()
        peer.opt.step(batch_size=0)
        assert_same(reference, peer.model)
        with pytest.raises(ConfigError, match=r"call train\(\)"):
            peer.step()
        holder.train()
        assert_same(training, peer.model)


@pytest.mark.parametrize("kind", KINDS)
def test_a_joiner_and_a_checkpoint_during_an_evaluation_get_the_state_of_training(yard, kind):
    first = yard.peer(network(), ScheduleFree, **KINDS[kind])
    resumed = yard.peer(None, ScheduleFree, yard.swarm(alone=True), **KINDS[kind])
    feed(first, range(4))
    training = values(first.model)
    first.opt.eval()
    resumed.opt.load_state_dict(through_a_file(first.opt.state_dict()))
    assert_same(first.model, resumed.model)
    joiner = yard.peer(None, ScheduleFree, **KINDS[kind])
    assert joiner.opt.param_groups[0]["train_mode"]
    for peer in (first, resumed):
        peer.opt.train()
    assert_same(training, first.model, resumed.model)
    if kind == "diloco":
        first.opt.eval()
        with first.opt.global_weights():
            training = values(first.model)
    assert_same(training, joiner.model)


@pytest.mark.parametrize("options", [{"target_batch_size": 8}, {"sync_every": 3}])
def test_a_round_during_an_evaluation_ends_as_it_would_without(yard, options):
    def run(evaluate):
        options.update(run_id=f"run-{evaluate}", patience=0.0)
        slow, fast = peers = [yard.peer(network(), ScheduleFree, **options) for _ in "ab"]
        for peer, seeds in [(slow, [0]), (fast, [1]), (slow, [2]), (fast, [3, 4])]:
            for seed in seeds:
                acquainted(*peers)
                peer.step(batch(seed, 4))
            if evaluate and seeds == [2]:
                slow.opt.eval()
        assert slow.id in fast.opt.last_round.peers
        slow.opt.train()
        converge(*peers)
        assert_same(slow.model, fast.model)
        return slow.model

    assert_same(run(False), run(True), atol=1e-6)  # the order of a mean's terms is by peer id


def test_weights_that_are_loaded_during_an_evaluation_stay(yard):
    peer = yard.peer(network(), ScheduleFree, target_batch_size=4)
    peer.opt.eval()
    peer.model.load_state_dict(network(5).state_dict())
    peer.opt.train()
    assert_same(network(5), peer.model)


def test_public_attributes_are_forwarded_and_those_of_grad_scaler_are_not(yard):
    def inner(parameters):
        made = torch.optim.SGD(parameters, lr=0.1, fused=True)
        made.trust, made.optimizer = 1.0, made
        return made

    opt = yard.peer(inner=inner, target_batch_size=4).opt
    opt.trust += 1
    assert opt.wrapped.trust == 2
    assert opt.wrapped._step_supports_amp_scaling and not opt._step_supports_amp_scaling
    assert not any(hasattr(opt, name) for name in ("optimizer", "eval"))


def halving(optimizer):
    return lr_scheduler.StepLR(optimizer, 2, 0.5)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_resumes_through_torch_distributed_checkpoint(yard, tmp_path, kind):
    options = {"scheduler": halving, "batch_size_per_step": None, **KINDS[kind]}
    first, resumed = (yard.peer(None, adam, yard.swarm(alone=True), **options) for _ in "ab")

    def state_of(peer):
        return dict(zip("mo", dcp_state.get_state_dict(peer.model, peer.opt), strict=True))

    dcp_state.get_optimizer_state_dict(first.model, first.opt)
    assert first.opt.total_samples == 0 and not first.opt.state
    feed(first, range(11))
    dcp.save(state_of(first), checkpoint_id=tmp_path)
    dcp.load(state := state_of(resumed), checkpoint_id=tmp_path)
    dcp_state.set_state_dict(
        resumed.model, resumed.opt, model_state_dict=state["m"], optim_state_dict=state["o"]
    )
    assert resumed.history == first.history and resumed.opt.scheduler.last_epoch == 11
    for peer in (first, resumed):
        feed(peer, range(11, 15))
    assert_same(first.model, resumed.model)
    assert resumed.opt.local_epoch == first.opt.local_epoch


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_its_other_ways_to_save_resume_too_or_are_refused(yard, tmp_path):
    first, whole, direct = (
        yard.peer(None, adam, yard.swarm(alone=True), target_batch_size=4) for _ in "abc"
    )
    feed(first, range(3))
    options = dcp_state.StateDictOptions(full_state_dict=True, cpu_offload=True)
    state = dcp_state.get_optimizer_state_dict(first.model, first.opt, options=options)
    dcp_state.set_optimizer_state_dict(whole.model, whole.opt, state, options=options)
    dcp.save({"opt": first.opt}, checkpoint_id=tmp_path)
    dcp.load({"opt": direct.opt}, checkpoint_id=tmp_path)
    for peer in (whole, direct):
        assert peer.history == first.history
        torch.testing.assert_close(*(p.opt.state_dict()["state"] for p in (peer, first)))
    options = dcp_state.StateDictOptions(flatten_optimizer_state_dict=True)
    with pytest.raises(ConfigError, match="flattened"):
        dcp_state.get_optimizer_state_dict(first.model, first.opt, options=options)


def two(parameters):
    parameters = list(parameters)
    matrices = getattr(torch.optim, "Muon", sgd)([p for p in parameters if p.dim() == 2])
    return [matrices, adam([p for p in parameters if p.dim() != 2])]


def test_a_list_of_optimizers_takes_one_round_a_step_and_equals_plain_torch(yard):
    options = {"target_batch_size": 8, "patience": LOCKSTEP, "scheduler": [None, halving]}
    peers = [yard.peer(network(), two, **options) for _ in range(2)]
    acquainted(*peers)
    reference = network()
    plain = two(reference.parameters())
    scheduler = halving(plain[1])
    for step in range(3):
        batches = [batch(2 * step, 4), batch(2 * step + 1, 4)]
        lockstep(peers, batches)
        reference.zero_grad()
        loss_of(reference, joined(*batches)).backward()
        for stepped in (*plain, scheduler):
            stepped.step()
    assert_same(reference, *(peer.model for peer in peers), atol=1e-4)
    assert peers[0].history.rounds == 3
    assert peers[0].opt.wrapped[1].param_groups[0]["lr"] == 0.005


@pytest.mark.parametrize("kind", KINDS)
def test_a_list_of_optimizers_reaches_joiners_and_checkpoints(yard, kind):
    options = {"inner": two, "scheduler": halving, **KINDS[kind]}
    first = yard.peer(**options)
    feed(first, range(4))
    joiner, resumed = yard.peer(**options), yard.peer(swarm=yard.swarm(alone=True), **options)
    resumed.opt.load_state_dict(through_a_file(first.opt.state_dict()))
    for peer in (joiner, resumed):
        assert [scheduler.last_epoch for scheduler in peer.opt.scheduler] == [4, 4]
        for mine, theirs in zip(peer.opt.wrapped, first.opt.wrapped, strict=True):
            torch.testing.assert_close(mine.state_dict()["state"], theirs.state_dict()["state"])
    joiner.opt.close()
    for peer in (first, resumed):
        feed(peer, range(4, 8))
    assert_same(first.model, resumed.model)


@pytest.mark.parametrize("second_run", ["nb", "other"])
def test_two_wrappers_for_one_model_are_pointed_to_the_list(yard, second_run):
    swarm, model = yard.swarm(), network()
    matrices, rest = two(model.parameters())
    zswarm.Optimizer(swarm, matrices, run_id="nb", target_batch_size=4, model=model)
    with pytest.raises(ConfigError, match="run_id 'nb'.*a list"):
        zswarm.Optimizer(swarm, rest, run_id=second_run, target_batch_size=4, model=model)


@pytest.mark.parametrize("kept", ["swarm", "model", "optimizer"])
def test_wrapping_twice_names_the_run_and_the_remedy(yard, kept):
    options = {"run_id": "nb", "target_batch_size": 4}
    first = yard.peer(scheduler=halving, **options)
    again = {
        "swarm": {"swarm": first.swarm},
        "model": {"model": first.model},
        "optimizer": {"model": first.model, "inner": lambda _: first.opt.wrapped},
    }[kept]
    with pytest.raises(ConfigError, match=r"run_id 'nb'.*close\(\)"):
        yard.peer(**again, **options)
    first.train_to(2)
    assert first.opt.scheduler.last_epoch == 2
    first.opt.close()
    yard.peer(**again, **options).train_to(1)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_of_the_model_the_scheduler_or_the_wrapped_optimizer_is_ordinary(yard, duplicate):
    peer = yard.peer(inner=ScheduleFree, target_batch_size=4)
    peer.opt.scheduler = halving(peer.opt)
    feed(peer, range(2))
    model, inner, scheduler = duplicate((peer.model, peer.opt.wrapped, peer.opt.scheduler))
    assert type(scheduler) is lr_scheduler.StepLR and scheduler.optimizer is inner
    plain_step(model, inner, batch(2, 4))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's, as for any copy of an optimizer
        scheduler.step()
    feed(peer, [2])
    assert_same(model, peer.model)
    assert scheduler.last_epoch == 3
    with pytest.raises(TypeError, match="state_dict"):
        duplicate(peer.opt)


def test_state_dict_hooks_on_the_wrapper_run_as_in_torch(yard):
    source, loader = (yard.peer(swarm=yard.swarm(alone=True), target_batch_size=4) for _ in "ab")
    feed(source, range(2))
    calls = []
    source.opt.register_state_dict_pre_hook(lambda opt: calls.append("saving"))
    source.opt.register_state_dict_post_hook(lambda opt, state: {"boxed": state})
    loader.opt.register_load_state_dict_pre_hook(lambda opt, state: state["boxed"])
    loader.opt.register_load_state_dict_post_hook(lambda opt: calls.append(opt.local_epoch))
    loader.opt.load_state_dict(source.opt.state_dict())
    assert calls == ["saving", 2]


def test_a_compiled_step_with_a_closure_and_weight_averaging_equals_plain_torch(yard):
    def train(model, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model, batch(0, 4))).backward()
            return loss

        average = swa_utils.AveragedModel(model)
        step = lambda: optimizer.step(closure)  # noqa: E731
        if isinstance(optimizer, zswarm.Optimizer):
            step = torch.compile(step, backend="eager")
        for _ in range(3):
            loss = step()
            average.update_parameters(model)
        return {"loss": loss.detach(), **average.state_dict()}

    reference, peer = network(), yard.peer(network(), target_batch_size=4)
    assert_same(train(reference, sgd(reference.parameters())), train(peer.model, peer.opt))


def test_an_optimizer_that_needs_a_closure_is_refused(yard):
    class Sharpness(torch.optim.SGD):
        def step(self, closure):
            return super().step(closure)

    with pytest.raises(ConfigError, match="needs 'closure'"):
        yard.peer(inner=Sharpness, target_batch_size=4)
