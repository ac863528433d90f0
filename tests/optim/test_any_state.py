"""Whatever an optimizer, a scheduler or a module keeps arrives whole, or is refused by name."""

import collections
import copy
import dataclasses
import enum
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from tests.optim.kit import adam, assert_same, batch, network, plain_step, sgd, values
from tests.optim.test_checkpoint import feed, through_a_file
from zswarm import ConfigError, NoDonorError, SchemaMismatchError
from zswarm.optim.state.serialization import TAG, Decoder, Encoder

ALONE = {"target_batch_size": 4, "timeout": 10}


@dataclasses.dataclass(frozen=True, slots=True)
class Bounds:
    low: float
    high: float


class Phase(enum.Enum):
    WARM = 1


Pair = collections.namedtuple("Pair", "first second")


class Projector:
    def __init__(self, gradient):
        self.basis = gradient.sign()


@pytest.fixture
def allow():
    before = torch.serialization.get_safe_globals()
    yield torch.serialization.add_safe_globals
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals(before)


class Keeping(torch.optim.Optimizer):
    """Keeps `make(gradient)` from its first step on, and scales each step by `use(kept)`."""

    def __init__(self, parameters, make, use=lambda kept: 1.0):
        super().__init__(parameters, {"lr": 0.05})
        self.make, self.use = make, use

    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            if not self.state[p]:
                self.state[p]["kept"] = self.make(p.grad)
            p.data -= 0.05 * p.grad * self.use(self.state[p]["kept"])


def keeping(*functions):
    return lambda parameters: Keeping(parameters, *functions)


def successors(yard, make, steps=3):
    """A peer, a joiner of its run, and a peer that has resumed from its checkpoint."""
    first = make(0, yard.swarm())
    feed(first, range(steps))
    joiner, resumed = make(1, yard.swarm()), make(2, yard.swarm(alone=True))
    resumed.opt.load_state_dict(through_a_file(first.opt.state_dict()))
    return first, joiner, resumed


def assert_go_on_alike(*peers):
    """Each takes the same steps by itself."""
    for peer in peers:
        peer.opt.close()
        for seed in range(3):
            plain_step(peer.model, peer.opt.wrapped, batch(seed, 4))
            if peer.opt.scheduler is not None:
                peer.opt.scheduler.step()
    assert_same(*(peer.model for peer in peers))


def test_values_of_every_kind_arrive_as_they_were(yard, allow):
    allow([Bounds, Phase, Pair])

    def make(gradient):
        return [
            *("text", b"\x00\xff", bytearray(b"a"), 2**100, 1 + 2j, range(3), None),
            *(
                {1, 2},
                frozenset("a"),
                collections.deque([1.5], maxlen=2),
                collections.Counter("aa"),
            ),
            *(collections.defaultdict(list, a=[1]), collections.OrderedDict(a=1), {(1, 2): 3}),
            *(torch.bfloat16, torch.device("cpu"), gradient.shape, np.dtype("f2")),
            *(np.arange(4, dtype="f2").reshape(2, 2), np.array(["a"]), np.complex64(1j)),
            *(Bounds(0.0, 1.0), Phase.WARM, Pair(1, 2), torch.arange(2)),
        ]

    peers = successors(yard, lambda seed, s: yard.peer(network(seed), keeping(make), s, **ALONE))
    assert len({repr(list(peer.opt.state.values())) for peer in peers}) == 1


def test_generators_go_on_where_they_were_and_stay_shared(yard):
    def inner(parameters):
        shared = (
            torch.Generator(),
            np.random.default_rng(),
            np.random.RandomState(),
            random.Random(),
        )
        return Keeping(parameters, lambda _: shared, draw)

    def draw(kept):
        return torch.rand((), generator=kept[0]) + sum(each.random() for each in kept[1:])

    make = lambda seed, swarm: yard.peer(network(seed), inner, swarm, **ALONE)  # noqa: E731
    assert_go_on_alike(*successors(yard, make))


def test_a_tensor_that_parameters_share_stays_one(yard):
    def make(seed, swarm):
        clock = torch.zeros(1)
        inner = keeping(lambda _: clock, lambda kept: kept.add_(0.1))
        return yard.peer(network(seed), inner, swarm, **ALONE)

    assert_go_on_alike(*successors(yard, make))


def test_an_object_is_rebuilt_only_once_the_script_allows_its_class(yard, allow):
    def make(seed, swarm):
        return yard.peer(network(seed), keeping(Projector, lambda kept: kept.basis), swarm, **ALONE)

    first, loader = make(0, yard.swarm()), make(1, yard.swarm(alone=True))
    feed(first, range(2))
    told = r"state\[0\]\['kept'\].*add_safe_globals\(\[Projector\]\)"
    with pytest.raises(ConfigError, match=told):
        loader.opt.load_state_dict(through_a_file(first.opt.state_dict()))
    assert_same(network(1), loader.model)
    with pytest.raises(ConfigError, match=told):
        make(2, yard.swarm())
    yard.close()
    allow([Projector])
    assert_go_on_alike(*successors(yard, make))


@pytest.mark.parametrize("name", ["builtins.eval", "subprocess.Popen", "builtins.type"])
def test_no_class_is_looked_up_by_a_name_in_the_state(name):
    with pytest.raises(ConfigError, match="has not allowed"):
        Decoder().decode((TAG, "call", 0, name, ("1",), None, [], {}), None, "state")


def test_an_array_of_pointers_is_refused_in_both_directions():
    with pytest.raises(ConfigError, match="array of object"):
        Encoder().encode(np.array([None]), "state")
    pointers = (TAG, "array", 0, "", torch.ones(8, dtype=torch.uint8), "|O", [1])
    with pytest.raises(ValueError, match="array"):
        Decoder().decode(pointers, None, "state")


def test_a_function_that_the_joiner_lacks_is_refused_by_name(yard):
    inner = keeping(lambda _: lambda: 1)
    feed(yard.peer(inner=inner, **ALONE), range(1))
    with pytest.raises(ConfigError, match=r"\['kept'\] is a function"):
        yard.peer(inner=inner, **ALONE)


def test_a_donor_that_cannot_give_its_state_says_why(yard):
    inner = keeping(lambda _: itertools.count())
    first = yard.peer(inner=inner, **ALONE)
    feed(first, range(1))
    with pytest.raises(ConfigError, match=r"\['kept'\].*iterator"):
        first.opt.state_dict()
    with pytest.raises(NoDonorError, match="kept.*iterator"):
        yard.peer(inner=inner, target_batch_size=4, timeout=1.5)


class Forgetful(torch.optim.Optimizer):
    """Its state_dict() lacks its count, its averages and the state of the optimizer inside."""

    def __init__(self, parameters, rank=0):
        parameters = list(parameters)
        super().__init__(parameters, {"lr": 0.01})
        self.inside, self.rank, self.count, self.slow = adam(parameters), rank, 0, {}

    def step(self, closure=None):
        self.count += 1
        self.inside.step()
        for p in self.param_groups[0]["params"]:
            slow = self.slow.setdefault(p, p.data.clone())
            p.data.copy_(slow.lerp_(p.data, 1 / self.count))


def test_attributes_that_change_outside_state_dict_travel_and_the_others_stay(yard):
    def make(seed, swarm):
        return yard.peer(network(seed), lambda p: Forgetful(p, rank=seed), swarm, **ALONE)

    peers = successors(yard, make)
    assert [(peer.opt.count, peer.opt.rank) for peer in peers] == [(3, 0), (3, 1), (3, 2)]
    assert_go_on_alike(*peers)


def test_an_earlier_checkpoint_takes_back_changes_to_attributes(yard):
    peer = yard.peer(inner=Forgetful, **ALONE)
    start = through_a_file(peer.opt.state_dict())
    feed(peer, range(2))
    peer.opt.load_state_dict(start)
    assert (peer.opt.count, peer.opt.slow, peer.opt.inside.state) == (0, {}, {})


class Jitter:
    def __init__(self):
        self.random, self.recent = random.Random(), collections.deque(maxlen=2)

    def __call__(self, step):
        self.recent.append(self.random.random())
        return sum(self.recent)


class Delegating(lr_scheduler.LRScheduler):
    """Holds another scheduler, and gains a key at its second step."""

    def __init__(self, optimizer):
        self.after, self.log = lr_scheduler.LinearLR(optimizer, total_iters=9), print
        super().__init__(optimizer)

    def get_lr(self):
        self.after.step()
        if self.last_epoch > 1:
            self.total = getattr(self, "total", 0) + 1
        return [0.01 * self.after.last_epoch / getattr(self, "total", 1)]


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@pytest.mark.parametrize("scheduler", [Delegating, lambda o: lr_scheduler.LambdaLR(o, Jitter())])
def test_a_scheduler_arrives_with_the_objects_inside_it(yard, scheduler):
    def make(seed, swarm):
        return yard.peer(network(seed), sgd, swarm, scheduler=scheduler, **ALONE)

    assert_go_on_alike(*successors(yard, make))


def test_an_object_that_holds_the_model_stays_the_scripts_own_and_is_named(yard, caplog):
    class Loop:
        def __init__(self, model, rank):
            self.model, self.rank, self.data = model, rank, itertools.count()

    def make(seed, swarm):
        peer = yard.peer(network(seed), sgd, swarm, **ALONE)
        scheduler = lr_scheduler.StepLR(peer.opt, 1)
        scheduler.loop = peer.opt.wrapped.loop = Loop(peer.model, seed)
        peer.opt.scheduler = scheduler
        return peer

    for rank, peer in enumerate(successors(yard, make)):
        assert (peer.opt.scheduler.last_epoch, peer.opt.scheduler.loop.rank) == (3, rank)
        assert peer.opt.loop is peer.opt.scheduler.loop
    assert caplog.text.count("keeps its own Loop") == 1


class Counting(nn.Identity):
    def __init__(self):
        super().__init__()
        self.seen, self.peak = collections.Counter(), torch.zeros(())

    def forward(self, x):
        self.seen[len(x)] += 1
        self.peak = x.detach().max()
        return x

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        if state.get("broken"):
            raise ValueError("broken")
        self.seen = state

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "peak"] = self.peak

    def _load_from_state_dict(self, state, prefix, *others):
        self.peak = state.pop(prefix + "peak")
        super()._load_from_state_dict(state, prefix, *others)


def counting(seed):
    return nn.Sequential(network(seed), Counting())


def test_a_modules_extra_state_and_its_own_entries_travel(yard):
    peers = successors(yard, lambda seed, swarm: yard.peer(counting(seed), sgd, swarm, **ALONE))
    assert [peer.model[1].seen for peer in peers] == [{4: 3}] * 3
    assert len({float(peer.model[1].peak) for peer in peers}) == 1


class Taught(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.student, self.base = network(seed), network(9).requires_grad_(False)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, x):
        return self.student(x) + self.teacher(x)

    def follow(self, *_):
        for slow, fast in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.1)


def taught(yard, seed, swarm=None, **options):
    model = Taught(seed)
    inner = sgd(model.student.parameters())
    inner.register_step_post_hook(model.follow)
    return yard.peer(model, lambda _: inner, swarm, **options, **ALONE)


def test_an_ema_teacher_travels_and_a_frozen_base_does_not(yard):
    peers = successors(yard, lambda _, swarm: taught(yard, 0, swarm))
    assert_same(*(peer.model for peer in peers))
    for peer in peers:
        names = peer.opt.state_dict()["zswarm"]["changed_frozen"]
        assert {name.split(".")[0] for name in names} == {"teacher"}


def test_a_joiner_says_that_it_keeps_an_unchecked_frozen_parameter_of_its_own(yard, caplog):
    for seed in range(2):
        taught(yard, seed, check_frozen=False)
    assert "keeps its own 'teacher.0.weight'" in caplog.text and "seed all peers" in caplog.text


def test_without_check_frozen_a_private_head_stays_and_is_named(yard, caplog):
    def peer(fill):
        model = network()
        model[2].weight.data.fill_(fill)
        options = {"target_batch_size": 4, "check_frozen": False}
        return yard.peer(model, lambda _: sgd(model[0].parameters()), **options)

    first = peer(1.0)
    first.train_to(1)
    first.model[2].weight.data.fill_(2.0)
    assert peer(7.0).model[2].weight.eq(7).all()
    assert "keeps its own '2.weight'" in caplog.text
    assert list(first.opt.state_dict()["zswarm"]["changed_frozen"]) == ["2.weight"]


def test_a_joiner_with_another_teacher_is_told_what_to_do(yard):
    taught(yard, 0)
    with pytest.raises(SchemaMismatchError, match="teacher.0.weight.*same seed"):
        taught(yard, 1)


def test_a_refused_load_keeps_the_batches_so_far(yard):
    peer = yard.peer(target_batch_size=8)
    feed(peer, [0])
    peer.opt.wrapped.register_load_state_dict_post_hook(fail_once())
    with pytest.raises(ConfigError, match="broken"):
        peer.opt.load_state_dict(peer.opt.state_dict())
    feed(peer, [1])
    assert peer.opt.local_epoch == 1


def assert_refused(peer, state, told):
    """And it goes on as if nothing had been tried."""
    before, history = through_a_file(peer.opt.state_dict()), peer.history
    with pytest.raises(ConfigError, match=told):
        peer.opt.load_state_dict(state)
    assert repr(through_a_file(peer.opt.state_dict())) == repr(before)
    feed(peer, range(1))
    assert peer.history.step == history.step + 1


@pytest.mark.parametrize("plain", [False, True], ids=["ours", "plain"])
@pytest.mark.parametrize(
    ("theirs", "mine"),
    [(sgd, adam), (adam, sgd), (adam, torch.optim.Adamax), (keeping(torch.clone), adam)],
)
def test_the_state_of_another_optimizer_is_refused(yard, theirs, mine, plain):
    source, loader = (yard.peer(None, i, yard.swarm(alone=True), **ALONE) for i in (theirs, mine))
    feed(source, range(2))
    feed(loader, range(1))
    state = (source.opt.wrapped if plain else source.opt).state_dict()
    assert_refused(loader, state, f"not one of {type(loader.opt.wrapped).__name__}")


@pytest.mark.parametrize("inner", [sgd, adam, keeping(torch.clone)])
def test_the_plain_state_of_a_wider_model_is_refused(yard, inner):
    wider = network(width=9)
    plain_step(wider, optimizer := inner(wider.parameters()), batch(0, 4))
    told = r"another model.*\(9, 6\).*\(8, 6\)"
    assert_refused(yard.peer(inner=inner, **ALONE), optimizer.state_dict(), told)


class Brittle(lr_scheduler.StepLR):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        if self.gamma == 0:
            raise ValueError("broken")


def fail_once():
    errors = [ValueError("broken")]

    def hook(*_):
        if errors:
            raise errors.pop()

    return hook


@pytest.mark.parametrize(
    "breaks",
    [
        lambda opt, _: opt.wrapped.register_load_state_dict_pre_hook(fail_once()),
        lambda opt, _: opt.wrapped.register_load_state_dict_post_hook(fail_once()),
        lambda opt, _: opt.register_load_state_dict_post_hook(fail_once()),
        lambda _, ours: ours["scheduler"]["state"].update(gamma=0.0),
        lambda _, ours: ours["extra_entries"]["1._extra_state"].update(broken=1),
    ],
    ids=["pre hook", "post hook", "our post hook", "scheduler", "module"],
)
def test_a_load_that_fails_halfway_changes_nothing(yard, breaks):
    options = {"scheduler": lambda optimizer: Brittle(optimizer, 1), **ALONE}
    source, loader = (
        yard.peer(counting(i), adam, yard.swarm(alone=True), **options) for i in (0, 1)
    )
    feed(source, range(3))
    feed(loader, range(1))
    state = through_a_file(source.opt.state_dict())
    breaks(loader.opt, state["zswarm"])
    weights, history, rate = (
        values(loader.model[0]),
        loader.history,
        loader.opt.param_groups[0]["lr"],
    )
    moments = copy.deepcopy(list(loader.opt.state.values()))
    with pytest.raises(ConfigError, match="broken"):
        loader.opt.load_state_dict(state)
    assert_same(weights, loader.model[0])
    torch.testing.assert_close(list(loader.opt.state.values()), moments, rtol=0, atol=0)
    assert (loader.history, loader.opt.param_groups[0]["lr"]) == (history, rate)
    assert (loader.opt.scheduler.last_epoch, loader.model[1].seen) == (1, {4: 1})
    feed(loader, range(1))
    assert loader.opt.local_epoch == 2
